"""Choosing each request's next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Sorting a vocabulary takes milliseconds, and the nucleus is nearly always within this many.
LIKELY_NUCLEUS = 512


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 is greedy
    top_p: float
    generator: torch.Generator  # its own, so that a seed does not depend on the neighbours


def choose(logits: Tensor, samplings: Sequence[Sampling]) -> list[int | None]:
    """None for a row that holds NaN or infinity."""
    logits = logits.float()
    highest, best = logits.max(1)
    return [
        None if not is_finite else _draw(row - top, sampling) if sampling.temperature else token
        for row, top, token, is_finite, sampling in zip(
            logits, highest, best.tolist(), highest.isfinite().tolist(), samplings, strict=True
        )
    ]


def _draw(logits: Tensor, sampling: Sampling) -> int:
    temperature = max(sampling.temperature, torch.finfo(logits.dtype).tiny)
    probabilities, ids = (logits / temperature).softmax(0), None
    if sampling.top_p < 1:
        top = probabilities.topk(min(LIKELY_NUCLEUS, len(logits)))
        if top.values.sum() < sampling.top_p:
            top = probabilities.topk(len(logits))
        count = 1 + int((top.values.cumsum(0) < sampling.top_p).sum())
        probabilities, ids = top.values[:count], top.indices
    totals = probabilities.double().cumsum(0)
    point = float(torch.rand((), dtype=torch.float64, generator=sampling.generator)) * totals[-1]
    place = int(torch.searchsorted(totals, point, right=True).clamp(max=len(totals) - 1))
    return place if ids is None else int(ids[place])
