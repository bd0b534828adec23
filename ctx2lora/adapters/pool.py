"""Adapters by name, paged in and out of a memory budget. Any thread may use the pool.

A name leads to a `Registration`, whose `Origin` can read the adapter. While the adapter is in
memory, the registration has a `Resident`: factors at their true rank in one flat tensor for each
device, found through a table of offset, rank and scale for each site. The allocator and the layout
are `LoraPool`'s; this adds names, eviction, several devices, and calls that run during a load.

A call takes a `Lease` on its adapters, which keeps them in place until it ends. Space is never
freed by hand. Whatever no name and no lease holds is free, so an interrupt cannot lose any.
"""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b
from itertools import chain, islice
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ctx2lora.adapters.mixture import Mixture, Name, mixed
from ctx2lora.adapters.residents import Fitted, Resident, stacked_table
from ctx2lora.adapters.saved_copy import SavedCopy
from ctx2lora.adapters.text_files import TextFiles
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora_kernels.lora import Arena, Block

TIMEOUT_SECONDS = 30.0  # how long a load waits while other calls' adapters fill the pool
# At most this many idle mixtures stay resident. Otherwise a client that keeps changing its weights
# would fill any pool.
IDLE_MIXTURES = 16


class UnknownAdapter(Ctx2LoraError):
    pass


class PoolBusy(Ctx2LoraError):
    """There would be room, if the calls that are running had ended."""

    def __init__(self, message: str, in_the_way: "Collection[Registration]" = ()) -> None:
        super().__init__(message)
        self.in_the_way = in_the_way  # the adapters whose calls must end


class Origin(Protocol):
    """Where an adapter is read from, at first and after an eviction."""

    def read(self) -> Fitted: ...

    def can_read_again(self) -> bool: ...

    def text_files(self) -> TextFiles: ...


@dataclass(eq=False)
class Registration:
    """One load under a name. It outlasts evictions, and a new load makes a new registration."""

    origin: Origin
    resident: Resident | None = None
    # This is random, because a counter would start again in a process that unpickles the model.
    load_id: int = field(default_factory=partial(secrets.randbits, 64))
    # These are known once the adapter has been read.
    sizes: dict[int, int] = field(default_factory=dict)  # in elements, by arena
    vocabulary: int | None = None


@dataclass(eq=False)
class _Mixed:
    """The origin of a mixture. The caller of `read` holds the pool's `_writing` lock."""

    mixture: Mixture
    parts: list[Registration]
    arenas: list[Arena]
    homes: list[int]

    def read(self) -> Fitted:
        factors, fitted = [arena.factors for arena in self.arenas], []
        for (name, _), part in zip(self.mixture, self.parts, strict=True):
            with prefixed(repr(name)):
                resident = part.resident
                fitted.append(
                    resident.read_back(factors, self.homes) if resident else part.origin.read()
                )
        return mixed(self.mixture, fitted, factors[0].dtype)

    def can_read_again(self) -> bool:
        return True

    def text_files(self) -> TextFiles:
        return next(filter(None, (part.origin.text_files() for part in self.parts)), {})


@dataclass(eq=False)
class Lease:
    """Keeps adapters where they are in the pool.

    The caller creates it before acquiring, and always releases it, so that an interrupt at any
    point leaves nothing pinned.
    """

    residents: list[Resident] = field(default_factory=list)


@dataclass(frozen=True)
class Pinned:
    """The leased adapters of a batch, and the tensors through which the kernels find them."""

    residents: Sequence[Resident]
    table: Tensor  # [adapters, sites, fields], on the CPU
    factors: list[Tensor]  # one for each device
    homes: list[int]  # for each site, which of those holds its factors
    max_rank: int  # the highest of any adapter that the pool has ever held
    ranks: Sequence[tuple[int, ...]]  # by slot and site, as in `Resident`


