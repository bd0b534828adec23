"""The adapters of the call in progress, as the patched layers see them.

A call groups its rows by adapter once, and keeps the result in thread-local state for the layers to
read. So threads do not interfere with each other, and a failed call leaves nothing behind.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ctx2lora.adapters.pool import Pinned
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.layout import TOKENS, UNKNOWN, RowLayout, RowsLost
from ctx2lora.model.sites import Site
from ctx2lora_kernels.core import Segments
from ctx2lora_kernels.lora import LoraArgs, Trainable, empty_table, is_in_backward_pass, sort_rows

Index = tuple[Any, ...]
TrainableAt = Callable[[int], Trainable | None]  # for a site's index
MOVE = "move the MultiLoraModel, not the model inside it"

_latest = threading.local()
_training: "WeakSet[CurrentBatch]" = WeakSet()


@torch.compiler.assume_constant_result
def _rank_when_compiled() -> int:
    """The rank is only a hint, so it is read once, while tracing, and gets no guard."""
    return int(_latest.max_rank)


class Batch(ABC):
    """What the layers need to know about one call of the model."""

    def __init__(self) -> None:
        # Outputs that a sibling has computed ahead, as q_proj does for k_proj. For each site it
        # holds the input, the input's version and the output.
        self.ahead: dict[int, tuple[Tensor, int, Tensor]] = {}
        self.computes_ahead = True
        self.is_training = False  # whether its adapters need gradients
        self.vocabulary = 0  # the largest size among the adapters that change the vocabulary
        # Whether an adapter changes a router that is not patched. Such a call cannot be compiled.
        self.adapts_router = False
        # The engine sets these, since its input may be part of a prompt, or include the answer.
        self.prompt_lengths: list[int] | None = None

    @abstractmethod
    def lora_for(self, sites: Sequence[Site], x: Tensor) -> LoraArgs | None:
        """The op's arguments for consecutive sites on `x`, or None if no adapter touches them."""

    def trainable_for(self, sites: Sequence[Site]) -> list[Trainable | None]:
        """What the gradients of these sites' adapters flow to."""
        return [None] * len(sites)

    @abstractmethod
    def has_extras(self, path: str) -> bool:
        """Whether an adapter has *extras* for the module: tensors that its forward hook applies."""

    @abstractmethod
    def extras_for(self, site: Site, x: Tensor) -> list[tuple[Index, dict[str, Tensor]]]:
        """For each adapter with extras for the module, the index of its rows in `x`, and those."""

    def shared_by(self, site: Site, x: Tensor) -> int:
        """The number of rows, if `x` is a single row that stands for all of them. Otherwise 0."""
        return 0

    def for_recomputation(self) -> "Batch":
        """A batch that will answer in the backward pass as this one does now."""
        return self


