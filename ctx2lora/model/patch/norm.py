"""RMSNorm on a CPU. Each family has a class for it, so we recognise them by behaviour."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.patch.overrides import (
    ForwardOverride,
    kernels_can_replace,
    runs_forward,
    trains_on_cpu_kernels,
    with_random_tensors,
)
from ctx2lora_kernels.core import choose_backend
from ctx2lora_kernels.layers import NormWithGradients, rms_norm_op, rms_norm_reference


def fuse_rms_norm(module: nn.Module, current: CurrentBatch) -> ForwardOverride | None:
    if not type(module).__name__.endswith("RMSNorm") or module._modules:
        return None
    name = "variance_epsilon" if hasattr(module, "variance_epsilon") else "eps"
    epsilon = getattr(module, name, None)
    if not isinstance(epsilon, float) or not runs_forward(module):
        return None
    offset = _weight_offset(module, epsilon)
    return None if offset is None else FusedNorm(module, offset, name, current)


class FusedNorm(ForwardOverride):
    def __init__(
        self, module: nn.Module, offset: float, epsilon_name: str, current: CurrentBatch
    ) -> None:
        self.offset, self._epsilon_name, self._current = offset, epsilon_name, current
        super().__init__(module)

    @property
    def epsilon(self) -> float:
        """It is read for each call, since the user may change it after patching."""
        return float(getattr(self.module, self._epsilon_name))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A compiler does better with the original, which it can fuse with its neighbours.
        if len(args) == 1 and not kwargs and not torch.compiler.is_compiling():
            x, weight = args[0], self.module._parameters["weight"]
            if (
                type(weight) is nn.Parameter
                and x.is_cpu
                and (x.dtype, x.shape[-1:]) == (weight.dtype, weight.shape)
            ):
                if kernels_can_replace(x, weight) and choose_backend(x) == "cpp":
                    return rms_norm_op("cpp", x, weight, self.offset, self.epsilon)
                if not weight.requires_grad and trains_on_cpu_kernels(self._current, x):
                    return NormWithGradients.apply(x, weight, self.offset, self.epsilon)
        return self.original(*args, **kwargs)


def _weight_offset(module: nn.Module, epsilon: float) -> float | None:
    """What the layer adds to its weight, if it is exactly our RMSNorm with 0 or 1 there."""
    twin = with_random_tensors(module)
    weight: Tensor | None = twin._parameters.get("weight")
    if weight is None or weight.dim() != 1:
        return None
    # Small rows show where epsilon goes, and large ones show a clamp.
    sizes = torch.tensor([[[epsilon**0.5], [1.0], [1e4]]], dtype=weight.dtype, device="cpu")
    x = (weight.flip(0) + 0.5) * sizes
    with suppress(Exception):  # it needs more arguments, another shape or another device
        theirs = type(module).forward(twin, x)
        for offset in (0.0, 1.0):
            ours = rms_norm_reference(x, weight, offset, epsilon)
            if theirs.shape == x.shape and torch.allclose(theirs, ours, 1e-5, 1e-6):
                return offset
    return None
