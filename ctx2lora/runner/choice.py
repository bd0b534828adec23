"""Whether a model can have a runner, which is decided again whenever the model has changed."""

import sys
import threading
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ctx2lora.model.patch.entry_points import has_own_forward
from ctx2lora.model.patch.registry import Patch
from ctx2lora.model.patch.watch import foreign_hooks, has_global_hooks
from ctx2lora.model.sites import is_kernel_weight
from ctx2lora.runner.families import family_for
from ctx2lora.runner.probe import FLASH_ATTENTION, confirm
from ctx2lora.runner.runner import Runner
from ctx2lora_kernels.core import HAS_TRITON, KERNEL_DTYPES, choose_backend
from ctx2lora_kernels.quant import PackedTensor
from ctx2lora_kernels.step import Linear, Program, Project, Unsupported, find_all

_class_forward = attrgetter("__class__.forward")
_module_tables = itemgetter(
    "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"
)


class RunnerChoice:
    """A model's runner or the reason for having none, worked out anew when the model changes."""

    def __init__(self, model: nn.Module, patch: Patch, adapter_dtype: torch.dtype | None) -> None:
        self._model, self._patch, self._adapter_dtype = model, patch, adapter_dtype
        self._lock = threading.Lock()
        self._modules: list[nn.Module] = []
        self._packed: list[Tensor] = []
        self._stacks: list[Tensor] = []
        self._with_rope_deltas: list[int] = []  # among the modules
        self._state: list[Any] = []
        self._choice: Runner | str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return RunnerChoice, (self._model, self._patch, self._adapter_dtype)  # a copy chooses anew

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
                self._state = []
                self._find_what_to_watch()
                try:
                    with self._patch.running(None):
                        self._choice = _make_runner(self._model, self._patch, self._adapter_dtype)
                except Unsupported as reason:
                    self._choice = str(reason)
                self._state = [weight.dtype, backend, *self._current_state()]
            return self._choice

    def _find_what_to_watch(self) -> None:
        self._modules, weights = list(self._model.modules()), list(self._model.parameters())
        self._packed = [each for each in weights if isinstance(each, PackedTensor)]
        self._stacks = [each for each in weights if type(each) is nn.Parameter and each.dim() == 3]
        numbered = enumerate(self._modules)
        self._with_rope_deltas = [n for n, each in numbered if "rope_deltas" in vars(each)]

    def _current_state(self) -> Iterator[Any]:
        """Every object that a forward pass could look at. `map` keeps it to a millisecond."""
        fields = list(map(vars, self._modules))
        for index in self._with_rope_deltas:  # `generate` writes these, and only images need them
            fields[index] = fields[index] | {"rope_deltas": None}
        kinds = set(map(type, self._modules))
        files = filter(None, map(sys.modules.get, sorted({kind.__module__ for kind in kinds})))
        config = getattr(self._model, "config", None)
        owners = [
            *files,
            *([config, config.get_text_config()] if isinstance(config, PreTrainedConfig) else []),
        ]
        tables = chain(fields, chain.from_iterable(map(_module_tables, fields)), map(vars, owners))
        return chain(
            chain.from_iterable(map(dict.values, filter(None, tables))),
            map(_class_forward, self._modules),
            # The runner holds a packed weight's parts, which new `data` or a swap replaces.
            (vars(each).get("weight") for each in self._packed),
            # It holds views of transposed experts, which new `data` leaves behind.
            map(Tensor.untyped_storage, self._stacks),
            [ALL_ATTENTION_FUNCTIONS["sdpa"], *_cache_updates()],
        )


def _make_runner(model: Any, patch: Patch, adapter_dtype: torch.dtype | None) -> Runner:
    if not isinstance(model, PreTrainedModel):
        raise Unsupported(f"{type(model).__name__} is not a model of transformers")
    _check_stock_classes(model)
    reader = family_for(model.config)(model, patch)
    program = reader.read()
    _check_stock_code(model, patch)
    _check_weights(model, program)
    runner = Runner(program)
    confirm(model, reader)
    paths = {op: part.path for op, part in reader.projections.items()}
    runner.check_on_card(paths, len(patch.sites), adapter_dtype or program.dtype)
    return runner


def _cache_updates() -> list[Any]:
    return [DynamicCache.update, DynamicLayer.update]


def _check_stock_classes(model: nn.Module) -> None:
    """This comes before reading, since a foreign class may keep anything under a familiar name."""
    for path, module in model.named_modules():
        kind = type(module)
        sources = (getattr(each, "__module__", None) or "" for each in (kind, kind.forward))
        if not all(source.startswith(("transformers.", "torch.nn.")) for source in sources):
            raise Unsupported(f"{path or 'the model'} runs code of its own")


def _check_stock_code(model: Any, patch: Patch) -> None:
    """The probe vouches only for transformers' own code, and the runner calls no module or hook."""
    implementation = model.config.get_text_config()._attn_implementation
    if implementation not in ("eager", "sdpa", *FLASH_ATTENTION):
        raise Unsupported(f"its attention is {implementation!r}")
    if not all(each.__module__.startswith("transformers.") for each in _cache_updates()):
        raise Unsupported("transformers' cache has been given another `update`")
    ours = {each.module for each in patch.overrides if each.is_the_only_one()}
    for path, module in model.named_modules():
        name = path or "the model"
        if has_own_forward(module) and module not in ours:
            raise Unsupported(f"{name} runs code of its own")
        if any(foreign_hooks(module)):
            raise Unsupported(f"{name} has a hook")
        if module.training:
            raise Unsupported(f"{name} is in training mode")


def _check_weights(model: Any, program: Program) -> None:
    parts = {*model.get_decoder().modules(), model.get_output_embeddings()}
    in_fp32 = {op.linear.weight for op in program.ops if isinstance(op, Project) and op.in_fp32}
    biases = {each.bias for each in find_all(Linear, program.ops)}
    for path, module in model.named_modules():
        for weight in module.parameters(recurse=False) if module in parts else ():
            # The kernels widen these as they read them. Some models keep their norms in fp32.
            is_widened = weight in in_fp32 or (weight.dim() == 1 and weight not in biases)
            dtypes = KERNEL_DTYPES if is_widened else (program.dtype,)
            is_alike = weight.dtype in dtypes and weight.device == program.device
            if not is_kernel_weight(weight) or not is_alike:
                raise Unsupported(f"{path} has another kind of tensor, device or dtype")
