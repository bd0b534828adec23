"""The gradients of the factors, for all of a site's adapters in one op.

A *group* is the tokens that share their factors: those of a slot, or of a slot and an expert.
With X as a group's inputs and G as the gradient of its outputs:

    dA = scale * (G B)^T X        dB = scale * G^T (X A^T)

Each element is summed by one thread, in the order of the tokens, so every run gives the same bits.
"""

import torch
from torch import Tensor

from ctx2lora_kernels.core.dispatch import RegisteredOp
from ctx2lora_kernels.lora.entries import Entry, read_entry
from ctx2lora_kernels.lora.row_table import LoraArgs


def reference(
    grad: Tensor, x: Tensor, offsets: Tensor, size: int, experts: int, lora: LoraArgs
) -> Tensor:
    """`grad` is [tokens, out] and `x` is [tokens, in]. `Trainable` describes the result.

    `lora.rows` are grouped by `slot * experts + expert`. A dense layer has one expert.
    """
    out = _empty(grad, x, offsets, size, experts, lora).zero_()
    dtype, shape = torch.promote_types(out.dtype, x.dtype), (experts, grad.shape[1], x.shape[1])
    groups = lora.rows.ids.repeat_interleave(len(x) // max(len(lora.rows.ids), 1))
    entries, starts = lora.table[:, lora.site].tolist(), offsets.tolist()
    for group in groups[(groups >= 0) & (groups < len(entries) * experts)].unique().tolist():
        slot, expert = divmod(group, experts)
        if starts[slot] < 0:
            continue
        w = read_entry(lora.factors, Entry(*entries[slot])._replace(gain=-1, bias=-1), shape)
        sizes = [w.a.numel(), w.b.numel()]
        grad_a, grad_b = out[starts[slot] :][: sum(sizes)].split(sizes)
        inputs, outputs = x[groups == group].to(dtype), grad[groups == group].to(dtype)
        a, b = w.a[expert].to(dtype), w.b[expert].to(dtype)
        grad_a.view(w.a.shape)[expert] = w.scale * (outputs @ b).T @ inputs
        grad_b.view(w.b.shape)[expert] = w.scale * outputs.T @ (inputs @ a.T)
    return out


def _empty(
    grad: Tensor, x: Tensor, offsets: Tensor, size: int, experts: int, lora: LoraArgs
) -> Tensor:
    return x.new_empty(size, dtype=torch.promote_types(lora.factors.dtype, torch.float32))


factor_gradients_op = RegisteredOp(
    "lora_factor_gradients", reference, _empty, "lora.triton_gradients.factor_gradients"
)
