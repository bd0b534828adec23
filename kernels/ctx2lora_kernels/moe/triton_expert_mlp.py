"""The experts in Triton: which kernels run, and on what grid. Grids depend on shapes alone.

A layer is the tile table, the up and the down projection, and the sum. With adapters, a shrink
comes before each projection.
"""

import torch
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.triton_chain import chaining
from ctx2lora_kernels.core.triton_common import NO_SPILLS, as_matrix, on_device_of
from ctx2lora_kernels.lora.entries import MAX_RANK
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.lora.triton_pool import lora_pointers
from ctx2lora_kernels.moe.triton_expert_kernels import project_kernel, weighted_sum_kernel
from ctx2lora_kernels.moe.triton_expert_lora import (
    MAX_STEPS,
    STEP_FIELDS,
    ExpandArgs,
    shrink_kernel,
)
from ctx2lora_kernels.moe.triton_tile_table import TileTable, tile_pairs
from ctx2lora_kernels.quant.triton_dequant import weight_args
from ctx2lora_kernels.quant.triton_linear import in_order
from ctx2lora_kernels.quant.weight import Weight


def experts_up(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    pairs: TileTable | Segments,
    swiglu: bool,
    lora: LoraArgs | None,
    pool_location: Tensor | None = None,
) -> Tensor:
    """Projects each pair's input. `x` has a row for each token, or for each pair."""
    x, (experts, outputs, inputs) = as_matrix(x), weight.shape
    table, num_pairs = _tile_table(pairs, weight, x.dtype, lora), pairs.ids.numel()
    out = x.new_empty(num_pairs, outputs // 2 if swiglu else outputs)
    if num_pairs == 0:
        return out
    tile, num_tiles = table.tile, table.pairs.shape[0]
    num_blocks = tuning.cdiv(out.shape[1], tile.block_n // 2 if swiglu else tile.block_n)
    with on_device_of(x):
        expand = None if lora is None else _shrink(x, weight, table, lora, pool_location)
        x = in_order(x, weight.order, table.ids, table.is_chained)
        project_kernel[(num_tiles * num_blocks,)](
            x_ptr=x, x_row_stride=x.stride(0), pairs_per_input=num_pairs // x.shape[0],
            headers_ptr=table.headers, pairs_ptr=table.pairs,
            num_tiles=num_tiles, num_experts=experts,
            weight=weight_args(weight, tile.in_registers),
            bias_ptr=None if bias is None else bias.contiguous(),
            expand=expand, out_ptr=out, num_inputs=inputs, num_outputs=outputs, width=out.shape[1],
            SWIGLU=swiglu, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_K=tile.block_k,
            num_warps=tile.warps, num_stages=tile.stages,
            **chaining(table.is_chained), **NO_SPILLS,
        )  # fmt: skip
    return out


def experts_down(
    hidden: Tensor,
    weight: Weight,
    bias: Tensor | None,
    pairs: TileTable | Segments,
    topk_weights: Tensor,
    lora: LoraArgs | None,
    pool_location: Tensor | None = None,
) -> Tensor:
    """Projects `hidden`, which has a row for each pair, and sums each token's results."""
    table = _tile_table(pairs, weight, hidden.dtype, lora)
    projected = experts_up(hidden, weight, bias, table, False, lora, pool_location)
    return sum_choices(projected, table.ids, topk_weights, weight.shape[0], table.is_chained)


def sum_choices(
    projected: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: int,
    is_chained: bool = False,
) -> Tensor:
    (tokens, top_k), width = topk_ids.shape, projected.shape[1]
    out = projected.new_empty(tokens, width)
    with on_device_of(projected):
        weighted_sum_kernel[tokens, tuning.cdiv(width, tuning.SUM_BLOCK)](
            y_ptr=projected, ids_ptr=topk_ids, weights_ptr=topk_weights.contiguous(), out_ptr=out,
            top_k=top_k, num_experts=experts, width=width, num_warps=tuning.SUM_WARPS,
            **chaining(is_chained),
        )  # fmt: skip
    return out


def _tile_table(
    pairs: TileTable | Segments, weight: Weight, dtype: torch.dtype, lora: LoraArgs | None
) -> TileTable:
    """A compiled graph calls the registered ops, which take no table. Each then makes its own."""
    return pairs if isinstance(pairs, TileTable) else tile_pairs(pairs.ids, [weight], dtype, lora)


def _shrink(
    x: Tensor, weight: Weight, table: TileTable, lora: LoraArgs, pool_location: Tensor | None
) -> ExpandArgs:
    (experts, outputs, inputs), (num_tiles, block_m) = weight.shape, table.pairs.shape
    num_pairs = table.ids.numel()
    out = ExpandArgs(
        factors_ptr=lora.factors,
        shrunk_ptr=lora.factors.new_empty(num_pairs, MAX_RANK, 4 // lora.factors.itemsize),
        units_ptr=x.new_empty(num_pairs, MAX_STEPS.value, dtype=torch.float32),
        num_steps_ptr=table.pairs.new_empty(num_tiles),
        first_steps_ptr=torch.empty_like(table.pairs),
        steps_ptr=x.new_empty(
            num_tiles, block_m * MAX_STEPS.value, STEP_FIELDS.value, dtype=torch.int64
        ),
    )
    shrink = tuning.expert_shrink(num_tiles, block_m, max(x.itemsize, lora.factors.itemsize))
    shrink_kernel[num_tiles * block_m // shrink.strip, shrink.workers](
        x_ptr=x, x_row_stride=x.stride(0), pairs_per_input=num_pairs // x.shape[0],
        headers_ptr=table.headers, pairs_ptr=table.pairs, num_experts=experts,
        lora=lora_pointers(lora, pool_location), num_slots=len(lora.table),
        pairs_per_row=num_pairs // len(lora.rows.ids), out=out,
        num_inputs=inputs, num_outputs=outputs,
        BLOCK_M=block_m, STRIP=shrink.strip, BLOCK_K=shrink.block_k,
        num_warps=shrink.warps, num_stages=shrink.stages, **chaining(table.is_chained), **NO_SPILLS,
    )  # fmt: skip
    return out
