"""Attention on a paged KV cache in Triton: one kernel for prefill and decode alike."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.attention.paged import AttentionRule, Sequences
from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_chain import await_input, chaining
from ctx2lora_kernels.core.triton_common import (
    NO_SPILLS,
    dot,
    find_segment,
    on_device_of,
    segment_tiles,
)

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # not -inf, so that a row that sees no key gives no NaN


def attend(query: Tensor, cache: Tensor, sequences: Sequences, rule: AttentionRule) -> Tensor:
    (tokens, heads, head_dim), (_, key_heads, _, _, width) = query.shape, cache.shape
    is_usable = query.is_contiguous() and cache[0].is_contiguous() and query.dtype == cache.dtype
    has_all_tokens = sequences.cu_seqlens is not None or tokens == len(sequences.seq_lens)
    if not is_usable or not has_all_tokens or width != head_dim or heads % key_heads:
        raise ValueError("the query must be contiguous, and fit the cache and the sequences")
    if head_dim > tuning.MAX_HEAD_DIM or heads // key_heads > tuning.MAX_GROUP:
        raise ValueError(
            f"a GPU takes heads of up to {tuning.MAX_HEAD_DIM}, in groups of {tuning.MAX_GROUP}"
        )
    with on_device_of(query):
        return PagedAttention(cache, sequences, tokens, heads).run(
            query, cache, sequences.block_table, rule
        )


class PagedAttention:
    """The grid and the workspace for a step's attention. They are planned once, for all layers."""

    def __init__(
        self, cache: Tensor, sequences: Sequences, tokens: int, heads: int, is_chained: bool = False
    ) -> None:
        key_heads, _, self._block_size, self._head_dim = cache.shape[-4:]
        self._sequences, self._group, self._is_chained = sequences, heads // key_heads, is_chained
        self._block_d = max(triton.next_power_of_2(self._head_dim), 16)
        count, is_decode = len(sequences.seq_lens), sequences.cu_seqlens is None
        self._tile = tile = tuning.attention_tile(
            tokens, is_decode, key_heads, self._group, self._block_d, cache.dtype
        )
        tiles = count if is_decode else segment_tiles(tokens, count, tile.block_m // self._group)
        splits = tuning.attention_splits(tiles * key_heads, is_decode)
        self._grid = tiles, key_heads, splits
        partial_rows = math.prod(self._grid) * tile.block_m if splits > 1 else 1
        self._partial = cache.new_empty(partial_rows, self._block_d, dtype=torch.float32)
        self._log_sums = cache.new_empty(partial_rows, dtype=torch.float32)
        self._arrivals = cache.new_zeros(tiles * key_heads, dtype=torch.int32)

    def run(self, q: Tensor, cache: Tensor, table: Tensor, rule: AttentionRule) -> Tensor:
        """Runs one layer, given its part of the cache and its block table."""
        (seq_lens, _, cu_seqlens), tile, out = self._sequences, self._tile, torch.empty_like(q)
        paged_attention_kernel[self._grid](
            q_ptr=q, out_ptr=out,
            cache_ptr=cache, cache_block_stride=cache.stride(0), num_blocks=len(cache),
            table_ptr=table, table_row_stride=table.stride(0), table_column_stride=table.stride(1),
            max_blocks=table.shape[1], cu_seqlens_ptr=cu_seqlens, seq_lens_ptr=seq_lens,
            num_sequences=len(seq_lens), num_tokens=len(q),
            partial_ptr=self._partial, log_sums_ptr=self._log_sums, arrivals_ptr=self._arrivals,
            min_split_keys=tile.split_keys, scale=float(rule.scale),
            softcap=float(rule.softcap) or None, window=rule.window or 2**31 - 1,
            GROUP=self._group, HEAD_DIM=self._head_dim, BLOCK_SIZE=self._block_size,
            BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_D=self._block_d,
            num_warps=tile.warps, num_stages=tile.stages,
            **NO_SPILLS, **chaining(self._is_chained),
        )  # fmt: skip
        return out


@triton.jit(
    do_not_specialize=[
        "num_blocks", "table_row_stride", "table_column_stride", "max_blocks",
        "num_sequences", "num_tokens", "min_split_keys", "window",
    ],
    do_not_specialize_on_alignment=["table_ptr", "cu_seqlens_ptr", "seq_lens_ptr"],
)  # fmt: skip
def paged_attention_kernel(
    q_ptr: tl.tensor, out_ptr: tl.tensor,
    cache_ptr: tl.tensor, cache_block_stride: tl.tensor, num_blocks: tl.tensor,
    table_ptr: tl.tensor, table_row_stride: tl.tensor, table_column_stride: tl.tensor,
    max_blocks: tl.tensor, cu_seqlens_ptr: tl.tensor, seq_lens_ptr: tl.tensor,
    num_sequences: tl.tensor, num_tokens: tl.tensor,
    partial_ptr: tl.tensor, log_sums_ptr: tl.tensor, arrivals_ptr: tl.tensor,
    min_split_keys: tl.tensor, scale: tl.tensor, softcap: tl.tensor, window: tl.tensor,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out = softmax(softcap(scale * q @ K.T)) @ V, causal and within a sliding window.

    q, out: [num_tokens, key_heads * GROUP, HEAD_DIM]
    cache: [num_blocks, key_heads, 2, BLOCK_SIZE, HEAD_DIM], the keys and then the values
    table: [num_sequences, max_blocks], the block table
    seq_lens: [num_sequences]
    cu_seqlens: [num_sequences + 1], or None if each sequence has one token
    partial: [tiles, key_heads, splits, BLOCK_M, BLOCK_D], each split's output
    log_sums: [tiles, key_heads, splits, BLOCK_M], each split's log-sum-exp, in base 2
    arrivals: [tiles, key_heads], which counts the finished splits and is 0 between launches
    Grid: (tiles of queries, key heads, splits of the keys)

    A tile has BLOCK_M // GROUP tokens of one sequence, with all the query heads that share the key
    head. A long context is split among programs. The last of them to finish merges their results
    in a fixed order, so there is no second launch and no program waits for another.
    """
    await_input(CHAINED)
    tile, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if cu_seqlens_ptr is None:
        sequence, first, end = tile, tile, tile + 1
    else:
        sequence, first64, end64 = find_segment(
            tile, cu_seqlens_ptr, num_sequences, 1, num_tokens, BLOCK_M // GROUP
        )
        first, end = first64.to(tl.int32), tl.minimum(end64, num_tokens).to(tl.int32)
    tile_tokens = tl.minimum(end - first, BLOCK_M // GROUP)
    seq_len = tl.minimum(tl.load(seq_lens_ptr + sequence), max_blocks * BLOCK_SIZE)
    position = seq_len - (end - first)  # of the tile's first token
    first_key = tl.maximum(tl.maximum(position, 0) - window + 1, 0)
    end_key = position + tile_tokens
    split_keys = tl.maximum(tl.cdiv(end_key - first_key, tl.num_programs(2)), min_split_keys)
    split_keys = tl.cdiv(split_keys, BLOCK_N) * BLOCK_N
    num_splits = tl.maximum(tl.cdiv(end_key - first_key, split_keys), 1)
    if (tile_tokens <= 0) | (first < 0) | (split >= num_splits):
        return

    row, dim = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    q_mask = (row // GROUP < tile_tokens)[:, None] & (dim < HEAD_DIM)
    first_head = ((first + row // GROUP).to(tl.int64) * tl.num_programs(1) + key_head) * GROUP
    q_offsets = (first_head + row % GROUP)[:, None] * HEAD_DIM + dim
    queries = tl.load(q_ptr + q_offsets, mask=q_mask, other=0)
    positions = (position + row // GROUP)[:, None]
    cache_ptr += key_head * 2 * BLOCK_SIZE * HEAD_DIM
    table_ptr += sequence.to(tl.int64) * table_row_stride

    # FlashAttention's online softmax, in base 2.
    row_max, row_sum = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    out = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    stop = tl.minimum(first_key + (split + 1) * split_keys, end_key)
    for start in range(first_key + split * split_keys, stop, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        key_mask = key < stop
        block = tl.load(table_ptr + key // BLOCK_SIZE * table_column_stride, mask=key_mask, other=0)
        block = tl.minimum(tl.maximum(block, 0), num_blocks - 1).to(tl.int64)
        key_offsets = block * cache_block_stride + key % BLOCK_SIZE * HEAD_DIM
        key_ptrs = cache_ptr + key_offsets[:, None] + dim
        kv_mask = key_mask[:, None] & (dim < HEAD_DIM)
        keys = tl.load(key_ptrs, mask=kv_mask, other=0)
        values = tl.load(key_ptrs + BLOCK_SIZE * HEAD_DIM, mask=kv_mask, other=0)
        scores = dot(queries, tl.trans(keys), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)) * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        distance = positions - key[None, :]
        is_visible = (distance >= 0) & (distance < window) & (key[None, :] < stop)
        scores = tl.where(is_visible, scores * LOG2_E, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, axis=1)
        out = dot(weights.to(values.dtype), values, out * rescale[:, None])
    row_sum = tl.where(row_sum == 0, 1, row_sum)  # a row that only pads the batch sees no key
    out /= row_sum[:, None]
    if num_splits == 1:
        tl.store(out_ptr + q_offsets, out, mask=q_mask)
        return

    tile_head = tile * tl.num_programs(1) + key_head
    rows = tile_head * tl.num_programs(2) * BLOCK_M + row  # the first split's rows in `partial`
    tl.store(partial_ptr + (rows + split * BLOCK_M)[:, None] * BLOCK_D + dim, out, mask=q_mask)
    tl.store(log_sums_ptr + rows + split * BLOCK_M, row_max + tl.log2(row_sum))
    # One thread runs the atomic. After the barrier, its release covers every thread's stores.
    tl.debug_barrier()
    if tl.atomic_add(arrivals_ptr + tile_head, 1, sem="acq_rel") == num_splits - 1:
        tl.store(arrivals_ptr + tile_head, 0)  # for the next layer
        merged = _merge_splits(partial_ptr, log_sums_ptr, rows, num_splits, dim, q_mask)
        tl.store(out_ptr + q_offsets, merged, mask=q_mask)


@triton.jit
def _merge_splits(
    partial_ptr: tl.tensor, log_sums_ptr: tl.tensor, first_rows: tl.tensor, num_splits: tl.tensor,
    dim: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The splits' outputs, weighted by the softmax of their log-sum-exps.

    The loads bypass the L1 cache, which may still hold these addresses from an earlier layer.
    """
    row_max = tl.full(first_rows.shape, LOWEST, tl.float32)
    row_sum, out = tl.zeros(first_rows.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
    for split in tl.range(num_splits, num_stages=1):
        rows = first_rows + split * first_rows.shape[0]
        log_sum = tl.load(log_sums_ptr + rows, cache_modifier=".cg")
        partial_ptrs = partial_ptr + rows[:, None] * dim.shape[1] + dim
        partial = tl.load(partial_ptrs, mask=mask, other=0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, log_sum)
        weight, rescale = tl.exp2(log_sum - new_max), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + weight
        out = out * rescale[:, None] + partial * weight[:, None]
    return out / row_sum[:, None]
