"""Default sizes for the cache and the batch, from the free memory."""

from bisect import bisect_right
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from ctx2lora.runner.kv_cache import CacheLayout, PagedGroup
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.core import BATCH_SIZE, BATCH_TOKENS, BLOCK_SIZE
from ctx2lora_kernels.step import Program, block_bytes, blocks_for

# These are shares of the free memory. The rest is for adapters, activations and, on a CPU, other
# programs.
CACHE_FRACTION, GPU_POOL_FRACTION = 0.25, 0.15
GPU_CACHE_FRACTION, BESIDE_A_GROWING_POOL = 0.8, 0.5
# Kept recurrent states get this much for each byte of keys and values, and at least a few places.
KEPT_STATES_SHARE, MIN_KEPT_STATES = 0.5, 4
KEPT_WINDOWS_SHARE = 0.25  # of the cache's tokens, for the last windows of cached prefixes
RUNNING_STATES_FRACTION = 1 / 3  # of the cache's memory, at most, if the sizes are left to us
# Sampling takes three fp32 values for each logit: itself, its logprob, and working memory.
SAMPLING_BYTES = 12
# A card with at least so many free bytes gets so many requests and tokens in a step.
_GPU_BATCHES = {32 << 30: (256, 8192), 8 << 30: (128, 2048)}


class CacheLimits(NamedTuple):
    num_blocks: int  # of a group that keeps all of a sequence's blocks
    num_sequences: int  # that run at once
    batch_tokens: int


def cache_layout(program: Program | None, limits: CacheLimits) -> CacheLayout:
    """Without a program, the blocks only count the room that transformers' cache takes."""
    num_blocks, sequences, batch_tokens = limits
    if program is None:
        return CacheLayout([PagedGroup(num_blocks)])
    groups, num_places, sequences = [], 0, min(sequences, num_blocks)
    for window in program.windows:
        # A window may lie across one block more. Two prompts may be under way beside the decodes.
        needed = sequences * (blocks_for(window) + 1) + 2 * blocks_for(batch_tokens)
        needed += int(KEPT_WINDOWS_SHARE * num_blocks)
        # After a failure, recurrent states are computed again in the blocks that a request holds.
        slides = window and not program.is_recurrent
        groups.append(
            PagedGroup(min(needed, num_blocks), window) if slides else PagedGroup(num_blocks)
        )
    if program.is_recurrent:
        keys = cache_bytes(program, CacheLayout(groups))
        kept = min(int(KEPT_STATES_SHARE * keys) // _state_bytes(program), num_blocks)
        num_places = sequences + max(kept, MIN_KEPT_STATES)
    return CacheLayout(groups, num_places, batch_tokens, program.rope_limit)


def cache_bytes(program: Program, layout: CacheLayout) -> int:
    groups = zip(layout.groups, block_bytes(program), strict=False)
    keys = sum(group.num_blocks * size for group, size in groups)
    return keys + layout.num_places * _state_bytes(program)


def _state_bytes(program: Program) -> int:
    return sum(block_bytes(program)[len(program.windows) :])


def affordable(wrapper: MultiLoraModel, wanted: CacheLimits) -> CacheLimits:
    """The patched layers get the smaller share, since transformers' cache is copied as it grows."""
    model, runner, fraction = wrapper.model, wrapper.runner_choice.get(), CACHE_FRACTION
    if model.device.type == "cuda" and not isinstance(runner, str):
        is_pool_fixed = bool(wrapper.runtime.pool.budget_bytes)
        fraction = GPU_CACHE_FRACTION if is_pool_fixed else BESIDE_A_GROWING_POOL
    free = free_bytes(model.device)
    if model.device.type == "cuda":
        free = max(free - SAMPLING_BYTES * wanted.num_sequences * wrapper.runtime.vocabulary, 0)
    budget = int(fraction * free)
    if isinstance(runner, str):
        fitting = budget // (BLOCK_SIZE * bytes_per_token(model))
        return wanted._replace(num_blocks=max(min(wanted.num_blocks, fitting), 1))
    program = runner.program
    if program.is_recurrent:
        fitting = int(RUNNING_STATES_FRACTION * budget) // _state_bytes(program)
        wanted = wanted._replace(num_sequences=max(min(wanted.num_sequences, fitting), 1))

    def size(num_blocks: int) -> int:
        return cache_bytes(program, cache_layout(program, wanted._replace(num_blocks=num_blocks)))

    fitting = bisect_right(range(1, wanted.num_blocks + 1), budget, key=size)
    return wanted._replace(num_blocks=max(fitting, 1))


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
