"""The candidate for prefill: PyTorch's FlashAttention, on the keys that a step's prompts add.

PyTorch's build of it reads only pages of 256 keys, so it cannot read our cache. But a step's own
keys can be copied out, into a tensor whose size is known without reading a length. Our kernel then
goes on from the result, with the keys that were cached before the step, if there are any.

In torch 2.11 and 2.14, `varlen_attn` does not choose cuDNN for causal attention or grouped queries.
It calls FlashAttention 3 or 4 if the user has activated one in `torch.nn.attention`.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen

from ctx2lora_kernels.attention.paged import AttentionRule, Sequences
from ctx2lora_kernels.core import tuning

# torch 2.11 takes grouped queries without being told.
_HAS_GQA_OPTION = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_GROUPED: dict[str, Any] = {"enable_gqa": True} if _HAS_GQA_OPTION else {}


class FlashPrefill:
    """It takes only a few sequences, from the first prompt on, since its grid has room for all the
    step's tokens in each of them.
    """

    def __init__(self, cache: Tensor, sequences: Sequences, tokens: int) -> None:
        seq_lens, table, cu_seqlens = sequences
        assert cu_seqlens is not None
        cu_seqlens, block_size = cu_seqlens.clamp(0, tokens), cache.shape[3]
        counts, count, device = cu_seqlens.diff(), len(seq_lens), cache.device
        taken = torch.arange(min(tuning.flash_prompts(tokens), count) + 1, device=device)
        taken = taken + (counts > 1).int().argmax()
        self._cu_seqlens = cu_seqlens[taken.clamp(max=count)]
        is_taken = torch.arange(count, device=device) < taken[-1]
        self.keys_left = seq_lens - counts * is_taken  # for our kernel, in each sequence

        token = torch.arange(tokens, dtype=torch.int32, device=device)
        sequence = torch.bucketize(token, cu_seqlens[1:], right=True).clamp(max=count - 1)
        # Padding has stored no key. It gets the first token's, since unused memory may hold NaN.
        is_real = seq_lens[sequence] > 0
        token, sequence = token * is_real, torch.where(is_real, sequence, sequence[:1])
        position = (seq_lens - cu_seqlens[1:])[sequence] + token
        position = position.clamp(0, table.shape[1] * block_size - 1).long()
        self._blocks = table[sequence, position // block_size].clamp(0, len(cache) - 1).long()
        self._offsets = position % block_size

    def run(self, q: Tensor, cache: Tensor, rule: AttentionRule) -> tuple[Tensor, Tensor]:
        """Returns the output, and its log-sum-exps as [heads, tokens]. Other rows stay unset."""
        # Indexing copies an element at a time, so wide elements are faster.
        own = cache.view(torch.int64)[self._blocks, :, :, self._offsets].view(cache.dtype)
        out, log_sums = varlen.varlen_attn(
            q.view(len(q), -1, cache.shape[4]), own[:, :, 0], own[:, :, 1],
            self._cu_seqlens, self._cu_seqlens, len(q), len(q),
            return_aux=varlen.AuxRequest(lse=True), scale=rule.scale,
            window_size=(rule.window - 1, 0), **_GROUPED,
        )  # fmt: skip
        return out.view(q.shape), log_sums
