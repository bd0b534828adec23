"""Device functions and launch helpers that the Triton kernels of several ops use."""

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.toolchain import start_triton

# Every Triton module imports this one, and is itself imported only when it is first used.
start_triton()

# Triton's default, plain TF32, is off by 1e-3. AMD has no tf32x3.
FP32_PRECISION = tl.constexpr("ieee" if torch.version.hip else "tf32x3")
SEARCH_BLOCK = tl.constexpr(tuning.SEARCH_BLOCK)

# A constant for a record. At each launch Triton compares it with those that it has compiled for,
# which is slow unless it is the same object.
constant = lru_cache(None, typed=True)(tl.constexpr)


def register_limit(count: int) -> dict[str, Any]:
    """A compiler option, which AMD's compiler does not take."""
    return {} if torch.version.hip else {"maxnreg": count}


# Without a stated limit, ptxas spills a few registers to reach the next step of occupancy.
NO_SPILLS = register_limit(255)
FEW_REGISTERS = register_limit(128)  # for 16 warps


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, and tuning chooses for it. It need not be this one."""
    return torch.cuda.device(tensor.get_device()) if tensor.is_cuda else nullcontext()


def as_matrix(tensor: Tensor) -> Tensor:
    """The tensor as contiguous rows, copied only if it has to be."""
    matrix = tensor if tensor.dim() == 2 else tensor.flatten(0, -2)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


@triton.jit
def pick(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`values[index]`, for an index that is known only at run time."""
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(index == i, values[i], value)
    return value


@triton.jit
def first_tile(segment: tl.tensor, num_before: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The number of a segment's first tile, if the earlier segments have `num_before` items.

    A tile has up to BLOCK items of one segment. The earlier segments need at most a tile for each
    item, and at most one partly filled tile each. Either bound leaves every segment enough tiles
    without a prefix sum, and so does the lower of the two. The tiles left over are *spare*.
    """
    return tl.minimum(num_before, num_before // BLOCK + segment)


@triton.jit
def _search_segments(
    tile: tl.tensor, starts_ptr: tl.tensor, num_segments: tl.tensor, items_per_row: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The last segment whose first tile is at most `tile`.

    An engine's stacks have a segment for each slot and expert, which makes thousands. So each round
    compares SEARCH_BLOCK evenly spaced ones, and the next looks between two of those.
    """
    segment, spacing = 0, num_segments
    while spacing > 1:
        spacing = tl.cdiv(spacing, SEARCH_BLOCK)
        probes = segment + tl.arange(0, SEARCH_BLOCK) * spacing
        mask = probes < num_segments
        begins = tl.load(starts_ptr + probes, mask=mask, other=0).to(tl.int64) * items_per_row
        num_reached = tl.sum((mask & (first_tile(probes, begins, BLOCK) <= tile)).to(tl.int32))
        segment += tl.maximum(num_reached - 1, 0) * spacing
    return segment


@triton.jit
def find_segment(
    tile: tl.tensor, starts_ptr: tl.tensor, num_segments: tl.tensor, items_per_row: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's segment, its first item, and the segment's end. A spare tile has first >= end.

    `starts`, [num_segments + 1], counts rows of `items_per_row` items.
    """
    segment = _search_segments(tile, starts_ptr, num_segments, items_per_row, BLOCK)
    begin = tl.load(starts_ptr + segment).to(tl.int64) * items_per_row
    end = tl.load(starts_ptr + segment + 1).to(tl.int64) * items_per_row
    return segment, begin + (tile - first_tile(segment, begin, BLOCK)) * BLOCK, end


@triton.jit
def count_tiles(
    starts_ptr: tl.tensor, num_segments: tl.tensor, num_rows: tl.tensor, items_per_row: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """How many tiles to ask `find_segment` for. Empty segments at the end add none."""
    end = tl.minimum(tl.load(starts_ptr + num_segments), num_rows)
    last_used = _search_segments(end - 1, starts_ptr, num_segments, 1, 1)  # in tiles of one row
    return first_tile(last_used + 1, end.to(tl.int64) * items_per_row, BLOCK).to(tl.int32)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`sums + left @ right` on tensor cores, losing none of the operands' precision."""
    if left.dtype == right.dtype and left.dtype != tl.float32:
        return tl.dot(left, right, sums)
    else:
        return tl.dot(
            left.to(tl.float32), right.to(tl.float32), sums, input_precision=FP32_PRECISION
        )


@triton.jit
def shrink_tile(
    x_ptrs: tl.tensor, row_mask: tl.tensor, a_ptr: tl.tensor, ranks: tl.tensor, rank: tl.tensor,
    num_inputs: tl.tensor, split: tl.tensor, num_splits: tl.tensor,
    BLOCK_K: tl.constexpr, STAGES: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    """x @ A[ranks].T, summed over every `num_splits`-th block of the inputs from `split` on.

    `x_ptrs`, [rows, 1], point to the rows of x. `ranks` is [1, ranks]; those past `rank` give 0.
    """
    sums = tl.zeros((x_ptrs.shape[0], ranks.shape[1]), tl.float32)
    for step in tl.range(split, tl.cdiv(num_inputs, BLOCK_K), num_splits, num_stages=STAGES):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptrs + k[None, :], mask=row_mask & (k[None, :] < num_inputs), other=0)
        mask = (ranks < rank) & (k[:, None] < num_inputs)
        a = tl.load(a_ptr + ranks.to(tl.int64) * num_inputs + k[:, None], mask=mask, other=0)
        sums = dot(x, a, sums)
    return sums


@triton.jit
def dot_shrunk(shrunk: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`dot` for a left operand in fp32, as the shrink's sums are."""
    if b.dtype == tl.bfloat16:
        # Two bf16 terms keep 16 bits. The second product hides behind the memory traffic.
        high = shrunk.to(tl.bfloat16)
        return dot((shrunk - high.to(tl.float32)).to(tl.bfloat16), b, dot(high, b, sums))
    else:
        return dot(shrunk, b, sums)  # in fp16 the shrunk values could overflow
