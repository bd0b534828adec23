"""Every block size and dispatch limit. The CPU kernels' own are in csrc/cpu/runtime/tuning.h.

Where the GPU has candidates, the first is the reasoned default. `ctx2lora tune` may pick another.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import torch

from ctx2lora_kernels.core.tuning_table import Key, choose, current_card

# The CUDA kernels run up to these sizes, and Triton's beyond. CTX2LORA_BACKEND overrides that.
CUDA_ROUTE_TOKENS = 1024  # a warp for each token has the lowest latency
MAX_EXPERTS = 1024  # that the routing kernels and the CUDA sort can hold
CUDA_SORT_PAIRS = 4096  # one block does it all, which beats many only while the pairs are few

# Above this rank, a second CUDA launch costs less than repeating the shrink in every block.
FUSED_MAX_RANK = 16
# Taking a token at a time reads a shared adapter once for each, but needs no search for its tile.
# That pays up to this many tokens, and this many tokens for each adapter.
TOKENWISE_TOKENS, TOKENWISE_SHARING = 128, 4
# A step with more tokens of prompts keeps the GPU busy for longer than its launches take.
GRAPH_PROMPT_TOKENS = 1024
GRAPH_RANK_HINT = 16  # a captured step's kernels are chosen for this rank, and are right for any

# With that many registers for a thread, two or three programs of 4 warps share a multiprocessor.
ALL_REGISTERS, THIRD_OF_REGISTERS = 255, 168

ONE_LAUNCH_TOKENS = 128  # that a tile of `project_kernel` holds. With more, cuBLAS is the faster
ONE_LAUNCH_WEIGHTS = 4  # each is compiled into that kernel separately
MAX_SPLITS = 8  # whoever reads a split product reads all its partial sums
SHRINK_SPLIT_INPUTS = 256  # about the fewest that are worth a split of their own
SEARCH_BLOCK = 128  # segments that `find_segment` compares in a round
# A grid has programs for this many part-filled tiles. With more adapters, a program takes several.
RAGGED_TILES = 64

EXPERT_BLOCK_R, SMALL_EXPERT_TILE = 16, 16
EXPERT_TILE_GROUP = 8  # tiles that go through a weight's outputs together
# The list of steps takes every second stage, so seven keep three blocks of B on their way.
# They would not fit the 64 KB of an AMD card.
EXPERT_EXPAND_STAGES = 3 if torch.version.hip else 7
SUM_CHOICES = 8  # of a token, which the experts' sum loads together
SUM_BLOCK, SUM_WARPS = 1024, 4
GRADIENT_BLOCKS, GRADIENT_WARPS = (32, 16, 128), 4  # tokens, ranks and columns
ROTARY_WARPS = 2
UNPACK_BLOCK = 32, 128  # rows and columns
# From here on cuBLAS's lead over the plain product pays for writing and reading the floats.
UNPACK_FIRST_TOKENS = 256
SORT_WARPS = 16
SAMPLE_BLOCK, SAMPLE_WARPS = 4096, 4  # a split of a row's logits
DRAW_WARPS = 8  # for the kernels that scan a split, which takes more registers
SAMPLE_PIVOTS = 32  # each costs a sum over the logits, and shortens the band that is bisected
RULES_BLOCK, RULES_WARPS = 2048, 8  # ids at a time, for biases and penalties
CHECKSUM_BLOCK, CHECKSUM_WARPS = 128, 8  # windows at a time
CHECKSUM_SPLITS = 32  # the most programs for one tensor
CHECKSUM_WHOLE_BYTES = 1 << 16  # a tensor of up to this size is read whole
CHECKSUM_CODE_ROW = 2048  # the bytes that count as a row where codes have no rows
# The largest head, number of query heads for each key head, and hidden size that the step's kernels
# can hold in registers.
MAX_HEAD_DIM, MAX_GROUP, MAX_HIDDEN = 512, 64, 16_384
MAX_DELTA_KEY = 256  # the delta rule holds all the rows of a state in registers
CONV_BLOCK, CONV_WARPS = 512, 2  # columns of the short convolution
MAX_ATTENTION_SPLITS = 32  # of one context. They are merged one after the other
# Beside prompts, the host does not know whether a step's decodes fill the GPU. So they are split
# from a length between those that suit a full GPU and an empty one.
MIXED_SPLIT_KEYS = 512
USUAL_PROMPTS = 4  # in a step. With more, some of attention's programs take a second tile

BLOCK_SIZE = 16  # tokens in a block of the cache; a prefix is shared in whole blocks
BATCH_SIZE = 64  # requests in a step. On a CPU, arithmetic bounds it well before that
BATCH_TOKENS = 512  # in a step. More would hold up running requests, and be no faster
# On a CPU, the patched layers leave shorter prompts to PyTorch's attention, which needs no copies.
MIN_PROMPT_TOKENS_HALF, MIN_PROMPT_TOKENS_FP32 = 64, 256

LoraPath = Literal["two launches", "one launch", "cuda"]


class LoraKernel(NamedTuple):
    path: LoraPath
    block_m: int  # the tokens of a tile, in Triton's two launches


class LoraRows(NamedTuple):
    block_m: int


class AdapterBlocks(NamedTuple):
    m: int  # tokens
    n: int  # columns of the expand
    k: int  # inputs of the shrink
    shrink_r: int  # ranks at a time
    expand_r: int
    stages: int
    warps: int
    registers: int  # the most for a thread
    shrink_registers: int = ALL_REGISTERS


class ProjectionTile(NamedTuple):
    block_m: int  # tokens
    block_n: int  # rows of a weight
    block_k: int
    warps: int
    stages: int
    registers: int  # the most for a thread
    in_registers: bool = False  # as in `ProductTile`


class Chaining(NamedTuple):
    is_chained: bool


class NormTile(NamedTuple):
    block: int
    warps: int


class PrefillAttention(NamedTuple):
    uses_flash: bool


class AttentionTile(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    split_keys: int  # the fewest keys that are worth a program of their own
    warps: int
    stages: int


class ExpertShrink(NamedTuple):
    strip: int  # pairs
    workers: int  # programs that share a strip's adapters and their blocks of ranks
    block_k: int
    warps: int
    stages: int


class ProductTile(NamedTuple):
    block_m: int  # tokens, or pairs
    block_n: int
    block_k: int
    warps: int
    stages: int
    in_registers: bool = False  # the candidate product of quant/triton_registers.py


SEPARATE_PRODUCTS = ProjectionTile(0, 0, 0, 0, 0, 0)  # the plain path: a launch for each weight
NO_PRODUCT = ProjectionTile(0, 0, 0, 4, 3, ALL_REGISTERS)  # for a launch with only adapters
UNPACK_FIRST = ProductTile(0, 0, 0, 0, 0)  # dequantise the whole weight, and then call cuBLAS


def cdiv(count: int, block: int) -> int:
    """For the host. Triton's own, like its `next_power_of_2`, takes microseconds there."""
    return -(-count // block)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def target_programs() -> int:
    """The number of programs with which the GPU counts as full."""
    return 2 * current_card().processors


def splits_to_fill(programs: int, limit: int) -> int:
    """Into how many parts, up to `limit`, to cut each program's work so that the GPU is full."""
    return max(min(target_programs() // programs, limit), 1)


def max_splits(block_m: int) -> int:
    """An expand holds all the splits of its tile at once, so a taller tile gets fewer."""
    return MAX_SPLITS * 16 // block_m


def shrink_splits(programs: int, inputs: int, block_m: int) -> int:
    return splits_to_fill(programs, min(cdiv(inputs, SHRINK_SPLIT_INPUTS), max_splits(block_m)))


def decode_graph_rows(batch_size: int) -> list[int]:
    """The sizes to which a decode batch is padded. That costs little, as memory bounds a step."""
    usual = [1, 2, 4, 8, 16, 32, 48, *range(64, 128, 32), *range(128, batch_size, 64)]
    return [*(size for size in usual if size < batch_size), batch_size]


def mixed_graph_tokens(batch_size: int, batch_tokens: int) -> list[int]:
    """The sizes to which a step with prompts is padded.

    Arithmetic bounds the larger ones, so they go by the 128 rows of a product's tile. The largest
    holds a full batch of decodes and GRAPH_PROMPT_TOKENS more.
    """
    most = min(cdiv(batch_size + GRAPH_PROMPT_TOKENS, 128) * 128, batch_tokens)
    return [*(size for size in (64, 128, 192, *range(256, most, 128)) if size < most), most]


@lru_cache(4096)  # an eager op asks for its key in every layer
def _shape(dtype: torch.dtype, *sizes: object) -> str:
    return " ".join(map(str, (*sizes, dtype))).replace("torch.", "")


@lru_cache
def _adapters_key(pool_dtype: torch.dtype | None) -> str:
    return "plain" if pool_dtype is None else f"{pool_dtype} adapters"


def is_chained(
    job: str, tokens: int, dtype: torch.dtype, pool_dtype: torch.dtype | None, *sizes: object
) -> bool:
    """Whether a job's kernels use dependent launch, which `triton_chain.py` explains."""
    if current_card().architecture < 90:
        return False
    key = Key("dependent launch", _shape(dtype, job, *sizes, _adapters_key(pool_dtype)), tokens)
    return choose(key, (Chaining(False), Chaining(True))).is_chained


def is_tokenwise(tokens: int, adapters: int, experts: int = 1) -> bool:
    """Pairs spread over the experts, so few share a matrix even if all have one adapter."""
    most = min(TOKENWISE_TOKENS, TOKENWISE_SHARING * adapters)
    return tokens <= max(most, TOKENWISE_SHARING * experts)


def lora_rows(tokens: int, adapters: int) -> tuple[int, int]:
    """The heights of a tile. The tall one comes first if adapters have the tokens to fill it."""
    return (32, 16) if tokens > max(32 * adapters, TOKENWISE_TOKENS) else (16, 32)


def lora_kernel(
    tokens: int,
    adapters: int,
    inputs: int,
    outputs: int,
    rank_hint: int,
    dtype: torch.dtype,
    pool_dtype: torch.dtype,
    layout: Literal["pool", "pool with cuda", "stacks"],
) -> LoraKernel:
    """The kernels that add adapters to base products in place."""
    default, other = lora_rows(tokens, adapters)
    choices = [LoraKernel("two launches", default), LoraKernel("one launch", default)]
    if tokens > TOKENWISE_TOKENS:
        choices.append(LoraKernel("two launches", other))
    elif layout == "pool with cuda":
        cuda = LoraKernel("cuda", default)
        choices.insert(0 if is_tokenwise(tokens, adapters) else len(choices), cuda)
    rank = f"rank {max(next_power_of_2(rank_hint), FUSED_MAX_RANK)}"
    sharing = "shared" if tokens > TOKENWISE_SHARING * adapters else "distinct"
    shape = _shape(dtype, layout, inputs, outputs, rank, sharing, _adapters_key(pool_dtype))
    return choose(Key("lora in place", shape, tokens), tuple(choices))


def step_lora_rows(tokens: int, dtype: torch.dtype, pool_dtype: torch.dtype) -> int:
    """A step has many tokens only if it holds prompts, whose tokens share their adapters."""
    heights = lora_rows(tokens, adapters=1)[: 1 + (tokens > TOKENWISE_TOKENS)]
    key = Key("lora in a step", _shape(dtype, _adapters_key(pool_dtype)), tokens)
    return choose(key, tuple(map(LoraRows, heights))).block_m


def adapter_blocks(
    block_m: int, rank_hint: int, x_dtype: torch.dtype, dtype: torch.dtype
) -> AdapterBlocks:
    """The plain kernels' blocks are small, so that programs hide each other's memory latency."""
    shrink_r, is_bf16 = 16 if rank_hint <= 16 else 64, x_dtype == dtype == torch.bfloat16
    # Other dtypes expand in tf32x3, which needs more registers.
    block_n, expand_r = (4096 // block_m, min(shrink_r, 32)) if is_bf16 else (2048 // block_m, 16)
    if is_bf16 and shrink_r == 16 and _is_hopper():
        # So thin a slice of A needs long steps, or too few bytes would be on their way.
        registers = THIRD_OF_REGISTERS, 96 if block_m == 16 else 128
        return AdapterBlocks(block_m, block_n, 128, 16, 16, 3, 4, *registers)
    # In fp32, three stages of 64 inputs fit the 99 KB of a consumer GPU.
    return AdapterBlocks(block_m, block_n, 64, shrink_r, expand_r, 3, 4, ALL_REGISTERS)


def adapter_program_blocks(x_dtype: torch.dtype, dtype: torch.dtype) -> AdapterBlocks:
    """One program reads a whole factor, so it keeps up to 32 KB of it on their way."""
    is_half, is_bf16 = x_dtype == dtype and dtype.itemsize == 2, x_dtype == dtype == torch.bfloat16
    block_k = 64 if not is_half else 256 if _is_hopper() else 128
    block_n, registers = (
        (256, THIRD_OF_REGISTERS) if is_bf16 and _is_hopper() else (128, ALL_REGISTERS)
    )
    return AdapterBlocks(16, block_n, block_k, 16, 16, stages=5, warps=4, registers=registers)


def tile_programs(tokens: int, adapters: int, block_m: int) -> int:
    return min(tokens // block_m + min(adapters, RAGGED_TILES), tokens)


def expand_shares(programs: int, width: int, block_n: int) -> int:
    """The programs along the columns. It asks for many, since most tiles may turn out empty."""
    return max(min(3 * target_programs() // programs, cdiv(width, block_n)), 1)


def adapter_program_shares(programs: int, width: int, is_alone: bool) -> int:
    """Each share repeats the shrink. Beside a base product, they leave it most of the GPU."""
    room, columns = (target_programs(), 512) if is_alone else (target_programs() // 3, 2048)
    return max(min(room // programs, cdiv(width, columns), 2 * MAX_SPLITS), 1)


def projection_tile(
    tokens: int,
    weights: Sequence[tuple[tuple[int, ...], str]],
    dtype: torch.dtype,
    pool_dtype: torch.dtype | None,
    leaves_planes: bool,
) -> ProjectionTile:
    """`weights` has the shape and the scheme of each weight that multiplies one input."""
    is_empty = any(0 in shape for shape, _ in weights)
    if tokens > ONE_LAUNCH_TOKENS or len(weights) > ONE_LAUNCH_WEIGHTS or is_empty:
        return SEPARATE_PRODUCTS
    block_m, block_k = max(next_power_of_2(tokens), 16), 128 // dtype.itemsize
    # With few tokens three programs share a multiprocessor of an H100, so that the adapters' find
    # room beside the others. The taller tile reads x half as often.
    is_small = block_m <= 32 and dtype.itemsize == 2 and {kind for _, kind in weights} == {"float"}
    registers = THIRD_OF_REGISTERS if is_small and _is_hopper() else ALL_REGISTERS
    tiles = [
        ProjectionTile(block_m, 64, 2 * block_k if block_m <= 32 else block_k, 4, 3, registers),
        ProjectionTile(block_m, 128, block_k, 4 if block_m <= 64 else 8, 3, registers),
    ]
    schemes = [scheme for _, scheme in weights]
    if decoding := register_tiles(tokens, weights[0][0][-1], schemes, dtype):
        registers = THIRD_OF_REGISTERS if block_m == 16 and _is_hopper() else ALL_REGISTERS
        tiles = [ProjectionTile(*each[:-1], registers, in_registers=True) for each in decoding]
    kinds = _adapters_key(pool_dtype), "planes" if leaves_planes else "finished"
    shape = _shape(dtype, *(_weight_key(*each) for each in weights), *kinds)
    return choose(Key("projections", shape, tokens), (SEPARATE_PRODUCTS, *tiles))


def rotary_heads(block_n: int) -> int:
    """The heads of a program of the rotary kernel, whose threads then load 16 bytes each."""
    return max(256 * ROTARY_WARPS // block_n, 1)


def norm_tile(hidden: int) -> NormTile:
    """A thread holds up to 32 values of the row."""
    block = next_power_of_2(hidden)
    return NormTile(block, min(max(block // 256, 1), 16))


def head_tile(heads: int, width: int, has_norm: bool) -> tuple[int, int, int]:
    """The heads, the columns and the warps of a program. A norm needs a head's whole width."""
    columns = next_power_of_2(width)
    if has_norm and columns > SUM_BLOCK:
        return 1, *norm_tile(width)
    columns = min(columns, SUM_BLOCK)
    return min(SUM_BLOCK // columns, next_power_of_2(heads)), columns, SUM_WARPS


def delta_tile(key_width: int, value_width: int, takes_prompts: bool) -> tuple[int, int, int]:
    """The rows and columns of a state that a program holds, and its warps.

    Columns do not affect each other. Narrow strips give one long prompt more programs, and wider
    ones would spill its products' registers.
    """
    rows = max(next_power_of_2(key_width), 16)
    if takes_prompts:
        return rows, 16, 8
    return rows, 16 if value_width <= 16 else 32, 4 if rows <= 128 else 8


def attention_tile(
    tokens: int, is_decode: bool, key_heads: int, group: int, width: int, dtype: torch.dtype
) -> AttentionTile:
    """`width` is the padded head size. A pipeline stage of keys and values takes at most 32 KB."""
    keys = max(min(16_384 // (width * dtype.itemsize), 64), 16)
    least = max(next_power_of_2(group), 16)
    if is_decode:
        # Split only until the GPU is full, and after that only very long contexts.
        is_full = next_power_of_2(tokens) * key_heads >= current_card().processors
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
    block = max(next_power_of_2(sequences), 512)
    return max(4096 // block, 1), block


def uses_flash(tokens: int, heads: int, key_heads: int, head_dim: int, dtype: torch.dtype) -> bool:
    """Whether PyTorch's FlashAttention takes a step's prompts, as `attention/flash.py` explains."""
    can_run = current_card().architecture >= 80 and dtype.itemsize == 2 and head_dim % 8 == 0
    can_run &= head_dim <= 256
    if not (can_run and tokens > 1 and torch.backends.cuda.is_flash_attention_available()):
        return False
    key = Key("attention by PyTorch", _shape(dtype, heads, key_heads, head_dim), tokens)
    return choose(key, (PrefillAttention(False), PrefillAttention(True))).uses_flash


def flash_prompts(tokens: int) -> int:
    """How many sequences FlashAttention takes. Its grid has room for all the tokens in each."""
    return min(max(tokens // 256, 2), 16)


def expert_tile(
    tokens: int,
    pairs: int,
    shape: tuple[int, ...],
    schemes: Sequence[str],
    dtype: torch.dtype,
    pool_dtype: torch.dtype | None,
) -> ProductTile:
    """The tile of a layer's products, whose weights have these `schemes`. `shape` is the first's.

    The tile whose height suits the pairs of an expert comes first.
    """
    block_k = 128 // dtype.itemsize
    # With few pairs for each expert memory is the limit, and narrow tiles keep more loads going.
    tiles = [
        ProductTile(SMALL_EXPERT_TILE, 64, 2 * block_k, 4, 3),
        ProductTile(64, 128, block_k, 8, 3),
    ]
    # A larger tile leaves no registers for dequantising, or for the second accumulator of tf32x3.
    if dtype.itemsize == (pool_dtype or dtype).itemsize == 2 and set(schemes) == {"float"}:
        if _takes_large_tiles():
            tiles.append(ProductTile(128, 256, block_k, 8, 3))
        else:  # A whole step of k would spill registers on sm_120.
            tiles.append(ProductTile(128, 128, block_k // 2, 8, 4))
    size = 0 if pairs <= SMALL_EXPERT_TILE * shape[0] else 1 if pairs <= 64 * shape[0] else -1
    tiles.insert(0, tiles.pop(size))
    if shape[1] % 32 == 0:  # so that a gate and an up projection each start a tile of 16 rows
        tiles += register_tiles(tiles[0].block_m, shape[2], schemes, dtype)
    sizes = _weight_key(shape, " and ".join(dict.fromkeys(schemes))), _adapters_key(pool_dtype)
    return choose(Key("expert layer", _shape(dtype, *sizes), tokens), tuple(tiles))


def expert_shrink(tiles: int, block_m: int, itemsize: int) -> ExpertShrink:
    """A program reads a thin slice of A, so it takes many stages to keep the memory busy."""
    strip = min(block_m, 32)
    # Many workers find no step of their own and end at once, so there may be more than fit.
    workers = splits_to_fill(cdiv(tiles * block_m // strip, 4), 8)
    return ExpertShrink(strip, workers, 256 // itemsize, strip // 8, 5 if itemsize == 2 else 3)


def sort_block(items: int) -> int:
    """The ids that a program of the sort reads at a time: one for each thread, if they are few."""
    return 32 * SORT_WARPS * (1 if items <= 1024 else 8)


def packed_tile(
    tokens: int, shape: tuple[int, ...], scheme: str, dtype: torch.dtype
) -> ProductTile:
    """Every tile of tokens unpacks the weight again, so one should hold them all."""
    block_k = 128 // dtype.itemsize
    short, tall = ProductTile(16, 64, 2 * block_k, 4, 3), ProductTile(64, 64, block_k, 4, 3)
    plain, other = (short, tall) if tokens <= 16 else (tall, short)
    tiles = (UNPACK_FIRST, plain) if tokens >= UNPACK_FIRST_TOKENS else (plain, UNPACK_FIRST)
    others = register_tiles(tokens, shape[-1], [scheme], dtype)[:1] or (other,)
    key = Key("packed product", _shape(dtype, _weight_key(shape, scheme)), tokens)
    return choose(key, tiles + others)


def register_tiles(
    tokens: int, inputs: int, schemes: Sequence[str], dtype: torch.dtype
) -> tuple[ProductTile, ...]:
    """The tiles of the product that decodes in registers, or none if it declines these weights.

    With smaller tiles, a thread's share of the scales would be too small to load ahead, and with
    larger ones it would spill registers. 8-bit codes take the most.
    """
    architecture, is_aligned = current_card().architecture, inputs % 16 == 0  # for wide loads of x
    if architecture < 80 or "float" in schemes or dtype.itemsize != 2 or not is_aligned:
        return ()
    # On other cards, two warps would share 64 tokens, and each would decode all their weights.
    block_m = min(max(next_power_of_2(tokens), 16), 64 if 90 <= architecture < 120 else 32)
    has_bytes = any(each.startswith(("int8", "float8")) for each in schemes)
    block_k = 64 if has_bytes and block_m == 64 else 128
    tall = ProductTile(block_m, 128, block_k, 4, 4 if block_m == 16 else 3, in_registers=True)
    return (tall, ProductTile(16, 64, 256, 4, 3, in_registers=True)) if block_m == 16 else (tall,)


def operand_run(has_units: bool) -> int:
    """How many neighbouring columns Triton gives a thread, in the tensor cores' left operand."""
    generation = current_card().architecture // 10
    if generation == 9:
        return 2
    if generation in (10, 11):  # a thread has a whole row
        return 32
    return 8 if has_units else 4  # the narrower the loads that lead to it, the longer the run


def product_programs(tokens: int, widths: Sequence[int], tile: ProductTile | ProjectionTile) -> int:
    """For each split of the inputs."""
    return sum(cdiv(tokens, tile.block_m) * cdiv(width, tile.block_n) for width in widths)


def product_splits(
    tokens: int, widths: Sequence[int], inputs: int, tile: ProductTile | ProjectionTile
) -> int:
    """Each split of a product keeps enough steps of k to overlap its loads."""
    most = min(cdiv(inputs, tile.block_k) // 4, MAX_SPLITS)
    return splits_to_fill(product_programs(tokens, widths, tile), most)


@lru_cache(4096)
def _weight_key(shape: tuple[int, ...], scheme: str) -> str:
    return " ".join(map(str, shape if scheme == "float" else [*shape, scheme]))


def _takes_large_tiles() -> bool:
    """True from the H100 on. An A100 has the shared memory for them, but would spill registers."""
    return current_card().shared_memory > 200 << 10


def _is_hopper() -> bool:
    """Only there do the adapters' largest blocks, and the lower limits on registers, not spill."""
    return current_card().architecture == 90


def route_warps(keys: int) -> int:
    return 1 if keys <= 512 else 4  # one warp reduces without barriers
