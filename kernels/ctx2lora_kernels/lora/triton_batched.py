"""Batched LoRA in Triton: which kernels run, and on what grid.

Grids depend on shapes alone, so a captured graph replays with other adapters.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import NO_SPILLS, as_matrix, on_device_of, segment_tiles
from ctx2lora_kernels.lora import triton_decode, triton_prefill
from ctx2lora_kernels.lora.batched import kernel_for
from ctx2lora_kernels.lora.pool import MAX_RANK
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.lora.triton_pool import LoraPointers, lora_pointers


def add_deltas(outs: list[Tensor], x: Tensor, lora: LoraArgs) -> None:
    if x.numel() == 0 or not any(out.numel() for out in outs):
        return
    x, widths = as_matrix(x), tuple(out.shape[-1] for out in outs)
    matrices = tuple(out.view(len(x), out.shape[-1]) for out in outs)
    with on_device_of(x):
        path, *tile = kernel_for(matrices, x, lora)
        if path == "segmented":
            tiled = TiledLora(x, widths, lora, tuning.LoraTile(*tile))
            tiled.shrink()
            tiled.expand(matrices)
        else:
            launch = _fused_by_token if path == "fused" else _split_by_token
            launch(matrices, widths, x, lora)


class PendingDelta(NamedTuple):
    """The arguments with which a kernel expands a shrink's sums. The default has no adapters."""

    pointers: LoraPointers | None = None
    site: int = 0
    num_slots: int = 0
    num_splits: int = 0

    def count_tiles(self, num_tokens: int, block_m: int) -> int:
        """The number of programs for a kernel that calls `token_tile`."""
        if self.pointers is None or block_m == 1:
            return -(-num_tokens // block_m)
        return segment_tiles(num_tokens, self.num_slots + 1, block_m)


class TiledLora:
    """Launches the tiled kernels for projections of one input, whose outputs have `widths`.

    After `shrink`, either call `expand` or hand `delta` to a kernel that expands as it does other
    work. `shrink_and_expand` does both in one launch, and needs `is_split=False`.
    """

    def __init__(
        self,
        x: Tensor,
        widths: tuple[int, ...],
        lora: LoraArgs,
        tile: tuning.LoraTile,
        pool_location: Tensor | None = None,
        is_split: bool = True,
    ) -> None:
        (tokens, inputs), num_slots = x.shape, len(lora.table)
        self._x, self._widths, self._tile = x, widths, tile
        self._num_rows = len(lora.rows.ids)
        self._tokens_per_row = tokens // self._num_rows
        self._tiles = segment_tiles(tokens, num_slots, tile.block_m)
        self._shrink_r, self._expand_r = tuning.rank_blocks(lora.rank_hint, lora.factors.dtype)
        self._rank_blocks = triton.cdiv(max(lora.rank_hint, 1), self._shrink_r)
        programs = triton.cdiv(tokens, tile.block_m) * self._rank_blocks * len(widths)
        splits = tuning.shrink_splits(programs, inputs, tile.block_m) if is_split else 1
        pointers = lora_pointers(lora, _new_shrunk(x, len(widths), splits), pool_location)
        self.delta = PendingDelta(pointers, lora.site, num_slots, splits)

    def shrink(self) -> None:
        x, (pointers, site, num_slots, splits) = self._x, self.delta
        triton_prefill.shrink_kernel[self._tiles, self._rank_blocks * splits, len(self._widths)](
            x_ptr=x, x_row_stride=x.stride(0),
            lora=pointers, site=site, num_slots=num_slots, num_splits=splits,
            num_rows=self._num_rows, tokens_per_row=self._tokens_per_row,
            num_inputs=x.shape[1], widths=self._widths,
            BLOCK_M=self._tile.block_m, BLOCK_R=self._shrink_r,
            num_warps=tuning.SHRINK_WARPS, num_stages=tuning.SHRINK_STAGES, **NO_SPILLS,
        )  # fmt: skip

    def expand(self, outs: tuple[Tensor, ...]) -> None:
        tile, (pointers, site, num_slots, splits) = self._tile, self.delta
        blocks = min(triton.cdiv(max(self._widths), tile.block_n), tuning.MAX_EXPAND_BLOCKS)
        triton_prefill.expand_kernel[self._tiles, blocks, len(outs)](
            out_ptrs=outs, out_row_strides=_row_strides(outs),
            lora=pointers, site=site, num_slots=num_slots, num_splits=splits,
            num_rows=self._num_rows, tokens_per_row=self._tokens_per_row,
            num_inputs=self._x.shape[1], widths=self._widths,
            BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_R=self._expand_r,
            num_warps=tile.warps, num_stages=1, **NO_SPILLS,
        )  # fmt: skip

    def shrink_and_expand(self, out: Tensor) -> None:
        x, tile, (pointers, site, num_slots, _) = self._x, tuning.FUSED_TILE, self.delta
        triton_prefill.fused_kernel[(segment_tiles(len(x), num_slots, tile.block_m),)](
            x_ptr=x, x_row_stride=x.stride(0), out_ptr=out, out_row_stride=out.stride(0),
            lora=pointers, site=site, num_slots=num_slots,
            num_rows=self._num_rows, tokens_per_row=self._tokens_per_row,
            num_inputs=x.shape[1], width=out.shape[1],
            BLOCK_M=tile.block_m, BLOCK_N=tile.block_n,
            SHRINK_R=self._shrink_r, EXPAND_R=self._expand_r,
            num_warps=tile.warps, num_stages=tuning.SHRINK_STAGES, **NO_SPILLS,
        )  # fmt: skip


def _fused_by_token(
    outs: tuple[Tensor, ...], widths: tuple[int, ...], x: Tensor, lora: LoraArgs
) -> None:
    (tokens, inputs), blocks = x.shape, triton.cdiv(max(widths), tuning.DECODE_BLOCK_N)
    shares = tuning.splits_to_fill(tokens * len(outs), blocks)
    triton_decode.fused_kernel[tokens, shares, len(outs)](
        x_ptr=x, x_row_stride=x.stride(0), out_ptrs=outs, out_row_strides=_row_strides(outs),
        lora=lora_pointers(lora, None), site=lora.site, num_slots=len(lora.table),
        tokens_per_row=tokens // len(lora.rows.ids), num_inputs=inputs, widths=widths,
        num_warps=tuning.DECODE_WARPS,
    )  # fmt: skip


def _split_by_token(
    outs: tuple[Tensor, ...], widths: tuple[int, ...], x: Tensor, lora: LoraArgs
) -> None:
    (tokens, inputs), blocks = x.shape, triton.cdiv(max(widths), tuning.DECODE_BLOCK_N)
    num_slots, tokens_per_row = len(lora.table), tokens // len(lora.rows.ids)
    rank_blocks = triton.cdiv(max(lora.rank_hint, 1), tuning.DECODE_BLOCK_R)
    max_splits = min(triton.cdiv(inputs, tuning.DECODE_BLOCK_K), tuning.MAX_SPLITS)
    splits = tuning.splits_to_fill(tokens * rank_blocks * len(outs), max_splits)
    pointers = lora_pointers(lora, _new_shrunk(x, len(outs), splits))
    triton_decode.shrink_kernel[tokens, rank_blocks * splits, len(outs)](
        x_ptr=x, x_row_stride=x.stride(0),
        lora=pointers, site=lora.site, num_slots=num_slots, num_splits=splits,
        tokens_per_row=tokens_per_row, num_inputs=inputs, widths=widths,
        num_warps=tuning.DECODE_WARPS,
    )  # fmt: skip
    triton_decode.expand_kernel[tokens, blocks, len(outs)](
        out_ptrs=outs, out_row_strides=_row_strides(outs),
        lora=pointers, site=lora.site, num_slots=num_slots, num_splits=splits,
        tokens_per_row=tokens_per_row, num_inputs=inputs, widths=widths,
        num_warps=tuning.DECODE_WARPS,
    )  # fmt: skip


def _new_shrunk(x: Tensor, projections: int, splits: int) -> Tensor:
    return x.new_empty(x.shape[0], projections, splits, MAX_RANK, dtype=torch.float32)


def _row_strides(outs: tuple[Tensor, ...]) -> tuple[int, ...]:
    return tuple(out.stride(0) for out in outs)
