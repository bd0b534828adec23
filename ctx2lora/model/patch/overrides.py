"""Replacing one module's forward, and finding out whether we may."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.patch.entry_points import EntryPoint
from ctx2lora.model.sites import direct_tensors
from ctx2lora_kernels.core import KERNEL_DTYPES, choose_backend, needs_grad


class ForwardOverride(ABC):
    """Replaces the forward of one module, leaving its class, parameters and hooks as they are.

    A subclass calls `__init__` last, because other threads may call `forward` from then on.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, attribute = module, _forward_attribute(module)
        self._was_replaced = attribute in vars(module)  # by someone else, before us
        self.original: Callable[..., Any] = getattr(module, attribute)
        setattr(module, attribute, self.forward)

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    def __getstate__(self) -> dict[str, Any]:
        """A method is pickled as its name, under which the module now has ours."""
        is_stock = getattr(self.original, "__func__", None) is type(self.module).forward
        return vars(self) | {"original": None} if is_stock else vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["original"] is None:
            self.original = MethodType(type(self.module).forward, self.module)

    def is_the_only_one(self) -> bool:
        """Whether nobody else has replaced the forward, before or since."""
        return not self._was_replaced and vars(self.module).get("forward") == self.forward

    def remove(self) -> None:
        # A hook may have come or gone since, and moved our forward to the other attribute.
        for attribute in ("forward", "_old_forward"):
            if vars(self.module).get(attribute) == self.forward:
                if self._was_replaced or attribute != "forward":
                    setattr(self.module, attribute, self.original)
                else:
                    delattr(self.module, attribute)


def _forward_attribute(module: nn.Module) -> str:
    """accelerate's hook moves inputs and weights, and then calls `_old_forward`."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def runs_forward(module: nn.Module, kind: type[nn.Module] | None = None) -> bool:
    """Whether a call of the module runs the forward of `kind`, by default that of its class."""
    forward = getattr(module, _forward_attribute(module))
    return getattr(forward, "__func__", None) is (kind or type(module)).forward


def installed_on(module: nn.Module) -> Any:
    """The object whose method has replaced the module's forward, if any."""
    return getattr(vars(module).get("forward"), "__self__", None)


def is_installed(kind: type, module: nn.Module) -> bool:
    """Whether a method of that class is the module's forward, even below accelerate's hook."""
    forwards = (vars(module).get(name) for name in ("forward", "_old_forward"))
    return any(isinstance(getattr(each, "__self__", None), kind) for each in forwards)


def kernels_can_replace(x: Tensor, *operands: Any) -> bool:
    """Whether an inference kernel gives what PyTorch would, here and now."""
    return (
        x.dtype in KERNEL_DTYPES
        and (x.is_cpu or x.is_cuda)
        and not torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
        and not needs_grad((x, *operands))
    )


def trains_on_cpu_kernels(current: CurrentBatch, x: Tensor) -> bool:
    """Whether our C++ may take a layer's gradients. Other calls keep PyTorch's double backward."""
    return (
        current.batch is not None
        and current.batch.is_training
        and x.is_cpu
        and kernels_can_replace(x.detach())
        and choose_backend(x) == "cpp"
    )


def shallow_copy(module: nn.Module, **attributes: Any) -> Any:
    """A copy that differs in `attributes` alone. Other threads go on using the module itself."""
    twin = copy.copy(module)
    for entry_point in [each for each in vars(twin).values() if type(each) is EntryPoint]:
        entry_point.remove_from(twin)
    vars(twin).update(attributes)
    return twin


def with_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> Any:
    """A shallow copy that has these parameters and buffers."""
    parameters = {name: tensors.get(name) for name in module._parameters}
    buffers = {name: tensors.get(name) for name in module._buffers}
    return shallow_copy(module, _parameters=parameters, _buffers=buffers)


def with_random_tensors(module: nn.Module) -> Any:
    """A copy for recognising what a layer computes, in which no trained value hides a term."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    tensors = {
        name: draw(t.shape, dtype=torch.float32) for name, t in direct_tensors(module).items()
    }
    return with_tensors(module, tensors)
