"""The recurrent layers in Triton: a short convolution, and the gated delta rule.

`SequenceInfo` says where a state is read and written. One program does both for its part of a
state, so the two places may be the same.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_chain import await_input, chaining
from ctx2lora_kernels.core.triton_common import NO_SPILLS, constant, dot, dot_shrunk
from ctx2lora_kernels.step import program as ops
from ctx2lora_kernels.step.batch import SequenceInfo, Step

TILE = tl.constexpr(tuning.BLOCK_SIZE)  # tokens, so that a state can be kept between two tiles
INFO_FIELDS = tl.constexpr(len(SequenceInfo._fields))
# These are views of one buffer at any offset, and counts that vary from step to step.
_VARYING = {
    "do_not_specialize": ["num_tokens", "num_sequences", "num_places"],
    "do_not_specialize_on_alignment": ["cu_seqlens_ptr", "seq_lens_ptr", "info_ptr"],
}


class Rows(NamedTuple):
    """A tensor of [num_tokens, heads, WIDTH], whose heads may lie apart."""

    ptr: tl.tensor
    row_stride: int
    HEAD_STRIDE: tl.constexpr
    WIDTH: tl.constexpr


class Span(NamedTuple):
    """One sequence's part of a step. A place is -1 if it is not to be read or written."""

    first_token: tl.tensor
    count: tl.tensor
    position: tl.tensor  # of the first token
    source: tl.tensor
    place: tl.tensor
    kept: tl.tensor
    kept_after: tl.tensor  # so many of its tokens


class Recurrence:
    """Launches these layers for one step. Inputs are [tokens, heads, width], with any strides."""

    def __init__(self, step: Step, is_decode: bool, is_chained: bool) -> None:
        self._step, self._is_decode = step, is_decode
        self._sequences, self._tokens = len(step.seq_lens), len(step.token_ids)
        self._arguments = {
            "cu_seqlens_ptr": step.cu_seqlens, "seq_lens_ptr": step.seq_lens,
            "info_ptr": step.sequence_info, "num_tokens": self._tokens,
            **chaining(is_chained), **NO_SPILLS,
        }  # fmt: skip

    @cached_property
    def _indices_in_chunks(self) -> Tensor:
        step = self._step
        tokens = torch.arange(self._tokens, dtype=torch.int32, device=step.seq_lens.device)
        return tokens - step.by_token(step.cu_seqlens[:-1])

    def convolve(self, op: ops.Conv, inputs: Sequence[Tensor], states: Tensor, out: Tensor) -> None:
        first, programs = 0, self._sequences + (0 if self._is_decode else self._tokens)
        for x in inputs:
            width = x.shape[1] * x.shape[2]
            short_conv_kernel[programs, tuning.cdiv(width, tuning.CONV_BLOCK)](
                x=_rows(x), taps_ptr=op.taps, bias_ptr=op.bias, out_ptr=out,
                states_ptr=states, place_stride=states.stride(0), num_places=len(states),
                indices_ptr=None if self._is_decode else self._indices_in_chunks,
                num_sequences=self._sequences, FIRST=first, WIDTH=width, COLUMNS=out.shape[1],
                TAPS=op.taps.shape[2], WITH_SILU=op.with_silu, BLOCK=tuning.CONV_BLOCK,
                BLOCK_TAPS=tuning.next_power_of_2(op.taps.shape[2]),
                num_warps=tuning.CONV_WARPS, **self._arguments,
            )  # fmt: skip
            first += width

    def gated_delta(
        self, op: ops.GatedDelta, inputs: Sequence[Tensor], states: Tensor, out: Tensor
    ) -> None:
        query, key, value, beta, dt = map(_rows, inputs)
        operands = DeltaInputs(query, key, value, beta, dt, op.a_log, op.dt_bias)
        heads, width = op.value.heads, op.value.width
        for takes_prompts in (False,) if self._is_decode else (False, True):
            block_k, block_v, warps = tuning.delta_tile(op.key.width, width, takes_prompts)
            gated_delta_kernel[self._sequences, heads, tuning.cdiv(width, block_v)](
                inputs=operands, out_ptr=out,
                states_ptr=states, place_stride=states.stride(0), num_places=len(states),
                HEADS=heads, GROUP=heads // op.key.heads, TAKES_PROMPTS=takes_prompts,
                BLOCK_K=block_k, BLOCK_V=block_v, num_warps=warps, num_stages=2, **self._arguments,
            )  # fmt: skip


