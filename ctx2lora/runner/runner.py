"""The runner, and finding out whether a model can have one."""

import sys
import threading
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ctx2lora.adapters.pool import Pinned
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.model.batch import MOVE
from ctx2lora.model.patch.registry import Patch
from ctx2lora.model.patch.watch import class_forward, foreign_hooks, has_global_hooks
from ctx2lora.model.sites import is_kernel_weight
from ctx2lora.model.stamps import Stamp, take_stamps
from ctx2lora.runner.probe import FLASH_ATTENTION, confirm
from ctx2lora.runner.reading import Unsupported, read_decoder
from ctx2lora_kernels.core.backends import HAS_TRITON, KERNEL_DTYPES, choose_backend
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.step.batch import Chunk, is_decode, new_cache, packed, uploaded
from ctx2lora_kernels.step.decoder import gpu_obstacle, new_logits, step_op
from ctx2lora_kernels.step.decoder_records import flatten

_tables_of = itemgetter(
    "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"
)


class Runner:
    """Any thread may step it, on a cache of its own."""

    def __init__(self, model: Any, patch: Patch) -> None:
        self.decoder = read_decoder(model, patch)
        self._flat, embedding = flatten(self.decoder), self.decoder.embedding
        self.num_groups, self.vocabulary = 1, len(embedding)
        _check_plain(model, patch, embedding)
        self._head_dim = model.get_decoder().layers[0].self_attn.head_dim
        confirm(model, self._head_dim)
        self.is_on_triton = choose_backend(embedding) != "cpp"
        if self.is_on_triton:
            if obstacle := gpu_obstacle(self.decoder, self._head_dim):
                raise Unsupported(obstacle)
            return
        try:  # the op checks that the layers' shapes and sites agree
            self.step(self.new_cache(1), [Chunk([], 0, [0], wants_logits=False)], None)
        except RuntimeError as error:
            raise Unsupported(first_line(error)) from error

    def new_cache(self, blocks: int) -> Tensor:
        return new_cache(self.decoder, blocks, self._head_dim, self.is_on_triton)

    def weight_stamps(self) -> list[Stamp]:
        """They differ once a weight has been changed, or has moved. On a GPU, this waits for it."""
        return take_stamps([self._flat.tensors])[0]

    def check_device(self, pinned: Pinned) -> None:
        ours, theirs = self.decoder.embedding.device, pinned.factors[0].device
        if pinned.residents and ours != theirs:
            raise Ctx2LoraError(f"the model is on {ours}, but its adapters are on {theirs}; {MOVE}")

    def step(
        self,
        cache: Tensor,
        chunks: Sequence[Chunk],
        lora: LoraArgs | None,
        earlier: Tensor | None = None,
        is_invariant: bool = False,
        spent: Tensor | None = None,
    ) -> Tensor:
        """The fp32 logits of the chunks that want them. On a GPU, id -1 - n is `earlier[n]`.

        On a CPU, `is_invariant` gives a token the same bits in any batch, and is slower; and
        `spent`, which are logits of an earlier step, are written over if they have rows enough.
        """
        if self.is_on_triton:
            from ctx2lora_kernels.step import gpu

            settings = gpu.Options(is_decode(chunks), earlier)
            step = packed(chunks, cache.device)
            return gpu.run(cache, self.decoder, step, lora, settings).float()
        step = packed(chunks)
        rows = len(step.logit_indices)
        if spent is None or len(spent) < rows:
            logits = new_logits(self.decoder, rows)
        else:
            logits = spent[:rows]
        step_op("cpp", logits, cache, self._flat, step, lora, is_invariant)
        return logits


def step_lora(pinned: Pinned, slots: Sequence[int]) -> LoraArgs | None:
    if not pinned.residents:
        return None
    factors, ids = pinned.factors[0], torch.tensor(slots, dtype=torch.int32, device="cpu")
    table, ids = (uploaded(each, factors.device) for each in (pinned.table, ids))
    rank = max(each.max_rank for each in pinned.residents)
    return LoraArgs(factors, table, 0, Segments(ids), rank)


