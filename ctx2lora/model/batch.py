"""The adapters of the call in progress, as the layers see them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ctx2lora.adapters.pool import Pinned
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.sites import Site
from ctx2lora_kernels.rows import LoraArgs, group_rows


class Batch:
    """A call with no adapter."""

    def __init__(self) -> None:
        # Outputs that a sibling projection computed ahead, with their input, by site.
        self.ahead: dict[int, tuple[Tensor, Tensor]] = {}

    def lora_for(self, sites: Sequence[Site], x: Tensor) -> LoraArgs | None:
        """The op's arguments for consecutive sites on `x`, or None if no adapter touches them."""
        return None


class AdaptedBatch(Batch):
    """`ids[row]` indexes the pinned adapters, or is -1. `generate` repeats each row `copies` times."""

    def __init__(
        self, pinned: Pinned, homes: Sequence[torch.device], ids: list[int], copies: int
    ) -> None:
        super().__init__()
        self._is_mixed = len(set(ids)) > 1
        self._row_counts = (len(ids), len(ids) * copies)
        self._tokens = -1  # in the last input that had its rows on the first axis
        self._ranks: list[int] = pinned.table[:, :, 0].amax(dim=0).tolist()
        # With one adapter for all, the batch is a single row, whatever the model does to its axes.
        row_ids = torch.tensor(ids if self._is_mixed else ids[:1], device="cpu")
        by_home = {}
        for home, factors in pinned.factors.items():
            rows = group_rows(row_ids, len(pinned.table), factors.device)
            by_home[home] = (factors, pinned.table.to(factors.device), rows)
        self._tables = [by_home[home] for home in homes]

    def lora_for(self, sites: Sequence[Site], x: Tensor) -> LoraArgs | None:
        first = sites[0].index
        rank = max(self._ranks[first : first + len(sites)])
        has_rows = not self._is_mixed or self._follow_rows(sites[0], x)
        if rank == 0:
            return None
        if not has_rows:
            raise Ctx2LoraError(
                f"{sites[0].path} got an input of shape {list(x.shape)}, which does not hold the "
                f"batch's {self._row_counts[0]} rows in order; call it with one adapter at a time"
            )
        factors, table, rows = self._tables[first]
        if factors.device != x.device:
            raise Ctx2LoraError(
                f"{sites[0].path} runs on {x.device}, but its adapters are on {factors.device}; "
                "move the MultiLoraModel, not the model inside it"
            )
        return LoraArgs(factors, table, first, rows._ids, rows._order, rows._starts, rank)

    def _follow_rows(self, site: Site, x: Tensor) -> bool:
        """Whether `x` splits evenly into the batch's rows. Being divisible is not evidence enough."""
        if not site.sees_rows_in_order:
            return False
        if x.shape[0] not in self._row_counts:
            return x.dim() == 2 and x.shape[0] == self._tokens
        if x.dim() > 2:
            self._tokens = x.shape[:-1].numel()
        return x.dim() > 1


class AxisProbe(Batch):
    """A call on ROWS x LENGTH tokens that finds the layers whose first axis is not the rows."""

    ROWS, LENGTH = 2, 3

    def lora_for(self, sites: Sequence[Site], x: Tensor) -> None:
        if x.shape[0] not in (self.ROWS, self.ROWS * self.LENGTH):
            for site in sites:
                site.sees_rows_in_order = False


class CurrentBatch(threading.local):
    """Each thread's batch on one model."""

    batch: Batch | None = None

    @contextmanager
    def set(self, batch: Batch) -> Iterator[None]:
        outer, self.batch = self.batch, batch
        try:
            yield
        finally:
            self.batch = outer

    def __reduce__(self) -> tuple[Any, ...]:
        return CurrentBatch, ()  # a copy of a patched model is in no call
