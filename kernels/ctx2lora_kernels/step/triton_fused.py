"""The Triton kernels between a step's products: norms, the rotary embedding, and the activation.

They read a product's output as planes, so its splits and its adapters need no launch to be joined.
A program takes one token, and so has one adapter.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ctx2lora_kernels.core.triton_chain import await_input
from ctx2lora_kernels.lora.triton_planes import PlanePointers, load_planes
from ctx2lora_kernels.quant.triton_dequant import FLOAT, WeightArgs, load_weight_tile


class NormArgs(NamedTuple):
    """norm(x) = x / sqrt(mean(x * x) + epsilon) * (weight + offset)"""

    weight_ptr: tl.tensor | None  # None for ones
    offset: float
    epsilon: float


@triton.jit
def _norm_weight(norm: NormArgs, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    weight = tl.full(columns.shape, 1, tl.float32)
    if norm.weight_ptr is not None:
        weight = tl.load(norm.weight_ptr + columns, mask=mask, other=0).to(tl.float32)
    return weight + norm.offset


@triton.jit
def _norm_row(x: tl.tensor, norm: NormArgs, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    weight = _norm_weight(norm, columns, columns < WIDTH)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + norm.epsilon) * weight


# A step's index tensors are views of one buffer at any offset, so their alignment varies.
@triton.jit(do_not_specialize=["vocab_size"], do_not_specialize_on_alignment=["token_ids_ptr"])
def embed_norm_kernel(
    token_ids_ptr: tl.tensor, prev_sampled_ids_ptr: tl.tensor, embedding: WeightArgs,
    vocab_size: tl.tensor, placeholders: tl.tuple, placeholders_row: tl.constexpr,
    scale: tl.tensor, embedded_ptr: tl.tensor,
    norm: NormArgs, normed_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """embedded[token] = scale * embedding[token_ids[token]]; normed = norm(embedded)

    token_ids:        [num_tokens]. The id -1 - n stands for `prev_sampled_ids[n]`, a token of the
                      previous step that the host has not read yet
    embedding:        [vocab_size, WIDTH], contiguous if it holds floats
    placeholders:     the ids that get the row `placeholders_row`, or None
    embedded, normed: [num_tokens, WIDTH]. `norm` and `normed` may be None

    Grid: (token,).
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, mask = tl.load(token_ids_ptr + token).to(tl.int64), columns < WIDTH
    if prev_sampled_ids_ptr is not None:
        row = tl.where(row < 0, tl.load(prev_sampled_ids_ptr - 1 - row, mask=row < 0, other=0), row)
    if placeholders is not None:
        for index in tl.static_range(len(placeholders)):
            row = tl.where(row == placeholders[index], placeholders_row, row)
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


