"""Batched LoRA in Triton: which kernels run, and on what grid.

Grids depend on shapes alone, so a captured graph replays with other adapters.
"""

from typing import Literal

import torch
import triton
from torch import Tensor

from ctx2lora_kernels.gpu import FUSED_MAX_RANK, is_within_limits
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

Path = Literal["fused", "split_k", "segmented"]

TARGET_PROGRAMS = 256  # about two for each multiprocessor of a large GPU


def choose_path(tokens: int, length: int, rank_hint: int) -> Path:
    if not is_within_limits("lora", tokens=tokens, length=length):
        return "segmented"
    return "fused" if rank_hint <= FUSED_MAX_RANK else "split_k"


def add_deltas(outs: list[Tensor], x: Tensor, lora: LoraArgs, path: Path | None = None) -> None:
    if x.numel() == 0:
        return
    x = as_matrix(x)
    matrices = tuple(out.view(-1, out.shape[-1]) for out in outs)
    length = x.shape[0] // lora.ids.shape[0]
    path = path or choose_path(x.shape[0], length, lora.rank_hint)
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
        num_warps=8,
    )


def _split_k(outs: tuple[Tensor, ...], x: Tensor, lora: LoraArgs, length: int) -> None:
    tokens, inputs = x.shape
    rank_blocks = triton.cdiv(max(lora.rank_hint, 1), lora_decode.BLOCK_R.value)
    steps = min(triton.cdiv(inputs, lora_decode.BLOCK_K.value), lora_decode.MAX_SPLITS.value)
    splits = _splits(tokens * rank_blocks * len(outs), steps)
    partial = _partial_sums(x, len(outs), splits)
    shapes = (length, inputs, _widths(outs), splits)
    lora_decode.shrink[tokens, rank_blocks * splits, len(outs)](
        x, x.stride(0), lora.ids, *_pool(lora), partial, *shapes, num_warps=8
    )
    blocks = triton.cdiv(max(_widths(outs)), lora_decode.BLOCK_N.value)
    lora_decode.expand[tokens, blocks, len(outs)](
        partial, lora.ids, *_pool(lora), outs, _strides(outs), *shapes, num_warps=8
    )


def _segmented(outs: tuple[Tensor, ...], x: Tensor, lora: LoraArgs, length: int) -> None:
    tokens, inputs = x.shape
    slots = lora.table.shape[0]
    # Short segments would leave most of a tall tile empty.
    block_m = 64 if tokens >= 32 * min(slots, lora.ids.shape[0]) else 16
    block_r = 16 if lora.rank_hint <= 16 else 64
    tiles = segment_tiles(tokens, slots, block_m)
    rank_blocks = triton.cdiv(max(lora.rank_hint, 1), block_r)
    steps = min(triton.cdiv(inputs, 4 * SHRINK_K.value), lora_prefill.MAX_SPLITS)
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
        num_warps=4,
        num_stages=3,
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
        min(block_r, 32) if lora.factors.dtype == torch.bfloat16 else 16,  # tf32x3 needs registers
        num_warps=4 if block_m == 16 else 8,  # with four, a tall tile of fp16 spills
        num_stages=1,
        **NO_SPILLS,
    )


def _splits(programs: int, most: int) -> int:
    """Into how many parts to cut each program's work so that the GPU is full."""
    return max(1, min(most, TARGET_PROGRAMS // programs))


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
