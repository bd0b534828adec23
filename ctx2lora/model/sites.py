"""A site is a weight of the model that adapters can change."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_IN_NUMBERED_EXPERT = re.compile(r"(^|\.)experts\.(expert_)?\d+\.")


@dataclass(eq=False)
class Site:
    index: int
    path: str
    module: nn.Module
    shape: tuple[int, ...]  # [out, in]

    def __post_init__(self) -> None:
        # An expert gets a selection of the tokens, which their count may not reveal.
        self.sees_rows_in_order = _IN_NUMBERED_EXPERT.search(self.path) is None

    @property
    def device(self) -> torch.device:
        """Where the module runs, even if accelerate has offloaded its weights."""
        hooked = getattr(getattr(self.module, "_hf_hook", None), "execution_device", None)
        if hooked is not None:
            return torch.empty(0, device=hooked).device
        return next(iter([*self.module.parameters(), *self.module.buffers()])).device


class ForwardOverride:
    """Replaces the forward of one module, leaving its class, parameters and hooks as they are."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        # accelerate's hook moves inputs and weights, then calls `_old_forward`.
        self._attribute = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
        self._was_own = self._attribute in vars(module)
        self.original: Callable[..., Any] = getattr(module, self._attribute)

    def original_is(self, function: Callable[..., Any]) -> bool:
        return getattr(self.original, "__func__", None) is function

    def install(self, forward: Callable[..., Any]) -> None:
        self._installed = forward
        setattr(self._module, self._attribute, forward)

    def remove(self) -> None:
        # A hook may have come or gone since, and moved our forward to the other attribute.
        for attribute in ("forward", "_old_forward"):
            if vars(self._module).get(attribute) == self._installed:
                if self._was_own or attribute != "forward":
                    setattr(self._module, attribute, self.original)
                else:
                    delattr(self._module, attribute)
