"""The Triton kernels between a step's products: norms, the rotary embedding, and the activation.

Each also finishes the LoRA of the product before it, if it gets that product's `PendingDelta`.
That saves a launch, and a pass over the product's output. In the formulas,

    adapt(y) = gain * (y + scale * B @ sum(shrunk[token])) + bias

with the token's adapter, or y itself if `lora` is None.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ctx2lora_kernels.core.triton_common import pick
from ctx2lora_kernels.lora.triton_decode import token_delta
from ctx2lora_kernels.lora.triton_pool import (
    MAX_RANK,
    LoraPointers,
    apply_gain_and_bias,
    find_shrunk,
    load_entry,
)
from ctx2lora_kernels.lora.triton_prefill import adapt_tile, token_tile
from ctx2lora_kernels.quant.triton_dequant import FLOAT, WeightArgs, load_weight_tile

_COUNTS = ["num_tokens", "site", "num_slots", "num_splits"]


class NormArgs(NamedTuple):
    """norm(x) = x / sqrt(mean(x * x) + epsilon) * (weight + offset)"""

    weight_ptr: tl.tensor
    offset: float
    epsilon: float


@triton.jit
def _norm_weight(norm: NormArgs, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(norm.weight_ptr + columns, mask=mask, other=0).to(tl.float32) + norm.offset


@triton.jit
def _norm_row(x: tl.tensor, norm: NormArgs, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    weight = _norm_weight(norm, columns, columns < WIDTH)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + norm.epsilon) * weight


# A step's index tensors are views of one buffer at any offset, so their alignment varies.
@triton.jit(do_not_specialize=["vocab_size"], do_not_specialize_on_alignment=["token_ids_ptr"])
def embed_norm_kernel(
    token_ids_ptr: tl.tensor, prev_sampled_ids_ptr: tl.tensor, embedding: WeightArgs,
    vocab_size: tl.tensor, scale: tl.tensor, embedded_ptr: tl.tensor,
    norm: NormArgs, normed_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """embedded[token] = scale * embedding[token_ids[token]]; normed = norm(embedded)

    token_ids:        [num_tokens]. The id -1 - n stands for `prev_sampled_ids[n]`, a token of the
                      previous step that the host has not read yet
    embedding:        [vocab_size, WIDTH], contiguous if it holds floats
    embedded, normed: [num_tokens, WIDTH]. `norm` and `normed` may be None

    Grid: (token,).
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, mask = tl.load(token_ids_ptr + token).to(tl.int64), columns < WIDTH
    if prev_sampled_ids_ptr is not None:
        row = tl.where(row < 0, tl.load(prev_sampled_ids_ptr - 1 - row, mask=row < 0, other=0), row)
    if embedding.FORM == FLOAT:
        x_ptrs = embedding.values_ptr + row * WIDTH + columns
        x = tl.load(x_ptrs, mask=mask & (row >= 0) & (row < vocab_size), other=0).to(tl.float32)
    else:
        row += tl.zeros((1, 1), tl.int64)
        x = load_weight_tile(embedding, 0, row, (row >= 0) & (row < vocab_size), 0, WIDTH, BLOCK)
        x = tl.where(mask, tl.reshape(x, (BLOCK,)), 0)
    x *= scale
    offsets = token * WIDTH + columns
    tl.store(embedded_ptr + offsets, x, mask=mask)
    if norm is not None:
        tl.store(normed_ptr + offsets, _norm_row(x, norm, columns, WIDTH), mask=mask)


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=["indices_ptr"])
def add_norm_kernel(
    residual_ptr: tl.tensor, branch_ptr: tl.tensor, gate_ptr: tl.tensor, addend_ptr: tl.tensor,
    branch_norm: NormArgs, scale: tl.tensor, sum_ptr: tl.tensor,
    norm: NormArgs, normed_ptr: tl.tensor, indices_ptr: tl.tensor, num_tokens: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, num_splits: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """sum = (residual + scale * branch_norm(sigmoid(gate) * adapt(branch) + addend))[indices]
    normed = norm(sum)

    residual, branch, addend: [num_tokens, WIDTH]
    gate:                     [num_tokens]
    indices:                  the tokens that go on
    sum, normed:              [len(indices), WIDTH]

    `gate`, `addend`, `branch_norm` and `indices` may each be None.

    Grid: (row of sum,).
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    out_offsets = token * WIDTH + columns
    if indices_ptr is not None:
        token = tl.minimum(tl.maximum(tl.load(indices_ptr + token), 0), num_tokens - 1).to(tl.int64)
    offsets, mask = token * WIDTH + columns, columns < WIDTH
    y = tl.load(branch_ptr + offsets, mask=mask, other=0).to(tl.float32)
    if lora is not None:
        entry = load_entry(lora, tl.load(lora.slots_ptr + token), num_slots, site, 0, WIDTH)
        shrunk_ptr = find_shrunk(lora, token, 0, 1, num_splits)
        y += token_delta(shrunk_ptr, num_splits, entry, columns, WIDTH, BLOCK_R)
        y = apply_gain_and_bias(y, entry, columns, WIDTH)
    if gate_ptr is not None:
        y *= tl.sigmoid(tl.load(gate_ptr + token).to(tl.float32))
    if addend_ptr is not None:
        y += tl.load(addend_ptr + offsets, mask=mask, other=0).to(tl.float32)
    if branch_norm is not None:
        y = _norm_row(y, branch_norm, columns, WIDTH)
    x = tl.load(residual_ptr + offsets, mask=mask, other=0).to(tl.float32) + scale * y
    tl.store(sum_ptr + out_offsets, x, mask=mask)
    tl.store(normed_ptr + out_offsets, _norm_row(x, norm, columns, WIDTH), mask=mask)


@triton.jit
def _norm_head(
    low: tl.tensor, high: tl.tensor, rest: tl.tensor, norm: NormArgs,
    PAIRS: tl.constexpr, REST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Normalises each row of a head that is held in three parts."""
    squares = tl.sum(low * low + high * high, axis=1)
    if REST > 0:
        squares += tl.sum(rest * rest, axis=1)
    factor = tl.rsqrt(squares / (2 * PAIRS + REST) + norm.epsilon)[:, None]
    # In the layout of the whole tile, the weights' loads are wide.
    lanes = tl.broadcast_to(tl.arange(0, low.shape[1])[None, :], low.shape)
    low *= factor * _norm_weight(norm, lanes, lanes < PAIRS)
    high *= factor * _norm_weight(norm, PAIRS + lanes, lanes < PAIRS)
    if REST > 0:
        rest *= factor * _norm_weight(norm, 2 * PAIRS + lanes, lanes < REST)
    return low, high, rest


@triton.jit
def _store_head(
    ptrs: tl.tensor, low: tl.tensor, high: tl.tensor, rest: tl.tensor,
    mask: tl.tensor, rest_mask: tl.tensor, PAIRS: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(ptrs, low, mask=mask)
    tl.store(ptrs + PAIRS, high, mask=mask)
    if REST > 0:
        tl.store(ptrs + 2 * PAIRS, rest, mask=rest_mask)


@triton.jit(
    do_not_specialize=[*_COUNTS, "cache_size"], do_not_specialize_on_alignment=["cache_indices_ptr"]
)
def rope_and_store_kernel(
    qkv_ptrs: tl.tuple, qkv_row_strides: tl.tuple, q_norm: NormArgs, k_norm: NormArgs,
    cos_sin_ptr: tl.tensor, out_ptr: tl.tensor,
    cache_ptr: tl.tensor, cache_block_stride: tl.tensor, cache_size: tl.tensor,
    cache_indices_ptr: tl.tensor, num_tokens: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, num_splits: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """out = rope(q_norm(adapt(q)))
    cache[cache_indices[token]] = rope(k_norm(adapt(k))), adapt(v)

    q, out:        [num_tokens, HEADS, head_dim]; k and v have KEY_HEADS, and the next two sites
    cos_sin:       [num_tokens, 2 * PAIRS], the cosines and then the sines
    cache:         [cache_size / BLOCK_SIZE, KEY_HEADS, keys and values, BLOCK_SIZE, head_dim]
    cache_indices: [num_tokens]. A token whose index is out of range stores nothing

    A head is held in three parts: its first PAIRS features, the PAIRS that turn with them, and the
    REST that do not turn. The norms and `cos_sin` may each be None.

    Grid: (tile of tokens, head), over the heads of q, then of k, then of v.
    """
    slot, tokens, token_mask, is_spare = token_tile(lora, num_slots, num_tokens, BLOCK_M)
    if is_spare:
        return
    head = tl.program_id(1)
    projection = (head >= HEADS).to(tl.int32) + (head >= HEADS + KEY_HEADS).to(tl.int32)
    head -= tl.where(projection == 0, 0, HEADS + (projection - 1) * KEY_HEADS)
    HEAD_DIM: tl.constexpr = 2 * PAIRS + REST
    width = tl.where(projection == 0, HEADS, KEY_HEADS) * HEAD_DIM
    lanes = tl.arange(0, BLOCK_N)[None, :]
    columns = head * HEAD_DIM + lanes
    mask, rest_mask = token_mask & (lanes < PAIRS), token_mask & (lanes < REST)

    head_ptrs = pick(qkv_ptrs, projection) + tokens * pick(qkv_row_strides, projection) + columns
    low = tl.load(head_ptrs, mask=mask, other=0).to(tl.float32)
    high = tl.load(head_ptrs + PAIRS, mask=mask, other=0).to(tl.float32)
    rest = tl.zeros_like(low)
    if REST > 0:
        rest = tl.load(head_ptrs + 2 * PAIRS, mask=rest_mask, other=0).to(tl.float32)
    if lora is not None:
        entry = load_entry(lora, slot, num_slots, site + projection, 0, width)
        sum_ptrs = find_shrunk(lora, tokens, projection, 3, num_splits)
        low = adapt_tile(low, sum_ptrs, num_splits, token_mask, entry, columns, width, 16)
        high = adapt_tile(high, sum_ptrs, num_splits, token_mask, entry, columns + PAIRS, width, 16)
        low, high = tl.where(mask, low, 0), tl.where(mask, high, 0)
        if REST > 0:
            columns += 2 * PAIRS
            rest = adapt_tile(rest, sum_ptrs, num_splits, token_mask, entry, columns, width, 16)
            rest = tl.where(rest_mask, rest, 0)
    if q_norm is not None:  # noqa: SIM102, since only the outer condition is known when compiling
        if projection == 0:
            low, high, rest = _norm_head(low, high, rest, q_norm, PAIRS, REST)
    if k_norm is not None:  # noqa: SIM102
        if projection == 1:
            low, high, rest = _norm_head(low, high, rest, k_norm, PAIRS, REST)
    if cos_sin_ptr is not None:  # noqa: SIM102
        if projection < 2:
            cos_ptrs = cos_sin_ptr + tokens * (2 * PAIRS) + lanes
            cos = tl.load(cos_ptrs, mask=mask, other=0)
            sin = tl.load(cos_ptrs + PAIRS, mask=mask, other=0)
            low, high = low * cos - high * sin, high * cos + low * sin
    if projection == 0:
        out_ptrs = out_ptr + (tokens * HEADS + head) * HEAD_DIM + lanes
        _store_head(out_ptrs, low, high, rest, mask, rest_mask, PAIRS, REST)
    else:
        index = tl.load(cache_indices_ptr + tokens, mask=token_mask, other=-1).to(tl.int64)
        in_block = ((head * 2 + projection - 1) * BLOCK_SIZE + index % BLOCK_SIZE) * HEAD_DIM
        cache_ptrs = cache_ptr + index // BLOCK_SIZE * cache_block_stride + in_block + lanes
        in_cache = (index >= 0) & (index < cache_size)
        _store_head(cache_ptrs, low, high, rest, mask & in_cache, rest_mask & in_cache, PAIRS, REST)


@triton.jit(do_not_specialize=_COUNTS)
def gated_activation_kernel(
    gate_ptr: tl.tensor, gate_row_stride: tl.tensor, up_ptr: tl.tensor, up_row_stride: tl.tensor,
    out_ptr: tl.tensor, width: tl.tensor, num_tokens: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, num_splits: tl.tensor,
    IS_GELU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """out = activation(adapt(gate)) * adapt(up), with SiLU or the tanh form of GELU

    gate, up, out: [num_tokens, width]. `up` has the site after the gate's

    Grid: (tile of tokens, block of columns).
    """
    slot, tokens, token_mask, is_spare = token_tile(lora, num_slots, num_tokens, BLOCK_M)
    if is_spare:
        return
    RANKS: tl.constexpr = 8 if BLOCK_M == 1 else 16
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = token_mask & (columns < width)
    gate = tl.load(gate_ptr + tokens * gate_row_stride + columns, mask=mask, other=0).to(tl.float32)
    up = tl.load(up_ptr + tokens * up_row_stride + columns, mask=mask, other=0).to(tl.float32)
    if lora is not None:
        gate_entry = load_entry(lora, slot, num_slots, site, 0, width)
        up_entry = load_entry(lora, slot, num_slots, site + 1, 0, width)
        sum_ptrs = find_shrunk(lora, tokens, 0, 2, num_splits)
        gate = adapt_tile(gate, sum_ptrs, num_splits, token_mask, gate_entry, columns, width, RANKS)
        sum_ptrs += num_splits * MAX_RANK
        up = adapt_tile(up, sum_ptrs, num_splits, token_mask, up_entry, columns, width, RANKS)
    # GELU's (1 + tanh(z)) / 2 is sigmoid(2 z).
    z = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if IS_GELU else gate
    tl.store(out_ptr + tokens * width + columns, gate * tl.sigmoid(z) * up, mask=mask)
