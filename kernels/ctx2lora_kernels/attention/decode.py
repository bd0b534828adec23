"""Decode attention on transformers' own KV cache, for the patched layers on a CPU.

PyTorch's SDPA is slow there for a few tokens in half precision.
"""

import torch
from torch import Tensor

from ctx2lora_kernels.core.dispatch import RegisteredOp


def reference(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """softmax(scale * query @ key.T) @ value, with grouped queries.

    The inputs are [rows, heads, tokens, head_dim], and the result is [rows, tokens, heads,
    head_dim]. The mask is true where a key is visible. A row that sees no key gives zeros.
    """
    dtype = torch.promote_types(query.dtype, torch.float32)
    group = query.shape[1] // key.shape[1]
    key, value = (each.to(dtype).repeat_interleave(group, dim=1) for each in (key, value))
    scores = query.to(dtype) @ key.mT * scale
    if mask is None:
        weights = scores.softmax(-1)
    else:
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1).masked_fill(~mask, 0)
    return (weights @ value).transpose(1, 2).to(query.dtype)


def _fake(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


# The kernel takes one token for each row.
decode_op = RegisteredOp("decode_attention", reference, _fake)
