"""Routing, and the experts of a MoE layer."""

from ctx2lora_kernels.moe.expert_mlp import (
    ExpertActivation,
    ExpertWeights,
    Hook,
    run_experts,
    run_experts_with_gradients,
)
from ctx2lora_kernels.moe.routing import RouteRule, checked_rule, route_op, route_reference
