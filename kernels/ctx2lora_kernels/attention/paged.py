"""Causal attention on one layer of a paged KV cache, for a batch that mixes prefill and decode.

The cache is [blocks, key heads, 2, block_size, head_dim], where axis 2 has the keys and then the
values. A sequence's token at position p lies in block `block_table[sequence, p // block_size]`.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import Backend
from ctx2lora_kernels.core.dispatch import RegisteredOp
from ctx2lora_kernels.core.native import CPU_ISA
from ctx2lora_kernels.core.tuning import MIN_PROMPT_TOKENS_FP32, MIN_PROMPT_TOKENS_HALF

# The reference takes this many queries at a time. A long prompt's scores would take gigabytes.
MAX_QUERIES = 512


class Sequences(NamedTuple):
    """The batch's sequences, as int32 tensors. The new tokens' keys are in the cache already."""

    seq_lens: Tensor  # [sequences], with the new tokens, which are the last
    block_table: Tensor  # [sequences, blocks], padded with the id of any block
    cu_seqlens: Tensor | None  # [sequences + 1]; None if each sequence has one new token


class AttentionRule(NamedTuple):
    scale: float
    softcap: float = 0.0  # 0 for none
    window: int = 0  # how many keys a token sees, its own included; 0 for all
    sinks: Tensor | None = None  # for each head, one more score in the softmax, with no value


def keys_and_values(blocks: Tensor, length: int | Tensor) -> Tensor:
    """Joins a sequence's blocks of one layer into [2, key heads, length, head_dim]."""
    return blocks.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length]


def softcapped(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


def reference(query: Tensor, cache: Tensor, sequences: Sequences, rule: AttentionRule) -> Tensor:
    """softmax(softcap(scale * query @ K.T)) @ V. It takes and gives [tokens, heads, head_dim]."""
    q, out = query.to(torch.promote_types(query.dtype, torch.float32)), torch.empty_like(query)
    seq_lens, block_table, cu_seqlens = sequences
    spans = pairwise(range(len(q) + 1) if cu_seqlens is None else cu_seqlens.tolist())
    for (first, end), length, table in zip(spans, seq_lens.tolist(), block_table, strict=True):
        # The blocks before the window may have gone to another sequence.
        oldest = max(length - (end - first) + 1 - rule.window, 0) if rule.window else 0
        stored = keys_and_values(cache[table], length)[:, :, oldest:].to(q)
        keys, values = stored.repeat_interleave(q.shape[1] // cache.shape[1], dim=1)
        positions = torch.arange(length, device=q.device)
        for start in range(first, end, MAX_QUERIES):
            stop = min(start + MAX_QUERIES, end)
            scores = softcapped(q[start:stop].transpose(0, 1) @ keys.mT * rule.scale, rule.softcap)
            own = positions[length - end + start : length - end + stop, None]
            distance = own - positions[oldest:]
            is_hidden = (distance < 0) | (distance >= (rule.window or length))
            scores = scores.masked_fill(is_hidden, -torch.inf)
            weights = scores.softmax(-1)
            if rule.sinks is not None:
                weights *= (scores.logsumexp(-1) - rule.sinks[:, None]).sigmoid()[..., None]
            out[start:stop] = (weights @ values).transpose(0, 1)
    return out


def _fake(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


paged_attention_op = RegisteredOp(
    "paged_attention", reference, _fake, "attention.triton_paged.attend"
)


def beats_sdpa_on_cpu(tokens: int, dtype: torch.dtype) -> bool:
    """Whether to use `causal_attention`.

    PyTorch's attention has the matrix unit with AMX, and tuned code where ours is only portable.
    """
    least = MIN_PROMPT_TOKENS_FP32 if dtype == torch.float32 else MIN_PROMPT_TOKENS_HALF
    return CPU_ISA not in ("amx", "portable") and tokens >= least


def causal_attention(
    backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """For whole prompts of one length, each of which becomes a single block of a cache.

    The inputs are [rows, heads, tokens, head_dim]. The result is [rows, tokens, heads, head_dim].
    """
    rows, _, tokens, _ = query.shape
    numbers = torch.arange(rows + 1, dtype=torch.int32, device=query.device)
    sequences = Sequences(numbers.new_full([rows], tokens), numbers[:-1, None], numbers * tokens)
    queries = query.transpose(1, 2).flatten(0, 1).contiguous()
    cache = torch.stack([key, value], 2).contiguous()
    out: Tensor = paged_attention_op(backend, queries, cache, sequences, AttentionRule(scale))
    return out.view(rows, tokens, *out.shape[1:])
