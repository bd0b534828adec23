"""RMSNorm and SwiGLU as single ops, for the patched layers and the experts on a CPU.

In decode, the overhead of PyTorch's many small ops would exceed their arithmetic. Each of these
computes in fp32 and rounds once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.core.dispatch import RegisteredOp


def rms_norm_reference(x: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
    wide = widened(x)
    normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (normalised * (weight.to(wide.dtype) + offset)).to(x.dtype)


def swiglu_reference(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(widened(gate)) * up).to(gate.dtype)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


rms_norm_op = RegisteredOp("rms_norm", rms_norm_reference, _fake)
swiglu_op = RegisteredOp("swiglu", swiglu_reference, _fake)
