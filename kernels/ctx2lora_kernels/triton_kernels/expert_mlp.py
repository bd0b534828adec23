"""The experts in Triton: which kernels run, and on what grid. Grids depend on shapes alone."""

from typing import Any

import torch
import triton
from torch import Tensor

from ctx2lora_kernels.pool import MAX_RANK
from ctx2lora_kernels.triton_kernels import expert_kernels
from ctx2lora_kernels.triton_kernels.common import NO_SPILLS, as_matrix, on_device_of, segment_tiles


def experts_up(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    order: Tensor,
    offsets: Tensor,
    swiglu: bool,
    *lora: Any,
) -> Tensor:
    with on_device_of(x):
        return _project(x, ids.shape[1], weight, bias, order, offsets, swiglu, *lora)


def experts_down(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    order: Tensor,
    offsets: Tensor,
    shares: Tensor,
    *lora: Any,
) -> Tensor:
    (tokens, k), (experts, width, _) = ids.shape, weight.shape
    out = hidden.new_empty(tokens, width)
    with on_device_of(hidden):
        projected = _project(hidden, 1, weight, bias, order, offsets, False, *lora)
        expert_kernels.weighted_sum[tokens, triton.cdiv(width, expert_kernels.SUM_BLOCK.value)](
            projected, ids, shares.contiguous(), out, k, experts, width, num_warps=4
        )
    return out


def tile_shape(pairs: int, experts: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """Pairs, outputs and inputs of a tile. Three stages of it fit the 99 KB of a consumer GPU."""
    block_k = 32 if dtype == torch.float32 else 64
    # With few pairs for each expert memory is the limit, and narrow tiles keep more loads going.
    return (16, 64, 2 * block_k) if pairs <= 16 * experts else (64, 128, block_k)


def _project(
    x: Tensor, pairs_per_input: int, weight: Tensor, bias: Tensor | None,
    order: Tensor, offsets: Tensor, swiglu: bool,
    factors: Tensor | None, table: Tensor | None, site: int, slots: Tensor | None,
) -> Tensor:  # fmt: skip
    x, pairs, (experts, outputs, inputs) = as_matrix(x), order.shape[0], weight.shape
    out = x.new_empty(pairs, outputs // 2 if swiglu else outputs)
    if pairs == 0:
        return out
    block_m, block_n, block_k = tile_shape(pairs, experts, x.dtype)
    block_n //= 2 if swiglu else 1  # it holds a tile of the gate too
    tiles = segment_tiles(pairs, experts + 1, block_m)
    source = (x, x.stride(0), pairs_per_input, order, offsets, pairs)
    shrunk = None
    adapters: tuple[Any, ...] = (None, 1, None, 0, None, 0, 0, 0)
    if factors is not None and table is not None and slots is not None:
        shrunk = x.new_empty(pairs, MAX_RANK, dtype=torch.float32)
        adapters = (
            slots,
            pairs // len(slots),
            factors,
            len(factors),
            table,
            len(table),
            site,
            table.shape[1],
        )
        expert_kernels.shrink[tiles, expert_kernels.SHRINK_PROGRAMS](
            *source,
            *adapters,
            shrunk,
            experts,
            inputs,
            outputs,
            block_m,
            num_warps=4,
            num_stages=3,
            **NO_SPILLS,
        )
    expert_kernels.project[tiles, triton.cdiv(out.shape[1], block_n)](
        *source, weight, *weight.stride(), None if bias is None else bias.contiguous(),
        *adapters, shrunk, out, experts, inputs, outputs, out.shape[1],
        swiglu, block_m, block_n, block_k,
        num_warps=4 if block_m == 16 else 8, num_stages=3, **NO_SPILLS,
    )  # fmt: skip
    return out
