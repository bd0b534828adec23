"""Running a batch once for each of its adapters, where a layer's rows cannot be followed.

Every pass takes the whole batch, because an input's size cannot show how to divide it among the
rows either. With one adapter for all, it does not matter how the model arranges them.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from ctx2lora.model.batch import AdaptedBatch
from ctx2lora.model.layout import RowsLost
from ctx2lora.model.patch.entry_points import Method
from ctx2lora.model.patch.registry import Patch
from ctx2lora.model.patch.whisper import drops_rows
from ctx2lora.model.rows.inputs import is_cache, with_changed_leaves
from ctx2lora.model.rows.outputs import BACKBONE, MODEL, GenerationMerge, Merge, with_backbone

logger = logging.getLogger("ctx2lora")
_LABELS = ("labels", "label", "start_positions")

_announced: WeakSet[Patch] = WeakSet()


class Passes:
    """The passes of one call. `cause` says why one will not do, and is logged once a model."""

    def __init__(self, model: Any, patch: Patch, batch: AdaptedBatch, cause: str) -> None:
        self._model, self._current, self._batch = model, patch.current, batch
        self._ids = torch.tensor(batch.ids, device="cpu")
        if patch not in _announced:
            _announced.add(patch)
            logger.warning("%s, so such a batch runs once for each of its adapters", cause)

    def forward(self, method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if any(name.endswith(_LABELS) and value is not None for name, value in kwargs.items()):
            # A loss covers all the rows, so the head has to see them together.
            model = with_backbone(self._model, partial(self._forward, BACKBONE))
            try:
                return method.on(model)(*args, **kwargs)
            except RowsLost as error:
                advice = "leave out the labels, and compute the loss from the logits"
                raise RowsLost(f"{error}; {advice}") from error
        return self._forward(MODEL, method.on(self._model), args, kwargs)

    def generate(
        self, args: Sequence[Any], kwargs: dict[str, Any], setting: Callable[[str], Any]
    ) -> Any:
        for name, value in kwargs.items():
            if is_cache(name, value) or (name == "streamer" and value is not None):
                raise RowsLost(
                    f"this batch runs once for each adapter, and the passes cannot share {name}; "
                    "leave it out, or use one adapter a call"
                )

        def run(slot: int, is_last: bool) -> Any:
            criteria = list(kwargs.get("stopping_criteria") or ())
            if not drops_rows(self._model):
                criteria.append(_EndsRows(self._ids != slot))
            options = {"stopping_criteria": StoppingCriteriaList(criteria), "disable_compile": True}
            return self._model.generate(*args, **kwargs | options)

        # Like `generate`, we pad with the first end token where there is no padding token.
        tokens = (setting("pad_token_id"), setting("eos_token_id"), 0)
        pad_token_id = int(torch.as_tensor(next(t for t in tokens if t is not None)).flatten()[0])
        return self._merged(run, MODEL, partial(GenerationMerge, pad_token_id=pad_token_id))

    def _forward(self, root: str, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def run(slot: int, is_last: bool) -> Any:
            # The last pass has the caller's cache, into which the others' rows are then written.
            if is_last:
                return model(*args, **kwargs)
            # A model may write into its other arguments too, as SentenceTransformer does.
            own_args, own_kwargs = with_changed_leaves(_cloned, "", (args, kwargs))
            return model(*own_args, **own_kwargs | copied_caches(kwargs))

        return self._merged(run, root, partial(Merge, axes=self._batch.layout.output_axes))

    def _merged(
        self, run: Callable[[int, bool], Any], root: str, merge: Callable[[Tensor], Merge]
    ) -> Any:
        slots, merged = list(dict.fromkeys(self._batch.ids)), None
        for slot in slots:
            with self._current.set(self._batch.regrouped([slot], 1)):
                output = run(slot, slot == slots[-1])
            if slot != slots[0]:
                output = merge(self._ids != slot)(output, merged, (root,))
            merged = output
        return merged


def copied_caches(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.deepcopy(value) for name, value in kwargs.items() if is_cache(name, value)}


def _cloned(_name: str, leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


class _EndsRows:
    """A stopping criterion, so that a pass lasts only as long as its own rows need."""

    def __init__(self, is_ended: Tensor) -> None:
        self._is_ended = is_ended

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        copies = len(input_ids) // len(self._is_ended)
        return self._is_ended.to(input_ids.device).repeat_interleave(copies)
