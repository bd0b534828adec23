"""What comes between a step's products: residual and norm, rotary rule and cache, and the gate.

Each also expands the LoRA of the product before it, given the shrink's `partial` sums. That saves
a launch, and a pass over the product's output.
"""

import triton
import triton.language as tl

from ctx2lora_kernels.core.triton_common import (
    MAX_RANK,
    POOL_COUNTS,
    apply_gain_and_bias,
    load_entry,
    locate,
    pick,
)
from ctx2lora_kernels.lora.triton_decode import token_delta
from ctx2lora_kernels.lora.triton_prefill import adapted_tile, tile_of_all
from ctx2lora_kernels.quant.triton_dequant import FLOAT, unpack

_COUNTS = [*POOL_COUNTS, "splits", "rows", "vocabulary", "places"]
_INDICES = [
    "token_ids",
    "indices",
    "ids",
    "order",
    "slot_mapping",
]  # views of one buffer, at any offset
_jit = triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=_INDICES)


@triton.jit
def _normed(x: tl.tensor, norm: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    weight, offset, epsilon = norm
    weights = tl.load(weight + columns, mask=columns < WIDTH, other=0).to(tl.float32) + offset
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * weights


@_jit
def embed_norm(
    token_ids: tl.tensor, earlier: tl.tensor, vocabulary: tl.tensor,
    embedding: tl.tuple, FORM: tl.constexpr, GROUP: tl.constexpr,
    scale: tl.tensor, residual: tl.tensor, out: tl.tensor, norm: tl.tuple,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The id -1 - n stands for `earlier[n]`, which the host has not read yet."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(token_ids + token).to(tl.int64)
    if earlier is not None:
        row = tl.where(row < 0, tl.load(earlier - 1 - row, mask=row < 0, other=0), row)
    if FORM == FLOAT:
        inside = (columns < WIDTH) & (row >= 0) & (row < vocabulary)
        x = tl.load(embedding[0] + row * WIDTH + columns, mask=inside, other=0).to(tl.float32)
    else:
        row += tl.zeros((1, 1), tl.int64)
        x = unpack(embedding, 0, row, (row >= 0) & (row < vocabulary), 0, FORM, GROUP, BLOCK)
        x = tl.where(columns < WIDTH, tl.reshape(x, (BLOCK,)), 0)
    x *= scale
    tl.store(residual + token * WIDTH + columns, x, mask=columns < WIDTH)
    tl.store(out + token * WIDTH + columns, _normed(x, norm, columns, WIDTH), mask=columns < WIDTH)


@_jit
def add_norm(
    residual: tl.tensor, branch: tl.tensor, gate: tl.tensor, experts: tl.tensor,
    branch_norm: tl.tuple, scale: tl.tensor, norm: tl.tuple,
    indices: tl.tensor, out: tl.tensor, rows: tl.tensor,
    partial: tl.tensor, splits: tl.tensor, ids: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """residual += scale * branch_norm(sigmoid(gate) * branch + experts); out = norm(residual).

    With `indices` only those tokens go on, and the residual is not needed again.
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    out += token * WIDTH + columns
    if indices is not None:
        token = tl.minimum(tl.maximum(tl.load(indices + token), 0), rows - 1).to(tl.int64)
    places, inside = token * WIDTH + columns, columns < WIDTH
    y = tl.load(branch + places, mask=inside, other=0).to(tl.float32)
    if partial is not None:
        pool, size = locate(factors, pool_size)
        rank, _a, b, gain, bias, lora_scale = load_entry(
            table, tl.load(ids + token), slots, site, sites, size, 0, WIDTH, 1
        )
        own = partial + token * splits * MAX_RANK
        y += lora_scale * token_delta(own, splits, pool + b, rank, columns, WIDTH, BLOCK_R)
        y = apply_gain_and_bias(y, pool, gain, bias, columns, WIDTH)
    if gate is not None:
        y *= tl.sigmoid(tl.load(gate + token).to(tl.float32))
    if experts is not None:
        y += tl.load(experts + places, mask=inside, other=0).to(tl.float32)
    if branch_norm is not None:
        y = _normed(y, branch_norm, columns, WIDTH)
    x = tl.load(residual + places, mask=inside, other=0) + scale * y
    if indices is None:
        tl.store(residual + places, x, mask=inside)
    tl.store(out, _normed(x, norm, columns, WIDTH), mask=inside)


@triton.jit
def _head_normed(
    low: tl.tensor, high: tl.tensor, norm: tl.tuple, feature: tl.tensor, HALF: tl.constexpr
) -> tl.tuple:
    weight, offset, epsilon = norm
    size = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / (2 * HALF) + epsilon)[:, None]
    weights = weight + tl.broadcast_to(feature, low.shape)  # in that layout, loads are wide
    low *= size * (tl.load(weights, mask=feature < HALF, other=0).to(tl.float32) + offset)
    high *= size * (tl.load(weights + HALF, mask=feature < HALF, other=0).to(tl.float32) + offset)
    return low, high


@_jit
def rotate_and_store(
    qkv: tl.tuple, q_norm: tl.tuple, k_norm: tl.tuple, cos_sin: tl.tensor,
    cache: tl.tensor, block_stride: tl.tensor, places: tl.tensor, slot_mapping: tl.tensor,
    rows: tl.tensor, partial: tl.tensor, splits: tl.tensor, order: tl.tensor, starts: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head, in halves. Queries stay in place; the rest goes to the cache."""
    slot, tokens, live, is_spare = tile_of_all(order, starts, rows, slots, BLOCK_M)
    if is_spare:
        return
    head = tl.program_id(1)
    projection = (head >= HEADS).to(tl.int32) + (head >= HEADS + KEY_HEADS).to(tl.int32)
    head -= tl.where(projection == 0, 0, HEADS + (projection - 1) * KEY_HEADS)
    width = tl.where(projection == 0, HEADS, KEY_HEADS) * (2 * HALF)
    feature = tl.arange(0, BLOCK_N)[None, :]
    columns, inside = head * (2 * HALF) + feature, live & (feature < HALF)
    own = pick(qkv, projection) + tokens * width + columns
    low = tl.load(own, mask=inside, other=0).to(tl.float32)
    high = tl.load(own + HALF, mask=inside, other=0).to(tl.float32)
    if partial is not None:
        pool, size = locate(factors, pool_size)
        entry = load_entry(table, slot, slots, site + projection, sites, size, 0, width, 1)
        mine = partial + (tokens * 3 + projection) * splits * MAX_RANK
        low = adapted_tile(low, mine, splits, live, pool, entry, columns, width, 16)
        high = adapted_tile(high, mine, splits, live, pool, entry, columns + HALF, width, 16)
        low, high = tl.where(inside, low, 0), tl.where(inside, high, 0)
    if q_norm is not None:  # noqa: SIM102, since the first is settled when it compiles
        if projection == 0:
            low, high = _head_normed(low, high, q_norm, feature, HALF)
    if k_norm is not None:  # noqa: SIM102
        if projection == 1:
            low, high = _head_normed(low, high, k_norm, feature, HALF)
    if cos_sin is not None:  # noqa: SIM102
        if projection < 2:
            turns = cos_sin + tokens * (2 * HALF) + feature
            cos, sin = tl.load(turns, mask=inside, other=0), tl.load(turns + HALF, inside, other=0)
            low, high = low * cos - high * sin, high * cos + low * sin
    if projection == 0:
        tl.store(own, low, mask=inside)
        tl.store(own + HALF, high, mask=inside)
    else:
        place = tl.load(slot_mapping + tokens, mask=live, other=-1).to(tl.int64)
        within = ((head * 2 + projection - 1) * BLOCK_SIZE + place % BLOCK_SIZE) * (2 * HALF)
        stored = cache + place // BLOCK_SIZE * block_stride + within + feature
        has_place = inside & (place >= 0) & (place < places)
        tl.store(stored, low, mask=has_place)
        tl.store(stored + HALF, high, mask=has_place)


@_jit
def gated_activation(
    gate: tl.tensor, up: tl.tensor, stride: tl.tensor, width: tl.tensor,
    rows: tl.tensor, partial: tl.tensor, splits: tl.tensor, order: tl.tensor, starts: tl.tensor,
    factors: tl.tensor, pool_size: tl.tensor, table: tl.tensor,
    slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    IS_GELU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """The result takes the gate's place."""
    slot, tokens, live, is_spare = tile_of_all(order, starts, rows, slots, BLOCK_M)
    if is_spare:
        return
    RANKS: tl.constexpr = 8 if BLOCK_M == 1 else 16
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offsets, inside = tokens * stride + columns, live & (columns < width)
    x = tl.load(gate + offsets, mask=inside, other=0).to(tl.float32)
    y = tl.load(up + offsets, mask=inside, other=0).to(tl.float32)
    if partial is not None:
        pool, size = locate(factors, pool_size)
        mine = partial + tokens * 2 * splits * MAX_RANK
        first = load_entry(table, slot, slots, site, sites, size, 0, width, 1)
        second = load_entry(table, slot, slots, site + 1, sites, size, 0, width, 1)
        x = adapted_tile(x, mine, splits, live, pool, first, columns, width, RANKS)
        y = adapted_tile(
            y, mine + splits * MAX_RANK, splits, live, pool, second, columns, width, RANKS
        )
    # (1 + tanh(z)) / 2 is sigmoid(2 z).
    z = 1.5957691216057308 * (x + 0.044715 * x * x * x) if IS_GELU else x
    tl.store(gate + offsets, x * tl.sigmoid(z) * y, mask=inside)
