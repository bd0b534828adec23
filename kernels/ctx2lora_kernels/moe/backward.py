"""The gradients of one projection of the experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctx2lora_kernels.core.backends import Backend
from ctx2lora_kernels.core.dispatch import RegisteredOp
from ctx2lora_kernels.core.sorting import sort_into_segments
from ctx2lora_kernels.lora.backward import (
    keep_adapters,
    kept_adapters,
    transposed,
    transposed_floats,
)
from ctx2lora_kernels.lora.factor_gradients import factor_gradients_op
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.quant.weight import Weight

# Projects the pairs' inputs with a stack of weights, its biases and the adapters.
Projection = Callable[[Tensor, Weight, Tensor | None, LoraArgs | None], Tensor]


class DifferentiableExperts(torch.autograd.Function):
    """`inputs` has a row and `ids` an element for each pair. `Trainable` describes the next two."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        factors: Tensor | None,
        offsets: Tensor | None,
        ids: Tensor,
        lora: LoraArgs | None,
        backend: Backend,
        run: Projection,
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight, offsets, ids, keep_adapters(ctx, lora))
        ctx.size = 0 if factors is None else factors.shape[0]
        ctx.backend, ctx.run = backend, run
        return run(inputs, as_weight(weight), bias, lora)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, offsets, ids, pool = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias, needs_factors = ctx.needs_input_grad[:4]
        lora = kept_adapters(ctx, pool)
        grad, experts = grad.contiguous(), weight.shape[0]
        grad_inputs = grad_weight = grad_bias = grad_factors = None
        if needs_inputs:
            stack = as_weight(transposed_floats(weight))
            grad_inputs = ctx.run(grad, stack, None, transposed(lora))
        if needs_weight:
            grad_weight = weight_gradient_op("reference", grad, inputs, ids, experts)
        if needs_bias:
            ones = inputs.new_ones(inputs.shape[0], 1)
            grad_bias = weight_gradient_op("reference", grad, ones, ids, experts)[..., 0]
        if needs_factors and lora is not None:
            grouped = _by_slot_and_expert(lora, ids, experts)
            operands = grad, inputs, offsets, ctx.size, experts, grouped
            grad_factors = factor_gradients_op(ctx.backend, *operands)
        return grad_inputs, grad_weight, grad_bias, grad_factors, None, None, None, None, None


def _by_slot_and_expert(lora: LoraArgs, ids: Tensor, experts: int) -> LoraArgs:
    """Each pair becomes a row of its own."""
    rows = lora.rows.ids.shape[0]
    ids, slots = ids.view(rows, ids.shape[0] // max(rows, 1)), lora.rows.ids[:, None].long()
    groups = torch.where((ids >= 0) & (ids < experts) & (slots >= 0), slots * experts + ids, -1)
    return lora._replace(rows=sort_into_segments(groups.flatten(), lora.table.shape[0] * experts))


def _empty_stack(grad: Tensor, inputs: Tensor, ids: Tensor, experts: int) -> Tensor:
    return inputs.new_zeros(experts, grad.shape[1], inputs.shape[1])


def weight_gradient(grad: Tensor, inputs: Tensor, ids: Tensor, experts: int) -> Tensor:
    """Of the base weights. Training adapters does not need it, so it has no kernel."""
    stack, dtype = _empty_stack(grad, inputs, ids, experts), torch.result_type(grad, inputs)
    dtype = torch.promote_types(dtype, torch.float32)
    for expert in ids[(ids >= 0) & (ids < experts)].unique().tolist():
        stack[expert] = grad[ids == expert].to(dtype).T @ inputs[ids == expert].to(dtype)
    return stack


# This is an op because its loop reads the ids, which a compiler cannot trace.
weight_gradient_op = RegisteredOp("experts_weight_gradient", weight_gradient, _empty_stack)
