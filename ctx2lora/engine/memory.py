"""Default sizes for the cache and the batch, from the free memory."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.core import BATCH_SIZE, BATCH_TOKENS

# These are shares of the free memory. The rest is for adapters, activations and, on a CPU, other
# programs.
CACHE_FRACTION, GPU_POOL_FRACTION = 0.25, 0.15
GPU_CACHE_FRACTION, BESIDE_A_GROWING_POOL = 0.8, 0.5
# Sampling takes three fp32 values for each logit: itself, its logprob, and working memory.
SAMPLING_BYTES = 12
# A card with at least so many free bytes gets so many requests and tokens in a step.
_GPU_BATCHES = {32 << 30: (256, 8192), 8 << 30: (128, 2048)}


def affordable_tokens(wrapper: MultiLoraModel, batch_size: int) -> int:
    """The patched layers get the smaller share, since transformers' cache is copied as it grows."""
    model, fraction = wrapper.model, CACHE_FRACTION
    if model.device.type == "cuda" and not isinstance(wrapper.runner_choice.get(), str):
        is_pool_fixed = bool(wrapper.runtime.pool.budget_bytes)
        fraction = GPU_CACHE_FRACTION if is_pool_fixed else BESIDE_A_GROWING_POOL
    free = free_bytes(model.device)
    if model.device.type == "cuda":
        free = max(free - SAMPLING_BYTES * batch_size * wrapper.runtime.vocabulary, 0)
    return int(fraction * free) // bytes_per_token(model)


def default_batch(device: torch.device) -> tuple[int, int]:
    free = free_bytes(device) if device.type == "cuda" else 0
    fitting = (sizes for least, sizes in _GPU_BATCHES.items() if free >= least)
    return next(fitting, (BATCH_SIZE, BATCH_TOKENS))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what PyTorch has kept from loading counts as free
        return torch.cuda.mem_get_info(device)[0]
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # a container's limit, which may be "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, max(limit - psutil.Process().memory_info().rss, 0))
    return free


def bytes_per_token(model: Any) -> int:
    """An estimate that assumes plain attention in every layer, which few models exceed."""
    config, hidden = model.config.get_text_config(), model.get_input_embeddings().weight.shape[1]

    def size(layer: Any, name: str, default: int) -> int:
        value = getattr(layer, name, None)
        return value if isinstance(value, int) and value > 0 else default

    def key_width(layer: Any) -> int:
        heads = size(layer, "num_attention_heads", 1)
        head_dim = size(layer, "head_dim", hidden // heads or 1)
        return size(layer, "num_key_value_heads", heads) * head_dim

    # Gemma 4's layers differ in their heads, and its config refuses to answer for all at once.
    layers = config.per_layer_config if config.is_heterogeneous else None
    widths = map(key_width, layers or [config] * size(config, "num_hidden_layers", 1))
    return 2 * sum(widths) * int(model.dtype.itemsize)
