"""The gradients of batched LoRA. Nothing here waits for a GPU.

An autograd formula on the registered op would send every call through Python, with or without
gradients, and a decode step makes hundreds. So this is a function around the op.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctx2lora_kernels.core.backends import Backend
from ctx2lora_kernels.layers.elementwise import widened
from ctx2lora_kernels.lora.entries import Entry
from ctx2lora_kernels.lora.factor_gradients import factor_gradients_op
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.lora.trainable import Trainable
from ctx2lora_kernels.quant.packed_tensor import PackedTensor

# Computes one projection from x, the weight, the bias and the adapters. Without a weight, the
# "bias" is a finished base product.
Projection = Callable[[Tensor, Tensor | None, Tensor | None, LoraArgs | None, Backend], Tensor]
_RANK, _A, _B, _GAIN, _BIAS = map(Entry._fields.index, ("rank", "a", "b", "gain", "bias"))
# An attribute of a pool's factors. While its value lives, nobody overwrites the call's adapters.
HOLD = "hold"
FROZEN = (None,) * len(Trainable._fields)


class Differentiable(torch.autograd.Function):
    """One projection. A `Trainable` comes as its fields, since autograd cannot see into it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        factors: Tensor | None,
        offsets: Tensor | None,
        gains: Tensor | None,
        biases: Tensor | None,
        lora: LoraArgs | None,
        backend: Backend,
        run: Projection,
    ) -> Tensor:
        pool = keep_adapters(ctx, lora)
        ctx.save_for_backward(x, weight, None if gains is None else bias, offsets, pool)
        ctx.size = 0 if factors is None else factors.shape[0]
        ctx.backend, ctx.run = backend, run
        return run(x, weight, bias, lora, backend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, offsets, pool = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_factors, _, *needs_vectors = ctx.needs_input_grad
        lora = kept_adapters(ctx, pool)
        grad, run, backend = grad.contiguous(), ctx.run, ctx.backend
        grad_x = grad_weight = grad_bias = grad_factors = grad_gains = grad_biases = None
        if lora is not None:
            if needs_vectors[0]:
                before_gain = run(x, weight, bias, _without(lora, _GAIN, _BIAS), backend)
                grad_gains = _sums_by_slot(widened(grad) * before_gain, lora)
            if needs_vectors[1]:
                grad_biases = _sums_by_slot(widened(grad), lora)
            if _may_have_gains(lora):
                grad = run(x, None, grad, _without(lora, _RANK, _BIAS), backend)
        inputs, outputs = x.flatten(0, -2), grad.flatten(0, -2)
        if needs_factors:
            grad_factors = factor_gradients_op(backend, outputs, inputs, offsets, ctx.size, 1, lora)
        if needs_x and weight is None:
            grad_x = run(grad, None, torch.zeros_like(x), transposed(lora), backend)
        elif needs_x:
            grad_x = run(grad, transposed_floats(weight), None, transposed(lora), backend)
        if needs_weight:
            grad_weight = outputs.T @ inputs
        if needs_bias:
            grad_bias = grad if weight is None else outputs.sum(0)
        grads = grad_x, grad_weight, grad_bias, grad_factors, None, grad_gains, grad_biases
        return *grads, None, None, None


def keep_adapters(ctx: Any, lora: LoraArgs | None) -> Tensor | None:
    """Returns the factors if they are to be among the saved tensors, whose writes autograd notices.

    Held factors are not: a hook on saved tensors would copy the whole pool, and drop the hold.
    """
    if lora is None or (not torch.compiler.is_compiling() and hasattr(lora.factors, HOLD)):
        ctx.lora = lora
        return None
    ctx.lora = lora._replace(factors=lora.table)
    return lora.factors


def kept_adapters(ctx: Any, saved_factors: Tensor | None) -> LoraArgs | None:
    lora: LoraArgs | None = ctx.lora
    if lora is not None and saved_factors is not None:
        return lora._replace(factors=saved_factors)
    if lora is not None and is_last_backward_pass():
        ctx.lora = None
    return lora


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_last_backward_pass() -> bool:
    """Whether this thread is in a backward pass that does not retain its graph."""
    return is_in_backward_pass() and not torch._C._autograd._get_current_graph_task_keep_graph()


def transposed(lora: LoraArgs | None) -> LoraArgs | None:
    """B is stored transposed, so with A and B exchanged the forward op gives x's gradient."""
    if lora is None:
        return None
    swapped = _without(lora, _GAIN, _BIAS)
    swapped.table[:, 0, _A] = lora.table[:, lora.site, _B]
    swapped.table[:, 0, _B] = lora.table[:, lora.site, _A]
    return swapped


def transposed_floats(weight: Tensor) -> Tensor:
    """The packed products sum along the inputs only, so one weight at a time is unpacked."""
    if isinstance(weight, PackedTensor) and not weight.is_transposed:
        return weight.floats().mT
    return weight.mT


def _without(lora: LoraArgs, *fields: int) -> LoraArgs:
    """The one site, with these fields as an empty entry has them."""
    table = lora.table[:, lora.site : lora.site + 1].clone(memory_format=torch.contiguous_format)
    for field in fields:
        table[:, 0, field].fill_(Entry()[field])
    return lora._replace(table=table, site=0)


def _may_have_gains(lora: LoraArgs) -> bool:
    """Only a table in the host's memory is looked at."""
    if torch.compiler.is_compiling() or not lora.table.is_cpu:
        return True
    return bool((lora.table[:, lora.site, _GAIN] >= 0).any())


def _sums_by_slot(values: Tensor, lora: LoraArgs) -> Tensor:
    """From [tokens, out] to [slots, out]. Unlike `index_add_` on a GPU, this needs no atomics."""
    _, order, starts = lora.rows
    assert order is not None
    if not values.numel():
        return values.new_zeros(len(lora.table), values.shape[-1])
    by_row = values.view(len(order), -1, values.shape[-1]).sum(1)
    return torch.segment_reduce(by_row[order], "sum", offsets=starts, unsafe=True)
