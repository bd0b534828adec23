"""The experts in Triton: which kernels run, and on what grid. Grids depend on shapes alone."""

from typing import Any

import torch
import triton
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.triton_common import (
    NO_SPILLS,
    as_matrix,
    on_device_of,
    pool_arguments,
    segment_tiles,
)
from ctx2lora_kernels.lora.pool import MAX_RANK
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.moe import triton_expert_kernels
from ctx2lora_kernels.quant.triton_dequant import weight_arguments
from ctx2lora_kernels.quant.triton_linear import in_order
from ctx2lora_kernels.quant.weight import Weight


def experts_up(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    pairs: Segments,
    swiglu: bool,
    lora: LoraArgs | None,
    pool_location: Tensor | None = None,
) -> Tensor:
    with on_device_of(x):
        return _project(x, pairs.ids.shape[1], weight, bias, pairs, swiglu, lora, pool_location)


def experts_down(
    hidden: Tensor,
    weight: Weight,
    bias: Tensor | None,
    pairs: Segments,
    topk_weights: Tensor,
    lora: LoraArgs | None,
    pool_location: Tensor | None = None,
) -> Tensor:
    with on_device_of(hidden):
        projected = _project(hidden, 1, weight, bias, pairs, False, lora, pool_location)
    return sum_choices(projected, pairs.ids, topk_weights, weight.shape[0])


def sum_choices(projected: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: int) -> Tensor:
    (tokens, k), width = topk_ids.shape, projected.shape[1]
    out = projected.new_empty(tokens, width)
    with on_device_of(projected):
        triton_expert_kernels.weighted_sum[tokens, triton.cdiv(width, tuning.SUM_BLOCK)](
            projected, topk_ids, topk_weights.contiguous(), out, k, experts, width,
            num_warps=tuning.SUM_WARPS,
        )  # fmt: skip
    return out


def _project(
    x: Tensor, pairs_per_input: int, weight: Weight, bias: Tensor | None,
    sorted_pairs: Segments, swiglu: bool, lora: LoraArgs | None, location: Tensor | None,
) -> Tensor:  # fmt: skip
    _, order, offsets = sorted_pairs
    x, pairs, (experts, outputs, inputs) = as_matrix(x), sorted_pairs.ids.numel(), weight.shape
    out = x.new_empty(pairs, outputs // 2 if swiglu else outputs)
    if pairs == 0:
        return out
    tokens, is_adapted = len(sorted_pairs.ids), lora is not None
    tile = tuning.expert_tile(tokens, pairs, weight.shape, weight.form_name, x.dtype, is_adapted)
    block_m, block_n, block_k, warps, stages = tile
    block_n //= 2 if swiglu else 1  # it holds a tile of the gate too
    tiles = segment_tiles(pairs, experts + 1, block_m)
    source = (x, x.stride(0), pairs_per_input, order, offsets, pairs)
    shrunk = None
    adapters: tuple[Any, ...] = (None, 1, None, 0, None, 0, 0, 0)
    if lora is not None:
        shrunk = x.new_empty(pairs, MAX_RANK, dtype=torch.float32)
        adapters = (
            lora.rows.ids,
            pairs // len(lora.rows.ids),
            *pool_arguments(*lora[:3], location),
        )
        triton_expert_kernels.shrink[tiles, tuning.EXPERT_SHRINK_PROGRAMS](
            *source,
            *adapters,
            shrunk,
            experts,
            inputs,
            outputs,
            block_m,
            num_warps=tuning.SHRINK_WARPS,
            num_stages=tuning.SHRINK_STAGES,
            **NO_SPILLS,
        )
    if weight.order is not None:
        x = in_order(x, weight.order, sorted_pairs.ids)
        source = (x, inputs, 1, *source[3:])
    triton_expert_kernels.project[tiles, triton.cdiv(out.shape[1], block_n)](
        *source, *weight_arguments(weight),
        None if bias is None else bias.contiguous(),
        *adapters, shrunk, out, experts, inputs, outputs, out.shape[1],
        swiglu, block_m, block_n, block_k,
        num_warps=warps, num_stages=stages, **NO_SPILLS,
    )  # fmt: skip
    return out
