"""Compiling Triton kernels side by side, before they are needed.

A model has hundreds of variants, and each takes a second or more. Threads would queue for the GIL.
So the launches are first made dry, to collect the compilations, and forked processes then put the
results into Triton's cache on disk. Those processes never touch the card.
"""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import psutil
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import KernelInterface

BYTES_FOR_A_COMPILER = 1 << 29

_pending: dict[str, Callable[[], object]] = {}  # by Triton's key. A forked process inherits them
_seen: set[str] = set()


def count_compilers() -> int:
    affordable = int(psutil.virtual_memory().available) // BYTES_FOR_A_COMPILER
    return max(min(len(os.sched_getaffinity(0)), affordable), 1)


def count_pending() -> int:
    return len(_pending)


@contextmanager
def dry_launches() -> Iterator[None]:
    """Launches no Triton kernel, and collects the compilations that the launches would need."""

    def dry_launcher(kernel: Any, grid: object) -> Callable[..., object]:
        return partial(kernel.run, grid=grid, warmup=True)

    with patch.object(KernelInterface, "__getitem__", dry_launcher), _Collector(None), _Zeroing():
        yield


def compile_pending() -> None:
    """A compilation that fails here does so again at its launch, where it can be blamed."""
    if not _pending:
        return
    patience = signal.alarm(0)  # each compilation gets its own
    count, forked = min(count_compilers(), len(_pending)), multiprocessing.get_context("fork")
    # Collecting an old graph would call the driver, which a forked process may not.
    with suppress(BrokenExecutor), ProcessPoolExecutor(count, forked, gc.disable) as pool:
        list(pool.map(partial(_compile, patience), _pending))
    _pending.clear()
    signal.alarm(patience)


def _compile(seconds: int, key: str) -> None:
    signal.alarm(seconds)
    with suppress(Exception):
        _pending[key]()
    signal.alarm(0)


class _Collector(triton.AsyncCompileMode):  # type: ignore[misc]
    def submit(self, key: str, compile_kernel: Callable[[], object], _finalize: object) -> None:
        if key not in _seen:
            _seen.add(key)
            _pending[key] = compile_kernel


class _Zeroing(TorchDispatchMode):
    """PyTorch's own ops still run, and may index by what a kernel should have written."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing Dynamo takes over a second

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        return result.zero_() if "empty" in op.__name__ else result
