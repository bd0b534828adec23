"""Sampling in Triton. A program makes several passes over one row's logits, and sorts nothing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import FEW_REGISTERS, as_matrix, on_device_of
from ctx2lora_kernels.layers.sampling import Sampling

ONE_BITS = tl.constexpr(0x3F800000)
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
NO_ID = tl.constexpr(2**31 - 1)


class _LogitsRow(NamedTuple):
    """One row's logits, and what turns them into weights."""

    logits_ptr: tl.tensor
    vocab_size: tl.tensor
    max_logit: tl.tensor
    inverse_temperature: tl.tensor


def sample(logits: Tensor, sampling: Sampling, out: Tensor | None = None) -> Tensor:
    logits = as_matrix(logits)
    rows, vocab_size = logits.shape
    out = logits.new_empty(rows, dtype=torch.int64) if out is None else out
    temperature, top_p, uniform = (
        each.to(logits.device, non_blocking=True).contiguous() for each in sampling
    )
    with on_device_of(logits):
        sample_kernel[(rows,)](
            logits_ptr=logits, logits_row_stride=logits.stride(0), vocab_size=vocab_size,
            temperature_ptr=temperature, top_p_ptr=top_p, uniform_ptr=uniform, out_ptr=out,
            BLOCK=min(triton.next_power_of_2(vocab_size), tuning.SAMPLE_BLOCK),
            num_warps=tuning.SAMPLE_WARPS, **FEW_REGISTERS,
        )  # fmt: skip
    return out


@triton.jit
def _weights(
    row: _LogitsRow, threshold: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """A block's probabilities divided by the row's largest, with 0 for those below `threshold`."""
    ids = first + tl.arange(0, BLOCK)
    logits = tl.load(row.logits_ptr + ids, mask=ids < row.vocab_size, other=-float("inf"))
    weights = tl.exp((logits.to(tl.float32) - row.max_logit) * row.inverse_temperature)
    return tl.where(weights >= threshold, weights, 0)


@triton.jit
def _total(row: _LogitsRow, threshold: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, row.vocab_size, BLOCK):
        sums += _weights(row, threshold, first, BLOCK)
    return tl.sum(sums)


@triton.jit
def _top_p_threshold(row: _LogitsRow, top_p: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The smallest weight in the nucleus.

    Positive floats are ordered as their bits are, so a binary search over the bits finds it.
    """
    wanted = top_p * _total(row, 0.0, BLOCK)
    low, high = tl.full((), 0, tl.int32), tl.full((), ONE_BITS + 1, tl.int32)
    while high - low > 1:
        middle = low + (high - low) // 2
        is_enough = _total(row, middle.to(tl.float32, bitcast=True), BLOCK) >= wanted
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _draw(
    row: _LogitsRow, threshold: tl.tensor, uniform: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The last id with a nonzero weight whose exclusive prefix sum is at most uniform * total.

    It finds that id's block first, and then scans only this block. An id without weight is never
    returned, however the sums round.
    """
    goal = uniform * _total(row, threshold, BLOCK).to(tl.float64)
    prefix, block_prefix, block_start = goal * 0, goal * 0, tl.full((), 0, tl.int32)
    for first in range(0, row.vocab_size, BLOCK):
        weight = tl.sum(_weights(row, threshold, first, BLOCK))
        is_reached = (weight > 0) & (prefix <= goal)
        block_start = tl.where(is_reached, first, block_start)
        block_prefix = tl.where(is_reached, prefix, block_prefix)
        prefix += weight
    weights, ids = _weights(row, threshold, block_start, BLOCK), block_start + tl.arange(0, BLOCK)
    reached = (weights > 0) & (tl.cumsum(weights) - weights <= (goal - block_prefix).to(tl.float32))
    return tl.maximum(tl.max(tl.where(reached, ids, 0)), tl.min(tl.where(weights > 0, ids, NO_ID)))


@triton.jit(do_not_specialize_on_alignment=["temperature_ptr", "top_p_ptr", "uniform_ptr"])
def sample_kernel(
    logits_ptr: tl.tensor, logits_row_stride: tl.tensor, vocab_size: tl.tensor,
    temperature_ptr: tl.tensor, top_p_ptr: tl.tensor, uniform_ptr: tl.tensor,
    out_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out = the id at which cumsum(p) passes uniform * sum(p), or the argmax at temperature 0.

    p is softmax(logits / temperature), with zeros outside the top_p nucleus. A row gets -1 if it
    holds NaN, or if its largest logit is not finite.

    logits: [rows, vocab_size]
    temperature, top_p, uniform, out: [rows]
    Grid: (rows,)
    """
    index = tl.program_id(0).to(tl.int64)
    logits_ptr += index * logits_row_stride
    lane_max, lane_ids = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, vocab_size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(logits_ptr + ids, mask=ids < vocab_size, other=-float("inf"))
        values = values.to(tl.float32)
        values = tl.where(values == values, values, float("inf"))  # NaN fails the row as inf does
        new_max = tl.maximum(lane_max, values)
        lane_max, lane_ids = new_max, tl.where(values > lane_max, ids, lane_ids)
    max_logit = tl.max(lane_max)
    token = tl.min(tl.where(lane_max == max_logit, lane_ids, NO_ID))
    temperature, top_p = tl.load(temperature_ptr + index), tl.load(top_p_ptr + index).to(tl.float32)
    if tl.abs(max_logit) == float("inf"):
        token = tl.full((), -1, tl.int32)
    elif temperature > 0:
        inverse_temperature = 1 / tl.maximum(temperature.to(tl.float32), TINY)
        row = _LogitsRow(logits_ptr, vocab_size, max_logit, inverse_temperature)
        threshold = tl.full((), 0, tl.float32)
        if top_p < 1:
            threshold = _top_p_threshold(row, top_p, BLOCK)
        token = _draw(row, threshold, tl.load(uniform_ptr + index), BLOCK)
    tl.store(out_ptr + index, token)
