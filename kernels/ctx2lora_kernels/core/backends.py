"""Chooses the back end that runs an op: the PyTorch reference, C++, Triton or CUDA."""

import os
import platform
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor

from ctx2lora_kernels.core.native import CPU_ISA, cuda_problem

# "gpu" leaves the choice between "cuda" and "triton" to the table in tuning.py.
Backend = Literal["reference", "cpp", "triton", "cuda", "gpu"]

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
HAS_TRITON = find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_FORCED = os.environ.get("CTX2LORA_BACKEND") or None


def choose_backend(x: Tensor, requested: str | None = None) -> Backend:
    """The requested back end, else that of CTX2LORA_BACKEND, else the fastest for `x`."""
    if requested is not None and not isinstance(requested, str):
        raise ValueError(f"backend must be one of {get_args(Backend)}, not {requested!r:.40}")
    requested = requested or _FORCED
    if requested == "reference":
        return "reference"
    if x.dtype in KERNEL_DTYPES or not x.is_floating_point():
        if x.is_cpu and requested in (None, "cpp"):
            return "cpp"
        if x.is_cuda and requested in (None, "gpu"):
            return "gpu"
        if x.is_cuda and requested == "cuda":
            if not torch.compiler.is_compiling() and cuda_problem():
                raise ValueError(f"back end 'cuda' cannot run: {cuda_problem()}")
            return "cuda"
        if HAS_TRITON and (x.is_cuda or _INTERPRETED) and requested == "triton":
            return "triton"
    if requested is None:
        if not torch.compiler.is_compiling():
            warnings.warn(f"{_no_kernel(x)}; the slow PyTorch reference runs", stacklevel=1)
        return "reference"
    if requested not in get_args(Backend):
        raise ValueError(f"unknown back end {requested!r}: choose from {get_args(Backend)}")
    raise ValueError(f"back end {requested!r} cannot run: {_no_kernel(x)}")


def backend_for_call(requested: Backend | None, x: Tensor, *others: Tensor | None) -> Backend:
    """`choose_backend` for a public op. Only the reference has gradients."""
    if not needs_grad((x, *others)):
        return choose_backend(x, requested)
    if requested is not None and choose_backend(x, requested) != "reference":
        raise ValueError(f"back end {requested!r} has no gradient: use torch.no_grad()")
    return "reference"


def describe_backend(x: Tensor) -> str:
    backend = choose_backend(x)
    if backend == "gpu":
        available = {"cuda": not cuda_problem(), "triton": HAS_TRITON}
        return " and ".join(name for name, works in available.items() if works) or "reference"
    return f"cpp ({CPU_ISA})" if backend == "cpp" else backend


def needs_grad(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _no_kernel(x: Tensor) -> str:
    hint = " (triton is not installed)" if x.is_cuda and not HAS_TRITON else ""
    return f"no such kernel takes {x.dtype} on {x.device.type}{hint}"


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads"
