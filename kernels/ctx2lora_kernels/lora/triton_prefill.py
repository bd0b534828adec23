"""LoRA kernels for rows that share adapters, on tensor cores.

A program multiplies a tile of one adapter's tokens. The grid is (tile, part of it, projection).
"""

import triton
import triton.language as tl

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import (
    MAX_RANK,
    POOL_COUNTS,
    apply_gain_and_bias,
    dot_shrunk,
    find_segment,
    load_entry,
    locate,
    pick,
    shrink_tile,
)

MAX_SPLITS, SPLIT_ROWS = tl.constexpr(tuning.MAX_SPLITS), tl.constexpr(tuning.SPLIT_ROWS)
_jit = triton.jit(do_not_specialize=[*POOL_COUNTS, "rows", "length", "splits"])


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


@triton.jit
def _tile(
    order: tl.tensor, starts: tl.tensor, rows: tl.tensor, length: tl.tensor, slots: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's slot, its tokens, which of them exist, and whether none does."""
    slot, first, end = find_segment(
        tl.program_id(0), starts, slots, length, tl.load(starts + slots), BLOCK_M
    )
    tokens, live = _tile_tokens(first, end, order, rows, length, BLOCK_M)
    return slot, tokens, live, first >= end


@triton.jit
def tile_of_all(
    order: tl.tensor, starts: tl.tensor, rows: tl.tensor, slots: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """`_tile` for rows of one token, where those with no adapter get tiles too.

    With tiles of one token, `order` is each token's slot.
    """
    if starts is None:
        first = tl.program_id(0).to(tl.int64) * BLOCK_M
        tokens = (first + tl.arange(0, BLOCK_M))[:, None]
        return -1 if order is None else tl.load(order + first), tokens, tokens < rows, first >= rows
    else:
        slot, first, end = find_segment(tl.program_id(0), starts, slots + 1, 1, rows, BLOCK_M)
        tokens, live = _tile_tokens(first, end, order, rows, 1, BLOCK_M)
        return slot, tokens, live, first >= end


@triton.jit
def adapted_tile(
    y: tl.tensor, partial: tl.tensor, splits: tl.tensor, live: tl.tensor, factors: tl.tensor,
    entry: tl.tuple, columns: tl.tensor, width: tl.tensor, BLOCK_R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """BLOCK_R must divide the shrink's, which writes whole blocks, with zeros past the rank."""
    rank, _a, b, gain, bias, scale = entry
    delta = tl.zeros(y.shape, tl.float32)
    for block in tl.range(tl.cdiv(rank, BLOCK_R), num_stages=1):
        ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)
        inside = (ranks[:, None] < rank) & (columns < width)
        factor = tl.load(
            factors + b + ranks[:, None].to(tl.int64) * width + columns, mask=inside, other=0
        )
        if y.shape[0] == 1:  # tensor cores would multiply fifteen rows of zeros
            each = tl.arange(0, MAX_SPLITS)[None, :]
            parts = tl.load(partial + each * MAX_RANK + ranks[:, None], each < splits, other=0)
            delta += tl.sum(tl.sum(parts, axis=1)[:, None] * factor.to(tl.float32), axis=0)[None, :]
        else:
            shrunk = tl.zeros((y.shape[0], BLOCK_R), tl.float32)
            for split in tl.static_range(SPLIT_ROWS // y.shape[0]):  # unrolled, to load all at once
                sums = partial + split * MAX_RANK + ranks[None, :]
                shrunk += tl.load(sums, mask=live & (split < splits), other=0)
            delta = dot_shrunk(shrunk, factor, delta)
    return apply_gain_and_bias(y + delta * scale, factors, gain, bias, columns, width)


@triton.jit
def _expand_columns(
    out: tl.tensor, first: tl.tensor, partial: tl.tensor, splits: tl.tensor, live: tl.tensor,
    factors: tl.tensor, entry: tl.tuple, width: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    columns = first + tl.arange(0, BLOCK_N)[None, :]
    y = tl.load(out + columns, mask=live & (columns < width), other=0).to(tl.float32)
    y = adapted_tile(y, partial, splits, live, factors, entry, columns, width, BLOCK_R)
    tl.store(out + columns, y, mask=live & (columns < width))


@triton.jit
def _is_empty(entry: tl.tuple) -> tl.tensor:
    rank, _a, _b, gain, bias, _scale = entry
    return (rank == 0) & (gain < 0) & (bias < 0)


@_jit
def shrink(
    x: tl.tensor, x_stride: tl.tensor,
    order: tl.tensor, starts: tl.tensor, rows: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    partial: tl.tensor,
    length: tl.tensor, inputs: tl.tensor, widths: tl.tuple, splits: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    slot, tokens, live, is_spare = _tile(order, starts, rows, length, slots, BLOCK_M)
    if is_spare:
        return
    projection = tl.program_id(2)
    pool, size = locate(factors, pool_size)
    rank, a, _b, _gain, _bias, _scale = load_entry(
        table, slot, slots, site + projection, sites, size, inputs, pick(widths, projection), 1
    )
    split, rank_blocks = tl.program_id(1) % splits, tl.num_programs(1) // splits
    partial += ((tokens * len(widths) + projection) * splits + split) * MAX_RANK
    for block in range(tl.program_id(1) // splits, tl.cdiv(rank, BLOCK_R), rank_blocks):
        ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
        sums = shrink_tile(
            x + tokens * x_stride, live, pool + a, ranks, rank, inputs, split, splits
        )
        tl.store(partial + ranks, sums, mask=live)


@_jit
def expand(
    partial: tl.tensor,
    order: tl.tensor, starts: tl.tensor, rows: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    outs: tl.tuple, out_strides: tl.tuple,
    length: tl.tensor, inputs: tl.tensor, widths: tl.tuple, splits: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    slot, tokens, live, is_spare = _tile(order, starts, rows, length, slots, BLOCK_M)
    projection, first = tl.program_id(2), tl.program_id(1) * BLOCK_N
    width = pick(widths, projection)
    pool, size = locate(factors, pool_size)
    entry = load_entry(table, slot, slots, site + projection, sites, size, inputs, width, 1)
    if is_spare | (first >= width) | _is_empty(entry):
        return
    partial += (tokens * len(widths) + projection) * splits * MAX_RANK
    out = pick(outs, projection) + tokens * pick(out_strides, projection)
    for start in tl.range(first, width, tl.num_programs(1) * BLOCK_N, num_stages=1):
        _expand_columns(out, start, partial, splits, live, pool, entry, width, BLOCK_N, BLOCK_R)


@_jit
def fused(
    x: tl.tensor, x_stride: tl.tensor,
    order: tl.tensor, starts: tl.tensor, rows: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    partial: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    length: tl.tensor, inputs: tl.tensor, width: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SHRINK_R: tl.constexpr, EXPAND_R: tl.constexpr,
) -> None:  # fmt: skip
    """One projection in one launch, for steps whose tiles alone fill the GPU."""
    slot, tokens, live, is_spare = _tile(order, starts, rows, length, slots, BLOCK_M)
    pool, size = locate(factors, pool_size)
    entry = load_entry(table, slot, slots, site, sites, size, inputs, width, 1)
    if is_spare | _is_empty(entry):
        return
    partial += tokens * MAX_RANK
    for block in range(tl.cdiv(entry[0], SHRINK_R)):
        ranks = block * SHRINK_R + tl.arange(0, SHRINK_R)[None, :]
        sums = shrink_tile(
            x + tokens * x_stride, live, pool + entry[1], ranks, entry[0], inputs, 0, 1
        )
        tl.store(partial + ranks, sums, mask=live)
    tl.debug_barrier()  # other threads read those sums
    out += tokens * out_stride
    for first in tl.range(0, width, BLOCK_N, num_stages=1):
        _expand_columns(out, first, partial, 1, live, pool, entry, width, BLOCK_N, EXPAND_R)
