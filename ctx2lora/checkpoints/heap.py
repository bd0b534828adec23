"""Keeping the memory of a load near what it ends up holding."""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PAUSE_SECONDS = 0.05


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """glibc keeps the holes that temporaries leave between the weights, as much again as those.

    A thread, because transformers frees its share in a loop of its own.
    """
    trim, done = getattr(ctypes.CDLL(None), "malloc_trim", None), threading.Event()

    def keep_trimming() -> None:
        pause, is_last = _PAUSE_SECONDS, False
        while trim and not is_last:
            is_last, start = done.wait(pause), time.monotonic()
            trim(0)
            pause = max(_PAUSE_SECONDS, 10 * (time.monotonic() - start))

    (thread := threading.Thread(target=keep_trimming, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
