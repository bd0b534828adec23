"""A site is a weight of the model that adapters can change."""

import re
from dataclasses import dataclass

import torch
from torch import nn

_IN_NUMBERED_EXPERT = re.compile(r"(^|\.)experts\.(expert_)?\d+\.")


@dataclass(eq=False)
class Site:
    index: int
    path: str
    module: nn.Module
    parameter: str
    shape: tuple[int, ...]  # [out, in] or [experts, out, in]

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
