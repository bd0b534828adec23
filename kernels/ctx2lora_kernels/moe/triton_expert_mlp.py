"""The experts in Triton: which kernels run, and on what grid. Grids depend on shapes alone."""

import torch
import triton
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.triton_common import NO_SPILLS, as_matrix, on_device_of, segment_tiles
from ctx2lora_kernels.lora.pool import MAX_RANK
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.lora.triton_pool import lora_pointers
from ctx2lora_kernels.moe import triton_expert_kernels
from ctx2lora_kernels.quant.triton_dequant import weight_args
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
    """Projects each pair's input. `x` has a row for each token, or for each pair."""
    x, (ids, order, starts), (experts, outputs, inputs) = as_matrix(x), pairs, weight.shape
    tokens, num_pairs = len(ids), ids.numel()
    out = x.new_empty(num_pairs, outputs // 2 if swiglu else outputs)
    if num_pairs == 0:
        return out
    tile = tuning.expert_tile(
        tokens, num_pairs, weight.shape, weight.form_name, x.dtype, lora is not None
    )
    block_n = tile.block_n // 2 if swiglu else tile.block_n  # a program then holds two tiles
    tiles = segment_tiles(num_pairs, experts + 1, tile.block_m)
    pairs_per_input = num_pairs // len(x)
    pointers, site, num_slots, pairs_per_row = None, 0, 0, 1
    with on_device_of(x):
        if lora is not None:
            shrunk = x.new_empty(num_pairs, MAX_RANK, dtype=torch.float32)
            pointers, site = lora_pointers(lora, shrunk, pool_location), lora.site
            num_slots, pairs_per_row = len(lora.table), num_pairs // len(lora.rows.ids)
            triton_expert_kernels.shrink_kernel[tiles, tuning.EXPERT_SHRINK_PROGRAMS](
                x_ptr=x, x_row_stride=x.stride(0), pairs_per_input=pairs_per_input,
                order_ptr=order, starts_ptr=starts, num_pairs=num_pairs, num_experts=experts,
                lora=pointers, site=site, num_slots=num_slots, pairs_per_row=pairs_per_row,
                num_inputs=inputs, num_outputs=outputs, BLOCK_M=tile.block_m,
                num_warps=tuning.SHRINK_WARPS, num_stages=tuning.SHRINK_STAGES, **NO_SPILLS,
            )  # fmt: skip
        if weight.order is not None:  # each expert has its own, so each pair gets its own input
            x, pairs_per_input = in_order(x, weight.order, ids), 1
        triton_expert_kernels.project_kernel[tiles, triton.cdiv(out.shape[1], block_n)](
            x_ptr=x, x_row_stride=x.stride(0), pairs_per_input=pairs_per_input,
            order_ptr=order, starts_ptr=starts, num_pairs=num_pairs, num_experts=experts,
            lora=pointers, site=site, num_slots=num_slots, pairs_per_row=pairs_per_row,
            weight=weight_args(weight), bias_ptr=None if bias is None else bias.contiguous(),
            out_ptr=out, num_inputs=inputs, num_outputs=outputs, width=out.shape[1],
            SWIGLU=swiglu, BLOCK_M=tile.block_m, BLOCK_N=block_n, BLOCK_K=tile.block_k,
            num_warps=tile.warps, num_stages=tile.stages, **NO_SPILLS,
        )  # fmt: skip
    return out


def experts_down(
    hidden: Tensor,
    weight: Weight,
    bias: Tensor | None,
    pairs: Segments,
    topk_weights: Tensor,
    lora: LoraArgs | None,
    pool_location: Tensor | None = None,
) -> Tensor:
    """Projects `hidden`, which has a row for each pair, and sums each token's results."""
    projected = experts_up(hidden, weight, bias, pairs, False, lora, pool_location)
    return sum_choices(projected, pairs.ids, topk_weights, weight.shape[0])


def sum_choices(projected: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: int) -> Tensor:
    (tokens, top_k), width = topk_ids.shape, projected.shape[1]
    out = projected.new_empty(tokens, width)
    with on_device_of(projected):
        triton_expert_kernels.weighted_sum_kernel[tokens, triton.cdiv(width, tuning.SUM_BLOCK)](
            y_ptr=projected, ids_ptr=topk_ids, weights_ptr=topk_weights.contiguous(), out_ptr=out,
            top_k=top_k, num_experts=experts, width=width, num_warps=tuning.SUM_WARPS,
        )  # fmt: skip
    return out
