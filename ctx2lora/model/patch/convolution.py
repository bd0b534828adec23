"""1x1 convolutions, which are linear layers on the channels."""

from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.patch.linear import with_deltas
from ctx2lora.model.patch.overrides import ForwardOverride
from ctx2lora.model.sites import Site


def is_pointwise(module: Any) -> bool:
    kinds = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    return (
        isinstance(module, kinds)
        and any(type(module).forward is kind.forward for kind in kinds)
        and (set(module.kernel_size), module.groups) == ({1}, 1)
        and (isinstance(module.padding, str) or not any(module.padding))
    )


class PointwiseForward(ForwardOverride):
    def __init__(self, site: Site, current: CurrentBatch) -> None:
        module: Any = site.module
        self._site, self._current = site, current
        self._visited: Any = (..., *(slice(None, None, step) for step in module.stride))
        self._channels = -1 - len(module.stride)
        super().__init__(module)

    def forward(self, input: Tensor) -> Tensor:
        out: Tensor = self.original(input)
        self._current.refuse_lost_recomputation()
        x, batch = input[self._visited].movedim(self._channels, -1), self._current.batch
        if batch is None or (lora := batch.lora_for([self._site], x)) is None:
            return out
        base, x = out.movedim(self._channels, -1), x.to(out.dtype).contiguous()
        adapted = with_deltas(base, x, lora, *batch.trainable_for([self._site]))
        target = torch.empty_like(out) if adapted.requires_grad else out
        return target.copy_(adapted.movedim(-1, self._channels))
