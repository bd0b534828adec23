"""The adapters of `bench moe`, in the forms that our op and its peers take."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels import LoraWeights
from ctx2lora_kernels.testing.cases import ExpertProblem
from ctx2lora_kernels.testing.random_adapters import random_factors


class StackedFactors(NamedTuple):
    """Each A is [adapters, experts, rank, in]. Each B is [adapters, experts, out, rank], scaled."""

    gate_up_a: Tensor
    gate_up_b: Tensor
    down_a: Tensor
    down_b: Tensor

    @classmethod
    def of(cls, adapters: list[list[LoraWeights]], dtype: torch.dtype) -> "StackedFactors":
        stacks = []
        for site in zip(*adapters, strict=True):
            stacks += [torch.stack([w.a for w in site]), torch.stack([w.scale * w.b for w in site])]
        return cls._make(each.to(dtype) for each in stacks)


def random_adapters(p: ExpertProblem, count: int, rank: int) -> list[list[LoraWeights]]:
    """Each adapts both projections of every expert."""
    generator = torch.Generator(p.x.device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=p.x.device, dtype=p.x.dtype)
    return [[random_factors(w.shape, rank, normal) for w in (p.up, p.down)] for _ in range(count)]


def segment_loop(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    up: Tensor,
    down: Tensor,
    factors: StackedFactors,
    slots: Tensor,
) -> Tensor:
    """transformers' eager loop over the experts, with a loop over each one's adapters inside."""
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        own = slots[tokens]
        segments = [(slot, torch.where(own == slot)[0]) for slot in own.unique().tolist()]
        project = partial(_adapted, segments, expert)
        gate, hidden = project(x[tokens], up, factors.gate_up_a, factors.gate_up_b).chunk(2, dim=1)
        y = project(F.silu(gate) * hidden, down, factors.down_a, factors.down_b)
        out.index_add_(0, tokens, y * weights[tokens, choices, None])
    return out


def _adapted(
    segments: list[tuple[int, Tensor]], expert: int, x: Tensor, stack: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    y = F.linear(x, stack[expert])
    for slot, rows in segments:
        y.index_add_(0, rows, F.linear(F.linear(x[rows], a[slot, expert]), b[slot, expert]))
    return y
