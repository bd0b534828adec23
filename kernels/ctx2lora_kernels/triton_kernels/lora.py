"""Batched LoRA in Triton: which kernels run, and on what grid.

Grids depend on shapes alone, so a captured graph replays with other adapters.
"""

import torch
import triton
from torch import Tensor

from ctx2lora_kernels import tuning
from ctx2lora_kernels.pool import MAX_RANK
from ctx2lora_kernels.rows import LoraArgs
from ctx2lora_kernels.triton_kernels import lora_decode, lora_prefill
from ctx2lora_kernels.triton_kernels.common import (
    NO_SPILLS,
    SHRINK_K,
    as_matrix,
    on_device_of,
    segment_tiles,
)


def add_deltas(
    outs: list[Tensor], x: Tensor, lora: LoraArgs, path: tuning.LoraPath | None = None
) -> None:
    if x.numel() == 0:
        return
    x = as_matrix(x)
    matrices = tuple(out.view(-1, out.shape[-1]) for out in outs)
    length = x.shape[0] // lora.ids.shape[0]
    path = path or tuning.lora_path(x.shape[0], length, lora.rank_hint)
    launch = {"fused": _fused, "split_k": _split_k, "segmented": _segmented}[path]
    with on_device_of(x):
        launch(matrices, x, lora, length)


def _fused(outs: tuple[Tensor, ...], x: Tensor, lora: LoraArgs, length: int) -> None:
    tokens, inputs = x.shape
    blocks = triton.cdiv(max(_widths(outs)), lora_decode.BLOCK_N.value)
    grid = (tokens, _splits(tokens * len(outs), blocks), len(outs))
    lora_decode.fused[grid](
        x,
        x.stride(0),
        lora.ids,
        *_pool(lora),
        outs,
        _strides(outs),
        length,
        inputs,
        _widths(outs),
        num_warps=tuning.DECODE_WARPS,
    )


def _split_k(outs: tuple[Tensor, ...], x: Tensor, lora: LoraArgs, length: int) -> None:
    tokens, inputs = x.shape
    rank_blocks = triton.cdiv(max(lora.rank_hint, 1), lora_decode.BLOCK_R.value)
    steps = min(triton.cdiv(inputs, lora_decode.BLOCK_K.value), lora_decode.MAX_SPLITS.value)
    splits = _splits(tokens * rank_blocks * len(outs), steps)
    partial = _partial_sums(x, len(outs), splits)
    shapes = (length, inputs, _widths(outs), splits)
    lora_decode.shrink[tokens, rank_blocks * splits, len(outs)](
        x, x.stride(0), lora.ids, *_pool(lora), partial, *shapes, num_warps=tuning.DECODE_WARPS
    )
    blocks = triton.cdiv(max(_widths(outs)), lora_decode.BLOCK_N.value)
    lora_decode.expand[tokens, blocks, len(outs)](
        partial,
        lora.ids,
        *_pool(lora),
        outs,
        _strides(outs),
        *shapes,
        num_warps=tuning.DECODE_WARPS,
    )


def _segmented(outs: tuple[Tensor, ...], x: Tensor, lora: LoraArgs, length: int) -> None:
    tokens, inputs = x.shape
    slots = lora.table.shape[0]
    tile = tuning.prefill_tile(
        tokens, min(slots, len(lora.ids)), lora.rank_hint, lora.factors.dtype
    )
    block_m, block_r = tile.block_m, tile.shrink_block_r
    tiles = segment_tiles(tokens, slots, block_m)
    rank_blocks = triton.cdiv(max(lora.rank_hint, 1), block_r)
    steps = min(triton.cdiv(inputs, 4 * SHRINK_K.value), tuning.PREFILL_MAX_SPLITS)
    splits = _splits(triton.cdiv(tokens, block_m) * rank_blocks * len(outs), steps)
    partial = _partial_sums(x, len(outs), splits)
    rows = (lora.order, lora.starts, lora.order.shape[0])
    shapes = (length, inputs, _widths(outs), splits)
    lora_prefill.shrink[tiles, rank_blocks * splits, len(outs)](
        x,
        x.stride(0),
        *rows,
        *_pool(lora),
        partial,
        *shapes,
        block_m,
        block_r,
        num_warps=tuning.SHRINK_WARPS,
        num_stages=tuning.SHRINK_STAGES,
        **NO_SPILLS,
    )
    blocks = triton.cdiv(max(_widths(outs)), lora_prefill.BLOCK_N.value)
    lora_prefill.expand[tiles, blocks, len(outs)](
        partial,
        *rows,
        *_pool(lora),
        outs,
        _strides(outs),
        *shapes,
        block_m,
        tile.expand_block_r,
        num_warps=tile.expand_warps,
        num_stages=1,
        **NO_SPILLS,
    )


def _splits(programs: int, most: int) -> int:
    """Into how many parts to cut each program's work so that the GPU is full."""
    return max(1, min(most, tuning.TARGET_PROGRAMS // programs))


def _partial_sums(x: Tensor, projections: int, splits: int) -> Tensor:
    """Sized for the highest rank; only the true ranks are written or read."""
    return x.new_empty(x.shape[0], projections, splits, MAX_RANK, dtype=torch.float32)


def _pool(lora: LoraArgs) -> tuple[Tensor, int, Tensor, int, int, int]:
    slots, sites, _ = lora.table.shape
    return lora.factors, lora.factors.shape[0], lora.table, slots, lora.site, sites


def _widths(outs: tuple[Tensor, ...]) -> tuple[int, ...]:
    return tuple(out.shape[1] for out in outs)


def _strides(outs: tuple[Tensor, ...]) -> tuple[int, ...]:
    return tuple(out.stride(0) for out in outs)
