"""Our planner in place of SGLang's EPLB algorithms."""

from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from torch import Tensor

from ctx2lora.integrations.activation import refusal
from ctx2lora.integrations.seams import check_uses
from ctx2lora.integrations.sglang import uses
from ctx2lora.integrations.sglang.hooks import replace
from ctx2lora.placement.plans.rebalancing import eplb_maps, rebalance


def rebalance_experts(
    tokens_per_expert: Tensor,
    num_physical_experts: int,
    num_local_physical_experts: int,
    num_groups: int | None,
    num_nodes: int,
    algorithm: Any,
) -> tuple[Tensor, ...]:
    if not algorithm.name.startswith("deepseek"):
        raise refusal("placement", f"it knows no failed ranks, as {algorithm.name} does")
    groups = (num_groups or 1) if algorithm.name.endswith("hierarchical") else 1
    in_force = get_global_expert_location_metadata()
    before = None if in_force is None else in_force.physical_to_logical_map_cpu.numpy()
    steps, gpus = (
        tokens_per_expert.cpu().numpy(),
        num_physical_experts // num_local_physical_experts,
    )
    layout = rebalance(steps, num_physical_experts, groups, num_nodes, gpus, before)
    return tuple(map(torch.from_numpy, eplb_maps(layout, steps.shape[2])))


def install() -> str:
    check_uses(uses.PLACEMENT)
    replace("eplb.eplb_algorithms.rebalance_experts", rebalance_experts)
    return "our planner is the EPLB algorithm"
