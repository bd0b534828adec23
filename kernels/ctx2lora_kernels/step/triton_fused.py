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
    vocab_size: tl.tensor, scale: tl.tensor, norm: NormArgs,
    residual_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """residual[token] = scale * embedding[token_ids[token]]; out[token] = norm(residual[token])

    token_ids:     [num_tokens]. The id -1 - n stands for `prev_sampled_ids[n]`, a token of the
                   previous step that the host has not read yet
    embedding:     [vocab_size, WIDTH], contiguous if it holds floats
    residual, out: [num_tokens, WIDTH]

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
    tl.store(residual_ptr + token * WIDTH + columns, x, mask=mask)
    tl.store(out_ptr + token * WIDTH + columns, _norm_row(x, norm, columns, WIDTH), mask=mask)


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=["indices_ptr"])
def add_norm_kernel(
    residual_ptr: tl.tensor, branch_ptr: tl.tensor, gate_ptr: tl.tensor, experts_ptr: tl.tensor,
    branch_norm: NormArgs, scale: tl.tensor, norm: NormArgs,
    indices_ptr: tl.tensor, out_ptr: tl.tensor, num_tokens: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, num_splits: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """residual += scale * branch_norm(sigmoid(gate) * adapt(branch) + experts)
    out = norm(residual)[indices]

    residual, branch, experts: [num_tokens, WIDTH]
    gate:                      [num_tokens]
    indices:                   the tokens that go on. With them the residual is not written back
    out:                       [len(indices), WIDTH]

    `gate`, `experts`, `branch_norm` and `indices` may each be None.

    Grid: (row of out,).
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    out_ptr += token * WIDTH + columns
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
    if experts_ptr is not None:
        y += tl.load(experts_ptr + offsets, mask=mask, other=0).to(tl.float32)
    if branch_norm is not None:
        y = _norm_row(y, branch_norm, columns, WIDTH)
    x = tl.load(residual_ptr + offsets, mask=mask, other=0) + scale * y
    if indices_ptr is None:
        tl.store(residual_ptr + offsets, x, mask=mask)
    tl.store(out_ptr, _norm_row(x, norm, columns, WIDTH), mask=mask)


@triton.jit
def _norm_head(
    low: tl.tensor, high: tl.tensor, norm: NormArgs, features: tl.tensor, HALF: tl.constexpr
) -> tl.tuple:
    """Normalises each row of a head that is held as two halves."""
    factor = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / (2 * HALF) + norm.epsilon)[:, None]
    columns = tl.broadcast_to(features, low.shape)  # in that layout, loads are wide
    low *= factor * _norm_weight(norm, columns, features < HALF)
    high *= factor * _norm_weight(norm, columns + HALF, features < HALF)
    return low, high


