"""Every block size and dispatch limit. The CPU kernels' own are in csrc/cpu/tuning.h.

Those for the GPU are reasoned, and have not been tuned on a card.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.native import CPU_ISA

# Within all of an op's limits the CUDA kernel runs, and beyond any of them the Triton kernel.
# CTX2LORA_BACKEND=cuda or =triton overrides the table.
CUDA_LIMITS = {
    # Longer or more rows should share an adapter's loads, on tensor cores.
    "lora_add_": {"tokens": 128, "length": 4},
    # A warp for each token has the lowest latency; Triton's keeps its keys in registers.
    "route": {"tokens": 1024},
    # One block does it all, which beats a launch of many only while the pairs are few.
    "sort_by_expert": {"pairs": 4096},
}

# Above this rank, repeating the shrink in every block costs more than a second launch.
FUSED_MAX_RANK = 16
TARGET_PROGRAMS = 256  # about two for each multiprocessor of a large GPU

# With 8 warps, each thread has four 16-byte loads of a half-precision tile in flight.
DECODE_WARPS, DECODE_BLOCK_R, DECODE_BLOCK_K, DECODE_BLOCK_N = 8, 16, 512, 512
DECODE_MAX_SPLITS = 8
PREFILL_BLOCK_N = 128
PREFILL_MAX_SPLITS = 8  # every block of the expand reads all the partial sums again
SHRINK_K = 64  # three stages of fp32 tiles fit the 99 KB of a consumer GPU
SHRINK_WARPS, SHRINK_STAGES = 4, 3
SEARCH_BLOCK = 128

EXPERT_BLOCK_R, EXPERT_STAGES = 16, 3
EXPERT_SHRINK_PROGRAMS = 2  # for each tile; they share the blocks of ranks
SUM_BLOCK, SUM_WARPS = 1024, 4
SORT_BLOCK, SORT_WARPS = 1024, 4

BLOCK_SIZE = 16  # tokens in a block of the cache; a prefix is shared in whole blocks
BATCH_SIZE = 64  # requests in a step. On a CPU, arithmetic bounds it well before that
BATCH_TOKENS = 512  # in a step. More would hold up running requests, and be no faster

LoraPath = Literal["fused", "split_k", "segmented"]


class TorchLimits(NamedTuple):
    """The fewest tokens and inputs at which the CPU's base product goes to PyTorch."""

    tokens: int
    inputs: int


class PrefillTile(NamedTuple):
    block_m: int
    shrink_block_r: int
    expand_block_r: int
    expand_warps: int


class ExpertTile(NamedTuple):
    block_m: int  # pairs
    block_n: int
    block_k: int
    warps: int


def is_within_limits(op: str, **sizes: int) -> bool:
    return all(sizes[name] <= limit for name, limit in CUDA_LIMITS[op].items())


def lora_path(tokens: int, length: int, rank_hint: int) -> LoraPath:
    if not is_within_limits("lora_add_", tokens=tokens, length=length):
        return "segmented"
    return "fused" if rank_hint <= FUSED_MAX_RANK else "split_k"


def prefill_tile(tokens: int, segments: int, rank_hint: int, dtype: torch.dtype) -> PrefillTile:
    is_tall = tokens >= 32 * segments  # short segments would leave most of a tall tile empty
    block_r = 16 if rank_hint <= 16 else 64
    expand_block_r = min(block_r, 32) if dtype == torch.bfloat16 else 16  # tf32x3 needs registers
    # With four warps, a tall tile of fp16 spills.
    return PrefillTile(64 if is_tall else 16, block_r, expand_block_r, 8 if is_tall else 4)


def expert_tile(pairs: int, experts: int, dtype: torch.dtype) -> ExpertTile:
    """Three stages of it fit the 99 KB of a consumer GPU."""
    block_k = 32 if dtype == torch.float32 else 64
    # With few pairs for each expert memory is the limit, and narrow tiles keep more loads going.
    if pairs <= 16 * experts:
        return ExpertTile(16, 64, 2 * block_k, 4)
    return ExpertTile(64, 128, block_k, 8)


def route_warps(keys: int) -> int:
    return 1 if keys <= 512 else 4  # one warp reduces without barriers


def _limits_by_dtype() -> dict[torch.dtype, TorchLimits]:
    if CPU_ISA == "avx512_bf16":
        # oneDNN's large products are a tenth faster. In narrow layers the deltas' pass eats that.
        return {torch.bfloat16: TorchLimits(256, 2048)}
    shapes = {}
    # Matrix units multiply bf16 at several times the fp32 rate, which is all that we reach here.
    features = torch.cpu.get_capabilities()
    if CPU_ISA == "avx512" and (features.get("amx_bf16") or features.get("avx512_bf16")):
        shapes[torch.bfloat16] = TorchLimits(16 if features.get("amx_bf16") else 64, 0)
    # The other loops are not measured to keep up with Intel's BLAS on large products.
    if CPU_ISA != "avx2":
        shapes[torch.float32] = TorchLimits(64, 0)
    return shapes


_TORCH_LIMITS = _limits_by_dtype()


def torch_limits(dtype: torch.dtype) -> TorchLimits | None:
    return _TORCH_LIMITS.get(dtype)


def torch_is_faster(x: Tensor) -> bool:
    if (shape := torch_limits(x.dtype)) is None:
        return False
    tokens, inputs = shape
    return x.shape[-1] >= inputs and x.numel() >= tokens * x.shape[-1]
