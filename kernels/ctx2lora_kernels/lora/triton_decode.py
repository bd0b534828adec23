"""LoRA kernels for decode. A program serves one token, so memory bounds it, not arithmetic.

The grid is (token, part of the work, projection).
"""

import triton
import triton.language as tl

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import (
    MAX_RANK,
    POOL_COUNTS,
    apply_gain_and_bias,
    load_entry,
    pick,
)

BLOCK_R = tl.constexpr(tuning.DECODE_BLOCK_R)
BLOCK_K = tl.constexpr(tuning.DECODE_BLOCK_K)
BLOCK_N = tl.constexpr(tuning.DECODE_BLOCK_N)
MAX_SPLITS = tl.constexpr(tuning.MAX_SPLITS)


@triton.jit
def _shrink_block(
    x: tl.tensor, a: tl.tensor, ranks: tl.tensor, rank: tl.tensor,
    inputs: tl.tensor, split: tl.tensor, splits: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Some ranks of A x, over every `splits`-th block of the inputs."""
    sums = tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
    for step in range(split, tl.cdiv(inputs, BLOCK_K), splits):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        inside = (ranks[:, None] < rank) & (k < inputs)
        factor = tl.load(a + ranks[:, None].to(tl.int64) * inputs + k, mask=inside, other=0)
        sums += factor.to(tl.float32) * tl.load(x + k, mask=k < inputs, other=0).to(tl.float32)
    return tl.sum(sums, axis=1)


@triton.jit
def _expand_block(
    shrunk: tl.tensor, b: tl.tensor, ranks: tl.tensor, rank: tl.tensor,
    columns: tl.tensor, width: tl.tensor,
) -> tl.tensor:  # fmt: skip
    inside = (ranks[:, None] < rank) & (columns[None, :] < width)
    factor = tl.load(
        b + ranks[:, None].to(tl.int64) * width + columns[None, :], mask=inside, other=0
    )
    return tl.sum(shrunk[:, None] * factor.to(tl.float32), axis=0)


@triton.jit
def token_delta(
    partial: tl.tensor, splits: tl.tensor, b: tl.tensor, rank: tl.tensor,
    columns: tl.tensor, width: tl.tensor, RANKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds up a token's partial sums in a fixed order, and multiplies by B."""
    split = tl.arange(0, MAX_SPLITS)[:, None]
    delta = tl.zeros(columns.shape, tl.float32)
    for first in range(0, rank, RANKS):
        ranks = first + tl.arange(0, RANKS)
        parts = tl.load(partial + split * MAX_RANK + ranks[None, :], mask=split < splits, other=0)
        delta += _expand_block(tl.sum(parts, axis=0), b, ranks, rank, columns, width)
    return delta


@triton.jit
def _add_to_output(
    out: tl.tensor, delta: tl.tensor, factors: tl.tensor, gain: tl.tensor, bias: tl.tensor,
    columns: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    y = tl.load(out + columns, mask=columns < width, other=0).to(tl.float32) + delta
    y = apply_gain_and_bias(y, factors, gain, bias, columns, width)
    tl.store(out + columns, y, mask=columns < width)


@triton.jit(do_not_specialize=[*POOL_COUNTS, "length"])
def fused(
    x: tl.tensor, x_stride: tl.tensor, ids: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    outs: tl.tuple, out_strides: tl.tuple,
    length: tl.tensor, inputs: tl.tensor, widths: tl.tuple,
) -> None:  # fmt: skip
    """Shrink and expand in one launch. Each program repeats the shrink for its columns."""
    token, projection = tl.program_id(0).to(tl.int64), tl.program_id(2)
    width, slot = pick(widths, projection), tl.load(ids + token // length)
    rank, a, b, gain, bias, scale = load_entry(
        table, slot, slots, site + projection, sites, pool_size, inputs, width, 1
    )
    if (tl.program_id(1) * BLOCK_N >= width) | ((rank == 0) & (gain < 0) & (bias < 0)):
        return
    x += token * x_stride
    out = pick(outs, projection) + token * pick(out_strides, projection)
    low_ranks = tl.arange(0, BLOCK_R)
    shrunk = _shrink_block(x, factors + a, low_ranks, rank, inputs, 0, 1)
    for block in range(tl.program_id(1), tl.cdiv(width, BLOCK_N), tl.num_programs(1)):
        columns = block * BLOCK_N + tl.arange(0, BLOCK_N)
        delta = _expand_block(shrunk, factors + b, low_ranks, rank, columns, width)
        # Reached only by a graph that replays with a higher rank than it was captured with.
        for first in range(BLOCK_R, rank, BLOCK_R):
            more = _shrink_block(x, factors + a, first + low_ranks, rank, inputs, 0, 1)
            delta += _expand_block(more, factors + b, first + low_ranks, rank, columns, width)
        _add_to_output(out, delta * scale, factors, gain, bias, columns, width)


@triton.jit(do_not_specialize=[*POOL_COUNTS, "length", "splits"])
def shrink(
    x: tl.tensor, x_stride: tl.tensor, ids: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    partial: tl.tensor,
    length: tl.tensor, inputs: tl.tensor, widths: tl.tuple, splits: tl.tensor,
) -> None:  # fmt: skip
    """Split-K: each program writes its own partial sums of A x."""
    token, projection = tl.program_id(0).to(tl.int64), tl.program_id(2)
    width, slot = pick(widths, projection), tl.load(ids + token // length)
    rank, a, _b, _gain, _bias, _scale = load_entry(
        table, slot, slots, site + projection, sites, pool_size, inputs, width, 1
    )
    split, rank_blocks = tl.program_id(1) % splits, tl.num_programs(1) // splits
    partial += ((token * len(widths) + projection) * splits + split) * MAX_RANK
    for block in range(tl.program_id(1) // splits, tl.cdiv(rank, BLOCK_R), rank_blocks):
        ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)
        tl.store(
            partial + ranks,
            _shrink_block(x + token * x_stride, factors + a, ranks, rank, inputs, split, splits),
        )


@triton.jit(do_not_specialize=[*POOL_COUNTS, "length", "splits"])
def expand(
    partial: tl.tensor, ids: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    outs: tl.tuple, out_strides: tl.tuple,
    length: tl.tensor, inputs: tl.tensor, widths: tl.tuple, splits: tl.tensor,
) -> None:  # fmt: skip
    token, projection = tl.program_id(0).to(tl.int64), tl.program_id(2)
    width, slot = pick(widths, projection), tl.load(ids + token // length)
    rank, _a, b, gain, bias, scale = load_entry(
        table, slot, slots, site + projection, sites, pool_size, inputs, width, 1
    )
    if (tl.program_id(1) * BLOCK_N >= width) | ((rank == 0) & (gain < 0) & (bias < 0)):
        return
    partial += (token * len(widths) + projection) * splits * MAX_RANK
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    delta = token_delta(partial, splits, factors + b, rank, columns, width, BLOCK_R)
    out = pick(outs, projection) + token * pick(out_strides, projection)
    _add_to_output(out, delta * scale, factors, gain, bias, columns, width)
