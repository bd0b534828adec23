"""Every block size and dispatch limit. The CPU kernels' own are in csrc/cpu/runtime/tuning.h.

Where the GPU has candidates, the first is the reasoned default. `ctx2lora tune` may pick another.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from ctx2lora_kernels.core.tuning_table import Key, choose, current_card

# The CUDA kernels run up to these sizes, and Triton's beyond. CTX2LORA_BACKEND overrides that.
CUDA_ROUTE_TOKENS = 1024  # a warp for each token has the lowest latency
MAX_EXPERTS = 1024  # that the routing kernels and the CUDA sort can hold
CUDA_SORT_PAIRS = 4096  # one block does it all, which beats many only while the pairs are few

# Above this rank, repeating the shrink in every block costs more than a second launch.
FUSED_MAX_RANK = 16
# The tokenwise kernels read a shared adapter once for each token, but the tiled ones take a second
# launch. The former run up to this many tokens, and this many tokens for each adapter.
TOKENWISE_TOKENS, TOKENWISE_SHARING = 128, 4
GRAPH_RANK_HINT = 16  # a captured step's kernels are chosen for this rank, and are right for any
STEP_SHARING = 8  # from this many tokens for each adapter on, a step expands by tiles
# Up to this product of tokens and rank, a step's norm kernel does the expand of the layer before
# it. It takes a token at a time, and so reads B from the GPU's caches once for each.
MAX_RANKS_IN_NORM = 2048 * 16

# With 8 warps, each thread has four 16-byte loads of a half-precision tile in flight.
DECODE_WARPS, DECODE_BLOCK_R, DECODE_BLOCK_K, DECODE_BLOCK_N = 8, 16, 512, 512
MAX_SPLITS = 8  # every block of an expand reads all the partial sums again
SPLIT_ROWS = 16 * MAX_SPLITS  # the most for a tile's rows times its splits
SHRINK_K = 64  # three stages of fp32 tiles fit the 99 KB of a consumer GPU
SHRINK_WARPS, SHRINK_STAGES = 4, 3
SEARCH_BLOCK = 128  # segments that `find_segment` compares at a time
# Programs along an expand's columns. An LM head would launch a thousand, mostly for no adapter.
MAX_EXPAND_BLOCKS = 64

EXPERT_BLOCK_R, SMALL_EXPERT_TILE = 16, 16
EXPERT_SHRINK_PROGRAMS = 4  # for each tile; they share its adapters and their blocks of ranks
SUM_BLOCK, SUM_WARPS = 1024, 4
UNPACK_BLOCK = 32, 128  # rows and columns
# From here on cuBLAS's lead over our product pays for writing the floats out and reading them.
UNPACK_FIRST_TOKENS = 256
SORT_BLOCK, SORT_WARPS = 1024, 4
SAMPLE_BLOCK, SAMPLE_WARPS = 8192, 16
CHECKSUM_BLOCK, CHECKSUM_WARPS = 128, 8  # windows at a time
CHECKSUM_SPLITS = 32  # the most programs for one tensor
CHECKSUM_WHOLE_BYTES = 1 << 16  # a tensor of up to this size is read whole
CHECKSUM_CODE_ROW = 2048  # the bytes that count as a row where codes have no rows
# The largest head, number of query heads for each key head, and hidden size that the step's kernels
# can hold in registers.
MAX_HEAD_DIM, MAX_GROUP, MAX_HIDDEN = 256, 64, 16_384
MAX_ATTENTION_SPLITS = 32  # of one context. They are merged one after the other
# Beside prompts, the host does not know whether a step's decodes fill the GPU. So they are split
# from a length between those that suit a full GPU and an empty one.
MIXED_SPLIT_KEYS = 512
USUAL_PROMPTS = 4  # in a step. With more, some of attention's programs take a second tile

BLOCK_SIZE = 16  # tokens in a block of the cache; a prefix is shared in whole blocks
BATCH_SIZE = 64  # requests in a step. On a CPU, arithmetic bounds it well before that
BATCH_TOKENS = 512  # in a step. More would hold up running requests, and be no faster

LoraPath = Literal["fused", "split_k", "segmented"]


class LoraTile(NamedTuple):
    block_m: int
    block_n: int
    warps: int


class LoraKernel(NamedTuple):
    path: LoraPath
    block_m: int  # the tile, if it is segmented
    block_n: int
    warps: int


class Chaining(NamedTuple):
    is_chained: bool


class NormTile(NamedTuple):
    block: int
    block_r: int
    warps: int


class PrefillAttention(NamedTuple):
    uses_flash: bool


class AttentionTile(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    split_keys: int  # the fewest keys that are worth a program of their own
    warps: int
    stages: int


class ProductTile(NamedTuple):
    block_m: int  # tokens, or pairs
    block_n: int
    block_k: int
    warps: int
    stages: int


# The tiles are small, so that several programs share an SM and hide each other's memory latency.
_SHORT, _TALL, _WIDE = LoraTile(16, 128, 4), LoraTile(32, 64, 4), LoraTile(16, 256, 8)
FUSED_TILE = _WIDE
_ONE_TOKEN = LoraTile(1, 1024, 4)
UNPACK_FIRST = ProductTile(0, 0, 0, 0, 0)  # dequantise the whole weight, and then call cuBLAS


def target_programs() -> int:
    """The number of programs with which the GPU counts as full."""
    return 2 * current_card().processors


def splits_to_fill(programs: int, limit: int) -> int:
    """Into how many parts, up to `limit`, to cut each program's work so that the GPU is full."""
    return max(min(target_programs() // programs, limit), 1)


def shrink_splits(programs: int, inputs: int, block_m: int) -> int:
    """Each split of a tiled shrink gets about four blocks of the inputs or more."""
    return splits_to_fill(programs, min(-(-inputs // (4 * SHRINK_K)), SPLIT_ROWS // block_m))


def graph_sizes(batch_size: int) -> list[int]:
    """The sizes to which a decode batch is padded. That costs little, as memory bounds a step."""
    usual = [1, 2, 4, 8, 16, 32, 48, *range(64, 128, 32), *range(128, batch_size, 64)]
    return [*(size for size in usual if size < batch_size), batch_size]


def _shape(dtype: torch.dtype, *sizes: object) -> str:
    return " ".join(map(str, (*sizes, dtype))).replace("torch.", "")


def is_chained(job: str, tokens: int, dtype: torch.dtype, *sizes: object) -> bool:
    """Whether a job's kernels use dependent launch, which `triton_chain.py` explains."""
    if current_card().architecture < 90:
        return False
    key = Key("dependent launch", _shape(dtype, job, *sizes), tokens)
    return choose(key, (Chaining(False), Chaining(True))).is_chained


def _tiles(tokens: int, adapters: int) -> tuple[LoraTile, ...]:
    """A tall tile comes first only if adapters have enough tokens to fill it."""
    return (_TALL, _SHORT, _WIDE) if tokens >= max(32 * adapters, 256) else (_SHORT, _TALL, _WIDE)


def is_tokenwise(tokens: int, adapters: int) -> bool:
    return tokens <= min(TOKENWISE_TOKENS, TOKENWISE_SHARING * adapters)


def stacked_tile(rows: int, groups: int) -> LoraTile:
    return _tiles(rows, groups)[0]


def lora_kernel(
    tokens: int, adapters: int, inputs: int, outputs: int, rank_hint: int, dtype: torch.dtype
) -> LoraKernel:
    is_shared = tokens > TOKENWISE_SHARING * adapters
    grouped = [LoraKernel("segmented", *tile) for tile in _tiles(tokens, adapters)]
    paths: list[LoraPath] = ["fused", "split_k"] if rank_hint <= FUSED_MAX_RANK else ["split_k"]
    tokenwise = [LoraKernel(path, *_SHORT) for path in paths]
    candidates = tokenwise + grouped if is_tokenwise(tokens, adapters) else grouped + tokenwise
    rank = f"rank {max(_next_power_of_2(rank_hint), FUSED_MAX_RANK)}"
    shape = _shape(dtype, inputs, outputs, rank, "shared" if is_shared else "distinct")
    return choose(Key("lora", shape, tokens), tuple(candidates))


def step_tile(tokens: int, adapters: int, hidden: int, dtype: torch.dtype) -> LoraTile:
    """The tile of the step's kernels that do an expand together with their own work."""
    is_shared, tiles = tokens >= STEP_SHARING * adapters, _tiles(tokens, adapters)
    candidates = (*tiles, _ONE_TOKEN) if is_shared else (_ONE_TOKEN, *tiles)
    shape = _shape(dtype, hidden, "shared" if is_shared else "distinct")
    return choose(Key("step", shape, tokens), candidates)


def adapter_counts(rows: int) -> list[int]:
    """A batch size has a graph for each of these limits on its adapters. The last takes any."""
    # Tiles pay from 64 rows on. Fewer rows get a shared B from the L2 cache just as fast.
    return [0, rows // STEP_SHARING, rows] if rows >= 64 else [0, rows]


def grouped_tile(step: LoraTile) -> LoraTile:
    return _SHORT if step.block_m == 1 else step


def rotary_tile(step: LoraTile, head_dim: int) -> tuple[int, int]:
    """The tokens and the warps of a program of the rotary kernel."""
    return (1, 1 + (head_dim > 128)) if step.block_m == 1 else (16, 4 if head_dim <= 128 else 8)


def rank_blocks(rank_hint: int, dtype: torch.dtype) -> tuple[int, int]:
    """Ranks at a time in the shrink, and in the expand, where tf32x3 needs more registers."""
    block_r = 16 if rank_hint <= 16 else 64
    return block_r, min(block_r, 32) if dtype == torch.bfloat16 else 16


def norm_tile(hidden: int) -> NormTile:
    """A thread holds up to 32 values of the row, and has four 16-byte loads of B in flight."""
    block = _next_power_of_2(hidden)
    warps = min(max(block // 256, 1), 16)
    return NormTile(block, max(min(32 * 32 * warps // block, 16), 1), warps)


def attention_tile(
    tokens: int, is_decode: bool, key_heads: int, group: int, width: int, dtype: torch.dtype
) -> AttentionTile:
    """`width` is the padded head size. A pipeline stage of keys and values takes at most 32 KB."""
    keys = max(min(16_384 // (width * dtype.itemsize), 64), 16)
    least = max(_next_power_of_2(group), 16)
    if is_decode:
        # Split only until the GPU is full, and after that only very long contexts.
        is_full = _next_power_of_2(tokens) * key_heads >= current_card().processors
        split, other = (2048, 256) if is_full else (256, 2048)
        warps = 4 if least * width <= 4096 else 8
        # The block table takes every second stage, so five keep two tiles of keys on their way.
        stages = 5 if dtype.itemsize == 2 else 2
        candidates = [
            AttentionTile(least, keys, split, warps, stages),
            AttentionTile(least, keys, other, warps, stages),
            AttentionTile(least, keys, split, warps, 3),
        ]
    else:
        rows = max(min(16_384 // (width * dtype.itemsize), 64), least)
        is_large = _takes_large_tiles()
        if not is_large and rows * width >= 4096:  # More keys would spill registers.
            keys = min(keys, 32)
        candidates = [AttentionTile(rows, keys, 1024, 4 if rows * width <= 8192 else 8, 2)]
        if is_large and rows * width <= 8192 and dtype.itemsize == 2:
            candidates.insert(0 if tokens > 512 else 1, AttentionTile(2 * rows, keys, 1024, 8, 3))
    kernel = "attention in decode" if is_decode else "attention in prefill"
    return choose(Key(kernel, _shape(dtype, key_heads, group, width), tokens), tuple(candidates))


def attention_partials(tiles: int, key_heads: int, max_splits: int, is_decode: bool) -> int:
    """Into how many parts a step's long contexts are split, in all.

    Decode gets more, since its programs are small and the parts are cheap to merge.
    """
    to_fill = (4 if is_decode else 1) * target_programs() // key_heads
    return max(min(to_fill, tiles * min(max_splits, MAX_ATTENTION_SPLITS)), 1)


def attention_plan_tile(sequences: int) -> tuple[int, int]:
    """The items and the sequences of a program. One compilation serves every usual batch."""
    block = max(_next_power_of_2(sequences), 512)
    return max(4096 // block, 1), block


def uses_flash(tokens: int, heads: int, key_heads: int, head_dim: int, dtype: torch.dtype) -> bool:
    """Whether PyTorch's FlashAttention takes a step's prompts, as `attention/flash.py` explains."""
    can_run = current_card().architecture >= 80 and dtype.itemsize == 2 and head_dim % 8 == 0
    if not (can_run and tokens > 1 and torch.backends.cuda.is_flash_attention_available()):
        return False
    key = Key("attention by PyTorch", _shape(dtype, heads, key_heads, head_dim), tokens)
    return choose(key, (PrefillAttention(False), PrefillAttention(True))).uses_flash


def flash_prompts(tokens: int) -> int:
    """How many sequences FlashAttention takes. Its grid has room for all the tokens in each."""
    return min(max(tokens // 256, 2), 16)


def expert_tile(
    tokens: int, pairs: int, shape: Sequence[int], form: str, dtype: torch.dtype, is_adapted: bool
) -> ProductTile:
    """The tile whose height suits the pairs of an expert comes first."""
    block_k = 128 // dtype.itemsize
    # With few pairs for each expert memory is the limit, and narrow tiles keep more loads going.
    tiles = [
        ProductTile(SMALL_EXPERT_TILE, 64, 2 * block_k, 4, 3),
        ProductTile(64, 128, block_k, 8, 3),
    ]
    # A larger tile leaves no registers for the adapters' products, or for dequantising.
    if dtype.itemsize == 2 and not is_adapted and form == "float":
        if _takes_large_tiles():
            tiles.append(ProductTile(128, 256, block_k, 8, 3))
        else:  # A whole step of k would spill registers on sm_120.
            tiles.append(ProductTile(128, 128, block_k // 2, 8, 4))
    size = 0 if pairs <= SMALL_EXPERT_TILE * shape[0] else 1 if pairs < 128 * shape[0] else -1
    tiles.insert(0, tiles.pop(size))
    sizes = _weight_key(shape, form), "adapted" if is_adapted else "plain"
    return choose(Key("experts", _shape(dtype, *sizes), tokens), tuple(tiles))


def packed_tile(tokens: int, shape: Sequence[int], form: str, dtype: torch.dtype) -> ProductTile:
    """Every tile of tokens unpacks the weight again, so one should hold them all."""
    block_k = 128 // dtype.itemsize
    tiles = [
        ProductTile(16, 64, 2 * block_k, 4, 3),
        ProductTile(64, 64, block_k, 4, 3),
        UNPACK_FIRST,
    ]
    tiles.insert(0, tiles.pop((tokens > 16) + (tokens >= UNPACK_FIRST_TOKENS)))
    return choose(Key("packed", _shape(dtype, _weight_key(shape, form)), tokens), tuple(tiles))


def packed_splits(programs: int, steps: int) -> int:
    """Each split of a packed product keeps enough steps of k to overlap its loads."""
    return splits_to_fill(programs, min(steps // 4, MAX_SPLITS))


def _weight_key(shape: Sequence[int], form: str) -> str:
    return " ".join(map(str, shape if form == "float" else [*shape, form]))


def _takes_large_tiles() -> bool:
    """True from the H100 on. An A100 has the shared memory for them, but would spill registers."""
    return current_card().shared_memory > 200 << 10


def _next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def route_warps(keys: int) -> int:
    return 1 if keys <= 512 else 4  # one warp reduces without barriers