def _rows(x: Tensor) -> Rows:
    head_stride = x.stride(1) if x.shape[1] > 1 else x.shape[2]
    return Rows(x, x.stride(0), constant(head_stride), constant(x.shape[2]))


@triton.jit
def _column_offsets(x: Rows, columns: tl.tensor) -> tl.tensor:
    """Where these columns lie in a row, counted as if its heads were adjacent."""
    if x.HEAD_STRIDE == x.WIDTH:
        return columns
    else:
        return columns // x.WIDTH * x.HEAD_STRIDE + columns % x.WIDTH


@triton.jit
def _checked_place(place_ptr: tl.tensor, is_used: tl.tensor, num_places: tl.tensor) -> tl.tensor:
    place = tl.load(place_ptr)
    return tl.where(is_used & (place < num_places), place, -1).to(tl.int64)


@triton.jit
def _load_span(
    sequence: tl.tensor, cu_seqlens_ptr: tl.tensor, seq_lens_ptr: tl.tensor, info_ptr: tl.tensor,
    num_tokens: tl.tensor, num_places: tl.tensor,
) -> Span:  # fmt: skip
    """A sequence that only pads the step has the length 0, and so has no places."""
    first = tl.minimum(tl.maximum(tl.load(cu_seqlens_ptr + sequence), 0), num_tokens)
    count = tl.minimum(tl.load(cu_seqlens_ptr + sequence + 1), num_tokens) - first
    length = tl.load(seq_lens_ptr + sequence)
    position, is_real = tl.maximum(length - count, 0), (length > 0) & (count > 0)
    info_ptr += sequence * INFO_FIELDS
    kept_after = tl.load(info_ptr + 3) - position
    return Span(
        first_token=first.to(tl.int64),
        count=count,
        position=position,
        source=_checked_place(info_ptr + 1, is_real & (position > 0), num_places),
        place=_checked_place(info_ptr, is_real, num_places),
        kept=_checked_place(
            info_ptr + 2, is_real & (kept_after >= 0) & (kept_after < count), num_places
        ),
        kept_after=kept_after,
    )


# ---- The short convolution


