"""A site is a weight that adapters can change. These functions read the modules that hold them."""

import re
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ctx2lora_kernels.quant import PackedTensor

_IN_NUMBERED_EXPERT = re.compile(r"(^|\.)experts\.(expert_)?\d+\.")


@dataclass(eq=False)
class Site:
    index: int
    path: str
    module: nn.Module
    parameter: str
    shape: tuple[int, ...]  # [out, in] or [experts, out, in]

    def __post_init__(self) -> None:
        self.is_in_tower = False  # a network for images or sound, of which a row may have several
        # An expert gets only some of the tokens. In a probe those may be all, so the probe cannot
        # be trusted here.
        self.may_see_rows = _IN_NUMBERED_EXPERT.search(self.path) is None

    @property
    def device(self) -> torch.device:
        """Where the module runs, even if accelerate has offloaded its weights."""
        hooked = getattr(getattr(self.module, "_hf_hook", None), "execution_device", None)
        if hooked is not None:
            return torch.empty(0, device=hooked).device
        return next(iter([*self.module.parameters(), *self.module.buffers()])).device


def weight_shape(module: nn.Module) -> tuple[int, int] | None:
    """[out, in] of a layer that LoRA can adapt, else None."""
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    # Quantised layers, as GPTQ and AWQ have them.
    if "Linear" in type(module).__name__ and not any(map(weight_shape, module.children())):
        for names in (("out_features", "in_features"), ("outfeatures", "infeatures")):
            outputs, inputs = (getattr(module, name, None) for name in names)
            if isinstance(outputs, int) and isinstance(inputs, int):
                return outputs, inputs
    return None


def is_kernel_weight(weight: object) -> TypeGuard[Tensor]:
    """Whether our kernels can read it. Other tensor classes are sharded, or another library's."""
    return type(weight) in (nn.Parameter, PackedTensor)


def direct_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers, without those of its children."""
    tensors = module._parameters | module._buffers
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def float_dtype(model: nn.Module) -> torch.dtype:
    return next(p.dtype for p in model.parameters() if p.is_floating_point())
