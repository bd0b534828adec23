"""The loaded adapters, by name. Safe to use from many threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ctx2lora.adapters.arena import Arena
from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.pool import LoraWeights, empty_table, packed_size, write_entries


@dataclass(eq=False)
class _Resident:
    entries: Tensor  # [sites, fields]
    extents: dict[int, range] = field(default_factory=dict)
    holders: int = 1  # its name, and each call that uses it


@dataclass(frozen=True)
class Pinned:
    """Adapters that stay where they are until the call ends."""

    table: Tensor  # [adapters, sites, fields], on the CPU
    factors: list[Tensor]  # one for each device
    homes: list[int]  # for each site, which of those holds its factors
    max_rank: int  # of all that the pool has held


class AdapterPool:
    """`devices[site]` is where the site's layer runs."""

    def __init__(
        self, devices: Sequence[torch.device], dtype: torch.dtype, budget_bytes: int | None
    ) -> None:
        self.dtype = dtype
        distinct = list(dict.fromkeys(devices))
        self._homes = [distinct.index(device) for device in devices]
        with torch.inference_mode(False):  # or only code in that mode could write to it
            self._arenas = [Arena(dtype, device, budget_bytes) for device in distinct]
        self._max_rank = 0
        self._residents: dict[str, _Resident] = {}
        self._lock = threading.Lock()

    @property
    def names(self) -> tuple[str, ...]:
        with self._lock:
            return tuple(self._residents)

    def put(self, name: str, sites: Sequence[LoraWeights | None]) -> None:
        """Add an adapter, or replace one once the new one is in place."""
        with self._lock, torch.inference_mode(False):
            resident = _Resident(empty_table(1, len(sites))[0])
            try:
                for home, arena in enumerate(self._arenas):
                    here = [site for site, w in enumerate(sites) if w and self._homes[site] == home]
                    weights = [sites[site] for site in here]
                    if weights:
                        arena.wait_for_device()
                        extent = resident.extents[home] = arena.allocate(packed_size(weights))
                        resident.entries[here] = write_entries(arena.factors, extent.start, weights)
                        arena.wait_for_device()
            except BaseException:
                self._release(resident)
                raise
            if name in self._residents:
                self._release(self._residents[name])
            self._residents[name] = resident
            self._max_rank = max([self._max_rank, *(w.rank for w in sites if w)])

    def delete(self, name: str) -> None:
        with self._lock:
            self._release(self._find(name))
            del self._residents[name]

    @contextmanager
    def pin(self, names: Sequence[str]) -> Iterator[Pinned]:
        with self._lock:
            residents = [self._find(name) for name in names]
            entries = [resident.entries[None] for resident in residents]
            table = torch.cat([empty_table(0, len(self._homes)), *entries])
            factors = [arena.factors for arena in self._arenas]
            pinned = Pinned(table, factors, self._homes, self._max_rank)
            for resident in residents:
                resident.holders += 1
        try:
            yield pinned
        finally:
            with self._lock:
                for resident in residents:
                    self._release(resident)

    def move(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Follow a model to where `convert` sends its tensors. The dtype stays."""
        with self._lock, torch.inference_mode(False):
            for arena in self._arenas:
                arena.factors = arena.factors.to(convert(arena.factors[:0]).device)

    def _find(self, name: str) -> _Resident:
        if name not in self._residents:
            known = [repr(known) for known in self._residents]
            listed = ", ".join(known[:8]) + (
                f" and {len(known) - 8} more" if len(known) > 8 else ""
            )
            raise Ctx2LoraError(f"no adapter is named {name!r}; loaded: {listed or 'none'}")
        return self._residents[name]

    def _release(self, resident: _Resident) -> None:
        resident.holders -= 1
        if resident.holders == 0:
            for home, extent in resident.extents.items():
                self._arenas[home].free(extent)
