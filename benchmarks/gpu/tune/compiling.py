"""Compiling Triton kernels side by side, before they are needed.

A model has hundreds of variants, and each takes about a second. Threads would queue for the GIL.
So the launches are first made dry, to collect the compilations. Forked processes then put the
results into Triton's cache on disk while the tuning goes on. They never touch the card.
"""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import psutil
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import KernelInterface

from ctx2lora.bench.gpu.tune.worker import PATIENCE

MAX_COMPILERS, BYTES_FOR_A_COMPILER = 32, 1 << 29

# Both are by Triton's key. A forked process inherits the first, since a closure has no pickle.
pending: dict[str, Callable[[], Any]] = {}
_started: dict[str, Future[None]] = {}


@contextmanager
def dry_launches() -> Iterator[None]:
    """Launches no Triton kernel, and collects the compilations that the launches would need."""

    def dry_launcher(kernel: Any, grid: object) -> Callable[..., object]:
        return partial(kernel.run, grid=grid, warmup=True)

    with patch.object(KernelInterface, "__getitem__", dry_launcher), _Collector(None), _Zeroing():
        yield


def start_pending() -> list[Future[None]]:
    """One that has started before is not repeated, unless a crash has taken its pool down."""
    new = [key for key in pending if key not in _started or _is_lost(_started[key])]
    if new:
        count, forked = min(_count_compilers(), len(new)), multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(count, forked, _become_a_compiler)
        _started.update({key: pool.submit(_compile, key) for key in new})
        pool.shutdown(wait=False)
    futures = [_started[key] for key in pending]
    pending.clear()
    return futures


def finish_pending() -> None:
    """A compilation that has failed does so again at its launch, where it can be blamed."""
    if pending:
        patience = signal.alarm(0)  # each compilation has its own
        wait(start_pending())
        signal.alarm(patience)


def _is_lost(future: Future[None]) -> bool:
    return future.done() and future.exception() is not None


def _count_compilers() -> int:
    """They leave a core to the process that times."""
    affordable = int(psutil.virtual_memory().available) // BYTES_FOR_A_COMPILER
    return max(min(len(os.sched_getaffinity(0)) - 1, affordable, MAX_COMPILERS), 1)


def _become_a_compiler() -> None:
    gc.disable()  # collecting an old graph would call the driver, which a forked process may not
    os.nice(5)


def _compile(key: str) -> None:
    signal.alarm(PATIENCE)
    with suppress(Exception):
        kernel = pending[key]()
        # Triton 3.6 also runs a C compiler for each signature, to build the kernel's launcher.
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
    signal.alarm(0)


class _Collector(triton.AsyncCompileMode):  # type: ignore[misc]
    def submit(self, key: str, compile_kernel: Callable[[], Any], _finalize: object) -> None:
        pending[key] = compile_kernel


class _Zeroing(TorchDispatchMode):
    """PyTorch's own ops still run, and may index by what a kernel should have written."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing Dynamo takes over a second

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        return result.zero_() if "empty" in op.__name__ else result
