"""A MoE layer's steps as transformers takes them."""

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")


def route(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Routes as Qwen's, Mixtral's and OLMoE's routers do."""
    weights, ids = logits.softmax(-1, dtype=torch.float32).topk(k)
    return weights / weights.sum(-1, keepdim=True), ids


def sort(ids: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts as `grouped_mm` does."""
    keys, order = ids.flatten().sort()
    counts = torch.histc(keys.float() if keys.is_cpu else keys.int(), count, 0, count - 1)
    return order, counts, counts.cumsum(0, dtype=torch.int32)


def experts(implementation: str, up: Tensor, down: Tensor) -> nn.Module:
    count, hidden, width = down.shape
    config = Qwen3MoeConfig(num_experts=count, hidden_size=hidden, moe_intermediate_size=width)
    config._experts_implementation = implementation
    with torch.device("meta"):
        module: nn.Module = Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = nn.Parameter(up), nn.Parameter(down)
    return module
