"""The Triton kernels of the experts' products. `triton_tile_table.py` explains pairs and tiles."""

import triton
import triton.language as tl

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_chain import await_input
from ctx2lora_kernels.moe.triton_expert_lora import ExpandArgs, expand_tile
from ctx2lora_kernels.moe.triton_tile_table import load_header
from ctx2lora_kernels.quant.triton_dequant import WeightArgs
from ctx2lora_kernels.quant.triton_product import add_product, block_rows

TILE_GROUP = tl.constexpr(tuning.EXPERT_TILE_GROUP)
SUM_BLOCK, SUM_CHOICES = tl.constexpr(tuning.SUM_BLOCK), tl.constexpr(tuning.SUM_CHOICES)


@triton.jit
def _store_block(
    out_ptr: tl.tensor, y: tl.tensor, pair_ptrs: tl.tensor, pair_mask: tl.tensor,
    block: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    """The pairs are loaded again, since the largest tile has no registers to keep them in."""
    columns = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    out_ptrs = out_ptr + tl.load(pair_ptrs).to(tl.int64) * width + columns
    tl.store(out_ptrs, y, mask=pair_mask & (columns < width))


@triton.jit(do_not_specialize=["pairs_per_input", "num_tiles", "num_experts"])
def project_kernel(
    x_ptr: tl.tensor, x_row_stride: tl.tensor, pairs_per_input: tl.tensor,
    headers_ptr: tl.tensor, pairs_ptr: tl.tensor, num_tiles: tl.tensor, num_experts: tl.tensor,
    weight: WeightArgs, bias_ptr: tl.tensor, expand: ExpandArgs, out_ptr: tl.tensor,
    num_inputs: tl.tensor, num_outputs: tl.tensor, width: tl.tensor, SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """y = B[expert] @ shrunk[pair] + weight[expert] @ x[pair // pairs_per_input] + bias[expert]
    out[pair] = silu(y[:width]) * y[width:] if SWIGLU, else y; or 0 if the pair has no expert

    x:      [num_pairs / pairs_per_input, num_inputs]
    weight: [num_experts, num_outputs, num_inputs]
    bias:   [num_experts, num_outputs] or None. `expand` may be None too
    out:    [num_pairs, width]

    Grid: (tiles * blocks of BLOCK_N outputs,). With SWIGLU, half of a block's outputs are the
    gate's and half the up projection's, so that one dot serves both. TILE_GROUP tiles go through
    the blocks together, and share their inputs and weights in the L2 cache.
    """
    BLOCK_OUT: tl.constexpr = BLOCK_N // 2 if SWIGLU else BLOCK_N
    num_blocks = tl.cdiv(width, BLOCK_OUT)
    tile, block = tl.swizzle2d(0, tl.program_id(0), num_tiles, num_blocks, TILE_GROUP)
    tile, index = tile.to(tl.int64), tl.arange(0, BLOCK_M)[:, None]
    await_input(CHAINED)
    expert, count = load_header(headers_ptr, tile)
    pair_ptrs, pair_mask = pairs_ptr + tile * BLOCK_M + index, index < count
    pairs = tl.load(pair_ptrs)  # unmasked, like the next load, so as not to wait for the count
    num_steps = 0 if expand is None else tl.load(expand.num_steps_ptr + tile)
    if count == 0:
        return
    if expert == num_experts:
        zeros = tl.zeros((BLOCK_M, BLOCK_OUT), tl.float32)
        _store_block(out_ptr, zeros, pair_ptrs, pair_mask, block, width)
        return

    outputs, output_mask = block_rows(block * BLOCK_OUT, width, BLOCK_N, BLOCK_N // BLOCK_OUT)
    if expand is None:
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    else:
        y = expand_tile(expand, tile, num_steps, expert, pairs, outputs, output_mask, num_outputs)
    x_ptrs = x_ptr + (pairs // pairs_per_input).to(tl.int64) * x_row_stride
    # If the compiler thought that the loop could be skipped, ptxas would wait after every wgmma.
    end_step = tl.maximum(tl.cdiv(num_inputs, BLOCK_K), 1)
    y = add_product(
        y, x_ptrs, pair_mask, weight, expert, block * BLOCK_OUT, width,
        num_inputs, 0, end_step, BLOCK_N // BLOCK_OUT, BLOCK_K,
    )  # fmt: skip
    if bias_ptr is not None:
        bias_ptrs = bias_ptr + expert * num_outputs + outputs
        y += tl.load(bias_ptrs, mask=output_mask, other=0).to(tl.float32)
    if SWIGLU:
        gate, up = tl.split(tl.permute(tl.reshape(y, (BLOCK_M, 2, BLOCK_OUT)), (0, 2, 1)))
        y = gate * tl.sigmoid(gate) * up
    _store_block(out_ptr, y, pair_ptrs, pair_mask, block, width)


@triton.jit(do_not_specialize=["top_k", "num_experts"])
def weighted_sum_kernel(
    y_ptr: tl.tensor, ids_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor,
    top_k: tl.tensor, num_experts: tl.tensor, width: tl.tensor, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out[token] = sum(weights[pair] * y[pair]) over the token's pairs that have an expert

    y:            [num_tokens * top_k, width]
    ids, weights: [num_tokens, top_k]
    out:          [num_tokens, width]

    Grid: (token, block of columns). The loads of SUM_CHOICES choices are in flight together.
    """
    await_input(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    total = tl.zeros((SUM_BLOCK,), tl.float32)
    for first in range(0, top_k, SUM_CHOICES):
        for offset in tl.static_range(SUM_CHOICES):
            pair, exists = token * top_k + first + offset, first + offset < top_k
            expert = tl.load(ids_ptr + pair, mask=exists, other=-1)
            weight = tl.load(weights_ptr + pair, mask=exists, other=0).to(tl.float32)
            y = tl.load(y_ptr + pair * width + columns, mask=exists & (columns < width), other=0)
            total += tl.where((expert >= 0) & (expert < num_experts), weight, 0) * y.to(tl.float32)
    tl.store(out_ptr + token * width + columns, total, mask=columns < width)
