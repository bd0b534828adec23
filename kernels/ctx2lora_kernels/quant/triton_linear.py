"""The ops of `linear.py` on a GPU: products with a packed matrix, and its rows as floats.

Dequantised weights are rounded to the input's dtype, for the tensor cores.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_chain import await_input, chaining
from ctx2lora_kernels.core.triton_common import NO_SPILLS, on_device_of
from ctx2lora_kernels.quant.triton_dequant import WeightArgs, load_weight_tile, weight_args
from ctx2lora_kernels.quant.triton_product import ProductArgs, product_program
from ctx2lora_kernels.quant.weight import Weight

SUM_BLOCK = tl.constexpr(tuning.SUM_BLOCK)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    tokens, (outputs, inputs) = x.shape[:-1].numel(), weight.shape
    if x.shape[-1] != inputs or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(
            f"x {list(x.shape)} or the bias does not match a weight {[outputs, inputs]}"
        )
    if tokens == 0:
        return x.new_empty(*x.shape[:-1], outputs)
    with on_device_of(x):
        sizes = outputs, inputs, weight.scheme
        is_chained = tuning.is_chained("packed", tokens, x.dtype, None, *sizes)
        sums = partial_sums(x.reshape(tokens, inputs), weight, bias, is_chained)
        if (splits := sums.shape[1]) == 1:
            return sums.view(*x.shape[:-1], outputs)
        out = x.new_empty(*x.shape[:-1], outputs)
        sum_splits_kernel[tokens, tuning.cdiv(outputs, tuning.SUM_BLOCK)](
            sums_ptr=sums, out_ptr=out, num_splits=splits, num_outputs=outputs,
            num_warps=tuning.SUM_WARPS, **chaining(is_chained),
        )  # fmt: skip
    return out


def partial_sums(x: Tensor, weight: Weight, bias: Tensor | None, is_chained: bool) -> Tensor:
    """The product as [tokens, splits, outputs], on the current device."""
    (tokens, inputs), outputs = x.shape, weight.rows
    tile = tuning.packed_tile(tokens, weight.shape, weight.scheme, x.dtype)
    if tile == tuning.UNPACK_FIRST:
        return F.linear(x, rows(None, weight, x.dtype), bias)[:, None]
    splits = tuning.product_splits(tokens, [outputs], inputs, tile)
    product = product_args(x.contiguous(), weight, bias, splits, tile.in_registers, is_chained)
    matmul_kernel[tuning.cdiv(tokens, tile.block_m), tuning.cdiv(outputs, tile.block_n), splits](
        product=product, num_tokens=tokens,
        BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_K=tile.block_k,
        num_warps=tile.warps, num_stages=tile.stages, **NO_SPILLS, **chaining(is_chained),
    )  # fmt: skip
    sums: Tensor = product.sums_ptr
    return sums


def product_args(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    splits: int,
    in_registers: bool,
    is_chained: bool,
) -> ProductArgs:
    """Makes room for the sums. One split has x's dtype, and several are fp32."""
    (tokens, inputs), width = x.shape, weight.shape[0]
    x = in_order(x, weight.order, is_chained=is_chained)
    sums = x.new_empty(tokens, splits, width, dtype=x.dtype if splits == 1 else torch.float32)
    bias = None if bias is None else bias.contiguous()
    return ProductArgs(x, x.stride(0), weight_args(weight, in_registers), bias, sums, inputs, width)


def rows(ids: Tensor | None, weight: Weight, dtype: torch.dtype) -> Tensor:
    """Without `ids`, all rows. An id that is out of range gives zeros."""
    count = weight.rows if ids is None else len(ids)
    out = weight.values.new_empty(count, weight.inputs, dtype=dtype)
    block_n, block_k = tuning.UNPACK_BLOCK
    if count:
        with on_device_of(out):
            dequantize_kernel[tuning.cdiv(count, block_n), tuning.cdiv(weight.inputs, block_k)](
                ids_ptr=ids, out_ptr=out, num_ids=count, num_rows=weight.rows,
                num_inputs=weight.inputs, order_ptr=weight.order, weight=weight_args(weight),
                BLOCK_N=block_n, BLOCK_K=block_k, **NO_SPILLS,
            )  # fmt: skip
    return out


