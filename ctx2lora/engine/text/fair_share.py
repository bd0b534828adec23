"""Sharing slow or memory-hungry work among adapters, so that a busy one cannot take it all."""

import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakValueDictionary


class FairSemaphore:
    """At most `total` threads hold it at once, and at most `each` of them for one owner."""

    def __init__(self, total: int, each: int) -> None:
        self._all, self._each, self._lock = threading.Semaphore(total), each, threading.Lock()
        self._by_owner = WeakValueDictionary[Hashable, threading.Semaphore]()

    @contextmanager
    def acquire(self, owner: Hashable) -> Iterator[None]:
        with self._lock:
            owner_semaphore = self._by_owner.setdefault(owner, threading.Semaphore(self._each))
        # An owner's backlog waits for its own semaphore, and so is never ahead of another owner.
        with owner_semaphore, self._all:
            yield


def adapters_in(name: str | Mapping[str, float] | Iterable[tuple[str, float]]) -> tuple[str, ...]:
    """The adapters in a name or mixture. As an owner, all mixtures of them count as one."""
    return (name,) if isinstance(name, str) else tuple(sorted(dict(name)))
