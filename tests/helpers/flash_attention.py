"""PyTorch's FlashAttention for sequences of any lengths, on a CPU.

It stands below `varlen_attn`, so PyTorch's own Python runs. It refuses what FlashAttention 2 does,
and gives NaN in the rows that belong to no sequence, which that kernel leaves unset.
"""

from functools import cache
from itertools import pairwise

import torch


@cache
def install():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    return library  # the registration lasts as long as this does


def _forward(
    q, k, v, cu_q, cu_k, max_q, max_k, dropout, is_causal, return_mask,
    *, scale, window_size_left, window_size_right, **unused,
):  # fmt: skip
    (tokens, heads, head_dim), group = q.shape, q.shape[1] // k.shape[1]
    assert q.dtype == k.dtype == v.dtype
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert k.shape == v.shape == (len(k), heads // group, head_dim)
    assert head_dim <= 256
    for each in (q, k, v):  # it loads 16 bytes at a time
        assert each.stride(2) == 1
        assert not any(n % 8 for n in (head_dim, each.storage_offset(), *each.stride()[:2]))
    assert all(each.dtype == torch.int32 and each.is_contiguous() for each in (cu_q, cu_k))
    assert max_q > 1, "with 1, it takes every row for a sequence"
    assert not dropout
    assert not return_mask
    assert all(each is None for each in unused.values())

    out, log_sums = torch.full_like(q, torch.nan), torch.full((heads, tokens), torch.nan)
    left, right = window_size_left, 0 if is_causal else window_size_right
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        assert 0 <= a <= b <= min(a + max_q, tokens)
        assert 0 <= c <= d <= min(c + max_k, len(k))
        keys, values = (each[c:d].float().repeat_interleave(group, 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[a:b].float(), keys) * scale
        # The last query is aligned with the last key.
        ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        scores[:, ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))] = -torch.inf
        out[a:b] = torch.einsum("hqk,khd->qhd", scores.softmax(2), values)
        log_sums[:, a:b] = scores.logsumexp(2)
    return out, log_sums, *(q.new_empty(0) for _ in range(3))
