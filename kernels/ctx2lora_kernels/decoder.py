"""Consecutive Llama-style decoder layers in one call on the CPU.

In a small model's decode step, the calls around the matrix products cost more than the products.
These ops take the separate ops' steps and roundings, so they give the same bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels import attention
from ctx2lora_kernels.lora import project
from ctx2lora_kernels.native import ops
from ctx2lora_kernels.rows import LoraArgs
from ctx2lora_kernels.rowwise import rms_norm_reference, rotary_reference, swiglu_reference

PROJECTIONS, NORMS = 7, 4


class Layers(NamedTuple):
    """Each list runs through the layers in turn, and so do the adapters' sites."""

    weights: list[Tensor]  # query, key, value, output, gate, up, down
    biases: list[Tensor | None]
    norms: list[Tensor | None]  # before attention and the MLP, and on queries and keys if any
    epsilon: float
    scale: float

    def extend(self, other: "Layers") -> None:
        self.weights.extend(other.weights)
        self.biases.extend(other.biases)
        self.norms.extend(other.norms)


def decoder_layers(
    x: Tensor,
    layers: Layers,
    cos_sin: Sequence[Tensor],
    lora: LoraArgs | None,
    cache: list[Tensor],
    mask: Tensor | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Every layer's output, and a copy of the cache with the new tokens at its end.

    `x` is [rows, tokens, features], and `cos_sin` the cosines and sines. The cache lists each
    layer's keys and then its values, as [rows, heads, past, features]. The mask is true where a
    key is visible; without one, a token sees the keys up to its own.
    """
    outs, grown = ops.decoder_layers.default(*_shared(x, layers, cos_sin, lora), cache, mask)
    return outs, grown


def paged_decoder_layers_(
    x: Tensor,
    layers: Layers,
    cos_sin: Sequence[Tensor],
    lora: LoraArgs | None,
    cache: list[Tensor],
    writes: Tensor,
    reads: Tensor,
    spans: Tensor,
) -> list[Tensor]:
    """As `decoder_layers` for one row, whose cache has places in no order.

    Token t is stored at `writes[t]`, and sees the places `reads[spans[t, 0]:spans[t, 1]]`.
    """
    arguments = _shared(x, layers, cos_sin, lora)
    return list(ops.paged_decoder_layers_.default(*arguments, cache, writes, reads, spans).unbind())


def reference(
    x: Tensor,
    layer: Layers,
    cos_sin: Sequence[Tensor],
    lora: LoraArgs | None,
    cache: Sequence[Tensor],
    mask: Tensor,
) -> tuple[Tensor, list[Tensor]]:
    """The definition of one layer."""

    def linear(index: int, x: Tensor) -> Tensor:
        own = lora and lora._replace(site=lora.site + index)
        return project(x, [layer.weights[index]], [layer.biases[index]], own, "reference")[0]

    def norm(index: int, x: Tensor) -> Tensor:
        weight = layer.norms[index]
        return x if weight is None else rms_norm_reference(x, weight, 0.0, layer.epsilon)

    cos, sin = cos_sin
    normed = norm(0, x)
    q, k, v = (linear(i, normed).unflatten(2, (-1, cos.shape[2])).movedim(2, 1) for i in range(3))
    q, k = rotary_reference(norm(2, q), cos, sin), rotary_reference(norm(3, k), cos, sin)
    keys, values = (torch.cat(pair, 2) for pair in zip(cache, (k, v), strict=True))
    x = x + linear(3, attention.reference(q, keys, values, mask, layer.scale).flatten(2))
    normed = norm(1, x)
    hidden = swiglu_reference(linear(4, normed), linear(5, normed))
    return x + linear(6, hidden), [keys, values]


def _shared(
    x: Tensor, layers: Layers, cos_sin: Sequence[Tensor], lora: LoraArgs | None
) -> tuple[Any, ...]:
    adapters = (None, None, 0, None, None) if lora is None else (*lora[:3], lora.order, lora.starts)
    return x, *layers[:4], *cos_sin, *adapters, layers.scale


def _fake(x: Tensor, weights: list[Tensor], *rest: Any) -> tuple[list[Tensor], list[Tensor]]:
    grown = [F.pad(each, (0, 0, 0, x.shape[1])).contiguous() for each in rest[-2]]
    return [x.new_empty(x.shape) for _ in weights[::PROJECTIONS]], grown


def _fake_paged(x: Tensor, weights: list[Tensor], *_: Any) -> Tensor:
    return x.new_empty(len(weights) // PROJECTIONS, *x.shape)


torch.library.register_fake("ctx2lora::decoder_layers", _fake)
torch.library.register_fake("ctx2lora::paged_decoder_layers_", _fake_paged)