@triton.jit(
    do_not_specialize=[*_COUNTS, "cache_size"], do_not_specialize_on_alignment=["cache_indices_ptr"]
)
def rope_and_store_kernel(
    qkv_ptrs: tl.tuple, q_norm: NormArgs, k_norm: NormArgs, cos_sin_ptr: tl.tensor,
    cache_ptr: tl.tensor, cache_block_stride: tl.tensor, cache_size: tl.tensor,
    cache_indices_ptr: tl.tensor, num_tokens: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, num_splits: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """q = rope(q_norm(adapt(q))), in place
    cache[cache_indices[token]] = rope(k_norm(adapt(k))), adapt(v)

    q:             [num_tokens, HEADS, 2 * HALF]; k and v have KEY_HEADS, and the next two sites
    cos_sin:       [num_tokens, 2 * HALF], the cosines and then the sines
    cache:         [cache_size / BLOCK_SIZE, KEY_HEADS, keys and values, BLOCK_SIZE, 2 * HALF]
    cache_indices: [num_tokens]. A token whose index is out of range stores nothing

    The norms and `cos_sin` may each be None.

    Grid: (tile of tokens, head), over the heads of q, then of k, then of v.
    """
    slot, tokens, token_mask, is_spare = token_tile(lora, num_slots, num_tokens, BLOCK_M)
    if is_spare:
        return
    head = tl.program_id(1)
    projection = (head >= HEADS).to(tl.int32) + (head >= HEADS + KEY_HEADS).to(tl.int32)
    head -= tl.where(projection == 0, 0, HEADS + (projection - 1) * KEY_HEADS)
    width = tl.where(projection == 0, HEADS, KEY_HEADS) * (2 * HALF)
    features = tl.arange(0, BLOCK_N)[None, :]
    columns, mask = head * (2 * HALF) + features, token_mask & (features < HALF)
    head_ptrs = pick(qkv_ptrs, projection) + tokens * width + columns
    low = tl.load(head_ptrs, mask=mask, other=0).to(tl.float32)
    high = tl.load(head_ptrs + HALF, mask=mask, other=0).to(tl.float32)
    if lora is not None:
        entry = load_entry(lora, slot, num_slots, site + projection, 0, width)
        sum_ptrs = find_shrunk(lora, tokens, projection, 3, num_splits)
        low = adapt_tile(low, sum_ptrs, num_splits, token_mask, entry, columns, width, 16)
        high = adapt_tile(high, sum_ptrs, num_splits, token_mask, entry, columns + HALF, width, 16)
        low, high = tl.where(mask, low, 0), tl.where(mask, high, 0)
    if q_norm is not None:  # noqa: SIM102, since only the outer condition is known when compiling
        if projection == 0:
            low, high = _norm_head(low, high, q_norm, features, HALF)
    if k_norm is not None:  # noqa: SIM102
        if projection == 1:
            low, high = _norm_head(low, high, k_norm, features, HALF)
    if cos_sin_ptr is not None:  # noqa: SIM102
        if projection < 2:
            cos_ptrs = cos_sin_ptr + tokens * (2 * HALF) + features
            cos = tl.load(cos_ptrs, mask=mask, other=0)
            sin = tl.load(cos_ptrs + HALF, mask=mask, other=0)
            low, high = low * cos - high * sin, high * cos + low * sin
    if projection == 0:
        tl.store(head_ptrs, low, mask=mask)
        tl.store(head_ptrs + HALF, high, mask=mask)
    else:
        index = tl.load(cache_indices_ptr + tokens, mask=token_mask, other=-1).to(tl.int64)
        in_block = ((head * 2 + projection - 1) * BLOCK_SIZE + index % BLOCK_SIZE) * (2 * HALF)
        cache_ptrs = cache_ptr + index // BLOCK_SIZE * cache_block_stride + in_block + features
        cache_mask = mask & (index >= 0) & (index < cache_size)
        tl.store(cache_ptrs, low, mask=cache_mask)
        tl.store(cache_ptrs + HALF, high, mask=cache_mask)


@triton.jit(do_not_specialize=_COUNTS)
def gated_activation_kernel(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, row_stride: tl.tensor,
    width: tl.tensor, num_tokens: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, num_splits: tl.tensor,
    IS_GELU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """gate = activation(adapt(gate)) * adapt(up), in place, with SiLU or the tanh form of GELU

    gate, up: [num_tokens, width], with the same row stride. `up` has the site after the gate's

    Grid: (tile of tokens, block of columns).
    """
    slot, tokens, token_mask, is_spare = token_tile(lora, num_slots, num_tokens, BLOCK_M)
    if is_spare:
        return
    RANKS: tl.constexpr = 8 if BLOCK_M == 1 else 16
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offsets, mask = tokens * row_stride + columns, token_mask & (columns < width)
    gate = tl.load(gate_ptr + offsets, mask=mask, other=0).to(tl.float32)
    up = tl.load(up_ptr + offsets, mask=mask, other=0).to(tl.float32)
    if lora is not None:
        gate_entry = load_entry(lora, slot, num_slots, site, 0, width)
        up_entry = load_entry(lora, slot, num_slots, site + 1, 0, width)
        sum_ptrs = find_shrunk(lora, tokens, 0, 2, num_splits)
        gate = adapt_tile(gate, sum_ptrs, num_splits, token_mask, gate_entry, columns, width, RANKS)
        sum_ptrs += num_splits * MAX_RANK
        up = adapt_tile(up, sum_ptrs, num_splits, token_mask, up_entry, columns, width, RANKS)
    # GELU's (1 + tanh(z)) / 2 is sigmoid(2 z).
    z = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if IS_GELU else gate
    tl.store(gate_ptr + offsets, gate * tl.sigmoid(z) * up, mask=mask)
