"""RMSNorm and cross-entropy with their gradients, for training on a CPU.

PyTorch's autograd would keep fp32 copies of their inputs, and for the logits these are the largest
tensors of a step. These keep the input alone, and work in fp32 on one row at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctx2lora_kernels.core.dispatch import RegisteredOp
from ctx2lora_kernels.layers.elementwise import rms_norm_op, widened


def rms_norm_gradient_reference(
    grad: Tensor, x: Tensor, weight: Tensor, offset: float, epsilon: float
) -> Tensor:
    scale = torch.rsqrt(widened(x).square().mean(-1, keepdim=True) + epsilon)
    normalised, weighted = x * scale, grad * (widened(weight) + offset)
    along = (weighted * normalised).mean(-1, keepdim=True)
    return (scale * (weighted - along * normalised)).to(x.dtype)


def cross_entropy_reference(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss, which is zero if its target is negative."""
    logprobs = widened(logits).log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])
    return torch.where(targets < 0, 0, -logprobs[..., 0])


def cross_entropy_gradient_reference(grad: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    error = widened(logits).softmax(-1) - F.one_hot(targets.clamp(min=0), logits.shape[-1])
    return torch.where(targets[..., None] < 0, 0, grad[..., None] * error).to(logits.dtype)


def _empty_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.new_empty(targets.shape, dtype=torch.promote_types(logits.dtype, torch.float32))


def _empty_gradient(grad: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


rms_norm_gradient_op = RegisteredOp(
    "rms_norm_gradient", rms_norm_gradient_reference, _empty_gradient
)
cross_entropy_op = RegisteredOp("cross_entropy", cross_entropy_reference, _empty_losses)
cross_entropy_gradient_op = RegisteredOp(
    "cross_entropy_gradient", cross_entropy_gradient_reference, _empty_gradient
)


class NormWithGradients(torch.autograd.Function):
    """RMSNorm with a frozen weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.rule = offset, epsilon
        out: Tensor = rms_norm_op("cpp", x, weight, offset, epsilon)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return rms_norm_gradient_op("cpp", grad, *ctx.saved_tensors, *ctx.rule), None, None, None


class CrossEntropyWithGradients(torch.autograd.Function):
    """`apply` takes the arguments of `cross_entropy_reference`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        out: Tensor = cross_entropy_op("cpp", logits, targets)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return cross_entropy_gradient_op("cpp", grad, *ctx.saved_tensors), None
