"""The shrink and the expand, written once for our pool and for an engine's stacks.

    shrink:  shrunk[token] = A @ x[token]
    expand:  delta[token] = scale * B @ shrunk[token]

A *group* is the tokens that share their factors: those of one slot, or in an engine's stacks those
of one slot and expert. A *tile* is up to BLOCK_M tokens of one group, and a program multiplies a
tile on tensor cores. A grid has a fixed number of programs, which stride over the tiles in use. So
a captured graph replays with any adapters, and slots that stand empty cost next to nothing.

The plain kernels take a launch each. `adapter_program` does both halves, in `project_kernel`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.triton_chain import await_input
from ctx2lora_kernels.core.triton_common import (
    count_tiles,
    dot_shrunk,
    find_segment,
    pick,
    shrink_tile,
)
from ctx2lora_kernels.lora.triton_pool import (
    MAX_RANK,
    LoadedEntry,
    apply_gain_and_bias,
    is_empty,
    load_entry,
)


class Stacks(NamedTuple):
    """The stacks of A or of B. Each field has an element for each projection."""

    ptrs: tl.tuple
    slot_strides: tl.tuple
    expert_strides: tl.tuple  # 0 where all experts share a matrix


class StackPointers(NamedTuple):
    """An engine's factors, padded to STACK_RANK."""

    a: Stacks  # [num_slots, num_experts, STACK_RANK, num_inputs]
    b: Stacks  # [num_slots, num_experts, width, STACK_RANK]
    ranks_ptr: tl.tensor  # [num_slots] or None, as are the scales
    scales_ptr: tl.tensor
    num_experts: int


class AdapterArgs(NamedTuple):
    """The projections of one input, and their adapters. A kernel ignores what it does not need."""

    rows: Segments  # by group. Without an order, each token is a tile
    factors: Any  # `StackPointers` if there is a STACK_RANK, or else `LoraPointers`
    x_ptr: tl.tensor  # [num_tokens / tokens_per_input, num_inputs]
    x_row_stride: int
    tokens_per_input: int
    num_inputs: int
    # [num_splits, projections, num_tokens, STACK_RANK or MAX_RANK]. Each split holds the sums over
    # a part of the inputs. Only the blocks that an adapter's rank reaches are written.
    shrunk_ptr: tl.tensor
    out_ptrs: tl.tuple  # for each projection, [num_tokens, its width]
    out_row_strides: tl.tuple
    widths: tl.tuple
    IN_PLACE: tl.constexpr  # if not, `out` gets only the deltas, and `load_planes` does the rest
    STACK_RANK: tl.constexpr  # 0 for a pool


class Blocks(NamedTuple):
    """The block sizes of the adapters' kernels, which `tuning.AdapterBlocks` explains."""

    M: tl.constexpr
    N: tl.constexpr
    K: tl.constexpr
    SHRINK_R: tl.constexpr
    EXPAND_R: tl.constexpr
    STAGES: tl.constexpr


class Counts(NamedTuple):
    """What varies from call to call. Triton would compile again for each record of such numbers
    that came from the host, so a kernel takes them one by one and builds this itself.
    """

    num_groups: tl.tensor
    num_rows: tl.tensor  # that have an id
    tokens_per_row: tl.tensor
    num_tokens: tl.tensor


class _Tile(NamedTuple):
    tokens: tl.tensor  # [BLOCK_M, 1], as is the mask
    mask: tl.tensor
    entry: LoadedEntry  # which is empty if the tile has no tokens


COUNTS = [*Counts._fields, "num_splits"]


@triton.jit
def _count_tiles(args: AdapterArgs, counts: Counts, BLOCK_M: tl.constexpr) -> tl.tensor:
    if args.rows.order is None:
        return tl.minimum(counts.num_rows, counts.num_tokens)
    else:
        return count_tiles(
            args.rows.starts, counts.num_groups, counts.num_rows, counts.tokens_per_row, BLOCK_M
        )