class AdapterPool:
    """Evicts the least recently used adapters. `devices[site]` is where a site's layer runs."""

    def __init__(
        self, devices: Sequence[torch.device], dtype: torch.dtype, budget_bytes: int | None
    ) -> None:
        self.dtype, self.budget_bytes = dtype, budget_bytes
        distinct = list(dict.fromkeys(devices)) or [torch.device("cpu")]
        self._homes = [distinct.index(device) for device in devices]
        with torch.inference_mode(False):  # or only code in that mode could write to it
            self._arenas = [Arena.empty(budget_bytes, dtype, device) for device in distinct]
        self._max_rank = self._releases = 0
        self.misses = 0  # how often a call had to wait for an adapter to be read
        # With this set, an adapter whose files are gone is evicted to a temporary file.
        self.may_spill = False
        self._registrations: dict[str, Registration] = {}
        self._mixtures = WeakValueDictionary[int, Registration]()  # by load_id
        self._recent: OrderedDict[Registration, None] = OrderedDict()  # resident, oldest first
        # Residents that are arriving or leaving. Each is listed before its state changes, so that
        # no interrupt can lose its space.
        self._in_transit: dict[Resident, Registration] = {}
        # `_state` guards the fields and is held briefly. `_writing` comes first, and is held by the
        # one thread that evicts, moves or writes. A call on resident adapters never needs it.
        self._state, self._writing = threading.RLock(), threading.Lock()
        self._released = threading.Condition(self._state)

    @property
    def names(self) -> tuple[str, ...]:
        with self._state:
            return tuple(self._registrations)

    @property
    def resident_names(self) -> tuple[str, ...]:
        with self._state:
            return tuple(name for name, each in self._registrations.items() if each.resident)

    def bytes_for(self, fitted: Fitted) -> int:
        return sum(Resident(fitted, self._homes, self._arenas).sizes.values()) * self.dtype.itemsize

    def register(self, name: str, registration: Registration) -> None:
        with self._state:
            if (old := self._registrations.get(name)) is not None:
                self.evict(old)
            self._registrations[name] = registration

    def put(
        self, name: str, registration: Registration, fitted: Fitted, *, wait: bool = True
    ) -> None:
        """Registers an adapter and makes it resident. If that fails, the name keeps its adapter.

        Without `wait`, the adapter is only registered if running calls hold the room that it needs.
        """

        def attempt() -> None:
            with self._writing:
                resident = self._admit(registration, fitted, (), self._registrations.get(name))
                with self._state:
                    self.register(name, registration)
                    registration.resident, self._recent[registration] = resident, None

        try:
            self._retrying(attempt, TIMEOUT_SECONDS if wait else 0)
        except PoolBusy:
            if wait:
                raise
            if not registration.origin.can_read_again():
                registration.origin = SavedCopy(fitted, registration.origin, self.dtype).spill()
            self.register(name, registration)

    def delete(self, name: str) -> None:
        with self._state:
            self.evict(self.find(name))
            del self._registrations[name]

    def evict(self, registration: Registration) -> None:
        """Evicts an adapter and its mixtures. Running calls finish with it."""
        with self._state:
            self._retire(registration)
            for each in list(self._mixtures.values()):
                if isinstance(each.origin, _Mixed) and registration in each.origin.parts:
                    self._retire(each)

    def get(self, name: str) -> Registration | None:
        return self._registrations.get(name)

    def find(self, name: Name) -> Registration:
        with self._state:
            if isinstance(name, Mixture):
                return self._mixture(name)
            if name in self._registrations:
                return self._registrations[name]
            listed = ", ".join(map(repr, islice(self._registrations, 8))) or "none"
            more = len(self._registrations) - 8
        others = f" and {more} more" if more > 0 else ""
        raise UnknownAdapter(f"no adapter is named {name!r}; there are: {listed}{others}")

    def check(self, mixture: Mixture) -> None:
        """Raises if the mixture cannot be made."""
        if (registration := self.find(mixture)).resident is None:
            with self._writing, torch.no_grad(), prefixed(f"cannot mix {mixture!r}"):
                registration.origin.read()

    def acquire(self, names: Sequence[Name], lease: Lease, timeout: float | None = None) -> None:
        """Leases all the adapters or none, and loads those that are not resident."""
        if not self.take(names, lease):
            attempt = partial(self._load_and_take, names, lease)
            self._retrying(attempt, TIMEOUT_SECONDS if timeout is None else timeout)

    def take(self, names: Sequence[Name], lease: Lease) -> bool:
        """Leases all the adapters if all are resident, and returns whether it did."""
        with self._state:
            registrations = [self.find(name) for name in names]
            residents = [each.resident for each in registrations if each.resident is not None]
            if len(residents) < len(names):
                return False
            lease.residents += residents
            for registration, resident in zip(registrations, residents, strict=True):
                self._recent.move_to_end(registration)
                resident.leases.add(lease)
            return True

    def share(self, held: Lease, lease: Lease) -> None:
        """Gives another lease the same adapters, even if their names now mean others."""
        with self._state:
            lease.residents += held.residents
            for resident in held.residents:
                resident.leases.add(lease)

    def release(self, lease: Lease) -> None:
        """Ends a lease. Releasing it again changes nothing."""
        with self._state:
            for resident in lease.residents:
                resident.leases.discard(lease)
            self._releases += 1
            self._released.notify_all()

    def view(self, residents: Sequence[Resident]) -> Pinned:
        """The tables of adapters that the caller has leased."""
        table = stacked_table(residents, self._homes)
        factors = [arena.factors for arena in self._arenas]
        for arena in self._arenas:
            arena.add_reader()
        ranks = [resident.ranks for resident in residents]
        return Pinned(residents, table, factors, self._homes, self._max_rank, ranks)

    def view_by_row(self, leases: Sequence[Lease]) -> tuple[Pinned, list[int]]:
        """For leases of one adapter or none: their view, and each lease's slot in it or -1."""
        slots: dict[Resident, int] = {}
        ids = [
            slots.setdefault(each.residents[0], len(slots)) if each.residents else -1
            for each in leases
        ]
        return self.view(list(slots)), ids

    @contextmanager
    def pin(self, names: Sequence[Name]) -> Iterator[Pinned]:
        lease = Lease()
        try:
            self.acquire(names, lease)
            yield self.view(lease.residents)
            self.release(lease)  # in the block, since an interrupt may strike here too
        except BaseException:
            self.release(lease)
            raise

    def move(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Follow a model to where `convert` sends its tensors. `empty_as` changes the dtype."""
        with self._writing, self._state, torch.inference_mode(False):
            for arena in self._arenas:
                arena.factors = arena.factors.to(convert(arena.factors[:0]).device)

    def empty_as(self, dtype: torch.dtype) -> list[str]:
        """Evicts every adapter and takes another dtype. Returns the names that were resident."""
        with self._writing, self._state, torch.inference_mode(False):
            if dtype == self.dtype:  # another thread came first
                return []
            names = list(self.resident_names)
            for each in list(self._recent):
                if each.resident and not each.origin.can_read_again():
                    each.origin = self._saved_copy(each.resident, each.origin)
                self._retire(each)
            for each in (*self._registrations.values(), *self._mixtures.values()):
                each.sizes = {}
                if isinstance(each.origin, SavedCopy):
                    each.origin.dtype = dtype
            self._arenas[:] = [
                Arena.empty(self.budget_bytes, dtype, a.factors.device) for a in self._arenas
            ]
            self.dtype = dtype
            return names

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the adapters, and neither the calls in progress nor the unused space."""
        with self._writing, self._state:
            registrations = {n: replace(r, resident=None) for n, r in self._registrations.items()}
            names = {registration: name for name, registration in self._registrations.items()}
            residents = {names[r]: r.resident for r in self._recent if r.resident and r in names}
            devices = [self._arenas[home].factors.device for home in self._homes]
            return {
                "arguments": (devices, self.dtype, self.budget_bytes),
                "registrations": registrations,
                "residents": {n: each.taken_out(self._arenas) for n, each in residents.items()},
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        AdapterPool.__init__(self, *state["arguments"])
        self._registrations = state["registrations"]
        for name, (resident, contents) in state["residents"].items():
            with torch.inference_mode(False):
                resident.put_back(self._arenas, contents)
            self._registrations[name].resident = resident
            self._recent[self._registrations[name]] = None
            self._max_rank = max(self._max_rank, resident.max_rank)

    def _retrying(self, attempt: Callable[[], None], seconds: float) -> None:
        """Repeats `attempt` after each release. The thread waits with no lock and no lease."""
        deadline = time.monotonic() + seconds
        while True:
            releases = self._releases
            try:
                return attempt()
            except PoolBusy:
                with self._state:
                    if (left := deadline - time.monotonic()) <= 0:
                        raise
                    if releases == self._releases:
                        self._released.wait(left)

    def _mixture(self, mixture: Mixture) -> Registration:
        """A mixture's load_id follows from its parts', so its cached prefixes outlast eviction."""
        parts = [self.find(name) for name, _ in mixture]
        identity = repr((mixture, [part.load_id for part in parts])).encode()
        load_id = int.from_bytes(blake2b(identity, digest_size=8).digest())
        origin = _Mixed(mixture, parts, self._arenas, self._homes)
        return self._mixtures.setdefault(load_id, Registration(origin, load_id=load_id))

    def _load_and_take(self, names: Sequence[Name], lease: Lease) -> None:
        with self._writing:
            while True:
                with self._state:
                    if self.take(names, lease):
                        return
                    wanted = {self.find(name): name for name in names}
                    missing = next(each for each in wanted if each.resident is None)
                others = f", one of the batch's {len(wanted)}" if len(wanted) > 1 else ""
                with prefixed(f"cannot load the adapter {wanted[missing]!r}{others}"):
                    with self._state:  # raises before the slow read if there is no room
                        self._drop_idle_mixtures(wanted)
                        self._victims(missing.sizes, wanted, None)
                    resident = self._admit(missing, missing.origin.read(), wanted, None)
                with self._state:
                    self.misses += 1
                    if self.find(wanted[missing]) is missing:  # unless it was replaced meanwhile
                        missing.resident, self._recent[missing] = resident, None

    def _drop_idle_mixtures(self, keep: Collection[Registration]) -> None:
        if len(self._mixtures) <= IDLE_MIXTURES:
            return
        mixtures = (r for r in self._recent if isinstance(r.origin, _Mixed) and r not in keep)
        idle = [each for each in mixtures if each.resident and not each.resident.leases]
        for each in idle[:-IDLE_MIXTURES]:
            self._retire(each)

    def _admit(
        self,
        arriving: Registration,
        fitted: Fitted,
        keep: Collection[Registration],
        replaced: Registration | None,
    ) -> Resident:
        """Writes an adapter into the pool. Those in `keep` are not evicted to make room."""
        with torch.inference_mode(False), torch.no_grad():
            resident = Resident(fitted, self._homes, self._arenas)
            arriving.sizes, arriving.vocabulary = resident.sizes, fitted.vocabulary
            resident.load_id, resident.text_files = arriving.load_id, arriving.origin.text_files()
            while unsaved := self._place(arriving, resident, keep, replaced):
                for registration, victim in unsaved.items():  # without `_state`, since it is slow
                    registration.origin = self._saved_copy(victim, registration.origin).spill()
            resident.write(fitted, self._homes, self._arenas)
        self._max_rank = max(self._max_rank, resident.max_rank)
        return resident

    def _saved_copy(self, resident: Resident, origin: Origin) -> SavedCopy:
        fitted = resident.read_back([arena.factors for arena in self._arenas], self._homes)
        return SavedCopy(fitted, origin, self.dtype)

    def _place(
        self,
        arriving: Registration,
        resident: Resident,
        keep: Collection[Registration],
        replaced: Registration | None,
    ) -> dict[Registration, Resident]:
        """Evicts adapters to make room, and places the resident's blocks.

        If some of the victims must be spilled first, it changes nothing and returns those.
        """
        with self._state:
            victims = self._victims(arriving.sizes, keep, replaced)
            unsaved = {
                each: each.resident
                for each in (victims if self.may_spill else ())
                if each.resident and each is not replaced and not each.origin.can_read_again()
            }
            if unsaved:
                return unsaved
            for victim in victims:
                self._retire(victim)
            self._reclaim()
            self._in_transit[resident] = arriving
            for home, block in resident.blocks.items():
                _place_or_explain(self._arenas[home], block)
            return {}

    def _victims(
        self, sizes: dict[int, int], keep: Collection[Registration], replaced: Registration | None
    ) -> list[Registration]:
        """The least recently used adapters whose eviction makes room. It raises if none would."""
        self._reclaim()
        victims: list[Registration] = []
        freed: dict[int, set[Block]] = {home: set() for home in sizes}

        def is_enough() -> bool:
            return all(self._arenas[home].has_room(sizes[home], freed[home]) for home in sizes)

        if is_enough():
            return victims
        # An adapter that is being replaced goes first, even if it could not be read again.
        first = [replaced] if replaced in self._recent and replaced else []
        staying, in_use = [], {}
        for each in chain(first, (each for each in self._recent if each is not replaced)):
            assert each.resident is not None
            may_go = each is replaced or self.may_spill or each.origin.can_read_again()
            if each in keep or not may_go:
                staying.append(each.resident)
            elif each.resident.leases:
                in_use[each] = each.resident
            else:
                victims.append(each)
                for home in sizes.keys() & each.resident.blocks.keys():
                    freed[home].add(each.resident.blocks[home])
                if is_enough():
                    return victims
        self._require_fit(sizes, staying)
        raise PoolBusy(
            f"running calls use too much of pool_bytes={self.budget_bytes:,}; "
            "try again, or raise it",
            _in_the_way(sizes, in_use),
        )

    def _require_fit(self, sizes: dict[int, int], staying: Sequence[Resident]) -> None:
        """Raises if waiting cannot help, because the adapter does not fit beside `staying`."""
        for home, size in sizes.items():
            held = sum(r.blocks[home].size for r in staying if home in r.blocks)
            if held + size > len(self._arenas[home].factors):
                itemsize, advice = self.dtype.itemsize, "; raise it"
                if held:
                    advice = (
                        f", of which {held * itemsize:,} hold the batch's other adapters and those "
                        "that cannot be evicted; use fewer, or raise pool_bytes"
                    )
                raise Ctx2LoraError(
                    f"its {size * itemsize:,} bytes do not fit pool_bytes={self.budget_bytes:,}"
                    + advice
                )

    def _retire(self, registration: Registration) -> None:
        """Takes the adapter out of the pool. `_reclaim` frees its blocks after its last lease."""
        if registration.resident is not None:
            self._in_transit[registration.resident] = registration
            del self._recent[registration]
            registration.resident = None

    def _reclaim(self) -> None:
        """Frees the blocks that no name and no call holds. The caller holds `_writing`."""
        for resident, registration in list(self._in_transit.items()):
            if registration.resident is not resident:
                if resident.leases:
                    continue
                for home, block in resident.blocks.items():
                    self._arenas[home].free(block)
            del self._in_transit[resident]


def _place_or_explain(arena: Arena, block: Block) -> None:
    try:
        arena.place(block)
    except torch.OutOfMemoryError as error:
        raise Ctx2LoraError(
            f"the pool cannot grow past {arena.factors.nbytes:,} bytes on {arena.factors.device}; "
            "set pool_bytes, so that adapters are evicted, or lower the engine's cache_tokens"
        ) from error


def _in_the_way(sizes: dict[int, int], in_use: dict[Registration, Resident]) -> set[Registration]:
    """The leased adapters at the lowest addresses. Once they are idle, the new one fits there."""
    return {
        registration
        for registration, resident in in_use.items()
        if any(block.start < sizes.get(home, 0) for home, block in resident.blocks.items())
    }
