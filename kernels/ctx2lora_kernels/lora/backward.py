"""The gradients of batched LoRA.

An autograd formula on the registered op would send every call through Python, with or without
gradients, and a decode step makes hundreds. So this is a function around the op.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctx2lora_kernels.core.dispatch import RegisteredOp
from ctx2lora_kernels.lora.entries import Entry, read_entry
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.quant.linear import reference_product
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.quant.weight import Weight

# Computes one projection from x, the weight, the bias and the adapters.
Projection = Callable[[Tensor, Tensor, Tensor | None, LoraArgs | None], Tensor]
_A, _B, _GAIN, _BIAS = (Entry._fields.index(name) for name in ("a", "b", "gain", "bias"))


class Differentiable(torch.autograd.Function):
    """One projection. `factors` repeats `lora.factors`, since autograd cannot see into a record."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        factors: Tensor | None,
        lora: LoraArgs | None,
        run: Projection,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, factors)
        ctx.lora, ctx.run = lora, run
        return run(x, weight, bias, lora)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, _ = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_factors = ctx.needs_input_grad[:4]
        lora, transposed, grad_factors = ctx.lora, None, None
        grad = grad.contiguous()
        if lora is not None and grad.numel():
            base = as_weight(weight)
            grad, grad_factors = backward_op("reference", grad, x, base, bias, needs_factors, lora)
            # B is stored transposed, so with A and B exchanged the forward op gives x's gradient.
            table = lora.table[:, lora.site : lora.site + 1].clone()
            table[..., [_A, _B]] = table[..., [_B, _A]]
            table[..., [_GAIN, _BIAS]] = -1
            transposed = lora._replace(table=table, site=0)
        tokens = grad.flatten(0, -2)
        return (
            ctx.run(grad, weight.T, None, transposed) if needs_x else None,
            tokens.T @ x.flatten(0, -2) if needs_weight else None,
            tokens.sum(0) if needs_bias else None,
            grad_factors if needs_factors else None,
            None,
            None,
        )


def reference_backward(
    grad: Tensor,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    needs_factors: bool,
    lora: LoraArgs,
) -> tuple[Tensor, Tensor]:
    """Returns `grad` times the adapters' gains, and the factors' gradient if that is needed."""
    num_rows, outputs, inputs = len(lora.rows.ids), grad.shape[-1], x.shape[-1]
    gained = grad.clone(memory_format=torch.contiguous_format)
    grad_factors = lora.factors.new_zeros(len(lora.factors) if needs_factors else 0)
    grad, x = gained.view(num_rows, -1, outputs), x.reshape(num_rows, -1, inputs)
    assert lora.rows.order is not None
    assert lora.rows.starts is not None
    order, starts = lora.rows.order.tolist(), lora.rows.starts.tolist()

    def add(offset: int, values: Tensor) -> None:
        if needs_factors:
            grad_factors[offset : offset + values.numel()] += values.flatten()

    for slot, fields in enumerate(lora.table[:, lora.site].tolist()):
        entry = Entry(*fields)
        rows: Any = order[starts[slot] : starts[slot + 1]]
        if not rows or (not needs_factors and entry.gain < 0):
            continue
        if rows == [*range(rows[0], rows[0] + len(rows))]:
            rows = slice(rows[0], rows[-1] + 1)  # a slice is a view; a list would copy
        w = read_entry(lora.factors, entry, (outputs, inputs))
        dtype = torch.promote_types(w.a.dtype, x.dtype)
        a, b = w.a.to(dtype), w.b.to(dtype)
        slot_x, slot_grad = (each[rows].flatten(0, 1).to(dtype) for each in (x, grad))
        shrunk = w.scale * slot_x @ a.T
        if w.bias is not None:
            add(entry.bias, slot_grad.sum(0))
        if w.gain is not None:
            if needs_factors:
                before_gain = reference_product(slot_x, weight, bias) + shrunk @ b.T
                add(entry.gain, (slot_grad * before_gain).sum(0))
            slot_grad = slot_grad * w.gain
            grad[rows] = slot_grad.view(-1, *grad.shape[1:]).to(grad.dtype)
        add(entry.a, w.scale * (slot_grad @ b).T @ slot_x)
        add(entry.b, shrunk.T @ slot_grad)
    return gained, grad_factors


def _fake(
    grad: Tensor, x: Tensor, weight: Weight, bias: Any, needs_factors: bool, lora: LoraArgs
) -> tuple[Tensor, Tensor]:
    size = lora.factors.shape[0] if needs_factors else 0
    return grad.new_empty(grad.shape), lora.factors.new_empty(size)


# This is an op because its loop reads the tables, which a compiler cannot trace.
backward_op = RegisteredOp("lora_backward", reference_backward, _fake)
