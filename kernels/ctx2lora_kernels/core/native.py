"""Loads the compiled library, which declares every op and holds the CPU kernels."""

import ctypes
import os
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import torch


def _find_library(name: str) -> ModuleSpec | None:
    """Only in this copy of the package. An editable install elsewhere may offer a stale one."""
    return PathFinder.find_spec(name, [str(Path(__file__).parents[1])])


_library = _find_library("_cpu")
if _library is None:
    raise ImportError("ctx2lora's native library is not built: run `make build` or `pip install .`")
torch.ops.load_library(_library.origin)

ops = torch.ops.ctx2lora
CPU_ISA: str = ops.cpu_isa()

# A forked child would wait for ever for its parent's OpenMP threads, which it does not inherit.
# So the threads are ended before a fork, and each process starts new ones when it needs them.
_OMP_PAUSE_SOFT = 1
_pause_threads = ctypes.CDLL(_library.origin).omp_pause_resource_all
os.register_at_fork(before=partial(_pause_threads, _OMP_PAUSE_SOFT))


@cache
def cuda_problem() -> str:
    """Loads the CUDA library. Says why its kernels cannot run, or "" if they can."""
    library = _find_library("_cuda")
    if library is None:
        return "the CUDA library was not built, which needs an nvcc that matches PyTorch"
    try:
        torch.ops.load_library(library.origin)
    except OSError as error:
        return f"the CUDA library does not load: {error.__cause__ or error}"
    return str(ops.cuda_problem())