def in_order(
    x: Tensor, order: Tensor | None, topk_ids: Tensor | None = None, is_chained: bool = False
) -> Tensor:
    """x with its columns in a weight's order, if it has one, as GPTQ's act-order needs.

    With `topk_ids` the result has a row for each pair, in the order of that pair's expert.
    """
    if order is None:
        return x
    pairs, inputs = len(x) if topk_ids is None else topk_ids.numel(), x.shape[1]
    out = x.new_empty(pairs, inputs)
    reorder_kernel[pairs, tuning.cdiv(inputs, tuning.SUM_BLOCK)](
        x_ptr=x, x_row_stride=x.stride(0), pairs_per_input=pairs // len(x),
        order_ptr=order, topk_ids_ptr=topk_ids, num_experts=order.numel() // inputs,
        out_ptr=out, num_inputs=inputs, num_warps=tuning.SUM_WARPS, **chaining(is_chained),
    )  # fmt: skip
    return out


@triton.jit
def _input_index(order_ptr: tl.tensor, k: tl.tensor, num_inputs: tl.tensor) -> tl.tensor:
    """The input that column `k` multiplies. Clamping keeps a damaged order within bounds."""
    if order_ptr is not None:
        k = tl.load(order_ptr + k, mask=k < num_inputs, other=0)
        k = tl.minimum(tl.maximum(k, 0), num_inputs - 1)
    return k


@triton.jit(do_not_specialize=["pairs_per_input", "num_experts"])
def reorder_kernel(
    x_ptr: tl.tensor, x_row_stride: tl.tensor, pairs_per_input: tl.tensor,
    order_ptr: tl.tensor, topk_ids_ptr: tl.tensor, num_experts: tl.tensor,
    out_ptr: tl.tensor, num_inputs: tl.tensor, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out[pair, k] = x[pair // pairs_per_input, order[topk_ids[pair], k]]

    order: [num_experts, num_inputs]
    topk_ids: [num_pairs], or None for a dense weight, where a pair is a token
    out: [num_pairs, num_inputs]
    Grid: (pairs, blocks of inputs)
    """
    await_input(CHAINED)
    pair, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    if topk_ids_ptr is not None:
        expert = tl.minimum(tl.maximum(tl.load(topk_ids_ptr + pair), 0), num_experts - 1)
        order_ptr += expert * num_inputs
    x_ptr += pair // pairs_per_input * x_row_stride
    x = tl.load(x_ptr + _input_index(order_ptr, k, num_inputs))
    tl.store(out_ptr + pair * num_inputs + k, x, mask=k < num_inputs)


@triton.jit(do_not_specialize=["num_tokens"])
def matmul_kernel(
    product: ProductArgs, num_tokens: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """sums.sum(1) = x @ dequantize(weight).T + bias, with the shapes of `ProductArgs`

    Grid: (block of tokens, block of the weight's rows, split).
    """
    product_program(
        product, tl.program_id(0), tl.program_id(1), tl.program_id(2),
        num_tokens, tl.num_programs(2), BLOCK_M, BLOCK_N, BLOCK_K, CHAINED,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_splits"])
def sum_splits_kernel(
    sums_ptr: tl.tensor, out_ptr: tl.tensor, num_splits: tl.tensor, num_outputs: tl.tensor,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out = sums.sum(1), in a fixed order.

    sums: [num_tokens, num_splits, num_outputs], in fp32
    out: [num_tokens, num_outputs]
    Grid: (tokens, blocks of outputs)
    """
    await_input(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    mask, total = output < num_outputs, tl.zeros((SUM_BLOCK,), tl.float32)
    for split in range(num_splits):
        row_ptr = sums_ptr + (token * num_splits + split) * num_outputs
        total += tl.load(row_ptr + output, mask=mask, other=0)
    tl.store(out_ptr + token * num_outputs + output, total, mask=mask)


@triton.jit(do_not_specialize=["num_ids"])
def dequantize_kernel(
    ids_ptr: tl.tensor, out_ptr: tl.tensor, num_ids: tl.tensor,
    num_rows: tl.tensor, num_inputs: tl.tensor, order_ptr: tl.tensor, weight: WeightArgs,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """out[i, order[k]] = dequantize(weight)[ids[i], k]

    ids: [num_ids], or None for all rows
    order: [num_inputs], or None
    weight: [num_rows, num_inputs]
    out: [num_ids, num_inputs]
    Grid: (blocks of ids, blocks of inputs)
    """
    index = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row = index if ids_ptr is None else tl.load(ids_ptr + index, mask=index < num_ids, other=-1)
    row_mask, first_column = (row >= 0) & (row < num_rows), tl.program_id(1) * BLOCK_K
    values = load_weight_tile(weight, 0, row, row_mask, first_column, num_inputs, BLOCK_K)
    k = first_column + tl.arange(0, BLOCK_K)[:, None]
    out_ptr += index.to(tl.int64) * num_inputs + _input_index(order_ptr, k, num_inputs)
    tl.store(out_ptr, values, mask=(index < num_ids) & (k < num_inputs))