@triton.jit
def _conv_input(
    x_ptrs: tl.tensor, row_stride: tl.tensor, history_ptrs: tl.tensor, has_history: tl.tensor,
    index: tl.tensor, mask: tl.tensor, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The input of the token at `index` from x's first. Earlier ones lie before `history`."""
    index = tl.cast(index, tl.int64)
    new = tl.load(x_ptrs + index * row_stride, mask=mask & (index >= 0), other=0)
    old = tl.load(history_ptrs + index * COLUMNS, mask=mask & has_history & (index < 0), other=0)
    return new.to(tl.float32) + old


@triton.jit(**_VARYING)
def short_conv_kernel(
    x: Rows, taps_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    states_ptr: tl.tensor, place_stride: tl.tensor, num_places: tl.tensor, indices_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor, seq_lens_ptr: tl.tensor, info_ptr: tl.tensor,
    num_tokens: tl.tensor, num_sequences: tl.tensor,
    FIRST: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TAPS: tl.constexpr,
    WITH_SILU: tl.constexpr, BLOCK: tl.constexpr, BLOCK_TAPS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out[token] = silu(bias + sum(taps[:, i] * x[token + 1 - TAPS + i])), within a sequence

    x:       WIDTH columns, which are those from FIRST on of the others
    taps:    [COLUMNS, TAPS]
    bias:    [COLUMNS], or None
    out:     [num_tokens, COLUMNS]
    states:  [num_places, TAPS - 1, COLUMNS], a sequence's last inputs
    indices: [num_tokens], each token's index in its chunk; None if no chunk has a second token

    Grid: (sequence and then token, block of columns). A sequence's program takes the tokens that
    need its state, and writes the new one. Each later token has a program of its own.
    """
    await_input(CHAINED)
    program, own = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns, mask = FIRST + own, own < WIDTH
    is_sequence = program < num_sequences
    span = _load_span(
        tl.minimum(program, num_sequences - 1), cu_seqlens_ptr, seq_lens_ptr, info_ptr,
        num_tokens, num_places,
    )  # fmt: skip
    token, first, end = span.first_token, 0, tl.minimum(span.count, TAPS - 1)
    if indices_ptr is not None:
        index = tl.load(indices_ptr + program - num_sequences, mask=not is_sequence, other=0)
        index = tl.where(is_sequence, 0, tl.minimum(index, program - num_sequences))
        token = tl.where(is_sequence, token, program - num_sequences - index)
        first, end = index, tl.where(is_sequence, end, tl.where(index < TAPS - 1, 0, index + 1))
    x_ptrs = x.ptr + token * x.row_stride + _column_offsets(x, own)
    history_ptrs = states_ptr + span.source * place_stride + (TAPS - 1) * COLUMNS + columns
    inputs = x_ptrs, x.row_stride, history_ptrs, span.source >= 0
    taps = tl.arange(0, BLOCK_TAPS)[None, :]
    weights_mask = mask[:, None] & (taps < TAPS)
    weights = tl.load(taps_ptr + columns[:, None] * TAPS + taps, mask=weights_mask, other=0)

    for index in tl.range(first, end, num_stages=1):
        y = tl.zeros((BLOCK,), tl.float32)
        if bias_ptr is not None:
            y += tl.load(bias_ptr + columns, mask=mask, other=0).to(tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.sum(tl.where(taps == tap, weights.to(tl.float32), 0), axis=1)
            y += weight * _conv_input(*inputs, index + tap + 1 - TAPS, mask, COLUMNS)
        y = y * tl.sigmoid(y) if WITH_SILU else y
        tl.store(out_ptr + (token + index) * COLUMNS + columns, y, mask=mask)

    if is_sequence:
        for is_final in tl.static_range(2):
            place = span.place if is_final else span.kept
            done, is_written = span.count if is_final else span.kept_after, mask & (place >= 0)
            # The rows are written oldest first, so each replaces one that has been read.
            for row in tl.static_range(TAPS - 1):
                value = _conv_input(*inputs, done + row + 1 - TAPS, is_written, COLUMNS)
                tl.debug_barrier()
                row_ptr = states_ptr + place * place_stride + row * COLUMNS
                tl.store(row_ptr + columns, value, mask=is_written)


# ---- The gated delta rule


class DeltaInputs(NamedTuple):
    query: Rows
    key: Rows
    value: Rows
    beta: Rows
    dt: Rows
    a_log_ptr: tl.tensor
    dt_bias_ptr: tl.tensor


class DeltaTile(NamedTuple):
    """Some tokens of one head, a column for each. A masked token leaves the state as it is.

    Queries and keys keep the model's dtype for the tensor cores, and so are not scaled yet.
    """

    query: tl.tensor
    key: tl.tensor
    value: tl.tensor
    beta: tl.tensor  # [1, tokens], after its sigmoid
    log_decay: tl.tensor


@triton.jit
def _load_head(
    x: Rows, tokens: tl.tensor, mask: tl.tensor, head: tl.tensor, lanes: tl.tensor
) -> tl.tensor:
    ptrs = x.ptr + tokens * x.row_stride + head * x.HEAD_STRIDE + lanes[:, None]
    return tl.load(ptrs, mask=mask & (lanes[:, None] < x.WIDTH), other=0)


@triton.jit
def _load_element(x: Rows, tokens: tl.tensor, mask: tl.tensor, index: tl.tensor) -> tl.tensor:
    ptrs = x.ptr + tokens * x.row_stride + _column_offsets(x, index)
    return tl.load(ptrs, mask=mask, other=0).to(tl.float32)


@triton.jit
def _inverse_lengths(squares: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(squares, axis=0, keep_dims=True) + 1e-6)


@triton.jit
def _load_tile(
    inputs: DeltaInputs, tokens: tl.tensor, mask: tl.tensor, head: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, GROUP: tl.constexpr,
) -> DeltaTile:  # fmt: skip
    """`tokens` and `mask` are [1, tokens]. `rows` and `columns` are those of the stored state."""
    query = _load_head(inputs.query, tokens, mask, head // GROUP, rows)
    key = _load_head(inputs.key, tokens, mask, head // GROUP, rows)
    dt = _load_element(inputs.dt, tokens, mask, head)
    dt += tl.load(inputs.dt_bias_ptr + head).to(tl.float32)
    # log(1 + e) would round a small e away, and the rate may be large.
    e = tl.exp(-tl.abs(dt))
    softplus = tl.maximum(dt, 0) + tl.where(e < 1e-2, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))
    rate = tl.exp(tl.load(inputs.a_log_ptr + head).to(tl.float32))
    return DeltaTile(
        query=query,
        key=key,
        value=_load_head(inputs.value, tokens, mask, head, columns).to(tl.float32),
        beta=tl.where(mask, tl.sigmoid(_load_element(inputs.beta, tokens, mask, head)), 0),
        log_decay=tl.where(mask, -rate * softplus, 0),
    )


@triton.jit
def _advance_by_token(state: tl.tensor, t: DeltaTile) -> tl.tuple:
    """The rule as `GatedDelta` has it. Returns the new state, and the output before its scale."""
    key, query = t.key.to(tl.float32), t.query.to(tl.float32)
    key = tl.trans(key) * _inverse_lengths(key * key)
    query = tl.trans(query) * _inverse_lengths(query * query)
    state *= tl.exp(t.log_decay)
    state += (t.value - tl.sum(state * key, axis=1, keep_dims=True)) * t.beta * key
    return state, tl.sum(state * query, axis=1, keep_dims=True)


@triton.jit
def _unit_triangular_inverse(rest: tl.tensor) -> tl.tensor:
    """The inverse of I + rest, from those of diagonal blocks of twice the size in each round."""
    tl.static_assert(TILE == 1 << 4)
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    zeros = tl.zeros((TILE, TILE), tl.float32)
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -rest, 0))
    for level in tl.static_range(1, 4):
        between = tl.where((row ^ column) >> level == 1, rest, 0)
        inverse -= dot(dot(inverse, between, zeros), inverse, zeros)
    return inverse


@triton.jit
def _advance_by_tile(state: tl.tensor, t: DeltaTile) -> tl.tuple:
    """The same for TILE tokens at once, in products, as in Gated DeltaNet's chunked form.

    Token j adds u_j key_j^T to the state S. With D[i, j] as the decay from token i to token j, and
    d as that from the tile's start, the columns u solve a triangular system:

        U (I + beta * D * K^T K above the diagonal) = beta * (V - d * S K)
        out = d * S Q + U (D * K^T Q from the diagonal on)
    """
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    keys, square, outputs = (
        tl.trans(t.key),
        tl.zeros((TILE, TILE), tl.float32),
        tl.zeros_like(t.value),
    )
    # The lengths come from products too, since keys in fp32 would not fit the registers.
    key_products, query_products = dot(keys, t.key, square), dot(tl.trans(t.query), t.query, square)
    key_scale = _inverse_lengths(tl.where(row == column, key_products, 0))
    query_scale = _inverse_lengths(tl.where(row == column, query_products, 0))

    # Summing each span on its own loses no digits to a large decay that came before it.
    spans = tl.cumsum(tl.where(row < column, t.log_decay, 0), axis=1)
    decays = tl.where(row <= column, tl.exp(spans), 0) * tl.trans(key_scale)
    by_row = tl.trans(t.log_decay)
    from_start = tl.exp(tl.sum(tl.where(row <= column, by_row, 0), axis=0, keep_dims=True))
    to_end = tl.exp(tl.sum(tl.where(row > column, by_row, 0), axis=0, keep_dims=True))

    overlaps = t.beta * key_scale * decays * key_products
    inverse = _unit_triangular_inverse(tl.where(row < column, overlaps, 0))
    errors = t.value - from_start * key_scale * dot_shrunk(state, t.key, outputs)
    updates = dot(t.beta * errors, inverse, outputs)
    recalled = from_start * dot_shrunk(state, t.query, outputs)
    out = dot(updates, decays * dot(keys, t.query, square), recalled) * query_scale
    state *= tl.exp(tl.sum(t.log_decay))
    return dot_shrunk(updates * to_end * key_scale, keys, state), out


@triton.jit(**_VARYING)
def gated_delta_kernel(
    inputs: DeltaInputs, out_ptr: tl.tensor,
    states_ptr: tl.tensor, place_stride: tl.tensor, num_places: tl.tensor,
    cu_seqlens_ptr: tl.tensor, seq_lens_ptr: tl.tensor, info_ptr: tl.tensor, num_tokens: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TAKES_PROMPTS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out = the gated delta rule of `GatedDelta`, where GROUP value heads share a key

    out:    [num_tokens, HEADS, value width]
    states: [num_places, HEADS, key width, value width]

    Grid: (sequence, value head, block of the state's columns). A program keeps its part of the
    state in registers, transposed. A launch takes the sequences with one token, or else the
    prompts. It takes those in tiles, which lie where the cache's blocks do.
    """
    await_input(CHAINED)
    KEY_WIDTH: tl.constexpr = inputs.key.WIDTH
    VALUE_WIDTH: tl.constexpr = inputs.value.WIDTH
    span = _load_span(
        tl.program_id(0), cu_seqlens_ptr, seq_lens_ptr, info_ptr, num_tokens, num_places
    )
    if span.count <= 0 or (span.count > 1) != TAKES_PROMPTS:
        return
    head, rows = tl.program_id(1), tl.arange(0, BLOCK_K)
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    column_mask = columns[:, None] < VALUE_WIDTH
    mask = (rows[None, :] < KEY_WIDTH) & column_mask
    state_ptrs = states_ptr + (head * KEY_WIDTH + rows[None, :]) * VALUE_WIDTH + columns[:, None]
    out_ptrs = out_ptr + head * VALUE_WIDTH + columns[:, None]
    state = tl.load(state_ptrs + span.source * place_stride, mask & (span.source >= 0), other=0)
    kept_ptrs, kept_mask = state_ptrs + span.kept * place_stride, mask & (span.kept >= 0)

    if not TAKES_PROMPTS:
        tl.store(kept_ptrs, state, mask=kept_mask)
        token = span.first_token + tl.zeros((1, 1), tl.int64)
        one = _load_tile(inputs, token, token >= 0, head, rows, columns, GROUP)
        state, y = _advance_by_token(state, one)
        tl.store(out_ptrs + token * (HEADS * VALUE_WIDTH), y * KEY_WIDTH**-0.5, mask=column_mask)
    else:
        for first in tl.range(-(span.position % TILE), span.count, TILE, disable_licm=True):
            if first == span.kept_after:
                tl.store(kept_ptrs, state, mask=kept_mask)
            index = first + tl.arange(0, TILE)[None, :]
            tokens, is_own = span.first_token + index, (index >= 0) & (index < span.count)
            tile = _load_tile(inputs, tokens, is_own, head, rows, columns, GROUP)
            state, out = _advance_by_tile(state, tile)
            out *= KEY_WIDTH**-0.5
            tl.store(out_ptrs + tokens * (HEADS * VALUE_WIDTH), out, mask=is_own & column_mask)
    tl.store(state_ptrs + span.place * place_stride, state, mask=mask & (span.place >= 0))
