"""Replacing one module's forward, and finding out whether we may."""

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora_kernels.core.backends import KERNEL_DTYPES, needs_grad


class ForwardOverride:
    """Replaces the forward of one module, leaving its class, parameters and hooks as they are."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # accelerate's hook moves inputs and weights, then calls `_old_forward`.
        self._attribute = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
        self._installed: object = NotImplemented
        self._was_own = self._attribute in vars(module)
        self.original: Callable[..., Any] = getattr(module, self._attribute)

    def __getstate__(self) -> dict[str, Any]:
        """A method is pickled as its name, under which the module now has ours."""
        is_stock = self.original_is(type(self.module).forward)
        return vars(self) | {"original": None} if is_stock else vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["original"] is None:
            self.original = MethodType(type(self.module).forward, self.module)

    def original_is(self, function: Callable[..., Any]) -> bool:
        return getattr(self.original, "__func__", None) is function

    def install(self, forward: Callable[..., Any]) -> None:
        self._installed = forward
        setattr(self.module, self._attribute, forward)

    def is_the_only_one(self) -> bool:
        """Whether nobody else has replaced the forward, before or since."""
        return not self._was_own and vars(self.module).get("forward") == self._installed

    def remove(self) -> None:
        # A hook may have come or gone since, and moved our forward to the other attribute.
        for attribute in ("forward", "_old_forward"):
            if vars(self.module).get(attribute) == self._installed:
                if self._was_own or attribute != "forward":
                    setattr(self.module, attribute, self.original)
                else:
                    delattr(self.module, attribute)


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


def with_stand_ins(module: nn.Module, children: dict[str, Any]) -> Callable[..., Any]:
    """The class's forward on a twin, in which functions stand for the children."""
    twin = copy.copy(module)
    vars(twin).update(training=False, _modules={name: children[name] for name in module._modules})
    return partial(type(module).forward, twin)


def with_random_tensors(module: nn.Module) -> Any:
    """A twin to run the class's forward on: no hooks fire, and no trained value hides a term."""
    generator = torch.Generator().manual_seed(0)
    twin = copy.copy(module)
    for kind in ("_parameters", "_buffers"):
        vars(twin)[kind] = {
            name: None
            if tensor is None
            else torch.randn(tensor.shape, generator=generator, device="cpu", dtype=torch.float32)
            for name, tensor in vars(module)[kind].items()
        }
    return twin