class RunnerChoice:
    """A model's runner or the reason for having none, worked out anew when the model changes."""

    def __init__(self, model: nn.Module, patch: Patch) -> None:
        self._model, self._patch, self._lock = model, patch, threading.Lock()
        self._modules: list[nn.Module] = []
        self._packed: list[Tensor] = []
        self._state: list[Any] = []
        self._choice: Runner | str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return RunnerChoice, (self._model, self._patch)  # a copy chooses anew

    def get(self) -> Runner | str:
        weight = next(self._model.parameters())
        backend = choose_backend(weight)
        if weight.dtype not in KERNEL_DTYPES or backend == "reference":
            return "it needs our kernels, on a CPU or a GPU"
        if backend != "cpp" and not HAS_TRITON:
            return "on a GPU it needs triton"
        if torch.is_autocast_enabled("cuda" if weight.is_cuda else "cpu") or has_global_hooks():
            return "autocast or a global hook is on"
        with self._lock:
            state = [weight.dtype, backend, *self._current_state()]
            if len(state) != len(self._state) or not all(map(is_, state, self._state)):
                self._state, self._modules = [], list(self._model.modules())
                self._packed = [p for p in self._model.parameters() if isinstance(p, PackedTensor)]
                try:
                    with self._patch.running(None):
                        self._choice = Runner(self._model, self._patch)
                except Unsupported as reason:
                    self._choice = str(reason)
                self._state = [weight.dtype, backend, *self._current_state()]
            return self._choice

    def _current_state(self) -> Iterator[Any]:
        """Every object that a forward pass could look at. `map` keeps it to a millisecond."""
        fields = list(map(vars, self._modules))
        kinds = set(map(type, self._modules))
        files = filter(None, map(sys.modules.get, sorted({kind.__module__ for kind in kinds})))
        config = getattr(self._model, "config", None)
        owners = [
            *files,
            *([config, config.get_text_config()] if isinstance(config, PreTrainedConfig) else []),
        ]
        tables = chain(fields, chain.from_iterable(map(_tables_of, fields)), map(vars, owners))
        return chain(
            chain.from_iterable(map(dict.values, filter(None, tables))),
            map(class_forward, self._modules),
            # The runner holds a packed weight's parts, which new `data` or a swap replaces.
            (vars(each).get("weight") for each in self._packed),
            [ALL_ATTENTION_FUNCTIONS["sdpa"], *_cache_updates()],
        )


def _cache_updates() -> list[Any]:
    return [DynamicCache.update, DynamicLayer.update]


def _check_plain(model: Any, patch: Patch, embedding: Tensor) -> None:
    """The probe sees one call of stock code. Anything else may keep state, or want to look on."""
    implementation = model.config.get_text_config()._attn_implementation
    if implementation not in ("eager", "sdpa", *FLASH_ATTENTION):
        raise Unsupported(f"its attention is {implementation!r}")
    if not all(each.__module__.startswith("transformers.") for each in _cache_updates()):
        raise Unsupported("transformers' cache has been given another `update`")
    parts = {*model.get_decoder().modules(), model.get_output_embeddings()}
    ours = {each.module for each in patch.overrides if each.is_the_only_one()}
    for path, module in model.named_modules():
        name, kind = path or "the model", type(module)
        sources = (getattr(each, "__module__", None) or "" for each in (kind, kind.forward))
        is_stock = all(source.startswith(("transformers.", "torch.nn.")) for source in sources)
        if not is_stock or ("forward" in vars(module) and module not in ours):
            raise Unsupported(f"{name} runs code of its own")
        if any(foreign_hooks(module)):
            raise Unsupported(f"{name} has a hook")
        if module.training:
            raise Unsupported(f"{name} is in training mode")
        for weight in module.parameters(recurse=False) if module in parts else ():
            is_alike = (weight.dtype, weight.device) == (embedding.dtype, embedding.device)
            if not is_kernel_weight(weight) or not is_alike:
                raise Unsupported(f"{name} has another kind of tensor, device or dtype")