class AdaptedBatch(Batch):
    """`ids[row]` indexes the pinned adapters, or is -1. `generate` makes `copies` of each row.

    Eager layers look at what the batch holds, and skip what they can. Compiled layers must not, or
    every new mix of adapters would recompile them: they get tables whose shapes depend on the
    number of rows alone.
    """

    def __init__(
        self,
        pinned: Pinned,
        ids: list[int],
        copies: int,
        may_compile: bool,
        layout: RowLayout = UNKNOWN,
        trainable_at: TrainableAt | None = None,
    ) -> None:
        super().__init__()
        self.layout = layout
        self.is_mixed = len(set(ids)) > 1
        self.vocabulary = max((each.vocabulary or 0 for each in pinned.residents), default=0)
        self._rows, self._copies = len(ids), copies  # in a tuple, dynamo would freeze them
        self._tokens = -1  # the number in the last input that had its rows on the first axis
        self.pinned = pinned
        self.ids, self._trainable_at = ids, trainable_at
        self.is_training = trainable_at is not None
        self.computes_ahead = not self.is_training  # with gradients, siblings share no call
        self._ranks = _highest_ranks(pinned)
        self.paths_with_extras = {path for each in pinned.residents for path in each.extras}
        self._extras: dict[tuple[str, int], list[tuple[Index, dict[str, Tensor]]]] = {}
        if len(pinned.table):
            # With one adapter for all, the batch is one row, whatever the model does to its axes.
            self._eager_args = _args_by_device(
                pinned, pinned.table, ids if self.is_mixed else ids[:1]
            )
        self._compiled_args = None
        if may_compile:
            _latest.max_rank = pinned.max_rank
            spare_slots = empty_table(len(ids) - len(pinned.table), len(pinned.homes))
            self._compiled_args = _args_by_device(
                pinned, torch.cat([pinned.table, spare_slots]), ids
            )

    def lora_for(self, sites: Sequence[Site], x: Tensor) -> LoraArgs | None:
        first = sites[0].index
        if torch.compiler.is_compiling() and self._compiled_args and self._follow_rows(sites[0], x):
            args, rank = self._compiled_args, _rank_when_compiled()
        else:
            has_rows = not self.is_mixed or self._follow_rows(sites[0], x)
            rank = max(self._ranks[first : first + len(sites)])
            if rank == 0:
                return None
            if not has_rows:
                raise self._lost_rows(sites[0], x)
            args = self._eager_args
        factors, table, _, rows, _ = args[self.pinned.homes[first]]
        if factors.device != x.device:
            raise Ctx2LoraError(
                f"{sites[0].path} runs on {x.device}, but its adapters are on {factors.device}; "
                + MOVE
            )
        return LoraArgs(factors, table, first, rows, rank)

    def trainable_for(self, sites: Sequence[Site]) -> list[Trainable | None]:
        at = self._trainable_at
        return [None if at is None else at(site.index) for site in sites]

    def regrouped(self, ids: list[int], copies: int) -> "AdaptedBatch":
        """A batch of other rows, on the same pinned adapters."""
        return AdaptedBatch(self.pinned, ids, copies, False, self.layout, self._trainable_at)

    def adapts(self, slot: int, sites: list[int]) -> bool:
        return any(self.pinned.ranks[slot][site] for site in sites)

    def has_extras(self, path: str) -> bool:
        return path in self.paths_with_extras

    def extras_for(self, site: Site, x: Tensor) -> list[tuple[Index, dict[str, Tensor]]]:
        if self.is_mixed and not self._follow_rows(site, x):
            raise self._lost_rows(site, x)
        key = site.path, len(x) if self.is_mixed else 0
        if key not in self._extras:
            ids = torch.tensor(self.ids, device="cpu").repeat_interleave(key[1] // len(self.ids))
            self._extras[key] = [
                (
                    ((ids == slot).nonzero()[:, 0].to(site.device),) if self.is_mixed else (),
                    resident.extra(site.path, self.pinned.factors),
                )
                for slot, resident in enumerate(self.pinned.residents)
                if site.path in resident.extras and slot in self.ids
            ]
        return self._extras[key]

    def shared_by(self, site: Site, x: Tensor) -> int:
        is_shared = self.is_mixed and self._copies == 1 and x.dim() > 1 and len(x) == 1
        return self._rows if is_shared and site.path in self.layout.shares else 0

    def has_rows(self, count: int) -> bool:
        return count == self._rows or count == self._rows * self._copies

    def _lost_rows(self, site: Site, x: Tensor) -> RowsLost:
        return RowsLost(
            f"{site.path} got an input of shape {list(x.shape)}, which is not known to hold "
            f"the batch's {self._rows} rows in order"
        )

    def _follow_rows(self, site: Site, x: Tensor) -> bool:
        """Whether the probe found the rows in this layer's input, and `x` is arranged alike."""
        if x.dim() < 2:
            return False
        size = x.shape[0]
        for share in self.layout.shares.get(site.path, ()):
            if share == TOKENS:
                if x.dim() == 2 and size == self._tokens:
                    return True
            elif size == share * self._rows or size == share * self._rows * self._copies:
                if share == 1 and x.dim() > 2:
                    self._tokens = x.shape[:-1].numel()
                return True
        return False


def _highest_ranks(pinned: Pinned) -> Sequence[int]:
    """For each site. A batch's adapters mostly have the same ranks, which makes this quick."""
    distinct = set(pinned.ranks) or {(0,) * len(pinned.homes)}
    return distinct.pop() if len(distinct) == 1 else list(map(max, *distinct))


def _args_by_device(pinned: Pinned, table: Tensor, ids: list[int]) -> list[LoraArgs]:
    """The batch's adapters on each of the pool's devices. `lora_for` fills in site and rank."""
    rows, args = _sorted_rows(tuple(ids), len(table)), []
    for factors in pinned.factors:
        parts: Any = table, *rows
        if not factors.is_cpu:
            parts = [each.to(factors.device, non_blocking=True) for each in parts]
        args.append(LoraArgs(factors, parts[0], 0, Segments(*parts[1:]), 0))
    return args


@lru_cache(64)
def _sorted_rows(ids: tuple[int, ...], num_slots: int) -> Segments:
    """Slots are numbered as they first appear, so batches of other adapters often share this."""
    with torch.inference_mode(False):  # so that calls in any mode can use it
        return sort_rows(torch.tensor(ids, device="cpu"), num_slots, torch.device("cpu"))


class Relay(Batch):
    """Hands each layer on to another batch, for a model whose layers see different rows."""

    def __init__(self, whole: AdaptedBatch) -> None:
        super().__init__()
        self.whole, self.vocabulary = whole, whole.vocabulary
        self.is_training, self.computes_ahead = whole.is_training, whole.computes_ahead

    @abstractmethod
    def batch_for(self, path: str, x: Tensor | None) -> Batch: ...

    def lora_for(self, sites: Sequence[Site], x: Tensor) -> LoraArgs | None:
        return self.batch_for(sites[0].path, x).lora_for(sites, x)

    def trainable_for(self, sites: Sequence[Site]) -> list[Trainable | None]:
        return self.whole.trainable_for(sites)

    def has_extras(self, path: str) -> bool:
        return self.batch_for(path, None).has_extras(path)

    def extras_for(self, site: Site, x: Tensor) -> list[tuple[Index, dict[str, Tensor]]]:
        return self.batch_for(site.path, x).extras_for(site, x)

    def shared_by(self, site: Site, x: Tensor) -> int:
        return self.batch_for(site.path, x).shared_by(site, x)


class CurrentBatch(threading.local):
    """Each thread's batch on one model."""

    def __init__(self) -> None:
        # Not a class attribute: torch 2.11's compiler would read that in place of the thread's own.
        self.batch: Batch | None = None

    @contextmanager
    def set(self, batch: Batch | None) -> Iterator[None]:
        outer, self.batch = self.batch, batch
        try:
            yield
        finally:
            self.batch = outer

    def expects_backward(self, is_expected: bool) -> None:
        """Says for all threads whether the model's calls may train adapters."""
        (_training.add if is_expected else _training.discard)(self)

    def refuse_lost_recomputation(self) -> None:
        """Each layer that adapters can change calls this.

        Without its call's batch, a layer that is computed again would give wrong gradients.
        """
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        is_untrained = self.batch is None or not self.batch.is_training
        if is_untrained and self in _training and is_in_backward_pass():
            raise Ctx2LoraError(
                "a layer runs again in the backward pass, where its adapters are not known; for "
                "checkpointing, use the model's gradient_checkpointing_enable()"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return CurrentBatch, ()  # a copy of a patched model is in no call
