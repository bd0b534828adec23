"""LoRA on an engine's stacked factors in Triton.

A program multiplies a tile of one group's rows, or a single row where few share their factors. The
grid is (tile, part of it, slice), and depends on shapes alone.
"""

from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import (
    NO_SPILLS,
    SHRINK_K,
    as_matrix,
    dot_shrunk,
    find_segment,
    on_device_of,
    pick,
    segment_tiles,
    shrink_tile,
)
from ctx2lora_kernels.lora.slot_table import SlotArgs

_jit = triton.jit(
    do_not_specialize=["known", "num_slots", "experts", "rows", "rows_per_input", "splits"],
    do_not_specialize_on_alignment=["groups"],
)


@torch.inference_mode()  # which may write to any tensor, as the kernels do
def shrink(shrunk: Tensor, x: Tensor, a: list[Tensor], slots: SlotArgs) -> None:
    tiling = _Tiling(shrunk.shape[1], slots)
    if (splits := tiling.splits(a)) == 1:
        tiling.shrink(shrunk.zero_()[None], x, a)
    else:
        partial = shrunk.new_zeros(splits, *shrunk.shape)
        tiling.shrink(partial, x, a)
        torch.sum(partial, 0, out=shrunk)


def expand(out: Tensor, shrunk: Tensor, b: list[Tensor], offset: int, slots: SlotArgs) -> None:
    _Tiling(len(out), slots).expand(out, shrunk.contiguous()[None], b, offset)


def shrink_and_expand(
    out: Tensor, x: Tensor, a: list[Tensor], b: list[Tensor], offset: int, slots: SlotArgs
) -> None:
    tiling = _Tiling(len(out), slots)
    partial = x.new_empty(tiling.splits(a), len(a), len(out), a[0].shape[-2], dtype=torch.float32)
    tiling.shrink(partial, x, a)
    tiling.expand(out, partial, b, offset)


