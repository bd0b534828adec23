"""A packed matrix on a GPU. Its values are rounded to the input's dtype for the tensor cores."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import NO_SPILLS, dot, on_device_of
from ctx2lora_kernels.quant.triton_dequant import unpack, weight_arguments
from ctx2lora_kernels.quant.weight import Weight

SUM_BLOCK = tl.constexpr(tuning.SUM_BLOCK)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    tokens, (outputs, inputs) = x.shape[:-1].numel(), weight.shape
    if x.shape[-1] != inputs or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(
            f"x {list(x.shape)} or the bias does not match a weight {[outputs, inputs]}"
        )
    out = x.new_empty(*x.shape[:-1], outputs)
    if tokens == 0:
        return out
    tile = tuning.packed_tile(tokens, weight, x.dtype)
    if tile == tuning.UNPACK_FIRST:
        return F.linear(x, _rows(None, outputs, weight, x.dtype), bias)
    x = x.reshape(tokens, inputs).contiguous()
    x = x if weight.order is None else in_order(x, weight.order)
    blocks = triton.cdiv(tokens, tile.block_m), triton.cdiv(outputs, tile.block_n)
    splits = tuning.packed_splits(blocks[0] * blocks[1], triton.cdiv(inputs, tile.block_k))
    bias = None if bias is None else bias.contiguous()
    sums = out if splits == 1 else x.new_empty(splits, tokens, outputs, dtype=torch.float32)
    with on_device_of(x):
        product[*blocks, splits](
            x, bias, sums, tokens, inputs, outputs, *weight_arguments(weight), *tile[:3],
            num_warps=tile.warps, num_stages=tile.stages, **NO_SPILLS,
        )  # fmt: skip
        if splits > 1:
            add_splits[tokens, triton.cdiv(outputs, tuning.SUM_BLOCK)](
                sums, out, splits, tokens, outputs, num_warps=tuning.SUM_WARPS
            )
    return out


def rows(ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    """An id that is out of range gives zeros."""
    return _rows(ids, len(ids), weight, dtype)


def in_order(x: Tensor, order: Tensor, topk_ids: Tensor | None = None) -> Tensor:
    """The rows of x in the order of a weight's columns. With ids, each pair in its expert's."""
    count, inputs = len(x) if topk_ids is None else topk_ids.numel(), x.shape[1]
    out = x.new_empty(count, inputs)
    with on_device_of(x):
        reorder[count, triton.cdiv(inputs, tuning.SUM_BLOCK)](
            x, x.stride(0), count // len(x), order, topk_ids, order.numel() // inputs, out, inputs,
            num_warps=tuning.SUM_WARPS,
        )  # fmt: skip
    return out


def _rows(ids: Tensor | None, count: int, weight: Weight, dtype: torch.dtype) -> Tensor:
    out = weight.values.new_empty(count, weight.inputs, dtype=dtype)
    block_n, block_k = tuning.UNPACK_BLOCK
    if count:
        with on_device_of(out):
            unpack_rows[triton.cdiv(count, block_n), triton.cdiv(weight.inputs, block_k)](
                ids, out, count, *weight.shape, weight.order, *weight_arguments(weight),
                block_n, block_k, **NO_SPILLS,
            )  # fmt: skip
    return out


@triton.jit
def _inputs_at(order: tl.tensor, k: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """The inputs that the columns `k` take."""
    if order is not None:
        k = tl.minimum(tl.maximum(tl.load(order + k, mask=k < inputs, other=0), 0), inputs - 1)
    return k


@triton.jit(do_not_specialize=["pairs_per_input", "experts"])
def reorder(
    x: tl.tensor, x_stride: tl.tensor, pairs_per_input: tl.tensor, order: tl.tensor,
    topk_ids: tl.tensor, experts: tl.tensor, out: tl.tensor, inputs: tl.tensor,
) -> None:  # fmt: skip
    pair, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    if topk_ids is not None:
        order += tl.minimum(tl.maximum(tl.load(topk_ids + pair), 0), experts - 1) * inputs
    values = tl.load(x + pair // pairs_per_input * x_stride + _inputs_at(order, k, inputs))
    tl.store(out + pair * inputs + k, values, mask=k < inputs)


@triton.jit(do_not_specialize=["tokens"])
def product(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, inputs: tl.tensor, outputs: tl.tensor,
    weight: tl.tuple, FORM: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is [splits, tokens, outputs], and the first split has the bias."""
    token = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    split, sums = tl.program_id(2), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(split, tl.cdiv(inputs, BLOCK_K), tl.num_programs(2)):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        left = tl.load(x + token * inputs + k, mask=(token < tokens) & (k < inputs), other=0)
        right = unpack(weight, 0, columns, columns < outputs, step * BLOCK_K, FORM, GROUP, BLOCK_K)
        sums = dot(left, right.to(left.dtype), sums)
    if bias is not None:
        sums += tl.load(bias + columns, mask=(columns < outputs) & (split == 0), other=0).to(
            tl.float32
        )
    out += (split * tokens + token) * outputs + columns
    tl.store(out, sums, mask=(token < tokens) & (columns < outputs))


@triton.jit(do_not_specialize=["splits", "tokens"])
def add_splits(
    sums: tl.tensor, out: tl.tensor, splits: tl.tensor, tokens: tl.tensor, outputs: tl.tensor
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    total = tl.zeros((SUM_BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(
            sums + (split * tokens + token) * outputs + columns, mask=columns < outputs, other=0
        )
    tl.store(out + token * outputs + columns, total, mask=columns < outputs)


@triton.jit(do_not_specialize=["count"])
def unpack_rows(
    ids: tl.tensor, out: tl.tensor, count: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    order: tl.tensor, weight: tl.tuple, FORM: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Without `ids`, all rows."""
    places = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row = places if ids is None else tl.load(ids + places, mask=places < count, other=-1)
    start = tl.program_id(1) * BLOCK_K
    values = unpack(weight, 0, row, (row >= 0) & (row < outputs), start, FORM, GROUP, BLOCK_K)
    k = start + tl.arange(0, BLOCK_K)[:, None]
    out += places.to(tl.int64) * inputs + _inputs_at(order, k, inputs)
    tl.store(out, values, mask=(places < count) & (k < inputs))
