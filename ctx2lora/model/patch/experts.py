"""Our entry in transformers' table of expert implementations."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.integrations import moe

from ctx2lora.checkpoints.modules import has_stacked_experts
from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.patch.overrides import kernels_can_replace
from ctx2lora.model.sites import Site, is_kernel_weight
from ctx2lora_kernels.core import choose_backend, needs_grad
from ctx2lora_kernels.lora import LoraArgs, Trainable
from ctx2lora_kernels.moe import (
    ExpertActivation,
    ExpertWeights,
    run_experts,
    run_experts_with_gradients,
)

IMPLEMENTATION = "ctx2lora"
_ATTRIBUTE = "_ctx2lora_experts"
_SILU_CLASSES = (nn.SiLU, ACT2CLS["silu"])

logger = logging.getLogger("ctx2lora")


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_patched_experts(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


def find_experts(modules: dict[str, Any]) -> dict[str, Any]:
    """The experts modules that our kernels can run. A warning names the others."""
    found = {path: module for path, module in modules.items() if has_stacked_experts(module)}
    # One setting serves all the experts of a config, so one that we cannot run rules out the rest.
    obstacles = {id(m.config): reason for m in found.values() if (reason := _obstacle(m))}
    kept = {}
    for path, module in modules.items():
        if path in found and id(module.config) in obstacles:
            kept[type(module).__name__] = obstacles[id(module.config)]
        elif path not in found and path.rpartition(".")[2] == "experts":
            kept[type(module).__name__] = "it does not use transformers' experts interface"
    for name, reason in kept.items():
        logger.warning("%s keeps its own forward: %s", name, reason)
    return {path: module for path, module in found.items() if id(module.config) not in obstacles}


def _obstacle(module: Any) -> str | None:
    if getattr(module, "_is_expert_parallel", False):
        return "it is sharded"
    for name in weight_names(module):
        weight: Any = getattr(module, name, None)
        is_float = is_kernel_weight(weight) and weight.is_floating_point() and weight.itemsize > 1
        if not is_float or weight.dim() != 3:
            return "its weights are sharded, or quantised by another library"
    return None


def stacked_weights(module: Any) -> ExpertWeights:
    """Views of the module's weights as [experts, out, in], with their biases."""
    parts: list[Any] = []
    for name in weight_names(module):
        weight = getattr(module, name)
        parts += [
            weight.mT if module.is_transposed else weight,
            getattr(module, f"{name}_bias") if module.has_bias else None,
        ]
    return ExpertWeights(*parts)


class ExpertsForward:
    """Sends one experts module to our kernels, with the running call's adapters."""

    def __init__(
        self, module: Any, sites: list[Site], current: CurrentBatch, previous: str | None
    ) -> None:
        self.previous = None if previous == IMPLEMENTATION else previous
        self._module, self._sites, self._current = module, sites, current
        setattr(module, _ATTRIBUTE, self)
        module.config._experts_implementation_internal = IMPLEMENTATION

    @property
    def is_selected(self) -> bool:
        return bool(self._module.config._experts_implementation == IMPLEMENTATION)

    def lora_for(self, x: Tensor) -> LoraArgs | None:
        self._current.refuse_lost_recomputation()
        batch = self._current.batch
        return None if batch is None else batch.lora_for(self._sites, x)

    def trainable(self) -> list[Trainable | None] | None:
        """For each of the two sites, or None if the call trains no adapter."""
        batch = self._current.batch
        return batch.trainable_for(self._sites) if batch and batch.is_training else None

    def remove(self) -> None:
        vars(self._module).pop(_ATTRIBUTE, None)
        if self.is_selected:
            self._module.config._experts_implementation_internal = self.previous


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    # A model that shares its config with a patched one comes here too, without the attribute.
    patched: ExpertsForward | None = getattr(module, _ATTRIBUTE, None)
    lora = None if patched is None else patched.lora_for(hidden_states)
    stacks = stacked_weights(module)
    trainable = None if patched is None else patched.trainable()
    is_bare = lora is None and trainable is None
    if is_bare and not kernels_can_replace(hidden_states, top_k_weights, *stacks):
        previous = "eager" if patched is None else patched.previous or "eager"
        stock: Callable[..., Tensor] = moe.ALL_EXPERTS_FUNCTIONS.get_interface(
            previous, type(module).forward.__wrapped__
        )
        return stock(module, hidden_states, top_k_index, top_k_weights)

    x = hidden_states.to(stacks.up.dtype)
    options = (stacks, _activation(module), lora, choose_backend(x))

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if trainable is None and not needs_grad((x, weights, *stacks)):
            return run_experts(x, ids, weights, *options)
        return run_experts_with_gradients(x, ids, weights, *options, trainable or [None, None])

    if not getattr(module, "has_post_expert_norm", False):
        return run(x, top_k_index, top_k_weights).to(hidden_states.dtype)
    # The norm comes before the weighting, so each pair goes through as a token of its own.
    ids = top_k_index.reshape(-1, 1)
    tokens = x.repeat_interleave(top_k_index.shape[1], dim=0)
    pairs = run(tokens, ids, torch.ones_like(ids, dtype=x.dtype))
    pairs = module._apply_post_expert_norm(pairs, ids[:, 0]).unflatten(0, top_k_index.shape)
    out: Tensor = (pairs * top_k_weights[:, :, None]).sum(1)
    return out.to(hidden_states.dtype)


def _activation(module: Any) -> ExpertActivation:
    function: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    is_default_gate = getattr(function, "__func__", None) is moe._default_apply_gate
    return "swiglu" if is_default_gate and type(module.act_fn) in _SILU_CLASSES else function


moe.ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
