"""Choosing the next token for a whole batch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import Backend
from ctx2lora_kernels.core.dispatch import RegisteredOp, choose_kernel, on_triton
from ctx2lora_kernels.core.transfers import tensor_of
from ctx2lora_kernels.core.tuning import next_power_of_2

# A temperature is clamped to these, since dividing by zero or by infinity in fp32 would give NaN.
MIN_TEMPERATURE, MAX_TEMPERATURE = torch.finfo(torch.float32).tiny, 1e30


class Sampling(NamedTuple):
    """One row's settings, in the order in which they apply.

    The last three are cutoffs. Each keeps all tokens that tie with the last one that it keeps.
    """

    temperature: float = 0.0  # 0 is greedy
    min_p: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0


def sample(
    backend: Backend,
    logits: Tensor,
    settings: Sequence[Sampling],
    uniforms: Sequence[float],
    out: Tensor | None = None,
) -> Tensor:
    """For each row, the id at which the running sum of its probabilities passes its uniform number.

    The caller draws those numbers from [0, 1), so that no row depends on the others. A row gets -1
    if it holds NaN, or if its largest logit is not finite. `logits` may be overwritten.
    """
    if not logits.shape[0] == len(settings) == len(uniforms):
        raise ValueError("each row of logits needs its settings and a uniform number")
    if choose_kernel(backend, "sample", None) == "triton":
        ids: Tensor = on_triton("layers.triton_sampling.sample")(logits, settings, uniforms, out)
        return ids
    table = tensor_of([field for each in settings for field in each], dtype=torch.float64)
    table = table.view(len(settings), len(Sampling._fields))
    ids = draw_op(backend, logits, table, tensor_of(uniforms, dtype=torch.float64))
    return ids if out is None else out.copy_(ids)


def scratch_like(logits: Tensor) -> Tensor:
    """An empty fp32 tensor of the logits' shape.

    Its rows are allocated in powers of two. A GPU's allocator would otherwise keep a block for each
    size that a growing batch has had.
    """
    rows, width = logits.shape
    return logits.new_empty(next_power_of_2(rows), width, dtype=torch.float32)[:rows]


def _apply_min_p_and_top_k(logits: Tensor, settings: Sampling) -> None:
    if settings.min_p:
        floor = logits.amax(-1, keepdim=True) + settings.temperature * math.log(settings.min_p)
        logits.masked_fill_(logits < floor, -torch.inf)
    if 0 < settings.top_k < logits.shape[-1]:
        logits.masked_fill_(logits < logits.topk(int(settings.top_k)).values[..., -1:], -torch.inf)


def _is_in_nucleus(probabilities: Tensor, top_p: Tensor | float) -> Tensor:
    ordered = probabilities.sort(descending=True).values
    last = (ordered.cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
    return probabilities >= ordered.gather(1, last)


def sampled_logprobs(logits: Tensor, settings: Sampling, ids: Tensor) -> Tensor:
    """The distributions from which `sample` has drawn `ids`. A greedy row keeps its softmax.

    A kernel may place a cutoff one rounding from here, so whatever it drew counts as kept.
    """
    if not settings.temperature:
        return logits.log_softmax(1)
    divisor = min(max(settings.temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)
    peak, cut = logits.amax(1, keepdim=True), logits.clone()
    _apply_min_p_and_top_k(cut, settings)
    is_kept = cut > -torch.inf
    if settings.top_p < 1:
        is_kept &= _is_in_nucleus(((cut - peak) / divisor).softmax(1), settings.top_p)
    is_kept |= logits >= logits.gather(1, ids[:, None])
    return torch.where(is_kept, (logits - peak) / divisor, -torch.inf).log_softmax(1)


def draw_reference(logits: Tensor, settings: Tensor, uniform: Tensor) -> Tensor:
    """`settings` has the fields of a `Sampling` for each row. It and `uniform` are CPU float64."""
    logits = logits.to(torch.float32, copy=True)
    for row, fields in zip(logits, settings.tolist(), strict=True):
        if (each := Sampling(*fields)).temperature:
            _apply_min_p_and_top_k(row, each)
    temperature, _, _, top_p = settings.T
    is_random, has_nucleus = temperature.any(), (top_p < 1).any()
    temperature, top_p, uniform = (
        each.to(logits.device)[:, None] for each in (temperature, top_p, uniform)
    )
    peak, ids = logits.max(1, keepdim=True)
    if is_random:
        divisor = temperature.clamp(MIN_TEMPERATURE, MAX_TEMPERATURE).float()
        probabilities = ((logits - peak) / divisor).softmax(1)
        if has_nucleus:
            probabilities *= _is_in_nucleus(probabilities, top_p) | (top_p >= 1)
        totals = probabilities.cumsum(1, dtype=torch.float64)
        drawn = (totals[:, :-1] <= uniform * totals[:, -1:]).sum(1, keepdim=True)
        ids = torch.where(temperature > 0, drawn, ids)
    return torch.where(peak.isfinite(), ids, -1)[:, 0]


def _fake(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(len(logits), dtype=torch.int64)


draw_op = RegisteredOp("sample", draw_reference, _fake)
