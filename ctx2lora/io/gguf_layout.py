"""What llama.cpp's converter does to transformers' tensors, in models and in adapters alike."""

import torch
from torch import Tensor

# In these architectures llama.cpp rotates neighbours, where transformers rotates a head's halves.
PAIRED_ROWS = ("llama", "granite", "granitemoe", "smollm3", "mistral3")
# The norms of these multiply by one plus their weight, and the file holds that sum.
SHIFTED_NORMS = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")


def halves_order(rows: int, head_dim: int) -> Tensor:
    """For each of transformers' rows of q or k, the row of the file that holds it."""
    return torch.arange(rows, device="cpu").view(-1, head_dim // 2, 2).mT.flatten()
