"""The base tensors that an adapter replaces: saved modules, biases, and trainable tokens."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.keys import TOKENS, Parts
from ctx2lora.adapters.residents import check_finite
from ctx2lora.checkpoints.modules import label_head
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.bind.base_tensors import READABLE, direct_reader, is_plain, is_same
from ctx2lora.model.bind.vocabulary import AdapterVocabulary
from ctx2lora.model.patch.extras import TOKEN_IDS, TOKEN_ROWS
from ctx2lora.model.sites import direct_tensors


class Replacements:
    """Collects the saved tensors that differ from the model's, by module path and name."""

    def __init__(
        self, config: LoraConfig, modules: Mapping[str, nn.Module], vocabulary: AdapterVocabulary
    ) -> None:
        self._config, self._modules, self._vocabulary = config, modules, vocabulary
        self._saved: dict[str, dict[str, Tensor | None]] = defaultdict(dict)  # None if unchanged
        self._through_ties: dict[str, Parts] = defaultdict(dict)
        self.same_as_base: set[str] = set()  # the model's tensors that equal the saved ones

    def add(self, written: str, path: str, part: str, tensor: Tensor) -> None:
        module = self._modules[path]
        if part == TOKENS:
            self._add_tokens(written, path, tensor)
            return
        name = part.rpartition("base_layer.")[2]
        if (base := direct_tensors(module).get(name)) is None:
            raise Ctx2LoraError(f"a {type(module).__name__} has no {part}")
        self._saved[path][name] = None
        if is_same(tensor, base):
            self.same_as_base.add(f"{path}.{name}")
            return
        if type(base) not in READABLE or base.itemsize == 1 != tensor.itemsize:
            raise Ctx2LoraError(f"{part} cannot replace a quantised tensor; load this layer whole")
        shape = self._vocabulary.resized_shape(path, base.shape)
        if path == self._label_head and tensor.numel():
            shape = (*tensor.shape[:1], *base.shape[1:])
        if tensor.shape != shape or tensor.dim() != base.dim():
            raise Ctx2LoraError(
                f"{part} is {list(tensor.shape)}, but the model's is {list(base.shape)}; load the "
                "model that the adapter was trained on"
            )
        check_finite(part, tensor, base.dtype)
        self._saved[path][name] = tensor
        # PEFT copies a module in `modules_to_save`. It loads any other tensor in place, which
        # changes the modules tied to it too.
        if not self._config.saves(written):
            for other, other_name in self._holders[id(base)]:
                self._through_ties[other][other_name] = tensor

    def finish(self) -> dict[str, Parts]:
        replaced = {}
        for path in {*self._saved, *self._through_ties}:
            merged = self._through_ties[path] | self._saved[path]
            parts = {name: tensor for name, tensor in merged.items() if tensor is not None}
            if parts := {n: t for n, t in parts.items() if not self._is_alias(path, n)}:
                replaced[path] = parts
        self._vocabulary.complete(replaced)
        if self._label_head in replaced:
            head = direct_tensors(self._modules[self._label_head]) | replaced[self._label_head]
            if "bias" in head and len(head["bias"]) != len(head["weight"]):
                raise Ctx2LoraError(
                    f"{self._label_head}: its weight has {len(head['weight'])} labels, and its "
                    f"bias {len(head['bias'])}"
                )
        for path, parts in replaced.items():
            for name in parts:
                stored = "weight" if name in (TOKEN_IDS, TOKEN_ROWS) else name
                if reader := direct_reader(self._modules, path, stored):
                    raise Ctx2LoraError(
                        f"{path}: {reader} reads its {stored} directly, so it cannot differ by "
                        "row; merge this adapter into the model"
                    )
        return replaced

    def _add_tokens(self, written: str, path: str, rows: Tensor) -> None:
        module: Any = self._modules[path]
        if not isinstance(module, nn.Embedding | nn.Linear):
            raise Ctx2LoraError(f"a {type(module).__name__} has no tokens to train")
        if (indices := self._config.token_indices(written)) is None:
            raise Ctx2LoraError("it has trainable tokens, but trainable_token_indices lists none")
        count, width = self._vocabulary.resized_shape(path, module.weight.shape)
        if rows.shape != (len(indices), width):
            raise Ctx2LoraError(f"{TOKENS} is {list(rows.shape)}, not {[len(indices), width]}")
        if not all(0 <= index < count for index in indices) or len(set(indices)) < len(indices):
            raise Ctx2LoraError(f"trainable_token_indices must be distinct and below {count}")
        check_finite(TOKENS, rows, module.weight.dtype)
        parts = {TOKEN_IDS: torch.tensor(indices, device="cpu"), TOKEN_ROWS: rows}
        self._saved[path] |= parts
        if isinstance(module, nn.Embedding):
            for other, _ in self._holders[id(module.weight)]:
                self._through_ties[other] |= parts

    def _is_alias(self, path: str, name: str) -> bool:
        """Whether a child holds the same tensor, as BERT's head and its decoder share a bias."""
        base = direct_tensors(self._modules[path]).get(name)
        return base is not None and any(
            p.startswith(f"{path}.") for p, _ in self._holders[id(base)]
        )

    @cached_property
    def _label_head(self) -> str | None:
        return label_head(self._modules[""])

    @cached_property
    def _holders(self) -> dict[int, list[tuple[str, str]]]:
        holders = defaultdict(list)
        for path, module in self._modules.items():
            for name, tensor in direct_tensors(module).items():
                holders[id(tensor)].append((path, name))
        return holders


def check_replaceable(module: nn.Module, parts: Parts, has_weights: bool) -> None:
    """Whether the module can run again on some rows, with these tensors in place of its own."""
    tensors = direct_tensors(module)
    if tensors.keys().isdisjoint(parts):
        return
    if any(direct_tensors(child) for child in module.modules() if child is not module):
        raise Ctx2LoraError(
            f"replacing the {min(parts)} of a module that has layers of its own is not supported; "
            "merge this adapter into the model"
        )
    kept = (tensor for name, tensor in tensors.items() if name not in parts)
    if has_weights and any(t.is_floating_point() and not is_plain(t) for t in kept):
        raise Ctx2LoraError("part of a module cannot be replaced while the rest is offloaded")
