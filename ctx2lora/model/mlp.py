"""Gated MLPs in three calls. Each architecture has its own, so they are known by behaviour."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.linear import LinearForward, fused
from ctx2lora.model.overrides import ForwardOverride
from ctx2lora_kernels.backends import choose_backend
from ctx2lora_kernels.rowwise import swiglu, swiglu_reference

_NAMES = ("gate_proj", "up_proj", "down_proj")


def fuse_mlp(
    module: nn.Module, linears: Mapping[nn.Module, LinearForward], current: CurrentBatch
) -> ForwardOverride | None:
    children: dict[str, Any] = module._modules
    if children.keys() != {*_NAMES, "act_fn"} or not all(children[n] in linears for n in _NAMES):
        return None
    override, (gate, up, down) = ForwardOverride(module), (linears[children[n]] for n in _NAMES)
    if gate.group != [gate, up] or not override.original_is(type(module).forward):
        return None
    if module._parameters or module._buffers or not _is_swiglu(module):
        return None
    override.install(_FusedMlp(module, override, [gate, up], down, current).forward)
    return override


class _FusedMlp:
    def __init__(
        self,
        module: nn.Module,
        override: ForwardOverride,
        first: list[LinearForward],
        down: LinearForward,
        current: CurrentBatch,
    ) -> None:
        self._module, self._override, self._current = module, override, current
        self._first, self._down = first, down
        self._children: dict[str, Any] = dict(module._modules)
        self._forwards = [vars(child).get("forward") for child in self._children.values()]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not torch.compiler.is_compiling() and args[0].is_cpu:
            x, batch = args[0], self._current.batch
            is_inference = not torch.is_grad_enabled() and not self._module.training
            if is_inference and self._is_unwatched() and (outs := fused(self._first, x, batch)):
                is_ours = choose_backend(x) == "cpp"
                return self._down.forward((swiglu if is_ours else swiglu_reference)(*outs))
        return self._override.original(*args, **kwargs)

    def _is_unwatched(self) -> bool:
        """The children are not called, so no one may have hooked, wrapped or replaced them."""
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return False
        for child, forward in zip(self._children.values(), self._forwards, strict=True):
            fields = vars(child)
            if (
                fields["_forward_hooks"]
                or fields["_forward_pre_hooks"]
                or fields.get("forward") is not forward
            ):
                return False
        return self._module._modules == self._children


def _is_swiglu(module: nn.Module) -> bool:
    generator = torch.Generator().manual_seed(0)
    gate, up, down, x = torch.randn(4, 5, 5, generator=generator, device="cpu", dtype=torch.float32)
    x = x * torch.logspace(-2, 3, 5, device="cpu", dtype=torch.float32)[:, None]  # shows a clamp
    twin = copy.copy(module)
    twin.training = False
    stand_ins = {
        n: partial(F.linear, weight=w) for n, w in zip(_NAMES, (gate, up, down), strict=True)
    }
    activation = module.get_submodule("act_fn")
    vars(twin)["_modules"] = stand_ins | {"act_fn": activation.forward}
    if any(hasattr(child, "_hf_hook") for child in module.children()) or list(
        activation.parameters()
    ):
        return False
    try:
        theirs: Tensor = type(module).forward(twin, x[None])[0]
        return torch.allclose(theirs, swiglu_reference(x @ gate.T, x @ up.T) @ down.T, 1e-5, 1e-9)
    except Exception:  # it needs more arguments, or its own sizes
        return False
