"""A cache for results that take long to make, and that many threads ask for at once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ctx2lora.errors import Ctx2LoraError

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


@dataclass
class _MemoEntry(Generic[Value]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Value | None = None
    refusal: str | None = None
    nbytes: int = 0


class Memo(Generic[Key, Value]):
    """Keeps the most recently used results, up to a count and a number of bytes.

    Only threads that want the same key wait for each other. A refusal is kept like a result, or
    every request for something broken would pay for it again.
    """

    def __init__(
        self, count: int, nbytes: int = 0, measure: Callable[[Value], int] = lambda _: 0
    ) -> None:
        self._count, self._nbytes, self._measure = count, nbytes, measure
        self._entries: OrderedDict[Key, _MemoEntry[Value]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key, make: Callable[[], Value]) -> Value:
        with self._lock:
            entry = self._entries.setdefault(key, _MemoEntry())
            self._entries.move_to_end(key)
        with entry.lock:
            if entry.value is None and entry.refusal is None:
                try:
                    entry.value = make()
                    entry.nbytes = self._measure(entry.value)
                except Ctx2LoraError as error:
                    if getattr(error.__cause__, "errno", None):  # such as a full disk
                        raise
                    entry.refusal = str(error)
                finally:
                    self._trim()
        if entry.value is None:
            raise Ctx2LoraError(entry.refusal)
        return entry.value

    def _trim(self) -> None:
        with self._lock:
            nbytes = sum(entry.nbytes for entry in self._entries.values())
            while len(self._entries) > self._count or nbytes > self._nbytes:
                nbytes -= self._entries.popitem(last=False)[1].nbytes
