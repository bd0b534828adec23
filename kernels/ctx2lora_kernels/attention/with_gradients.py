"""Attention on whole rows of a batch with its gradients, for training on a CPU.

With G as the gradient of the output:

    P = softmax(scale * Q K^T where visible)        out = P V
    dS = P * (G V^T - sum(P * G V^T over the keys))
    dQ = scale * dS K        dK = scale * dS^T Q        dV = P^T G

The inputs are [rows, heads, tokens, width]. The ops' results are [rows, tokens, heads, width],
which is how the projections around them have it.
A mask is boolean, and [rows or 1, 1, queries, keys].
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctx2lora_kernels.core.dispatch import RegisteredOp


def reference(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    q, k, v = _grouped(query, key), _grouped(key, key), _grouped(value, key)
    return _by_token(_weights(q, k, mask, is_causal, scale) @ v, query)


def gradients_reference(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    g, q, k, v = (_grouped(each, key) for each in (grad.transpose(1, 2), query, key, value))
    weights, grad_weights = _weights(q, k, mask, is_causal, scale), g @ v.mT
    grad_scores = scale * weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
    return (
        _by_token(grad_scores @ k, query),
        _by_token((grad_scores.mT @ q).sum(2, keepdim=True), key),
        _by_token((weights.mT @ g).sum(2, keepdim=True), value),
    )


def _grouped(x: Tensor, key: Tensor) -> Tensor:
    """[rows, key heads, heads for each, tokens, width], in at least fp32."""
    grouped: Tensor = x.unflatten(1, (key.shape[1], -1))
    return grouped.to(torch.promote_types(x.dtype, torch.float32))


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    return x.flatten(1, 2).transpose(1, 2).contiguous().to(like.dtype)


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    visible = q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool)
    visible = visible.tril() if is_causal else visible
    hidden = ~visible if mask is None else ~(visible & mask[:, None])
    return (scale * q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)


def empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    """`len(query)` would fix the batch size in a compiled graph."""
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


def _empty_gradients(grad: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.transpose(1, 2).shape) for each in operands[:3])


attention_op = RegisteredOp("row_attention", reference, empty_output)
gradients_op = RegisteredOp("row_attention_gradients", gradients_reference, _empty_gradients)


class AttentionWithGradients(torch.autograd.Function):
    """`apply` takes the arguments of `reference`."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.rule = is_causal, scale
        out: Tensor = attention_op("cpp", query, key, value, mask, is_causal, scale)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = gradients_op("cpp", grad, *ctx.saved_tensors, *ctx.rule)
        return *(each.transpose(1, 2) for each in grads), None, None, None
