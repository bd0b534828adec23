"""Which GPU kernel runs, by shape. These limits are reasoned, and have not been tuned on a card."""

import warnings

from ctx2lora_kernels.backends import HAS_TRITON, Backend
from ctx2lora_kernels.native import cuda_problem

# Within all of an op's limits the CUDA kernel runs, and beyond any of them the Triton kernel.
# CTX2LORA_BACKEND=cuda or =triton overrides the table.
CUDA_LIMITS = {
    # Longer or more rows should share an adapter's loads, on tensor cores.
    "lora": {"tokens": 128, "length": 4},
    # A warp for each token has the lowest latency; Triton's keeps its keys in registers.
    "route": {"tokens": 1024},
    # One block does it all, which beats a launch of many only while the pairs are few.
    "sort_by_expert": {"pairs": 4096},
}

# Above this rank, repeating the shrink in every block costs more than a second launch.
FUSED_MAX_RANK = 16


def is_within_limits(op: str, **sizes: int) -> bool:
    return all(sizes[name] <= limit for name, limit in CUDA_LIMITS[op].items())


def choose_kernel(backend: Backend, op: str, sizes: dict[str, int] | None) -> Backend:
    """Settles "gpu" and "cuda". `sizes` is None for a call that no CUDA kernel takes."""
    if backend not in ("gpu", "cuda"):
        return backend
    has_kernel = sizes is not None and not cuda_problem()
    if has_kernel and (backend == "cuda" or not HAS_TRITON or is_within_limits(op, **sizes or {})):
        return "cuda"
    if HAS_TRITON:
        return "triton"
    warnings.warn(f"{op} needs triton here; the slow PyTorch reference runs", stacklevel=1)
    return "reference"