class _Tiling:
    """Partial sums are [splits, slices, rows, rank]."""

    def __init__(self, rows: int, slots: SlotArgs) -> None:
        (groups, order, starts), ranks, self._scales, num_slots, experts = slots
        count = num_slots * experts
        self._tile = tuning.stacked_tile(rows, count)
        self._tiles = self._busy = rows
        if order is None or tuning.is_tokenwise(rows, count):
            order = starts = None
        else:
            self._tiles = segment_tiles(rows, count, self._tile.block_m)
            self._busy = triton.cdiv(rows, self._tile.block_m)
        self._table = (groups, order, starts, ranks, len(groups), num_slots, experts, rows)

    def splits(self, a: list[Tensor]) -> int:
        """Of the inputs, until the GPU is full."""
        steps = triton.cdiv(a[0].shape[-1], 4 * SHRINK_K.value)
        room = tuning.target_programs() // max(self._busy * len(a), 1)
        return max(min(steps, tuning.SPLIT_ROWS // self._tile.block_m, room), 1)

    def shrink(self, partial: Tensor, x: Tensor, a: list[Tensor]) -> None:
        if partial.numel() == 0:
            return
        x, (splits, slices, rows, rank) = as_matrix(x), partial.shape
        block_r, _ = tuning.rank_blocks(rank, a[0].dtype)
        with on_device_of(x):
            shrink_kernel[self._tiles, triton.cdiv(rank, block_r) * splits, slices](
                partial, x, x.stride(0), rows // len(x), *_stack_arguments(a), *self._table,
                x.shape[1], splits, rank, self._tile.block_m, block_r,
                num_warps=tuning.SHRINK_WARPS, num_stages=tuning.SHRINK_STAGES, **NO_SPILLS,
            )  # fmt: skip

    def expand(self, out: Tensor, partial: Tensor, b: list[Tensor], offset: int) -> None:
        if partial.numel() == 0:
            return
        (splits, slices, _, rank), (block_m, block_n, warps) = partial.shape, self._tile
        widths = tuple(each.shape[-2] for each in b)
        offsets = tuple(accumulate(widths[:-1], initial=offset))
        blocks = min(triton.cdiv(max(widths), block_n), tuning.MOST_EXPAND_BLOCKS)
        _, block_r = tuning.rank_blocks(rank, b[0].dtype)
        with on_device_of(out):
            expand_kernel[self._tiles, blocks, slices](
                out, out.stride(0), partial, *_stack_arguments(b), *self._table, self._scales,
                widths, offsets, splits, rank, block_m, block_n, block_r,
                num_warps=warps, num_stages=1, **NO_SPILLS,
            )  # fmt: skip


def _stack_arguments(stacks: list[Tensor]) -> tuple[Any, ...]:
    by_expert = (each.stride(1) if each.dim() == 4 and each.shape[1] > 1 else 0 for each in stacks)
    return tuple(stacks), tuple(each.stride(0) for each in stacks), tuple(by_expert)


@triton.jit
def _tile(
    groups: tl.tensor, order: tl.tensor, starts: tl.tensor, ranks: tl.tensor, known: tl.tensor,
    num_slots: tl.tensor, experts: tl.tensor, rows: tl.tensor,
    MAX_RANK: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The program's group, its rows, which of them exist, and its rank: 0 for a spare tile."""
    count, places = num_slots * experts, tl.arange(0, BLOCK_M)[:, None]
    if order is None:
        group = tl.load(groups + tl.program_id(0), mask=tl.program_id(0) < known, other=-1)
        row, live = tl.program_id(0).to(tl.int64) + places, places == 0
        is_used = (group >= 0) & (group < count)
    else:
        total = tl.load(starts + count)
        group, first, end = find_segment(tl.program_id(0), starts, count, 1, total, BLOCK_M)
        inside = (first + places >= 0) & (first + places < tl.minimum(end, known))
        row = tl.load(order + first + places, mask=inside, other=-1).to(tl.int64)
        live, is_used = (row >= 0) & (row < rows), first < end
    rank = tl.where(is_used, MAX_RANK, 0)
    if ranks is not None:
        rank = tl.minimum(tl.load(ranks + group // experts, mask=is_used, other=0), rank)
    return group.to(tl.int64), row, live, rank


@triton.jit
def _matrix(
    stacks: tl.tuple, slot_strides: tl.tuple, expert_strides: tl.tuple,
    group: tl.tensor, experts: tl.tensor,
) -> tl.tensor:  # fmt: skip
    own = tl.program_id(2)
    start = group // experts * pick(slot_strides, own) + group % experts * pick(expert_strides, own)
    return pick(stacks, own) + start


@_jit
def shrink_kernel(
    partial: tl.tensor, x: tl.tensor, x_stride: tl.tensor, rows_per_input: tl.tensor,
    stacks: tl.tuple, slot_strides: tl.tuple, expert_strides: tl.tuple,
    groups: tl.tensor, order: tl.tensor, starts: tl.tensor, ranks: tl.tensor, known: tl.tensor,
    num_slots: tl.tensor, experts: tl.tensor, rows: tl.tensor,
    inputs: tl.tensor, splits: tl.tensor,
    MAX_RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    group, row, live, rank = _tile(
        groups, order, starts, ranks, known, num_slots, experts, rows, MAX_RANK, BLOCK_M
    )
    split, first = tl.program_id(1) % splits, tl.program_id(1) // splits * BLOCK_R
    if first >= rank:
        return
    own = first + tl.arange(0, BLOCK_R)[None, :]
    a = _matrix(stacks, slot_strides, expert_strides, group, experts)
    x += row // rows_per_input * x_stride
    sums = shrink_tile(x, live, a, own, rank, inputs, split, splits)
    partial += ((split * len(stacks) + tl.program_id(2)).to(tl.int64) * rows + row) * MAX_RANK
    tl.store(partial + own, tl.where(own < rank, sums, 0), mask=live & (own < MAX_RANK))


@_jit
def expand_kernel(
    out: tl.tensor, out_stride: tl.tensor, partial: tl.tensor,
    stacks: tl.tuple, slot_strides: tl.tuple, expert_strides: tl.tuple,
    groups: tl.tensor, order: tl.tensor, starts: tl.tensor, ranks: tl.tensor, known: tl.tensor,
    num_slots: tl.tensor, experts: tl.tensor, rows: tl.tensor, scales: tl.tensor,
    widths: tl.tuple, offsets: tl.tuple, splits: tl.tensor,
    MAX_RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    group, row, live, rank = _tile(
        groups, order, starts, ranks, known, num_slots, experts, rows, MAX_RANK, BLOCK_M
    )
    width = pick(widths, tl.program_id(2))
    if (rank <= 0) | (tl.program_id(1) * BLOCK_N >= width):
        return
    scale = 1.0 if scales is None else tl.load(scales + group // experts)
    b = _matrix(stacks, slot_strides, expert_strides, group, experts)
    out += row * out_stride + pick(offsets, tl.program_id(2))
    partial += (tl.program_id(2).to(tl.int64) * rows + row) * MAX_RANK
    # A mask that could end inside 16 bytes would make the loads scalar.
    loaded = tl.minimum(tl.cdiv(rank, 8) * 8, MAX_RANK)
    for start in tl.range(
        tl.program_id(1) * BLOCK_N, width, tl.num_programs(1) * BLOCK_N, num_stages=1
    ):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        delta = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for block in tl.range(tl.cdiv(rank, BLOCK_R), num_stages=1):
            own = block * BLOCK_R + tl.arange(0, BLOCK_R)
            shrunk = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
            for split in range(splits):
                sums = partial + rows.to(tl.int64) * split * len(stacks) * MAX_RANK + own[None, :]
                shrunk += tl.load(sums, mask=live & (own[None, :] < loaded), other=0).to(tl.float32)
            inside = (own[:, None] < loaded) & (columns < width)
            factor = tl.load(b + columns.to(tl.int64) * MAX_RANK + own[:, None], inside, other=0)
            # What lies past the rank may be stale, and 0 times infinity is no 0.
            factor = tl.where(own[:, None] < rank, factor, tl.zeros_like(factor))
            delta = dot_shrunk(tl.where(own[None, :] < rank, shrunk, 0), factor, delta)
        y = tl.load(out + columns, mask=live & (columns < width), other=0).to(tl.float32)
        tl.store(out + columns, y + scale * delta, mask=live & (columns < width))
