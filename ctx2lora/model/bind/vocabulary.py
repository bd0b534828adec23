"""Adapters whose embedding and head have more tokens than the model's, or fewer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx2lora.adapters.keys import EMBEDDING_A, B, Parts
from ctx2lora.checkpoints.modules import token_count, token_tables
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.model.bind.base_tensors import is_plain, is_same
from ctx2lora.model.patch.extras import NEW_ROWS, SIZE, TOKEN_IDS, is_lookup
from ctx2lora.model.sites import direct_tensors

# These tell a resized vocabulary from another model's. Fine-tuning leaves a table's rows close to
# what they were. An adapter with only factors gives no such evidence, so it may lack only a few
# tokens.
_LEAST_LIKENESS, _ROWS_COMPARED = 0.1, 4096
_MOST_LACKING, _MOST_LACKING_SHARE = 256, 1 / 8


class AdapterVocabulary:
    """`size` is the adapter's number of tokens, and `tables` the modules that have that many.

    If the adapter has as many tokens as the model, `size` is None and `tables` is empty.
    """

    def __init__(
        self, model: Any, parts: Mapping[str, Parts], trained_tokens: int, has_weights: bool
    ) -> None:
        """`parts` are by the model's paths. `trained_tokens` is one past the highest trained."""
        tables = token_tables(model)
        self._model, self._has_weights = model, has_weights
        self._base = min((token_count(table) for table in tables.values()), default=0)
        sizes = (
            size
            for path, table in tables.items()
            for size in _sizes_in(parts.get(path, {}))
            if size != token_count(table)
        )
        self.size = next(sizes, trained_tokens if trained_tokens > self._base > 0 else None)
        self.tables = {} if self.size is None else tables

    def resized_shape(self, path: str, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape that the adapter's version of one of the module's tensors must have."""
        if self.size is None or path not in self.tables:
            return tuple(shape)
        return self.size, *shape[1:]

    def complete(self, replaced: dict[str, Parts]) -> None:
        """Gives every table its tensors in the adapter's size."""
        if self.size is None:
            return
        buffers = direct_tensors(self._model).values()  # such as BART's bias of the logits
        if any(each.shape[-1:] == (self._base,) for each in buffers):
            raise self._needs_resizing(f"a {type(self._model).__name__} has one vocabulary for all")
        has_evidence = False
        for path, table in self.tables.items():
            with prefixed(path):
                parts = replaced.setdefault(path, {})
                has_evidence |= self._complete(table, parts, self.size)
        lacking = self._base - self.size
        if not has_evidence and lacking > min(_MOST_LACKING, _MOST_LACKING_SHARE * self._base):
            raise self._needs_resizing("it was probably trained on another model")

    def compact(self, path: str, tensors: Parts) -> Parts:
        """Keeps only the new tokens' rows if the others equal the model's, as is usual."""
        if self.size is None or (table := self.tables.get(path)) is None:
            return tensors
        tensors = tensors | {SIZE: torch.empty(self.size, 0)}
        shared = min(self.size, self._base)
        if "bias" not in tensors and is_same(tensors["weight"][:shared], table.weight[:shared]):
            tensors[NEW_ROWS] = tensors.pop("weight")[shared:]
        return tensors

    def _complete(self, table: Any, parts: Parts, size: int) -> bool:
        """Pads or cuts the tensors that the adapter lacks. Returns whether it has the weight."""
        if not (is_lookup(table) or type(table) is nn.Linear) or token_count(table) != self._base:
            raise self._needs_resizing(f"this {type(table).__name__} cannot differ in size by row")
        if has_weight := "weight" in parts:
            self._check_likeness(parts["weight"], table.weight)
        trained = parts[TOKEN_IDS].tolist() if TOKEN_IDS in parts else []
        for name, base in direct_tensors(table).items():
            if name in ("weight", "bias") and name not in parts:
                new = sum(token >= self._base for token in trained) if name == "weight" else 0
                if self._base + new < size or (self._has_weights and not is_plain(base)):
                    raise self._needs_resizing(f"the adapter has no {name} for them here")
                parts[name] = F.pad(base, (0, 0) * (base.dim() - 1) + (0, size - self._base))
        return has_weight

    def _check_likeness(self, saved: Tensor, base: Tensor) -> None:
        if base.is_meta:
            return
        shared = min(len(saved), len(base))
        rows = slice(0, shared, -(-shared // _ROWS_COMPARED))
        ours, theirs = (each[rows].float().cpu() for each in (base, saved))
        likeness = F.cosine_similarity(ours - ours.mean(0), theirs - theirs.mean(0)).mean()
        if not likeness > _LEAST_LIKENESS:
            raise self._needs_resizing("its rows are unlike the model's, so it may be another's")

    def _needs_resizing(self, cause: str) -> Ctx2LoraError:
        return Ctx2LoraError(
            f"the adapter has {self.size} tokens and the model {self._base}, and {cause}; "
            f"if this is the right model, call its resize_token_embeddings({self.size})"
        )


def _sizes_in(parts: Parts) -> list[int]:
    axes = {"weight": 0, B: 0, EMBEDDING_A: 1}
    named = ((part.rpartition("base_layer.")[2], tensor) for part, tensor in parts.items())
    return [t.shape[axes[name]] for name, t in named if name in axes and t.dim() == 2 and t.numel()]
