"""The gradients of the experts in a compiled graph.

Eager calls differentiate the reference. A compiler cannot trace that, since its loops depend on the
routing, so here each projection is an op in the forward pass and another in the backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ctx2lora_kernels.core.dispatch import RegisteredOp
from ctx2lora_kernels.lora.entries import Entry, read_entry
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.quant.weight import Weight, to_floats

# Projects the pairs' inputs with a stack of weights, its biases and the adapters.
Projection = Callable[[Tensor, Weight, Tensor | None, LoraArgs | None], Tensor]


class DifferentiableExperts(torch.autograd.Function):
    """One projection, with a row of `inputs` and an element of `ids` for each pair."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        factors: Tensor | None,
        ids: Tensor,
        lora: LoraArgs | None,
        run: Projection,
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight, ids, factors)
        ctx.lora, ctx.has_bias = lora, bias is not None
        return run(inputs, as_weight(weight), bias, lora)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, ids, _ = ctx.saved_tensors
        needs = ctx.needs_input_grad[:4]
        grads = backward_op(
            "reference", grad, inputs, as_weight(weight), ids, needs[1], needs[3], ctx.lora
        )
        wanted = [each if is_needed else None for each, is_needed in zip(grads, needs, strict=True)]
        return (*wanted, None, None, None)


def _empty_gradients(
    grad: Tensor,
    inputs: Tensor,
    weight: Weight,
    ids: Tensor,
    needs_weight: bool,
    needs_factors: bool,
    lora: LoraArgs | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Zeros for the inputs, the weight, the bias and the factors, or nothing where not needed."""
    return (
        inputs.new_zeros(inputs.shape),
        inputs.new_zeros(weight.shape if needs_weight else 0),
        inputs.new_zeros(weight.shape[:2]),
        torch.zeros_like(lora.factors) if lora and needs_factors else inputs.new_zeros(0),
    )


def reference_backward(
    grad: Tensor,
    inputs: Tensor,
    weight: Weight,
    ids: Tensor,
    needs_weight: bool,
    needs_factors: bool,
    lora: LoraArgs | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grads = _empty_gradients(grad, inputs, weight, ids, needs_weight, needs_factors, lora)
    grad_inputs, grad_weight, grad_bias, grad_factors = grads
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    for expert in (each for each in ids.unique().tolist() if 0 <= each < weight.shape[0]):
        pairs = (ids == expert).nonzero()[:, 0]
        x, dy = inputs[pairs].to(dtype), grad[pairs].to(dtype)
        dx, grad_bias[expert] = dy @ to_floats(weight.expert(expert)).to(dtype), dy.sum(0)
        if needs_weight:
            grad_weight[expert] = dy.T @ x
        slots = lora.rows.ids[pairs // (len(ids) // len(lora.rows.ids))] if lora else pairs[:0]
        for slot in slots[slots >= 0].unique().tolist():
            assert lora is not None
            entry, rows = Entry(*lora.table[slot, lora.site].tolist()), slots == slot
            w = read_entry(lora.factors, entry, weight.shape)
            a, b = w.a[expert].to(dtype), w.b[expert].to(dtype)
            grad_shrunk = w.scale * dy[rows] @ b
            dx[rows] += grad_shrunk @ a
            if needs_factors:
                grad_a, grad_b = grad_shrunk.T @ x[rows], w.scale * (a @ x[rows].T) @ dy[rows]
                for offset, values in ((entry.a, grad_a), (entry.b, grad_b)):
                    start = offset + expert * values.numel()
                    grad_factors[start : start + values.numel()] = values.flatten()
        grad_inputs[pairs] = dx.to(inputs.dtype)
    return grads


backward_op = RegisteredOp("experts_backward", reference_backward, _empty_gradients)
