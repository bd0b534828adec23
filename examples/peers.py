"""Kernels for `--peer`, in plain PyTorch. Copy one, and put yours in its place.

ctx2lora bench lora --peer examples/peers.py:lora

Ids are int64, `topk_weights` is float32, and `block_table` and `seq_lens` are int32. Every B has
its scale folded in.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def lora(x: Tensor, weight: Tensor | None, a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    delta = x @ a[ids].mT @ b[ids].mT
    return delta if weight is None else F.linear(x, weight) + delta


def prepared_lora(
    x: Tensor, weight: Tensor | None, a: Tensor, b: Tensor, ids: Tensor
) -> Callable[..., Tensor]:
    """This part is not timed. The function that it returns is."""
    down, up = a[ids].mT.contiguous(), b[ids].mT.contiguous()

    def run(x: Tensor, weight: Tensor | None, *_: Tensor) -> Tensor:
        return x @ down @ up if weight is None else F.linear(x, weight).baddbmm_(x @ down, up)

    return run


def moe(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, choices = torch.where(topk_ids == expert)
        gate, up = F.linear(x[tokens], gate_up[expert]).chunk(2, dim=1)
        y = F.linear(F.silu(gate) * up, down[expert])
        out.index_add_(0, tokens, y * topk_weights[tokens, choices, None])
    return out.to(x.dtype)


def moe_lora(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_a: Tensor,
    gate_up_b: Tensor,
    down_a: Tensor,
    down_b: Tensor,
    adapter_ids: Tensor,
) -> Tensor:
    """For `bench moe --adapters`."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, choices = torch.where(topk_ids == expert)
        ids = adapter_ids[tokens]
        hidden = lora(
            x[tokens, None], gate_up[expert], gate_up_a[:, expert], gate_up_b[:, expert], ids
        )
        gate, up = hidden.chunk(2, dim=2)
        y = lora(F.silu(gate) * up, down[expert], down_a[:, expert], down_b[:, expert], ids)
        out.index_add_(0, tokens, y[:, 0] * topk_weights[tokens, choices, None])
    return out.to(x.dtype)


def attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor, window: int
) -> Tensor:
    k, v = (cache[block_table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    positions = seq_lens[:, None] + torch.arange(-q.shape[1], 0, device=q.device)
    distance = positions[:, None, :, None] - torch.arange(k.shape[2], device=q.device)
    is_seen = (distance >= 0) & (distance < (window or k.shape[2]))
    out = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, is_seen, enable_gqa=True)
    return out.transpose(1, 2)
