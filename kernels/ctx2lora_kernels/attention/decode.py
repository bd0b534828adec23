"""Decode attention on transformers' own KV cache, for the patched layers on a CPU.

PyTorch's SDPA is slow there for a few tokens in half precision.
"""

from torch import Tensor

from ctx2lora_kernels.attention import with_gradients
from ctx2lora_kernels.core.dispatch import RegisteredOp


def reference(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """softmax(scale * query @ key.T) @ value, with grouped queries.

    The inputs are [rows, heads, tokens, head_dim], and the result is [rows, tokens, heads,
    head_dim]. The mask is true where a key is visible. A row that sees no key gives zeros.
    """
    return with_gradients.reference(query, key, value, mask, False, scale)


# The kernel takes one token for each row.
decode_op = RegisteredOp("decode_attention", reference, with_gradients.empty_output)
