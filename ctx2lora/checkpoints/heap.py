"""Keeping the peak memory of a load close to the size of the loaded model."""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PAUSE_SECONDS = 0.05


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Calls glibc's `malloc_trim` again and again while the block runs.

    Otherwise glibc keeps the holes that temporaries leave between the weights, which can double the
    memory. It takes a thread, because many of the temporaries are freed in a loop of transformers'.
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
