"""What the machine is, and the most that it can do."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distributions

import torch
import torch.nn.functional as F

from ctx2lora.bench.harness import samplers
from ctx2lora.bench.harness.samplers import clock
from ctx2lora_kernels.core.backends import choose_backend, describe_backend, device_name
from ctx2lora_kernels.lora.batched import project


@dataclass(frozen=True)
class Machine:
    device: str
    backend: str
    versions: dict[str, str | None]
    gigabytes_per_second: float
    gigaflops_per_second: float

    def floor_milliseconds(self, bytes_moved: float, flops: float) -> float:
        return max(bytes_moved / self.gigabytes_per_second, flops / self.gigaflops_per_second) / 1e6


@torch.no_grad()
def measure_machine(
    device: torch.device, dtype: torch.dtype, previous: Machine | None = None
) -> Machine:
    """Each rate is the best that PyTorch or our kernel reaches, now or in `previous`.

    A rate measured in a slow moment would flatter every result.
    """
    side = 8192 if device.type == "cuda" else 1536
    tall = torch.ones(2 * samplers.UNCACHED_BYTES // 4 // 4096, 4096, device=device)
    square = torch.ones(side, side, device=device, dtype=dtype)
    wide = square.float()
    backend = choose_backend(square)
    reading = _fastest(device, tall.sum, lambda: project(tall[:1], [tall], [None], None, backend))
    multiplying = _fastest(
        device,
        lambda: F.linear(wide, wide),
        lambda: project(square, [square], [None], None, backend),
    )
    return Machine(
        device_name(device),
        describe_backend(square),
        versions(),
        max(tall.nbytes / reading / 1e9, previous.gigabytes_per_second if previous else 0),
        max(2 * side**3 / multiplying / 1e9, previous.gigaflops_per_second if previous else 0),
    )


def _fastest(device: torch.device, *calls: Callable[[], object]) -> float:
    repeats = 20 if device.type == "cuda" else 1  # there, one call is as short as waiting for it

    def seconds(call: Callable[[], object]) -> float:
        start = clock(device)
        for _ in range(repeats):
            call()
        return (clock(device) - start) / repeats

    return min(seconds(call) for _ in range(7) for call in calls)


def versions() -> dict[str, str | None]:
    names = ("ctx2lora", "torch", "triton", "transformers", "peft")
    found = {name: next(iter(distributions(name=name)), None) for name in names}
    return {"python": platform.python_version()} | {
        name: each.version if each else None for name, each in found.items()
    }
