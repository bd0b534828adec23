"""What is installed, and whether every back end that is available agrees with the reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ctx2lora.bench.cases import (
    EXPERT_TOLERANCE,
    ExpertCase,
    ExpertProblem,
    LoraCase,
    LoraProblem,
    relative_error,
)
from ctx2lora.bench.machine import device_name, versions
from ctx2lora.errors import first_line
from ctx2lora_kernels import batched_lora, route, sort_by_expert
from ctx2lora_kernels.backends import HAS_TRITON, KERNEL_DTYPES, Backend, choose_backend
from ctx2lora_kernels.dispatch import choose_kernel
from ctx2lora_kernels.native import CPU_ISA, cuda_problem


@dataclass(frozen=True)
class Check:
    op: str
    backend: str
    is_default: bool
    error: float | None  # the largest over the dtypes
    failure: str | None


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str | None]
    device: str
    cpu_instructions: str
    unavailable: dict[str, str]
    checks: list[Check]


def _lora(case: LoraCase, dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    p = LoraProblem(case, dtype, device)
    return batched_lora(p.x, p.weights, p.pool, p.rows, bias=p.biases, backend=backend)


def _logits(dtype: torch.dtype, device: str) -> Tensor:
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def _route(dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    logits = _logits(dtype, device)
    return [*route(logits, 6, groups=8, top_groups=3, renormalize=True, backend=backend)]


def _sort(dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    return [*sort_by_expert(_logits(dtype, device).topk(6).indices - 1, 60, backend=backend)]


def _experts(dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    case = ExpertCase([0, -1, 1], 8, 2, 128, 64, length=5, ranks=[4, 16], biased=True)
    return [ExpertProblem(case, dtype, device).run(backend)]


_DECODE = {"tokens": 3, "length": 1}
# name: (the check, its row in the table of GPU kernels and its sizes there)
_OPS: dict[str, tuple[Callable[..., list[Tensor]], str, dict[str, int] | None]] = {
    "batched_lora, decode": (
        partial(_lora, LoraCase([1, -1, 0], [4, 16], 256, [512, 64], gain_and_bias=True)),
        "lora_add_",
        _DECODE,
    ),
    "batched_lora, high rank": (
        partial(_lora, LoraCase([1, -1, 0], [24, 96], 1024, [256])),
        "lora_add_",
        _DECODE,
    ),
    "batched_lora, prefill": (
        partial(_lora, LoraCase([1, -1, 0], [4, 32], 256, [256], length=48)),
        "lora_add_",
        {"tokens": 144, "length": 48},
    ),
    "route": (_route, "route", {"tokens": 8}),
    "sort_by_expert": (_sort, "sort_by_expert", {"pairs": 48}),
    "experts": (_experts, "experts", None),
}


@torch.no_grad()
def diagnose(device: torch.device) -> Diagnosis:
    gpu_problems = {"triton": "" if HAS_TRITON else "triton is not installed", "cuda": ""}
    if device.type == "cuda":
        gpu_problems["cuda"] = cuda_problem()
    else:
        gpu_problems = dict.fromkeys(gpu_problems, "the device is not a GPU")
    unavailable = {name: problem for name, problem in gpu_problems.items() if problem}
    places: dict[Any, str] = {"cpp": "cpu"} | {
        name: str(device) for name in gpu_problems if name not in unavailable
    }
    return Diagnosis(
        versions(), device_name(device), CPU_ISA, unavailable, list(_checks(places, device))
    )


def _checks(places: dict[Backend, str], device: torch.device) -> Iterator[Check]:
    for (op, (run, row, sizes)), (backend, place) in product(_OPS.items(), places.items()):
        if backend != "cuda" or sizes is not None:
            default = choose_kernel(choose_backend(torch.empty(0, device=device)), row, sizes)
            yield Check(op, backend, backend == default, *_compare(run, place, backend))


def _compare(
    run: Callable[..., list[Tensor]], place: str, backend: Backend
) -> tuple[float | None, str | None]:
    worst = 0.0
    for dtype in KERNEL_DTYPES:
        try:
            pairs = list(
                zip(run(dtype, place, backend), run(dtype, place, "reference"), strict=True)
            )
        except Exception as error:  # a kernel that does not compile or launch is a finding too
            return None, f"{dtype}: {first_line(error)}"
        for ours, expected in pairs:
            difference = relative_error(ours, expected)
            # Both sides round, so this is the looser of the tolerances against float64.
            if not difference <= EXPERT_TOLERANCE.get(expected.dtype, 0):
                return None, f"{dtype}: differs from the reference by {difference:.2g}"
            worst = max(worst, difference)
    return worst, None
