"""How gradients get from a site's kernels to the tensors that its adapters were made from.

The kernels read copies of the factors in a pool, which autograd knows nothing about. So each site
has one tensor in the graph that stands for all of its trainable factors. Its gradient is as large
as those, whatever else the pool holds:

    | slot 0: dA [rank, in], dB [out, rank] | slot 2: dA, dB | ...        slot 1 is frozen
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import needs_grad
from ctx2lora_kernels.lora.entries import LoraWeights


class Trainable(NamedTuple):
    """What needs gradients at one site. Only the graph behind these tensors counts."""

    factors: Tensor  # flat, and with no memory of its own
    offsets: Tensor  # [slots]: where a slot's part of `factors` starts, or -1 if it is frozen
    gains: Tensor | None  # [slots, out]
    biases: Tensor | None


def trainable_site(by_slot: Sequence[LoraWeights | None], pool_factors: Tensor) -> Trainable | None:
    """None if nothing at this site needs a gradient."""
    dtype, device = torch.promote_types(pool_factors.dtype, torch.float32), pool_factors.device
    parts: list[Tensor] = []
    offsets, size = [-1] * len(by_slot), 0
    for slot, weights in enumerate(by_slot):
        if weights is not None and needs_grad((weights.a, weights.b)):
            parts += weights.a, weights.b
            offsets[slot], size = size, size + weights.a.numel() + weights.b.numel()

    def stacked(vectors: list[Tensor | None]) -> Tensor | None:
        if not needs_grad(vectors):
            return None
        rows = [None if each is None else each.to(device, dtype) for each in vectors]
        zeros = torch.zeros_like(next(each for each in rows if each is not None))
        return torch.stack([zeros if each is None else each for each in rows])

    gains = stacked([None if weights is None else weights.gain for weights in by_slot])
    biases = stacked([None if weights is None else weights.bias for weights in by_slot])
    if not parts and gains is None and biases is None:
        return None
    factors = _Joined.apply(torch.zeros((), dtype=dtype, device=device), size, *parts)
    on_device = torch.tensor(offsets, device="cpu").to(device, non_blocking=True)
    return Trainable(factors, on_device, gains, biases)


class _Joined(torch.autograd.Function):
    """The gradient of a concatenation, without its copy."""

    @staticmethod
    def forward(ctx: Any, zero: Tensor, size: int, *parts: Tensor) -> Tensor:
        ctx.shapes, ctx.devices = [part.shape for part in parts], [part.device for part in parts]
        return zero.clone().expand(size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pieces = grad.split([shape.numel() for shape in ctx.shapes])
        described = zip(pieces, ctx.shapes, ctx.devices, strict=True)
        return None, None, *(piece.view(shape).to(device) for piece, shape, device in described)
