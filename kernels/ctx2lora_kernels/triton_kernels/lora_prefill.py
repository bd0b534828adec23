"""LoRA kernels for prefill. A program multiplies a tile of one adapter's tokens on tensor cores.

The grid is (tile of tokens, part of the work, projection).
"""

import triton
import triton.language as tl

from ctx2lora_kernels import tuning
from ctx2lora_kernels.triton_kernels.common import (
    MAX_RANK,
    POOL_COUNTS,
    apply_gain_and_bias,
    dot_shrunk,
    find_segment,
    load_entry,
    pick,
    shrink_tile,
)

BLOCK_N = tl.constexpr(tuning.PREFILL_BLOCK_N)


@triton.jit
def _tile_tokens(
    first: tl.tensor, end: tl.tensor, order: tl.tensor, rows: tl.tensor, length: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tokens at the tile's positions in the sorted order, and which of them exist."""
    positions = first + tl.arange(0, BLOCK_M)
    live = (positions >= 0) & (positions < end) & (positions // length < rows)
    row = tl.load(order + positions // length, mask=live, other=-1).to(tl.int64)
    return (row * length + positions % length)[:, None], ((row >= 0) & (row < rows))[:, None]


@triton.jit(do_not_specialize=[*POOL_COUNTS, "rows", "length", "splits"])
def shrink(
    x: tl.tensor, x_stride: tl.tensor,
    order: tl.tensor, starts: tl.tensor, rows: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    partial: tl.tensor,
    length: tl.tensor, inputs: tl.tensor, widths: tl.tuple, splits: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    slot, first, end = find_segment(
        tl.program_id(0), starts, slots, length, tl.load(starts + slots), BLOCK_M
    )
    if first >= end:
        return
    projection = tl.program_id(2)
    rank, a, _b, _gain, _bias, _scale = load_entry(
        table, slot, slots, site + projection, sites, pool_size, inputs, pick(widths, projection), 1
    )
    tokens, live = _tile_tokens(first, end, order, rows, length, BLOCK_M)
    split, rank_blocks = tl.program_id(1) % splits, tl.num_programs(1) // splits
    partial += ((tokens * len(widths) + projection) * splits + split) * MAX_RANK
    for block in range(tl.program_id(1) // splits, tl.cdiv(rank, BLOCK_R), rank_blocks):
        ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
        sums = shrink_tile(
            x + tokens * x_stride, live, factors + a, ranks, rank, inputs, split, splits
        )
        tl.store(partial + ranks, sums, mask=live)


@triton.jit(do_not_specialize=[*POOL_COUNTS, "rows", "length", "splits"])
def expand(
    partial: tl.tensor,
    order: tl.tensor, starts: tl.tensor, rows: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    outs: tl.tuple, out_strides: tl.tuple,
    length: tl.tensor, inputs: tl.tensor, widths: tl.tuple, splits: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """BLOCK_R must divide the shrink's, which writes whole blocks, with zeros past the rank."""
    slot, first, end = find_segment(
        tl.program_id(0), starts, slots, length, tl.load(starts + slots), BLOCK_M
    )
    projection = tl.program_id(2)
    width = pick(widths, projection)
    rank, _a, b, gain, bias, scale = load_entry(
        table, slot, slots, site + projection, sites, pool_size, inputs, width, 1
    )
    if (
        (first >= end)
        | (tl.program_id(1) * BLOCK_N >= width)
        | ((rank == 0) & (gain < 0) & (bias < 0))
    ):
        return
    tokens, live = _tile_tokens(first, end, order, rows, length, BLOCK_M)
    partial += (tokens * len(widths) + projection) * splits * MAX_RANK
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    delta = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for block in range(tl.cdiv(rank, BLOCK_R)):
        ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)
        shrunk = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for split in range(splits):
            shrunk += tl.load(partial + split * MAX_RANK + ranks[None, :], mask=live, other=0)
        inside = (ranks[:, None] < rank) & (columns < width)
        factor = tl.load(
            factors + b + ranks[:, None].to(tl.int64) * width + columns, mask=inside, other=0
        )
        delta = dot_shrunk(shrunk, factor, delta)
    out = pick(outs, projection) + tokens * pick(out_strides, projection) + columns
    y = tl.load(out, mask=live & (columns < width), other=0).to(tl.float32) + delta * scale
    tl.store(
        out,
        apply_gain_and_bias(y, factors, gain, bias, columns, width),
        mask=live & (columns < width),
    )
