"""LoRA kernels for decode, where few tokens share an adapter.

A program serves one token, so it is bound by memory, and uses no tensor cores. In the formulas, A,
B, scale, gain and bias are those of the token's adapter at site `site + p`.
"""

import triton
import triton.language as tl

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import pick
from ctx2lora_kernels.lora.triton_pool import (
    MAX_RANK,
    LoadedEntry,
    LoraPointers,
    apply_gain_and_bias,
    find_shrunk,
    is_empty,
    load_entry,
)

BLOCK_R = tl.constexpr(tuning.DECODE_BLOCK_R)
BLOCK_K = tl.constexpr(tuning.DECODE_BLOCK_K)
BLOCK_N = tl.constexpr(tuning.DECODE_BLOCK_N)
MAX_SPLITS = tl.constexpr(tuning.MAX_SPLITS)


@triton.jit
def _shrink_block(
    x_ptr: tl.tensor, entry: LoadedEntry, ranks: tl.tensor,
    num_inputs: tl.tensor, split: tl.tensor, num_splits: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A[ranks] @ x, summed over every `num_splits`-th block of the inputs from `split` on."""
    sums = tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
    for step in range(split, tl.cdiv(num_inputs, BLOCK_K), num_splits):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        mask = (ranks[:, None] < entry.rank) & (k < num_inputs)
        a = tl.load(entry.a_ptr + ranks[:, None].to(tl.int64) * num_inputs + k, mask=mask, other=0)
        sums += a.to(tl.float32) * tl.load(x_ptr + k, mask=k < num_inputs, other=0).to(tl.float32)
    return tl.sum(sums, axis=1)


@triton.jit
def _expand_block(
    shrunk: tl.tensor, entry: LoadedEntry, ranks: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """B[columns, ranks] @ shrunk."""
    mask = (ranks[:, None] < entry.rank) & (columns[None, :] < width)
    b_ptrs = entry.b_ptr + ranks[:, None].to(tl.int64) * width + columns[None, :]
    return tl.sum(shrunk[:, None] * tl.load(b_ptrs, mask=mask, other=0).to(tl.float32), axis=0)


@triton.jit
def token_delta(
    shrunk_ptr: tl.tensor, num_splits: tl.tensor, entry: LoadedEntry,
    columns: tl.tensor, width: tl.tensor, RANKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """scale * B[columns] @ shrunk for one token, whose splits are added up in a fixed order."""
    splits = tl.arange(0, MAX_SPLITS)[:, None]
    delta = tl.zeros(columns.shape, tl.float32)
    for first in range(0, entry.rank, RANKS):
        ranks = first + tl.arange(0, RANKS)
        parts = tl.load(shrunk_ptr + splits * MAX_RANK + ranks[None, :], splits < num_splits, 0)
        delta += _expand_block(tl.sum(parts, axis=0), entry, ranks, columns, width)
    return delta * entry.scale


@triton.jit
def _add_to_output(
    out_ptr: tl.tensor, delta: tl.tensor, entry: LoadedEntry, columns: tl.tensor, width: tl.tensor
) -> None:
    y = tl.load(out_ptr + columns, mask=columns < width, other=0).to(tl.float32) + delta
    tl.store(out_ptr + columns, apply_gain_and_bias(y, entry, columns, width), mask=columns < width)


@triton.jit(do_not_specialize=["site", "num_slots", "tokens_per_row"])
def fused_kernel(
    x_ptr: tl.tensor, x_row_stride: tl.tensor, out_ptrs: tl.tuple, out_row_strides: tl.tuple,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, tokens_per_row: tl.tensor,
    num_inputs: tl.tensor, widths: tl.tuple,
) -> None:  # fmt: skip
    """out[p][token] = gain * (out[p][token] + scale * B @ A @ x[token]) + bias

    x:      [num_tokens, num_inputs]
    out[p]: [num_tokens, widths[p]]

    Grid: (token, share of the columns, projection p). Each program repeats the shrink.
    """
    token, projection = tl.program_id(0).to(tl.int64), tl.program_id(2)
    width, slot = pick(widths, projection), tl.load(lora.slots_ptr + token // tokens_per_row)
    entry = load_entry(lora, slot, num_slots, site + projection, num_inputs, width)
    if (tl.program_id(1) * BLOCK_N >= width) | is_empty(entry):
        return
    x_ptr += token * x_row_stride
    out_ptr = pick(out_ptrs, projection) + token * pick(out_row_strides, projection)
    low_ranks = tl.arange(0, BLOCK_R)
    shrunk = _shrink_block(x_ptr, entry, low_ranks, num_inputs, 0, 1)
    for block in range(tl.program_id(1), tl.cdiv(width, BLOCK_N), tl.num_programs(1)):
        columns = block * BLOCK_N + tl.arange(0, BLOCK_N)
        delta = _expand_block(shrunk, entry, low_ranks, columns, width)
        # Only a graph that replays with a higher rank than it was captured with enters this loop.
        for first in range(BLOCK_R, entry.rank, BLOCK_R):
            more = _shrink_block(x_ptr, entry, first + low_ranks, num_inputs, 0, 1)
            delta += _expand_block(more, entry, first + low_ranks, columns, width)
        _add_to_output(out_ptr, delta * entry.scale, entry, columns, width)


@triton.jit(do_not_specialize=["site", "num_slots", "num_splits", "tokens_per_row"])
def shrink_kernel(
    x_ptr: tl.tensor, x_row_stride: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, num_splits: tl.tensor,
    tokens_per_row: tl.tensor, num_inputs: tl.tensor, widths: tl.tuple,
) -> None:  # fmt: skip
    """shrunk[token, p, split] = A @ x[token], over that split of the inputs

    x: [num_tokens, num_inputs]

    Grid: (token, share of the ranks * num_splits + split, projection p).
    """
    token, projection = tl.program_id(0).to(tl.int64), tl.program_id(2)
    width, slot = pick(widths, projection), tl.load(lora.slots_ptr + token // tokens_per_row)
    entry = load_entry(lora, slot, num_slots, site + projection, num_inputs, width)
    split, num_shares = tl.program_id(1) % num_splits, tl.num_programs(1) // num_splits
    shrunk_ptr = find_shrunk(lora, token, projection, len(widths), num_splits) + split * MAX_RANK
    x_ptr += token * x_row_stride
    for block in range(tl.program_id(1) // num_splits, tl.cdiv(entry.rank, BLOCK_R), num_shares):
        ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)
        sums = _shrink_block(x_ptr, entry, ranks, num_inputs, split, num_splits)
        tl.store(shrunk_ptr + ranks, sums)


@triton.jit(do_not_specialize=["site", "num_slots", "num_splits", "tokens_per_row"])
def expand_kernel(
    out_ptrs: tl.tuple, out_row_strides: tl.tuple,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, num_splits: tl.tensor,
    tokens_per_row: tl.tensor, num_inputs: tl.tensor, widths: tl.tuple,
) -> None:  # fmt: skip
    """out[p][token] = gain * (out[p][token] + scale * B @ sum(shrunk[token, p])) + bias

    out[p]: [num_tokens, widths[p]]

    Grid: (token, block of columns, projection p).
    """
    token, projection = tl.program_id(0).to(tl.int64), tl.program_id(2)
    width, slot = pick(widths, projection), tl.load(lora.slots_ptr + token // tokens_per_row)
    entry = load_entry(lora, slot, num_slots, site + projection, num_inputs, width)
    if (tl.program_id(1) * BLOCK_N >= width) | is_empty(entry):
        return
    shrunk_ptr = find_shrunk(lora, token, projection, len(widths), num_splits)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    delta = token_delta(shrunk_ptr, num_splits, entry, columns, width, BLOCK_R)
    out_ptr = pick(out_ptrs, projection) + token * pick(out_row_strides, projection)
    _add_to_output(out_ptr, delta, entry, columns, width)
