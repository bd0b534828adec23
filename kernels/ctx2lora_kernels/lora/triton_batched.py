"""Batched LoRA in Triton: which kernels run, and on what grid.

Grids depend on shapes alone, so a captured graph replays with other adapters.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import (
    NO_SPILLS,
    SHRINK_K,
    as_matrix,
    on_device_of,
    pool_arguments,
    segment_tiles,
)
from ctx2lora_kernels.lora import triton_decode, triton_prefill
from ctx2lora_kernels.lora.batched import kernel_for
from ctx2lora_kernels.lora.pool import MAX_RANK
from ctx2lora_kernels.lora.row_table import LoraArgs


def add_deltas(outs: list[Tensor], x: Tensor, lora: LoraArgs) -> None:
    if x.numel() == 0 or not any(out.numel() for out in outs):
        return
    x = as_matrix(x)
    matrices = tuple(out.view(len(x), out.shape[-1]) for out in outs)
    with on_device_of(x):
        path, *tile = kernel_for(matrices, x, lora)
        if path == "segmented":
            grouped = Grouped(x, _widths(matrices), lora, tuning.LoraTile(*tile))
            grouped.shrink()
            grouped.expand(matrices)
        else:
            launch = _fused if path == "fused" else _split_k
            launch(matrices, x, lora, len(x) // len(lora.rows.ids))


class Grouped:
    """Projections of one input, on tiles of tokens that share an adapter."""

    def __init__(
        self,
        x: Tensor,
        widths: Sequence[int],
        lora: LoraArgs,
        tile: tuning.LoraTile,
        pool_location: Tensor | None = None,
        is_split: bool = True,
    ) -> None:
        (tokens, inputs), slots = x.shape, len(lora.table)
        self.args, self.pool = lora, pool_arguments(*lora[:3], pool_location)
        self._x, self._widths, self._tile = x, tuple(widths), tile
        self._rows = (lora.rows.order, lora.rows.starts, len(lora.rows.ids))
        self._sizes = (tokens // len(lora.rows.ids), inputs)
        self._tiles = segment_tiles(tokens, slots, tile.block_m)
        self._shrink_r, self._expand_r = tuning.rank_blocks(lora.rank_hint, lora.factors.dtype)
        self._rank_blocks = triton.cdiv(max(lora.rank_hint, 1), self._shrink_r)
        most = min(triton.cdiv(inputs, 4 * SHRINK_K.value), tuning.SPLIT_ROWS // tile.block_m)
        programs = triton.cdiv(tokens, tile.block_m) * self._rank_blocks * len(widths)
        self.splits = _splits(programs, most) if is_split else 1
        self.partial = _partial_sums(x, len(widths), self.splits)

    def shrink(self) -> None:
        triton_prefill.shrink[self._tiles, self._rank_blocks * self.splits, len(self._widths)](
            self._x, self._x.stride(0), *self._rows, *self.pool, self.partial,
            *self._sizes, self._widths, self.splits, self._tile.block_m, self._shrink_r,
            num_warps=tuning.SHRINK_WARPS, num_stages=tuning.SHRINK_STAGES, **NO_SPILLS,
        )  # fmt: skip

    def expand(self, outs: tuple[Tensor, ...]) -> None:
        block_m, block_n, warps = self._tile
        blocks = min(triton.cdiv(max(self._widths), block_n), tuning.MOST_EXPAND_BLOCKS)
        triton_prefill.expand[self._tiles, blocks, len(outs)](
            self.partial, *self._rows, *self.pool, outs, _strides(outs),
            *self._sizes, self._widths, self.splits, block_m, block_n, self._expand_r,
            num_warps=warps, num_stages=1, **NO_SPILLS,
        )  # fmt: skip

    def shrink_and_expand(self, outs: tuple[Tensor]) -> None:
        block_m, block_n, warps = tuning.FUSED_TILE
        triton_prefill.fused[(segment_tiles(len(self._x), len(self.args.table), block_m),)](
            self._x, self._x.stride(0), *self._rows, *self.pool, self.partial,
            *outs, *_strides(outs), *self._sizes, *self._widths,
            block_m, block_n, self._shrink_r, self._expand_r,
            num_warps=warps, num_stages=tuning.SHRINK_STAGES, **NO_SPILLS,
        )  # fmt: skip


def _fused(outs: tuple[Tensor, ...], x: Tensor, lora: LoraArgs, length: int) -> None:
    tokens, inputs = x.shape
    blocks = triton.cdiv(max(_widths(outs)), triton_decode.BLOCK_N.value)
    grid = (tokens, _splits(tokens * len(outs), blocks), len(outs))
    triton_decode.fused[grid](
        x,
        x.stride(0),
        lora.rows.ids,
        *pool_arguments(*lora[:3]),
        outs,
        _strides(outs),
        length,
        inputs,
        _widths(outs),
        num_warps=tuning.DECODE_WARPS,
    )


def _split_k(outs: tuple[Tensor, ...], x: Tensor, lora: LoraArgs, length: int) -> None:
    tokens, inputs = x.shape
    rank_blocks = triton.cdiv(max(lora.rank_hint, 1), triton_decode.BLOCK_R.value)
    steps = min(triton.cdiv(inputs, triton_decode.BLOCK_K.value), triton_decode.MAX_SPLITS.value)
    splits = _splits(tokens * rank_blocks * len(outs), steps)
    partial = _partial_sums(x, len(outs), splits)
    shapes = (length, inputs, _widths(outs), splits)
    triton_decode.shrink[tokens, rank_blocks * splits, len(outs)](
        x,
        x.stride(0),
        lora.rows.ids,
        *pool_arguments(*lora[:3]),
        partial,
        *shapes,
        num_warps=tuning.DECODE_WARPS,
    )
    blocks = triton.cdiv(max(_widths(outs)), triton_decode.BLOCK_N.value)
    triton_decode.expand[tokens, blocks, len(outs)](
        partial,
        lora.rows.ids,
        *pool_arguments(*lora[:3]),
        outs,
        _strides(outs),
        *shapes,
        num_warps=tuning.DECODE_WARPS,
    )


def _splits(programs: int, most: int) -> int:
    """Into how many parts to cut each program's work so that the GPU is full."""
    return max(1, min(most, tuning.target_programs() // programs))


def _partial_sums(x: Tensor, projections: int, splits: int) -> Tensor:
    """Sized for the highest rank; only the true ranks are written or read."""
    return x.new_empty(x.shape[0], projections, splits, MAX_RANK, dtype=torch.float32)


def _widths(outs: tuple[Tensor, ...]) -> tuple[int, ...]:
    return tuple(out.shape[1] for out in outs)


def _strides(outs: tuple[Tensor, ...]) -> tuple[int, ...]:
    return tuple(out.stride(0) for out in outs)
