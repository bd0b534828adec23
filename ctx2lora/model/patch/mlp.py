"""SwiGLU MLPs on a CPU, in three calls: gate with up, the activation, and down.

Each family has a class, so we recognise them by behaviour.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.patch.linear import LinearForward, fused
from ctx2lora.model.patch.overrides import ForwardOverride, shallow_copy
from ctx2lora.model.patch.watch import Watch
from ctx2lora_kernels.core import choose_backend
from ctx2lora_kernels.layers import swiglu_op, swiglu_reference

MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def fuse_mlp(
    module: nn.Module, linears: Mapping[nn.Module, LinearForward], current: CurrentBatch
) -> ForwardOverride | None:
    children: dict[str, Any] = module._modules
    if children.keys() != {*MLP_PROJECTIONS, "act_fn"} or "forward" in vars(module):
        return None
    gate, up, down = (linears.get(children[name]) for name in MLP_PROJECTIONS)
    if not (gate and up and down) or gate.group != [gate, up]:
        return None
    if module._parameters or module._buffers or not _is_swiglu(module):
        return None
    return FusedMlp(module, [gate, up], down, current)


class FusedMlp(ForwardOverride):
    def __init__(
        self,
        module: nn.Module,
        first: list[LinearForward],
        down: LinearForward,
        current: CurrentBatch,
    ) -> None:
        self._first, self._down, self._current = first, down, current
        super().__init__(module)
        self._watch = Watch(module)  # after the line above, or our forward would count as a change

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not torch.compiler.is_compiling() and args[0].is_cpu:
            x, batch = args[0], self._current.batch
            is_inference = not torch.is_grad_enabled()
            if is_inference and self._watch.is_quiet() and (outs := fused(self._first, x, batch)):
                return self._down.forward(swiglu_op(choose_backend(x), *outs))
        return type(self.module).forward(self.module, *args, **kwargs)


def _is_swiglu(module: nn.Module) -> bool:
    activation = module.get_submodule("act_fn")
    if any(hasattr(m, "_hf_hook") for m in module.children()) or list(activation.parameters()):
        return False
    generator = torch.Generator().manual_seed(0)
    gate, up, down, x = torch.randn(4, 5, 5, generator=generator, device="cpu", dtype=torch.float32)
    # Large rows reveal a clamp.
    x = x * torch.logspace(-2, 3, 5, device="cpu", dtype=torch.float32)[:, None]
    linears = (partial(F.linear, weight=weight) for weight in (gate, up, down))
    stand_ins = dict(zip(MLP_PROJECTIONS, linears, strict=True), act_fn=activation.forward)
    twin = shallow_copy(module, training=False, _modules=stand_ins)
    try:
        theirs: Tensor = type(module).forward(twin, x[None])[0]
        return torch.allclose(theirs, swiglu_reference(x @ gate.T, x @ up.T) @ down.T, 1e-5, 1e-9)
    except Exception:  # it needs more arguments, or its own sizes
        return False
