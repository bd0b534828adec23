"""The adapters of a `using` block, which is this thread's batch between the model's calls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.adapters.mixture import Name
from ctx2lora.adapters.pool import Pinned
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import AdaptedBatch, Batch
from ctx2lora.model.patch.entry_points import Method, Receiver

Run = Callable[[Method, Sequence[Any], dict[str, Any]], Any]


class Held(NamedTuple):
    """Adapters that stay in the pool, with each row's name and its slot among them, or -1."""

    pinned: Pinned
    names: list[Name | None]
    ids: list[int]


class UsingBlock(Receiver):
    """`held` has a row for each name if the block `is_by_row`, and otherwise one row for all.

    A call of an entry point goes to `run`, which treats it as a call of the wrapper. Layers that
    are reached in another way ask this batch. Nobody has seen their rows, so only one name will do.
    """

    def __init__(self, held: Held, is_by_row: bool, run: Run) -> None:
        super().__init__(AdaptedBatch(held.pinned, [max(held.ids, default=-1)], 1, False))
        self._held, self._is_by_row, self._run = held, is_by_row, run

    def for_rows(self, rows: int | None) -> Held:
        """The adapters of a call. `rows` is None if its arguments do not show their number."""
        pinned, names, ids = self._held
        if not self._is_by_row:
            count = 1 if rows is None else rows
            return Held(pinned, names * count, ids * count)
        if rows not in (None, len(ids)):
            raise Ctx2LoraError(
                f"`using` was given {len(ids)} names, but the model was called with {rows} rows; "
                "give one name for all, or one for each row of every call, in the model's order. "
                "A pipeline may split its inputs into batches, sort them, or repeat them"
            )
        return self._held

    @torch.compiler.disable
    def receive(self, method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._run(method, args, kwargs)

    def batch_for(self, path: str, x: Tensor | None) -> Batch:
        if self._is_by_row and x is not None and self.whole.pinned.residents:
            raise Ctx2LoraError(
                f"{path} was not called through the model's forward, so the rows of its input are "
                "not known; give `using` one name, or call the model"
            )
        return self.whole
