"""Device functions and launch helpers that several ops use."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.toolchain import start_triton
from ctx2lora_kernels.lora import pool

# Every Triton module imports this one, and is itself imported only when it is first used.
start_triton()

MAX_RANK = tl.constexpr(pool.MAX_RANK)
ALIGNMENT = tl.constexpr(pool.ALIGNMENT)
ENTRY_FIELDS = tl.constexpr(len(pool.Entry._fields))
# The default, plain TF32, is off by 1e-3. AMD has no tf32x3.
FP32_PRECISION = tl.constexpr("ieee" if torch.version.hip else "tf32x3")
# Without a stated limit, ptxas spills a few registers to reach the next step of occupancy.
NO_SPILLS: dict[str, Any] = {} if torch.version.hip else {"maxnreg": 255}
FEW_REGISTERS: dict[str, Any] = {} if torch.version.hip else {"maxnreg": 128}  # for 16 warps
SEARCH_BLOCK = tl.constexpr(tuning.SEARCH_BLOCK)
SHRINK_K = tl.constexpr(tuning.SHRINK_K)

# These vary from call to call and say nothing about alignment, so they must not cause a recompile.
POOL_COUNTS = ("pool_size", "slots", "site", "sites")


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, which need not be the tensors'."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def pool_arguments(
    factors: Tensor, table: Tensor, site: int, location: Tensor | None = None
) -> tuple[Any, ...]:
    slots, sites, _ = table.shape
    return factors, len(factors) if location is None else location, table, slots, site, sites


def as_matrix(tensor: Tensor) -> Tensor:
    """The tensor as contiguous rows, copied only if it has to be."""
    matrix = tensor.flatten(0, -2)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


@triton.jit
def pick(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`values[index]`, for an index that is known only at run time."""
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(index == i, values[i], value)
    return value


@triton.jit
def locate(factors: tl.tensor, pool_size: tl.tensor) -> tl.tuple:
    """`pool_size` may point to the pool's size and address, so that a graph outlives its growth."""
    if pool_size.dtype.is_ptr():
        return tl.multiple_of(tl.load(pool_size + 1).to(factors.dtype), 16), tl.load(pool_size)
    else:
        return factors, pool_size


@triton.jit
def load_entry(
    table: tl.tensor, slot: tl.tensor, slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    pool_size: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, stack: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The fields of `pool.Entry`. A slot or an entry that is out of range reads as empty.

    A kernel that does not read A may give 0 inputs.
    """
    known = (slot >= 0) & (slot < slots)
    entry = table + (slot.to(tl.int64) * sites + site) * ENTRY_FIELDS
    rank = tl.load(entry, mask=known, other=0)
    # The rounding changes nothing; it shows the compiler that wide loads are safe.
    a = tl.load(entry + 1, mask=known, other=0) // ALIGNMENT * ALIGNMENT
    b = tl.load(entry + 2, mask=known, other=0) // ALIGNMENT * ALIGNMENT
    gain = tl.load(entry + 3, mask=known, other=-1)
    bias = tl.load(entry + 4, mask=known, other=-1)
    scale = tl.load(entry + 5, mask=known, other=0).to(tl.float64, bitcast=True).to(tl.float32)
    fits = (rank >= 0) & (rank <= MAX_RANK) & (a >= 0) & (b >= 0)
    fits &= (a <= pool_size - rank * inputs * stack) & (b <= pool_size - rank * outputs * stack)
    gain = tl.where(gain <= pool_size - outputs, gain, -1)
    bias = tl.where(bias <= pool_size - outputs, bias, -1)
    return tl.where(fits, rank, 0).to(tl.int32), a, b, gain, bias, scale


def segment_tiles(items: int, segments: int, block: int) -> int:
    """A grid for `find_segment` that suits any split of the items into segments."""
    return items // block + segments


@triton.jit
def find_segment(
    tile: tl.tensor, starts: tl.tensor, segments: tl.tensor, length: tl.tensor,
    total: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile's segment, its first item and the segment's end. A spare tile has first >= end.

    Segment s has the items from `starts[s] * length` on, and the tiles from that // BLOCK + s on.
    That leaves each segment enough tiles without a prefix sum. The last ends at `total * length`.
    """
    segment = -1
    for first in range(0, segments, SEARCH_BLOCK):
        candidates = first + tl.arange(0, SEARCH_BLOCK)
        begins = (
            tl.load(starts + candidates, mask=candidates < segments, other=0).to(tl.int64) * length
        )
        reached = (candidates < segments) & (begins // BLOCK + candidates <= tile)
        segment += tl.sum(reached.to(tl.int32))
    segment = tl.maximum(segment, 0)
    begin = tl.load(starts + segment).to(tl.int64) * length
    end = (
        tl.load(starts + segment + 1, mask=segment + 1 < segments, other=total).to(tl.int64)
        * length
    )
    return segment, begin + (tile - begin // BLOCK - segment) * BLOCK, end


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
    x_rows: tl.tensor, live: tl.tensor, a: tl.tensor, ranks: tl.tensor, rank: tl.tensor,
    inputs: tl.tensor, split: tl.tensor, splits: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """x A^T for a column of rows and a row of ranks, over every `splits`-th block of inputs."""
    sums = tl.zeros((x_rows.shape[0], ranks.shape[1]), tl.float32)
    for step in range(split, tl.cdiv(inputs, SHRINK_K), splits):
        k = step * SHRINK_K + tl.arange(0, SHRINK_K)
        left = tl.load(x_rows + k[None, :], mask=live & (k[None, :] < inputs), other=0)
        inside = (ranks < rank) & (k[:, None] < inputs)
        right = tl.load(a + ranks.to(tl.int64) * inputs + k[:, None], mask=inside, other=0)
        sums = dot(left, right, sums)
    return sums


@triton.jit
def dot_shrunk(shrunk: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`dot` for an fp32 left operand."""
    if b.dtype == tl.bfloat16:
        # Two bf16 terms keep 16 bits. The second product hides behind the memory traffic.
        high = shrunk.to(tl.bfloat16)
        return dot((shrunk - high.to(tl.float32)).to(tl.bfloat16), b, dot(high, b, sums))
    else:
        return dot(shrunk, b, sums)  # in fp16 the shrunk values could overflow


@triton.jit
def apply_gain_and_bias(
    y: tl.tensor,
    factors: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    columns = tl.broadcast_to(columns, y.shape)  # in y's layout, a thread loads 16 bytes at once
    if gain >= 0:
        y *= 1 + tl.load(
            factors + gain // ALIGNMENT * ALIGNMENT + columns, mask=columns < width, other=0
        ).to(tl.float32)
    if bias >= 0:
        y += tl.load(
            factors + bias // ALIGNMENT * ALIGNMENT + columns, mask=columns < width, other=0
        ).to(tl.float32)
    return y
