"""LoRA kernels for tokens that share adapters, as in prefill, on tensor cores.

The batch's rows are sorted by slot, and a program takes a *tile* of BLOCK_M tokens of one adapter.
In the formulas, A, B, scale, gain and bias are that adapter's at site `site + p`.
"""

import triton
import triton.language as tl

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import dot_shrunk, find_segment, pick, shrink_tile
from ctx2lora_kernels.lora.triton_pool import (
    MAX_RANK,
    LoadedEntry,
    LoraPointers,
    apply_gain_and_bias,
    find_shrunk,
    is_empty,
    load_entry,
)

MAX_SPLITS, SPLIT_ROWS = tl.constexpr(tuning.MAX_SPLITS), tl.constexpr(tuning.SPLIT_ROWS)


@triton.jit
def _find_tile(
    lora: LoraPointers, num_segments: tl.tensor, last_end: tl.tensor,
    num_rows: tl.tensor, tokens_per_row: tl.tensor, BLOCK_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's slot, its tokens and their mask as columns, and whether it has no tokens."""
    slot, first, end = find_segment(
        tl.program_id(0), lora.starts_ptr, num_segments, tokens_per_row, last_end, BLOCK_M
    )
    positions = first + tl.arange(0, BLOCK_M)
    mask = (positions >= 0) & (positions < end) & (positions // tokens_per_row < num_rows)
    rows = tl.load(lora.order_ptr + positions // tokens_per_row, mask=mask, other=-1).to(tl.int64)
    tokens = rows * tokens_per_row + positions % tokens_per_row
    return slot, tokens[:, None], ((rows >= 0) & (rows < num_rows))[:, None], first >= end


@triton.jit
def _adapter_tile(
    lora: LoraPointers, num_slots: tl.tensor, num_rows: tl.tensor, tokens_per_row: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`_find_tile` among the rows that have an adapter."""
    num_adapted = tl.load(lora.starts_ptr + num_slots)
    return _find_tile(lora, num_slots, num_adapted, num_rows, tokens_per_row, BLOCK_M)


@triton.jit
def token_tile(
    lora: LoraPointers, num_slots: tl.tensor, num_tokens: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """`_find_tile` among all tokens of a step, where each is a row. `lora` may be None.

    The tokens with no adapter form one more segment. Tiles of one token need no sorting.
    """
    if lora is None or BLOCK_M == 1:
        first = tl.program_id(0).to(tl.int64) * BLOCK_M
        tokens = (first + tl.arange(0, BLOCK_M))[:, None]
        slot = -1 if lora is None else tl.load(lora.slots_ptr + first)
        return slot, tokens, tokens < num_tokens, first >= num_tokens
    else:
        return _find_tile(lora, num_slots + 1, num_tokens, num_tokens, 1, BLOCK_M)


@triton.jit
def adapt_tile(
    y: tl.tensor, shrunk_ptrs: tl.tensor, num_splits: tl.tensor, token_mask: tl.tensor,
    entry: LoadedEntry, columns: tl.tensor, width: tl.tensor, BLOCK_R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """gain * (y + scale * sum(shrunk) @ B[columns].T) + bias, for a tile y of [tokens, columns].

    BLOCK_R must divide the shrink's, which writes whole blocks, with zeros past the rank.
    """
    delta = tl.zeros(y.shape, tl.float32)
    for block in tl.range(tl.cdiv(entry.rank, BLOCK_R), num_stages=1):
        ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)
        mask = (ranks[:, None] < entry.rank) & (columns < width)
        b = tl.load(entry.b_ptr + ranks[:, None].to(tl.int64) * width + columns, mask=mask, other=0)
        if y.shape[0] == 1:  # tensor cores would multiply fifteen rows of zeros
            splits = tl.arange(0, MAX_SPLITS)[None, :]
            part_ptrs = shrunk_ptrs + splits * MAX_RANK + ranks[:, None]
            shrunk = tl.sum(tl.load(part_ptrs, mask=splits < num_splits, other=0), axis=1)
            delta += tl.sum(shrunk[:, None] * b.to(tl.float32), axis=0)[None, :]
        else:
            shrunk = tl.zeros((y.shape[0], BLOCK_R), tl.float32)
            for split in tl.static_range(SPLIT_ROWS // y.shape[0]):  # unrolled, to load all at once
                part_ptrs = shrunk_ptrs + split * MAX_RANK + ranks[None, :]
                shrunk += tl.load(part_ptrs, mask=token_mask & (split < num_splits), other=0)
            delta = dot_shrunk(shrunk, b, delta)
    return apply_gain_and_bias(y + delta * entry.scale, entry, columns, width)


@triton.jit
def _expand_columns(
    out_ptrs: tl.tensor, first: tl.tensor, shrunk_ptrs: tl.tensor, num_splits: tl.tensor,
    token_mask: tl.tensor, entry: LoadedEntry, width: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    columns = first + tl.arange(0, BLOCK_N)[None, :]
    mask = token_mask & (columns < width)
    y = tl.load(out_ptrs + columns, mask=mask, other=0).to(tl.float32)
    y = adapt_tile(y, shrunk_ptrs, num_splits, token_mask, entry, columns, width, BLOCK_R)
    tl.store(out_ptrs + columns, y, mask=mask)


@triton.jit(do_not_specialize=["site", "num_slots", "num_splits", "num_rows", "tokens_per_row"])
def shrink_kernel(
    x_ptr: tl.tensor, x_row_stride: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, num_splits: tl.tensor,
    num_rows: tl.tensor, tokens_per_row: tl.tensor, num_inputs: tl.tensor, widths: tl.tuple,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """shrunk[token, p, split] = A @ x[token], over that split of the inputs

    x: [num_rows * tokens_per_row, num_inputs]

    Grid: (tile, share of the ranks * num_splits + split, projection p).
    """
    slot, tokens, mask, is_spare = _adapter_tile(lora, num_slots, num_rows, tokens_per_row, BLOCK_M)
    if is_spare:
        return
    projection = tl.program_id(2)
    width = pick(widths, projection)
    entry = load_entry(lora, slot, num_slots, site + projection, num_inputs, width)
    split, num_shares = tl.program_id(1) % num_splits, tl.num_programs(1) // num_splits
    shrunk_ptrs = find_shrunk(lora, tokens, projection, len(widths), num_splits) + split * MAX_RANK
    for block in range(tl.program_id(1) // num_splits, tl.cdiv(entry.rank, BLOCK_R), num_shares):
        ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
        x_ptrs = x_ptr + tokens * x_row_stride
        sums = shrink_tile(
            x_ptrs, mask, entry.a_ptr, ranks, entry.rank, num_inputs, split, num_splits
        )
        tl.store(shrunk_ptrs + ranks, sums, mask=mask)


@triton.jit(do_not_specialize=["site", "num_slots", "num_splits", "num_rows", "tokens_per_row"])
def expand_kernel(
    out_ptrs: tl.tuple, out_row_strides: tl.tuple,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, num_splits: tl.tensor,
    num_rows: tl.tensor, tokens_per_row: tl.tensor, num_inputs: tl.tensor, widths: tl.tuple,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """out[p][token] = gain * (out[p][token] + scale * B @ sum(shrunk[token, p])) + bias

    out[p]: [num_rows * tokens_per_row, widths[p]]

    Grid: (tile, share of the columns, projection p).
    """
    slot, tokens, mask, is_spare = _adapter_tile(lora, num_slots, num_rows, tokens_per_row, BLOCK_M)
    projection, first = tl.program_id(2), tl.program_id(1) * BLOCK_N
    width = pick(widths, projection)
    entry = load_entry(lora, slot, num_slots, site + projection, num_inputs, width)
    if is_spare | (first >= width) | is_empty(entry):
        return
    shrunk_ptrs = find_shrunk(lora, tokens, projection, len(widths), num_splits)
    row_ptrs = pick(out_ptrs, projection) + tokens * pick(out_row_strides, projection)
    for start in tl.range(first, width, tl.num_programs(1) * BLOCK_N, num_stages=1):
        _expand_columns(
            row_ptrs, start, shrunk_ptrs, num_splits, mask, entry, width, BLOCK_N, BLOCK_R
        )


@triton.jit(do_not_specialize=["site", "num_slots", "num_rows", "tokens_per_row"])
def fused_kernel(
    x_ptr: tl.tensor, x_row_stride: tl.tensor, out_ptr: tl.tensor, out_row_stride: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor,
    num_rows: tl.tensor, tokens_per_row: tl.tensor, num_inputs: tl.tensor, width: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SHRINK_R: tl.constexpr, EXPAND_R: tl.constexpr,
) -> None:  # fmt: skip
    """out[token] = gain * (out[token] + scale * B @ A @ x[token]) + bias

    x:   [num_rows * tokens_per_row, num_inputs]
    out: [num_rows * tokens_per_row, width]

    Grid: (tile,). It takes one projection, and suits steps whose tiles alone fill the GPU.
    """
    slot, tokens, mask, is_spare = _adapter_tile(lora, num_slots, num_rows, tokens_per_row, BLOCK_M)
    entry = load_entry(lora, slot, num_slots, site, num_inputs, width)
    if is_spare | is_empty(entry):
        return
    shrunk_ptrs = lora.shrunk_ptr + tokens * MAX_RANK
    for block in range(tl.cdiv(entry.rank, SHRINK_R)):
        ranks = block * SHRINK_R + tl.arange(0, SHRINK_R)[None, :]
        x_ptrs = x_ptr + tokens * x_row_stride
        sums = shrink_tile(x_ptrs, mask, entry.a_ptr, ranks, entry.rank, num_inputs, 0, 1)
        tl.store(shrunk_ptrs + ranks, sums, mask=mask)
    tl.debug_barrier()  # other threads of the program read those sums
    row_ptrs = out_ptr + tokens * out_row_stride
    for first in tl.range(0, width, BLOCK_N, num_stages=1):
        _expand_columns(row_ptrs, first, shrunk_ptrs, 1, mask, entry, width, BLOCK_N, EXPAND_R)
