"""LoRA on an engine's stacked factors in Triton.

A program takes a *tile* of rows of one group (see `SlotArgs`), or a single row where few rows share
their factors. Grids depend on shapes alone.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import (
    NO_SPILLS,
    as_matrix,
    dot_shrunk,
    find_segment,
    on_device_of,
    pick,
    segment_tiles,
    shrink_tile,
)
from ctx2lora_kernels.lora.slot_table import SlotArgs


@torch.inference_mode()  # which may write to any tensor, as the kernels do
def shrink(shrunk: Tensor, x: Tensor, a: list[Tensor], slots: SlotArgs) -> None:
    launcher = _RowTiles(shrunk.shape[1], slots)
    if (splits := launcher.count_splits(a)) == 1:
        launcher.shrink(shrunk.zero_()[None], x, a)
    else:
        by_split = shrunk.new_zeros(splits, *shrunk.shape)
        launcher.shrink(by_split, x, a)
        torch.sum(by_split, 0, out=shrunk)


def expand(out: Tensor, shrunk: Tensor, b: list[Tensor], offset: int, slots: SlotArgs) -> None:
    _RowTiles(len(out), slots).expand(out, shrunk.contiguous()[None], b, offset)


def shrink_and_expand(
    out: Tensor, x: Tensor, a: list[Tensor], b: list[Tensor], offset: int, slots: SlotArgs
) -> None:
    launcher = _RowTiles(len(out), slots)
    splits = launcher.count_splits(a)
    shrunk = x.new_empty(splits, len(a), len(out), a[0].shape[-2], dtype=torch.float32)
    launcher.shrink(shrunk, x, a)
    launcher.expand(out, shrunk, b, offset)


class _SlotPointers(NamedTuple):
    """The tensors of a `SlotArgs`. Without an order, each row has a program of its own."""

    groups_ptr: tl.tensor
    order_ptr: tl.tensor
    starts_ptr: tl.tensor
    ranks_ptr: tl.tensor
    scales_ptr: tl.tensor


class _StackPointers(NamedTuple):
    """Each field has an element for each slice."""

    ptrs: tl.tuple
    slot_strides: tl.tuple
    expert_strides: tl.tuple  # 0 where all experts share a matrix


def _stack_pointers(stacks: list[Tensor]) -> _StackPointers:
    by_expert = (each.stride(1) if each.dim() == 4 and each.shape[1] > 1 else 0 for each in stacks)
    return _StackPointers(tuple(stacks), tuple(each.stride(0) for each in stacks), tuple(by_expert))


class _RowTiles:
    """Cuts `rows` rows into tiles, in the same way for the shrink and the expand."""

    def __init__(self, rows: int, slots: SlotArgs) -> None:
        (groups, order, starts), num_groups = slots.rows, slots.num_slots * slots.num_experts
        self._slots, self._tile = slots, tuning.stacked_tile(rows, num_groups)
        self._tiles = self._busy_tiles = rows
        if order is None or tuning.is_tokenwise(rows, num_groups):
            order = starts = None
        else:
            self._tiles = segment_tiles(rows, num_groups, self._tile.block_m)
            self._busy_tiles = triton.cdiv(rows, self._tile.block_m)
        self._pointers = _SlotPointers(groups, order, starts, slots.ranks, slots.scales)

    def count_splits(self, a: list[Tensor]) -> int:
        programs = max(self._busy_tiles * len(a), 1)
        return tuning.shrink_splits(programs, a[0].shape[-1], self._tile.block_m)

    def shrink(self, shrunk: Tensor, x: Tensor, a: list[Tensor]) -> None:
        if shrunk.numel() == 0:
            return
        x, slots, (splits, slices, rows, rank) = as_matrix(x), self._slots, shrunk.shape
        block_r, _ = tuning.rank_blocks(rank, a[0].dtype)
        with on_device_of(x):
            shrink_kernel[self._tiles, triton.cdiv(rank, block_r) * splits, slices](
                shrunk_ptr=shrunk, x_ptr=x, x_row_stride=x.stride(0), a=_stack_pointers(a),
                slots=self._pointers, num_ids=len(slots.rows.ids),
                num_slots=slots.num_slots, num_experts=slots.num_experts, num_rows=rows,
                num_splits=splits, rows_per_input=rows // len(x), num_inputs=x.shape[1],
                MAX_RANK=rank, BLOCK_M=self._tile.block_m, BLOCK_R=block_r,
                num_warps=tuning.SHRINK_WARPS, num_stages=tuning.SHRINK_STAGES, **NO_SPILLS,
            )  # fmt: skip

    def expand(self, out: Tensor, shrunk: Tensor, b: list[Tensor], offset: int) -> None:
        if shrunk.numel() == 0:
            return
        tile, slots, (splits, slices, rows, rank) = self._tile, self._slots, shrunk.shape
        widths = tuple(each.shape[-2] for each in b)
        offsets = tuple(accumulate(widths[:-1], initial=offset))
        blocks = min(triton.cdiv(max(widths), tile.block_n), tuning.MAX_EXPAND_BLOCKS)
        _, block_r = tuning.rank_blocks(rank, b[0].dtype)
        with on_device_of(out):
            expand_kernel[self._tiles, blocks, slices](
                out_ptr=out, out_row_stride=out.stride(0), shrunk_ptr=shrunk, b=_stack_pointers(b),
                slots=self._pointers, num_ids=len(slots.rows.ids),
                num_slots=slots.num_slots, num_experts=slots.num_experts, num_rows=rows,
                num_splits=splits, widths=widths, offsets=offsets,
                MAX_RANK=rank, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_R=block_r,
                num_warps=tile.warps, num_stages=1, **NO_SPILLS,
            )  # fmt: skip


@triton.jit
def _find_tile(
    slots: _SlotPointers, num_ids: tl.tensor, num_slots: tl.tensor, num_experts: tl.tensor,
    num_rows: tl.tensor, MAX_RANK: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's group, its rows and their mask as columns, and its rank: 0 if it is spare."""
    tile, num_groups = tl.program_id(0), num_slots * num_experts
    lanes = tl.arange(0, BLOCK_M)[:, None]
    if slots.order_ptr is None:
        group = tl.load(slots.groups_ptr + tile, mask=tile < num_ids, other=-1)
        rows, mask = tile.to(tl.int64) + lanes, lanes == 0
        is_used = (group >= 0) & (group < num_groups)
    else:
        num_adapted = tl.load(slots.starts_ptr + num_groups)
        group, first, end = find_segment(
            tile, slots.starts_ptr, num_groups, 1, num_adapted, BLOCK_M
        )
        in_segment = (first + lanes >= 0) & (first + lanes < tl.minimum(end, num_ids))
        rows = tl.load(slots.order_ptr + first + lanes, mask=in_segment, other=-1).to(tl.int64)
        mask, is_used = (rows >= 0) & (rows < num_rows), first < end
    rank = tl.where(is_used, MAX_RANK, 0)
    if slots.ranks_ptr is not None:
        slot_rank = tl.load(slots.ranks_ptr + group // num_experts, mask=is_used, other=0)
        rank = tl.minimum(slot_rank, rank)
    return group.to(tl.int64), rows, mask, rank


@triton.jit
def _find_matrix(
    stacks: _StackPointers, part: tl.tensor, group: tl.tensor, num_experts: tl.tensor
) -> tl.tensor:
    """Points to the group's matrix in the stack of slice `part`."""
    offset = group // num_experts * pick(stacks.slot_strides, part)
    offset += group % num_experts * pick(stacks.expert_strides, part)
    return pick(stacks.ptrs, part) + offset


_COUNTS = ["num_ids", "num_slots", "num_experts", "num_rows", "num_splits"]


@triton.jit(do_not_specialize=[*_COUNTS, "rows_per_input"])
def shrink_kernel(
    shrunk_ptr: tl.tensor, x_ptr: tl.tensor, x_row_stride: tl.tensor, a: _StackPointers,
    slots: _SlotPointers, num_ids: tl.tensor, num_slots: tl.tensor, num_experts: tl.tensor,
    num_rows: tl.tensor, num_splits: tl.tensor, rows_per_input: tl.tensor, num_inputs: tl.tensor,
    MAX_RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """shrunk[split, s, row] = a[s][group] @ x[row // rows_per_input], over that split of the inputs

    shrunk: [num_splits, num_slices, num_rows, MAX_RANK]
    x:      [num_rows / rows_per_input, num_inputs]
    a[s]:   [num_slots, num_experts, MAX_RANK, num_inputs]

    Grid: (tile, block of ranks * num_splits + split, slice s).
    """
    group, rows, mask, rank = _find_tile(
        slots, num_ids, num_slots, num_experts, num_rows, MAX_RANK, BLOCK_M
    )
    split, first = tl.program_id(1) % num_splits, tl.program_id(1) // num_splits * BLOCK_R
    if first >= rank:
        return
    ranks, part = first + tl.arange(0, BLOCK_R)[None, :], tl.program_id(2)
    a_ptr = _find_matrix(a, part, group, num_experts)
    x_ptrs = x_ptr + rows // rows_per_input * x_row_stride
    sums = shrink_tile(x_ptrs, mask, a_ptr, ranks, rank, num_inputs, split, num_splits)
    shrunk_ptr += ((split * len(a.ptrs) + part).to(tl.int64) * num_rows + rows) * MAX_RANK
    tl.store(shrunk_ptr + ranks, tl.where(ranks < rank, sums, 0), mask=mask & (ranks < MAX_RANK))


@triton.jit(do_not_specialize=_COUNTS)
def expand_kernel(
    out_ptr: tl.tensor, out_row_stride: tl.tensor, shrunk_ptr: tl.tensor, b: _StackPointers,
    slots: _SlotPointers, num_ids: tl.tensor, num_slots: tl.tensor, num_experts: tl.tensor,
    num_rows: tl.tensor, num_splits: tl.tensor, widths: tl.tuple, offsets: tl.tuple,
    MAX_RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """out[row, offsets[s]:][:widths[s]] += scales[slot] * b[s][group] @ sum(shrunk[:, s, row])

    out:    [num_rows, columns]
    shrunk: [num_splits, num_slices, num_rows, MAX_RANK]
    b[s]:   [num_slots, num_experts, widths[s], MAX_RANK]

    Grid: (tile, share of the columns, slice s).
    """
    group, rows, mask, rank = _find_tile(
        slots, num_ids, num_slots, num_experts, num_rows, MAX_RANK, BLOCK_M
    )
    part, first = tl.program_id(2), tl.program_id(1) * BLOCK_N
    width = pick(widths, part)
    if (rank <= 0) | (first >= width):
        return
    scale = 1.0 if slots.scales_ptr is None else tl.load(slots.scales_ptr + group // num_experts)
    b_ptr = _find_matrix(b, part, group, num_experts)
    out_ptr += rows * out_row_stride + pick(offsets, part)
    shrunk_ptr += (part.to(tl.int64) * num_rows + rows) * MAX_RANK
    # A mask that could end inside 16 bytes would make the loads scalar.
    num_loaded = tl.minimum(tl.cdiv(rank, 8) * 8, MAX_RANK)
    for start in tl.range(first, width, tl.num_programs(1) * BLOCK_N, num_stages=1):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        delta = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for block in tl.range(tl.cdiv(rank, BLOCK_R), num_stages=1):
            ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)
            across, down = ranks[None, :], ranks[:, None]
            shrunk = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
            for split in range(num_splits):
                ptrs = shrunk_ptr + num_rows.to(tl.int64) * split * len(widths) * MAX_RANK + across
                shrunk += tl.load(ptrs, mask=mask & (across < num_loaded), other=0).to(tl.float32)
            b_mask = (down < num_loaded) & (columns < width)
            factor = tl.load(b_ptr + columns.to(tl.int64) * MAX_RANK + down, mask=b_mask, other=0)
            # Both sides are zeroed past the rank: values there may be stale, and 0 * inf is NaN.
            factor = tl.where(down < rank, factor, tl.zeros_like(factor))
            delta = dot_shrunk(tl.where(across < rank, shrunk, 0), factor, delta)
        y = tl.load(out_ptr + columns, mask=mask & (columns < width), other=0).to(tl.float32)
        tl.store(out_ptr + columns, y + scale * delta, mask=mask & (columns < width))
