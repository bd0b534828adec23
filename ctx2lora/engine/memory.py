"""How large a cache the free memory allows."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

# Of the free memory. The rest is for adapters, activations and other programs.
CACHE_FRACTION = 0.25


def affordable_tokens(model: Any) -> int:
    return int(CACHE_FRACTION * _free_bytes(model.device)) // bytes_per_token(model)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # a container's limit, which may be "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, max(limit - psutil.Process().memory_info().rss, 0))
    return free


def bytes_per_token(model: Any) -> int:
    """As if every layer had plain attention, which few exceed."""
    config = model.config.get_text_config()

    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else default

    heads = size("num_attention_heads", 1)
    head_dim = size("head_dim", model.get_input_embeddings().weight.shape[1] // heads or 1)
    width = size("num_key_value_heads", heads) * head_dim
    return 2 * size("num_hidden_layers", 1) * width * int(model.dtype.itemsize)
