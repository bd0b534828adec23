"""Sampling in Triton: a program passes over one row's logits, several times, and sorts nothing."""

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


def sample(logits: Tensor, sampling: Sampling, out: Tensor | None = None) -> Tensor:
    logits = as_matrix(logits)
    rows, width = logits.shape
    out = logits.new_empty(rows, dtype=torch.int64) if out is None else out
    settings = (each.to(logits.device, non_blocking=True).contiguous() for each in sampling)
    block = min(triton.next_power_of_2(width), tuning.SAMPLE_BLOCK)
    with on_device_of(logits):
        sample_kernel[(rows,)](
            logits, logits.stride(0), width, *settings, out, block,
            num_warps=tuning.SAMPLE_WARPS, **FEW_REGISTERS,
        )  # fmt: skip
    return out


@triton.jit
def _weights(
    row: tl.tuple, floor: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """Probabilities over the largest one, with 0 for those below `floor`."""
    logits, width, peak, scale = row
    ids = first + tl.arange(0, BLOCK)
    values = tl.load(logits + ids, mask=ids < width, other=-float("inf")).to(tl.float32)
    weights = tl.exp((values - peak) * scale)
    return tl.where(weights >= floor, weights, 0)


@triton.jit
def _total(row: tl.tuple, floor: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, row[1], BLOCK):
        sums += _weights(row, floor, first, BLOCK)
    return tl.sum(sums)


@triton.jit
def _nucleus_floor(row: tl.tuple, top_p: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Positive floats order as their bits do, so a bisection of those finds it."""
    wanted = top_p * _total(row, 0.0, BLOCK)
    enough, too_high = tl.full((), 0, tl.int32), tl.full((), ONE_BITS + 1, tl.int32)
    while too_high - enough > 1:
        middle = enough + (too_high - enough) // 2
        is_enough = _total(row, middle.to(tl.float32, bitcast=True), BLOCK) >= wanted
        enough, too_high = (
            tl.where(is_enough, middle, enough),
            tl.where(is_enough, too_high, middle),
        )
    return enough.to(tl.float32, bitcast=True)


@triton.jit
def _draw(row: tl.tuple, floor: tl.tensor, uniform: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The last block, and then the last id, that has weight and begins at or below the goal."""
    goal = uniform * _total(row, floor, BLOCK).to(tl.float64)
    passed, before, chosen = goal * 0, goal * 0, tl.full((), 0, tl.int32)
    for first in range(0, row[1], BLOCK):
        weight = tl.sum(_weights(row, floor, first, BLOCK))
        is_reached = (weight > 0) & (passed <= goal)
        chosen, before = tl.where(is_reached, first, chosen), tl.where(is_reached, passed, before)
        passed += weight
    weights, ids = _weights(row, floor, chosen, BLOCK), chosen + tl.arange(0, BLOCK)
    has_begun = (weights > 0) & (tl.cumsum(weights) - weights <= (goal - before).to(tl.float32))
    return tl.maximum(
        tl.max(tl.where(has_begun, ids, 0)), tl.min(tl.where(weights > 0, ids, NO_ID))
    )


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ps", "uniforms"])
def sample_kernel(
    logits: tl.tensor, stride: tl.tensor, width: tl.tensor,
    temperatures: tl.tensor, top_ps: tl.tensor, uniforms: tl.tensor,
    out: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    logits += index * stride
    peaks, places = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, width, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, mask=ids < width, other=-float("inf")).to(tl.float32)
        values = tl.where(values == values, values, float("inf"))  # either breaks the row
        peaks, places = tl.maximum(peaks, values), tl.where(values > peaks, ids, places)
    peak = tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, places, NO_ID))
    temperature, top_p = tl.load(temperatures + index), tl.load(top_ps + index).to(tl.float32)
    if tl.abs(peak) == float("inf"):
        token = tl.full((), -1, tl.int32)
    elif temperature > 0:
        row = (logits, width, peak, 1 / tl.maximum(temperature.to(tl.float32), TINY))
        floor = tl.full((), 0, tl.float32)
        if top_p < 1:
            floor = _nucleus_floor(row, top_p, BLOCK)
        token = _draw(row, floor, tl.load(uniforms + index), BLOCK)
    tl.store(out + index, token)
