"""Autocast for our ops: cast the arguments as `F.linear` would, and then compute without it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import KERNEL_DTYPES


def is_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled(_device_type(x))


def autocast_operand(operand: Any) -> Any:
    """A tensor of floats in autocast's dtype, unless it is float64. Anything else is left alone."""
    if isinstance(operand, Tensor) and operand.dtype in KERNEL_DTYPES and is_autocast(operand):
        dtype = torch.get_autocast_dtype(_device_type(operand))
        return operand if needs_no_cast(operand) else operand.to(dtype)
    return operand


def needs_no_cast(weight: Tensor) -> bool:
    """Packed codes serve any dtype, and the compiler could not follow a cast of them."""
    return is_autocast(weight) and not getattr(weight, "is_transposed", True)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """For code that sums in fp32 with PyTorch's products, which autocast would round."""
    return torch.autocast(_device_type(x), enabled=False) if is_autocast(x) else nullcontext()


def _device_type(x: Tensor) -> str:
    return "cpu" if x.is_cpu else "cuda"