@triton.jit
def _load_tile(
    args: AdapterArgs, counts: Counts, tile: tl.tensor, projection: tl.tensor, BLOCK_M: tl.constexpr
) -> _Tile:
    rows, per_row, lanes = args.rows, counts.tokens_per_row, tl.arange(0, BLOCK_M)[:, None]
    if rows.order is None:
        group, tokens, mask = tl.load(rows.ids + tile), tile + lanes.to(tl.int64), lanes == 0
    else:
        group, first, end = find_segment(tile, rows.starts, counts.num_groups, per_row, BLOCK_M)
        group, positions = tl.where(first < end, group, -1), first + lanes
        in_segment = (positions >= 0) & (positions < end) & (positions // per_row < counts.num_rows)
        row = tl.load(rows.order + positions // per_row, mask=in_segment, other=-1).to(tl.int64)
        tokens = row * per_row + positions % per_row
        mask = (row >= 0) & (tokens < counts.num_tokens)
    if args.STACK_RANK > 0:
        entry = _load_stack_entry(args, group.to(tl.int64), counts.num_groups, projection)
    else:
        width = pick(args.widths, projection)
        entry = load_entry(
            args.factors, group, counts.num_groups, args.num_inputs, width, projection=projection
        )
    return _Tile(tokens, mask, entry)


@triton.jit
def _load_stack_entry(
    args: AdapterArgs, group: tl.tensor, num_groups: tl.tensor, projection: tl.tensor
) -> LoadedEntry:
    stacks, is_used = args.factors, (group >= 0) & (group < num_groups)
    slot, expert = group // stacks.num_experts, group % stacks.num_experts
    rank, scale = tl.where(is_used, args.STACK_RANK, 0), 1.0
    if stacks.ranks_ptr is not None:
        slot_rank = tl.load(stacks.ranks_ptr + slot, mask=is_used, other=0)
        rank = tl.minimum(tl.maximum(slot_rank, 0), rank).to(tl.int32)
    if stacks.scales_ptr is not None:
        scale = tl.load(stacks.scales_ptr + slot, mask=is_used, other=0)
    a_ptr = _find_matrix(stacks.a, projection, slot, expert)
    b_ptr = _find_matrix(stacks.b, projection, slot, expert)
    return LoadedEntry(rank, a_ptr, b_ptr, scale, b_ptr, gain_offset=-1, bias_offset=-1)


@triton.jit
def _find_matrix(
    stacks: Stacks, projection: tl.tensor, slot: tl.tensor, expert: tl.tensor
) -> tl.tensor:
    offset = slot * pick(stacks.slot_strides, projection)
    return pick(stacks.ptrs, projection) + offset + expert * pick(stacks.expert_strides, projection)


@triton.jit
def _find_shrunk(
    args: AdapterArgs, counts: Counts, tile: _Tile, projection: tl.tensor, split: tl.tensor,
    ranks: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Pointers to these ranks of the tile's sums, and their mask."""
    CAPACITY: tl.constexpr = args.STACK_RANK if args.STACK_RANK > 0 else MAX_RANK
    first_token = (split * len(args.widths) + projection).to(tl.int64) * counts.num_tokens
    ptrs = args.shrunk_ptr + (first_token + tile.tokens) * CAPACITY + ranks
    return ptrs, tile.mask & (ranks < CAPACITY)


@triton.jit
def _shrink_block(
    args: AdapterArgs, tile: _Tile, ranks: tl.tensor, split: tl.tensor, num_splits: tl.tensor,
    blocks: Blocks,
) -> tl.tensor:  # fmt: skip
    x_ptrs = args.x_ptr + tile.tokens // args.tokens_per_input * args.x_row_stride
    sums = shrink_tile(
        x_ptrs, tile.mask, tile.entry.a_ptr, ranks, tile.entry.rank, args.num_inputs,
        split, num_splits, blocks.K, blocks.STAGES,
    )  # fmt: skip
    return tl.where(ranks < tile.entry.rank, sums, 0)  # or an infinite input would give NaN there


@triton.jit
def _load_b(
    args: AdapterArgs, entry: LoadedEntry, ranks: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """B[columns, ranks].T, with zeros past the rank and the width."""
    if args.STACK_RANK > 0:
        # A mask that could end inside 16 bytes would make the loads scalar. What lies between the
        # rank and that end may be stale, and 0 * inf is NaN.
        num_loaded = tl.minimum(tl.cdiv(entry.rank, 8) * 8, args.STACK_RANK)
        ptrs = entry.b_ptr + columns.to(tl.int64) * args.STACK_RANK + ranks
        b = tl.load(ptrs, mask=(ranks < num_loaded) & (columns < width), other=0)
        return tl.where(ranks < entry.rank, b, tl.zeros_like(b))
    else:
        ptrs = entry.b_ptr + ranks.to(tl.int64) * width + columns
        return tl.load(ptrs, mask=(ranks < entry.rank) & (columns < width), other=0)


@triton.jit
def _expand(
    args: AdapterArgs, counts: Counts, tile: _Tile, projection: tl.tensor,
    share: tl.tensor, num_shares: tl.tensor, first_split: tl.tensor, num_splits: tl.tensor,
    MAX_SPLITS: tl.constexpr, blocks: Blocks,
) -> None:  # fmt: skip
    """Expands every `num_shares`-th block of columns, from the sum of the given splits.

    One loop runs over the blocks of both columns and ranks, since Triton overlaps the loads of an
    innermost loop only.
    """
    entry, width = tile.entry, pick(args.widths, projection)
    row_stride = pick(args.out_row_strides, projection)
    row_ptrs = pick(args.out_ptrs, projection) + tile.tokens * row_stride
    rank_blocks = tl.maximum(tl.cdiv(entry.rank, blocks.EXPAND_R), 1)  # a gain needs no rank
    column_blocks = tl.cdiv(tl.cdiv(width, blocks.N) - share, num_shares)
    has_work = ~is_empty(entry) if args.IN_PLACE else entry.rank > 0
    num_steps = tl.where(has_work, column_blocks * rank_blocks, 0)
    delta, first_stored = tl.zeros((blocks.M, blocks.N), tl.float32), share * blocks.N
    for step in tl.range(num_steps, num_stages=blocks.STAGES):
        ranks = step % rank_blocks * blocks.EXPAND_R + tl.arange(0, blocks.EXPAND_R)
        column_block = share + step // rank_blocks * num_shares
        columns = column_block * blocks.N + tl.arange(0, blocks.N)[None, :]
        is_last = step % rank_blocks == rank_blocks - 1
        if args.IN_PLACE:
            y = tl.load(row_ptrs + columns, mask=tile.mask & (columns < width) & is_last, other=0)

        shrunk = tl.zeros((blocks.M, blocks.EXPAND_R), tl.float32)
        for split in tl.static_range(MAX_SPLITS):
            ptrs, mask = _find_shrunk(
                args, counts, tile, projection, first_split + split, ranks[None, :]
            )
            shrunk += tl.load(ptrs, mask=mask & (split < num_splits), other=0).to(tl.float32)
        shrunk = tl.where(ranks[None, :] < entry.rank, shrunk, 0)
        delta = dot_shrunk(shrunk, _load_b(args, entry, ranks[:, None], columns, width), delta)

        if is_last:
            # These equal `columns`, which would take registers for each stage of the pipeline.
            stored, out = first_stored + tl.arange(0, blocks.N)[None, :], delta * entry.scale
            if args.IN_PLACE:
                out = apply_gain_and_bias(y.to(tl.float32) + out, entry, stored, width)
            tl.store(row_ptrs + stored, out, mask=tile.mask & (stored < width))
            delta, first_stored = tl.zeros_like(delta), first_stored + num_shares * blocks.N


@triton.jit(do_not_specialize=COUNTS)
def shrink_kernel(
    args: AdapterArgs, num_groups: tl.tensor, num_rows: tl.tensor, tokens_per_row: tl.tensor,
    num_tokens: tl.tensor, num_splits: tl.tensor, blocks: Blocks, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """shrunk[split, p, token] = A @ x[token // tokens_per_input], over that split of the inputs

    Grid: (share of the tiles, share of the ranks * num_splits + split, projection p).
    """
    await_input(CHAINED)
    counts, projection = Counts(num_groups, num_rows, tokens_per_row, num_tokens), tl.program_id(2)
    share, num_shares = tl.program_id(1) // num_splits, tl.num_programs(1) // num_splits
    split = tl.program_id(1) % num_splits
    for index in range(tl.program_id(0), _count_tiles(args, counts, blocks.M), tl.num_programs(0)):
        tile = _load_tile(args, counts, index, projection, blocks.M)
        for block in range(share, tl.cdiv(tile.entry.rank, blocks.SHRINK_R), num_shares):
            ranks = block * blocks.SHRINK_R + tl.arange(0, blocks.SHRINK_R)[None, :]
            ptrs, mask = _find_shrunk(args, counts, tile, projection, split, ranks)
            tl.store(ptrs, _shrink_block(args, tile, ranks, split, num_splits, blocks), mask=mask)


@triton.jit(do_not_specialize=COUNTS)
def expand_kernel(
    args: AdapterArgs, num_groups: tl.tensor, num_rows: tl.tensor, tokens_per_row: tl.tensor,
    num_tokens: tl.tensor, num_splits: tl.tensor, MAX_SPLITS: tl.constexpr, blocks: Blocks,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """delta = scale * B @ sum(shrunk[:, p, token])
    out[p][token] = gain * (out[p][token] + delta) + bias if IN_PLACE, else delta

    Grid: (share of the tiles, share of the columns, projection p).
    """
    await_input(CHAINED)
    counts, projection = Counts(num_groups, num_rows, tokens_per_row, num_tokens), tl.program_id(2)
    share, num_shares = tl.program_id(1), tl.num_programs(1)
    if share * blocks.N >= pick(args.widths, projection):
        return
    for index in range(tl.program_id(0), _count_tiles(args, counts, blocks.M), tl.num_programs(0)):
        tile = _load_tile(args, counts, index, projection, blocks.M)
        _expand(
            args, counts, tile, projection, share, num_shares, 0, num_splits, MAX_SPLITS, blocks
        )


@triton.jit
def adapter_program(
    args: AdapterArgs, counts: Counts, program: tl.tensor,
    tile_programs: tl.tensor, num_shares: tl.tensor, blocks: Blocks,
) -> None:  # fmt: skip
    """One of [tile_programs, projections, num_shares] programs that shrink and then expand.

    The shares of a projection's columns each repeat the shrink, into a split of `shrunk` that is
    theirs alone. That reads A again from the L2 cache, but no program has to wait for another.
    """
    share, rest = program % num_shares, program // num_shares
    projection, first_tile = rest % len(args.widths), rest // len(args.widths)
    if share * blocks.N >= pick(args.widths, projection):
        return
    for index in range(first_tile, _count_tiles(args, counts, blocks.M), tile_programs):
        tile = _load_tile(args, counts, index, projection, blocks.M)
        for block in range(tl.cdiv(tile.entry.rank, blocks.SHRINK_R)):
            ranks = block * blocks.SHRINK_R + tl.arange(0, blocks.SHRINK_R)[None, :]
            ptrs, mask = _find_shrunk(args, counts, tile, projection, share, ranks)
            tl.store(ptrs, _shrink_block(args, tile, ranks, 0, 1, blocks), mask=mask)
        tl.debug_barrier()  # Other threads of this program read those sums.
        _expand(args, counts, tile, projection, share, num_shares, share, 1, 1, blocks)