@triton.jit(
    do_not_specialize=["num_tokens", "num_slots"], do_not_specialize_on_alignment=["indices_ptr"]
)
def add_norm_kernel(
    residual_ptr: tl.tensor, branch: PlanePointers, gate_ptr: tl.tensor, addend_ptr: tl.tensor,
    branch_norm: NormArgs, scale: tl.tensor, sum_ptr: tl.tensor,
    norm: NormArgs, normed_ptr: tl.tensor, indices_ptr: tl.tensor, num_tokens: tl.tensor,
    num_slots: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """sum = (residual + scale * branch_norm(sigmoid(gate) * branch + addend))[indices]
    normed = norm(sum)

    residual, branch, addend: [num_tokens, WIDTH]
    gate:                     [num_tokens]
    indices:                  the tokens that go on
    sum, normed:              [len(indices), WIDTH]

    `gate`, `addend`, `indices` and the norms may each be None.

    Grid: (row of sum,).
    """
    await_input(CHAINED)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    out_offsets = token * WIDTH + columns
    if indices_ptr is not None:
        token = tl.minimum(tl.maximum(tl.load(indices_ptr + token), 0), num_tokens - 1).to(tl.int64)
    offsets, mask = token * WIDTH + columns, columns < WIDTH
    y = load_planes(branch, token, columns, mask, num_slots)
    if gate_ptr is not None:
        y *= tl.sigmoid(tl.load(gate_ptr + token).to(tl.float32))
    if addend_ptr is not None:
        y += tl.load(addend_ptr + offsets, mask=mask, other=0).to(tl.float32)
    if branch_norm is not None:
        y = _norm_row(y, branch_norm, columns, WIDTH)
    x = tl.load(residual_ptr + offsets, mask=mask, other=0).to(tl.float32) + scale * y
    tl.store(sum_ptr + out_offsets, x, mask=mask)
    if norm is not None:
        tl.store(normed_ptr + out_offsets, _norm_row(x, norm, columns, WIDTH), mask=mask)


class HeadArgs(NamedTuple):
    """An operand that is read head by head, such as the keys of `rope_and_store_kernel`."""

    planes: PlanePointers  # [num_tokens, HEADS, head_dim]
    norm: NormArgs | None
    cos_sin_ptr: tl.tensor | None  # [num_tokens, 2 * PAIRS], the cosines and then the sines
    HEADS: tl.constexpr
    HEAD_STRIDE: tl.constexpr


@triton.jit
def _turn_neighbours(x: tl.tensor, cos_ptr: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """Turns each even feature with the next, in PAIRS features of each head."""
    lanes = tl.arange(0, x.shape[1] // 2)[None, :]
    cos = tl.load(cos_ptr + lanes, mask=lanes < PAIRS // 2, other=0)
    sin = tl.load(cos_ptr + PAIRS + lanes, mask=lanes < PAIRS // 2, other=0)
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@triton.jit
def _rotate_heads(
    source: HeadArgs, token: tl.tensor, heads: tl.tensor, num_slots: tl.tensor,
    out_ptrs: tl.tensor, is_stored: tl.tensor,
    PAIRS: tl.constexpr, REST: tl.constexpr, IN_PAIRS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """out = rope(norm(source[token, heads])), where `heads` and `out_ptrs` are [heads, 1]

    A head is held in three parts: its first PAIRS features, the PAIRS that turn with them, and the
    REST that do not turn. With IN_PAIRS, neighbours turn within each of the first two parts.
    """
    HEAD_DIM: tl.constexpr = 2 * PAIRS + REST
    # In the layout of the whole tile, the loads of the norm's weights and of the angles are wide.
    lanes = tl.broadcast_to(tl.arange(0, BLOCK_N)[None, :], (heads.shape[0], BLOCK_N))
    columns, head_mask = heads * source.HEAD_STRIDE + lanes, heads < source.HEADS
    mask, rest_mask = head_mask & (lanes < PAIRS), head_mask & (lanes < REST)
    low = load_planes(source.planes, token, columns, mask, num_slots)
    high = load_planes(source.planes, token, columns + PAIRS, mask, num_slots)
    if REST > 0:
        rest = load_planes(source.planes, token, columns + 2 * PAIRS, rest_mask, num_slots)

    if source.norm is not None:
        squares = tl.sum(low * low + high * high, axis=1)
        if REST > 0:
            squares += tl.sum(rest * rest, axis=1)
        factor = tl.rsqrt(squares / HEAD_DIM + source.norm.epsilon)[:, None]
        low *= factor * _norm_weight(source.norm, lanes, lanes < PAIRS)
        high *= factor * _norm_weight(source.norm, PAIRS + lanes, lanes < PAIRS)
        if REST > 0:
            rest *= factor * _norm_weight(source.norm, 2 * PAIRS + lanes, lanes < REST)
    if source.cos_sin_ptr is not None:
        cos_ptr = source.cos_sin_ptr + token * (2 * PAIRS)
        if IN_PAIRS:
            low = _turn_neighbours(low, cos_ptr, PAIRS)
            high = _turn_neighbours(high, cos_ptr + PAIRS // 2, PAIRS)
        else:
            cos = tl.load(cos_ptr + lanes, mask=mask, other=0)
            sin = tl.load(cos_ptr + PAIRS + lanes, mask=mask, other=0)
            low, high = low * cos - high * sin, high * cos + low * sin

    tl.store(out_ptrs + lanes, low, mask=mask & is_stored)
    tl.store(out_ptrs + PAIRS + lanes, high, mask=mask & is_stored)
    if REST > 0:
        tl.store(out_ptrs + 2 * PAIRS + lanes, rest, mask=rest_mask & is_stored)


@triton.jit(
    do_not_specialize=["cache_size", "num_slots"],
    do_not_specialize_on_alignment=["cache_indices_ptr"],
)
def rope_and_store_kernel(
    q: HeadArgs, k: HeadArgs, v: HeadArgs, num_slots: tl.tensor, out_ptr: tl.tensor,
    cache_ptr: tl.tensor, cache_block_stride: tl.tensor, cache_size: tl.tensor,
    cache_indices_ptr: tl.tensor, PAIRS: tl.constexpr, REST: tl.constexpr, IN_PAIRS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out = rope(norm(q)); cache[cache_indices[token]] = rope(norm(k)), v

    out:           [num_tokens, q.HEADS, head_dim], or None if q has no heads
    cache:         [cache_size / BLOCK_SIZE, k.HEADS, keys and values, BLOCK_SIZE, head_dim]
    cache_indices: [num_tokens]. A token whose index is out of range stores nothing

    Grid: (token, block of heads), over the heads of q, then of k, then of v.
    """
    await_input(CHAINED)
    HEAD_DIM: tl.constexpr = 2 * PAIRS + REST
    Q_BLOCKS: tl.constexpr = (q.HEADS + BLOCK_H - 1) // BLOCK_H
    KEY_BLOCKS: tl.constexpr = (k.HEADS + BLOCK_H - 1) // BLOCK_H
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if block < Q_BLOCKS:
        if out_ptr is not None:
            heads = block * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
            out_ptrs = out_ptr + (token * q.HEADS + heads) * HEAD_DIM
            _rotate_heads(
                q, token, heads, num_slots, out_ptrs, True, PAIRS, REST, IN_PAIRS, BLOCK_N
            )
    else:
        heads = (block - Q_BLOCKS) % KEY_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        index = tl.load(cache_indices_ptr + token).to(tl.int64)
        in_cache = (index >= 0) & (index < cache_size)
        in_block = (heads * 2 * BLOCK_SIZE + index % BLOCK_SIZE) * HEAD_DIM
        key_ptrs = cache_ptr + index // BLOCK_SIZE * cache_block_stride + in_block
        if block < Q_BLOCKS + KEY_BLOCKS:
            _rotate_heads(
                k, token, heads, num_slots, key_ptrs, in_cache, PAIRS, REST, IN_PAIRS, BLOCK_N
            )
        else:
            value_ptrs = key_ptrs + BLOCK_SIZE * HEAD_DIM
            _rotate_heads(
                v, token, heads, num_slots, value_ptrs, in_cache, PAIRS, REST, IN_PAIRS, BLOCK_N
            )


@triton.jit(do_not_specialize=["num_slots"])
def gated_activation_kernel(
    gate: HeadArgs, up: HeadArgs, num_slots: tl.tensor, out_ptr: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out = activation(gate) * norm(up), where the gate, its activation and the norm may be None

    gate, up, out: [num_tokens, HEADS, width]

    Grid: (token, block of heads, block of columns). With a norm, one block has all the columns.
    """
    await_input(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    lanes = tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    lanes = tl.broadcast_to(lanes, (BLOCK_H, BLOCK_N))
    mask = (heads < up.HEADS) & (lanes < width)
    if up.HEADS == 1:  # so that the compiler knows the alignment
        heads = tl.zeros((1, 1), tl.int32)
    y = load_planes(up.planes, token, heads * up.HEAD_STRIDE + lanes, mask, num_slots)
    if up.norm is not None:
        factor = tl.rsqrt(tl.sum(y * y, axis=1) / width + up.norm.epsilon)[:, None]
        y *= factor * _norm_weight(up.norm, lanes, lanes < width)
    if gate is not None:
        x = load_planes(gate.planes, token, heads * gate.HEAD_STRIDE + lanes, mask, num_slots)
        if ACTIVATION == "sigmoid":
            x = tl.sigmoid(x)
        elif ACTIVATION == "silu":
            x *= tl.sigmoid(x)
        elif ACTIVATION == "gelu_tanh":  # its (1 + tanh(z)) / 2 is sigmoid(2 z)
            x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        y *= x
    tl.store(out_ptr + (token * up.HEADS + heads) * width + lanes, y, mask=mask)


@triton.jit
def clamped_gate_kernel(
    gate_up_ptr: tl.tensor, out_ptr: tl.tensor, width: tl.tensor, slope: tl.tensor,
    limit: tl.tensor, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out = gate * sigmoid(slope * gate) * (up + 1), clamped as `ClampedGate` says

    gate_up: [rows, width, the gate and the up projection]
    out:     [rows, width]

    Grid: (row, block of columns).
    """
    await_input(CHAINED)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    inputs, columns = 2 * first + tl.arange(0, 2 * BLOCK), first + tl.arange(0, BLOCK)
    both = tl.load(gate_up_ptr + row * 2 * width + inputs, mask=inputs < 2 * width, other=0)
    gate, up = tl.split(tl.reshape(both.to(tl.float32), (BLOCK, 2)))
    gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    y = gate * tl.sigmoid(slope * gate) * (up + 1)
    tl.store(out_ptr + row * width + columns, y, mask=columns < width)
