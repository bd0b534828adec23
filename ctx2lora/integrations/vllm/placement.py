"""Our planner as vLLM's EPLB policy."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.eplb.policy import EPLB_POLICIES, AbstractEplbPolicy

from ctx2lora.integrations.seams import check_overrides, check_uses, parameter_names
from ctx2lora.integrations.vllm import uses
from ctx2lora.placement.plans.rebalancing import rebalance


class PolicyOfArguments(AbstractEplbPolicy):
    """The policy as vLLM 0.32 calls it."""

    @classmethod
    def rebalance_experts(
        cls,
        weight: Tensor,
        num_replicas: int,
        num_groups: int,
        num_nodes: int,
        num_ranks: int,
        old_global_expert_indices: Tensor | None = None,
    ) -> Tensor:
        old = old_global_expert_indices
        before = None if old is None else old.cpu().numpy()
        steps = weight.cpu().double().numpy()[None]
        layout = rebalance(steps, num_replicas, num_groups, num_nodes, num_ranks, before)
        return torch.from_numpy(layout.reshape(len(layout), -1))


class PolicyOfStats(AbstractEplbPolicy):
    """The policy from vLLM 0.35 on, which pickles it to a process without plug-ins."""

    def rebalance_experts(
        self, stats: Any, old_global_expert_indices: Tensor | None = None
    ) -> Tensor:
        cluster = stats.num_replicas, stats.num_groups, stats.num_nodes, stats.num_gpus
        return PolicyOfArguments.rebalance_experts(
            stats.global_expert_load_window, *cluster, old_global_expert_indices
        )


def install() -> str:
    check_uses(uses.PLACEMENT)
    takes_stats = "stats" in parameter_names(EPLB_POLICIES["default"].rebalance_experts)
    if takes_stats:
        check_uses(uses.PLACEMENT_FROM_0_35)
    policy = PolicyOfStats if takes_stats else PolicyOfArguments
    check_overrides(policy)
    EPLB_POLICIES["default"] = policy  # vLLM refuses a new name
    return "our planner is the EPLB policy"
