"""Putting together the outputs of several passes over one batch, each of which owns some rows."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ctx2lora.model.layout import OutputKey, RowsLost
from ctx2lora.model.patch.overrides import shallow_copy

MODEL, BACKBONE = "output", "the backbone's output"
Names = tuple[str, ...]


def with_backbone(model: Any, call: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> Any:
    """A copy of the model that runs `call(backbone, args, kwargs)` in place of its backbone."""
    name = getattr(model, "base_model_prefix", "")
    if (backbone := model._modules.get(name)) is None:
        return model
    stand_in = shallow_copy(backbone, _forward_hooks={}, _forward_pre_hooks={})  # `call` runs them
    stand_in.forward = lambda *args, **kwargs: call(backbone, args, kwargs)
    return shallow_copy(model, _modules=model._modules | {name: stand_in})


def tensors_in(output: Any, names: Names) -> Iterator[tuple[Names, Tensor]]:
    """Each tensor, with the names of the fields that lead to it. A list's items share a name."""
    if isinstance(output, Tensor):
        yield names, output
    elif isinstance(output, list | tuple):
        for item in output:
            yield from tensors_in(item, names)
    else:
        for name, value in _named_fields(output).items():
            yield from tensors_in(value, (*names, str(name)))


def _named_fields(output: Any) -> Mapping[Any, Any]:
    """The fields of a model's output, of a cache or of a cache's layer."""
    if isinstance(output, Mapping):
        return output
    is_opaque = isinstance(output, nn.Module | PreTrainedConfig) or callable(output)
    return {} if is_opaque else getattr(output, "__dict__", {})


class Merge:
    """Takes the rows that `is_theirs` marks from another output. It may change our output."""

    def __init__(self, is_theirs: Tensor, axes: Mapping[OutputKey, int | None]) -> None:
        self._is_theirs, self._axes = is_theirs, axes

    def __call__(self, ours: Any, theirs: Any, names: Names) -> Any:
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            return self._tensor(ours, theirs, names)
        # If both passes have written into one object, only the last one's values are left.
        if type(ours) is not type(theirs) or (ours is theirs and any(tensors_in(ours, names))):
            raise self._lost(names)
        if isinstance(ours, list | tuple):
            if len(ours) != len(theirs):
                raise self._lost(names)
            items = [self(*pair, names) for pair in zip(ours, theirs, strict=True)]
            return type(ours)(*items) if hasattr(ours, "_fields") else type(ours)(items)
        if isinstance(ours, int | float | str) and ours != theirs:
            raise self._lost(names)
        other_fields = _named_fields(theirs)
        for name, value in list(_named_fields(ours).items()):
            merged = self(value, other_fields.get(name), (*names, str(name)))
            if merged is not value and isinstance(ours, MutableMapping):
                ours[name] = merged
            elif merged is not value:
                vars(ours)[name] = merged
        return ours

    def _tensor(self, ours: Tensor, theirs: Tensor, names: Names) -> Tensor:
        if ours.equal(theirs):
            return ours
        # What no probe has seen follows transformers' convention, which puts the rows first.
        axis, rows = self._axes.get((names, ours.dim()), 0), len(self._is_theirs)
        if axis is None or not ours.dim() or ours.shape != theirs.shape or ours.shape[axis] % rows:
            raise self._lost(names)
        chosen = self._is_theirs.to(ours.device).repeat_interleave(ours.shape[axis] // rows)
        return torch.where(chosen.view(-1, *[1] * (ours.dim() - axis - 1)), theirs, ours)

    def _lost(self, names: Names) -> RowsLost:
        return RowsLost(
            f"this batch runs once for each adapter, and {'.'.join(names)} cannot be divided "
            "among its rows; use one adapter a call"
        )


class GenerationMerge(Merge):
    """Merges the outputs of `generate`, whose passes end after different numbers of steps."""

    def __init__(self, is_theirs: Tensor, pad_token_id: int) -> None:
        super().__init__(is_theirs, {})
        self._pad_token_id = pad_token_id

    def __call__(self, ours: Any, theirs: Any, names: Names) -> Any:
        if hasattr(ours, "reorder_cache"):
            try:
                return super().__call__(ours, theirs, names)
            except RowsLost:  # no cache has the same length in every row
                return None
        if ours is None or theirs is None:
            return None
        if names[-1] == "segments":  # Whisper has a list of them for each row
            pairs = zip(ours, theirs, self._is_theirs.tolist(), strict=True)
            return [other if is_theirs else our for our, other, is_theirs in pairs]
        if isinstance(ours, tuple):  # an item for each step; rows that have ended ignore theirs
            ours, theirs = ours + theirs[len(ours) :], theirs + ours[len(theirs) :]
        if isinstance(ours, Tensor) and ours.dim() > 1 and len(names) <= 2:
            is_text = names[-1] in (MODEL, "sequences") and not ours.is_floating_point()
            value = self._pad_token_id if is_text else -1 if names[-1] == "beam_indices" else 0
            width = max(ours.shape[-1], theirs.shape[-1])
            ours, theirs = (F.pad(t, (0, width - t.shape[-1]), value=value) for t in (ours, theirs))
        return super().__call__(ours, theirs, names)
