"""Hooks that record the choices that a model's MoE layers make."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.errors import Ctx2LoraError

_IDS_ARGUMENT = "top_k_index"
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class RoutingHook:
    """Keeps the ids of one MoE layer's calls on their device, so that nothing waits for it."""

    def __init__(self, module: Any, position: int | None) -> None:
        """`position` is that of the ids among the arguments; None for a router's output."""
        self.module, self._position = module, position
        self.calls: list[Tensor] = []
        stated = (getattr(module, name, None) for name in _EXPERT_COUNTS)
        self.experts = next((count for count in stated if isinstance(count, int)), None)

    def attach(self) -> Any:
        if self._position is None:
            return self.module.register_forward_hook(self._after_router)
        return self.module.register_forward_pre_hook(self._before_experts, with_kwargs=True)

    def _before_experts(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        ids = kwargs[_IDS_ARGUMENT] if _IDS_ARGUMENT in kwargs else args[self._position]
        self.calls.append(ids.clone())

    def _after_router(self, router: Any, _: Any, output: Any) -> None:
        self.calls.append(output[-1].topk(router.top_k, dim=-1).indices)


def find_hooks(model: nn.Module) -> dict[int, RoutingHook]:
    """Makes a hook for each MoE layer, by the layer's number."""
    hooks: dict[int, RoutingHook] = {}
    for path, module in model.named_modules():
        if (hook := _hook_for(path, module)) is not None:
            numbers = [int(part) for part in path.split(".") if part.isdigit()]
            if not numbers or hooks.setdefault(numbers[0], hook) is not hook:
                raise Ctx2LoraError(f"{path} is not the one MoE block of a numbered layer")
    if not hooks:
        raise Ctx2LoraError(f"found no MoE layers in {type(model).__name__}")
    return dict(sorted(hooks.items()))


def _hook_for(path: str, module: nn.Module) -> RoutingHook | None:
    # These hand their experts no ids. They take the top k of the logits that they return last.
    name = type(module).__name__
    if name == "Llama4Router" or (name == "JetMoeTopKGating" and ".mlp." in path):
        return RoutingHook(module, None)
    arguments = list(inspect.signature(type(module).forward).parameters)[1:]
    if _IDS_ARGUMENT in arguments:
        return RoutingHook(module, arguments.index(_IDS_ARGUMENT))
    return RoutingHook(module, 1) if hasattr(module, "has_gate") and len(arguments) >= 3 else None


@contextmanager
def listening(hooks: dict[int, RoutingHook]) -> Iterator[None]:
    with ExitStack() as stack:
        for hook in hooks.values():
            hook.calls.clear()
            stack.callback(hook.attach().remove)
        yield


def collected(hooks: dict[int, RoutingHook], rows: int, tokens: int) -> Tensor:
    """Joins the calls, which saw `tokens` of each row, into [rows, tokens, layers, k]."""
    layers = []
    for number, hook in hooks.items():
        seen = sum(ids.shape[:-1].numel() for ids in hook.calls)
        if seen != rows * tokens:
            raise Ctx2LoraError(f"layer {number} routed {seen} tokens, not {rows} x {tokens}")
        layers.append(torch.cat([ids.reshape(rows, -1, ids.shape[-1]) for ids in hook.calls], 1))
    return torch.stack([ids.cpu() for ids in layers], dim=2)
