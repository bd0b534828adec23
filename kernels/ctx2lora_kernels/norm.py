"""RMSNorm in one call on the CPU, where PyTorch's eight calls cost more than the work."""

import torch
from torch import Tensor

from ctx2lora_kernels.native import ops

rms_norm = ops.rms_norm.default


def reference(x: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (normalised * (weight.to(wide.dtype) + offset)).to(x.dtype)


torch.library.register_fake("ctx2lora::rms_norm", lambda x, *_: x.new_empty(x.shape))
