"""Worker processes. This module loads no torch, so that a worker can do without it."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Returned = TypeVar("Returned")


def spawned(workers: int = 1) -> ProcessPoolExecutor:
    """A forked worker would inherit this process's memory, threads and CUDA context."""
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Returned], *arguments: Any) -> Returned:
    with spawned() as process:
        return process.submit(function, *arguments).result()
