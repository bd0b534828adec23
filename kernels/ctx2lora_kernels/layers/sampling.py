"""Choosing the next token for a whole batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.dispatch import RegisteredOp


class Sampling(NamedTuple):
    """Each row's settings, as float64 tensors [rows]."""

    temperature: Tensor  # 0 is greedy
    top_p: Tensor  # the nucleus includes all tokens that tie with its last
    uniform: Tensor  # in [0, 1); the caller draws it, so that no row depends on the others


def reference(logits: Tensor, sampling: Sampling) -> Tensor:
    """The id at which the running sum of probabilities passes `uniform`.

    A row gets -1 if it holds NaN, or if its largest logit is not finite.
    """
    temperature, top_p, uniform = (each.to(logits.device)[:, None] for each in sampling)
    peak, ids = logits.max(1, keepdim=True)
    if sampling.temperature.any():
        tiny = torch.finfo(torch.float32).tiny
        probabilities = ((logits.float() - peak) / temperature.float().clamp(min=tiny)).softmax(1)
        if (sampling.top_p < 1).any():
            ordered = probabilities.sort(descending=True).values
            last = (ordered.cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
            probabilities *= (probabilities >= ordered.gather(1, last)) | (top_p >= 1)
        totals = probabilities.cumsum(1, dtype=torch.float64)
        drawn = (totals[:, :-1] <= uniform * totals[:, -1:]).sum(1, keepdim=True)
        ids = torch.where(temperature > 0, drawn, ids)
    return torch.where(peak.isfinite(), ids, -1)[:, 0]


def _fake(logits: Tensor, _: Any) -> Tensor:
    return logits.new_empty(len(logits), dtype=torch.int64)


sample_op = RegisteredOp("sample", reference, _fake, "layers.triton_sampling.sample")
