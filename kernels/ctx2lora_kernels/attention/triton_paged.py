"""Attention over a paged cache, for prefill and decode alike.

A program takes one key head and a tile of queries: some tokens of one sequence, with all the heads
that share the key. A long context is split among programs. The last of those to finish merges
their results in a fixed order, so it takes no second launch and no program waits for another.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.attention.paged import AttentionRule, Sequences
from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import (
    NO_SPILLS,
    dot,
    find_segment,
    on_device_of,
    segment_tiles,
)

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # finite, so that a row that sees no key gives no NaN


def attend(query: Tensor, cache: Tensor, sequences: Sequences, rule: AttentionRule) -> Tensor:
    (tokens, heads, head_dim), (_, key_heads, _, _, width) = query.shape, cache.shape
    is_whole = query.is_contiguous() and cache[0].is_contiguous() and query.dtype == cache.dtype
    is_covered = sequences.cu_seqlens is not None or tokens == len(sequences.seq_lens)
    if not is_whole or not is_covered or width != head_dim or heads % key_heads:
        raise ValueError("the query must be contiguous, and fit the cache and the sequences")
    if head_dim > tuning.MAX_HEAD_DIM or heads // key_heads > tuning.MAX_GROUP:
        raise ValueError(
            f"a GPU takes heads of up to {tuning.MAX_HEAD_DIM}, in groups of {tuning.MAX_GROUP}"
        )
    with on_device_of(query):
        return PagedAttention(cache, sequences, tokens, heads).run(query, cache, rule)


class PagedAttention:
    """Planned once for a step."""

    def __init__(self, cache: Tensor, step: Sequences, tokens: int, heads: int) -> None:
        self._key_heads, _, self._block_size, self._head_dim = cache.shape[-4:]
        self._step, self._group = step, heads // self._key_heads
        self._width = max(triton.next_power_of_2(self._head_dim), 16)
        sequences, is_decode = len(step.seq_lens), step.cu_seqlens is None
        sizes = (self._key_heads, self._group, self._width, cache.dtype)
        self._tile = tile = tuning.attention_tile(tokens, is_decode, *sizes)
        per_tile = tile.block_m // self._group
        tiles = sequences if is_decode else segment_tiles(tokens, sequences, per_tile)
        self._grid = (
            tiles,
            self._key_heads,
            tuning.attention_splits(tiles * self._key_heads, is_decode),
        )
        parts = math.prod(self._grid) * tile.block_m if self._grid[2] > 1 else 1
        self._partial = cache.new_empty(parts, self._width, dtype=torch.float32)
        self._log_sums = cache.new_empty(parts, dtype=torch.float32)
        self._arrivals = cache.new_zeros(tiles * self._key_heads, dtype=torch.int32)

    def run(self, q: Tensor, cache: Tensor, rule: AttentionRule) -> Tensor:
        """`cache` is one layer's."""
        step, tile, out = self._step, self._tile, torch.empty_like(q)
        paged_attention[self._grid](
            q, out, cache, cache.stride(0), len(cache),
            step.block_table, *step.block_table.stride(), step.block_table.shape[1],
            step.cu_seqlens, step.seq_lens, len(step.seq_lens), len(q),
            self._partial, self._log_sums, self._arrivals, tile.split_keys,
            float(rule.scale), float(rule.softcap) or None, rule.window or 2**31 - 1,
            self._group, self._head_dim, self._block_size, tile.block_m, tile.block_n, self._width,
            num_warps=tile.warps, num_stages=tile.stages, **NO_SPILLS,
        )  # fmt: skip
        return out


_COUNTS = ["blocks", "sequence_stride", "entry_stride", "entries", "sequences", "tokens"]


@triton.jit(
    do_not_specialize=[*_COUNTS, "split_keys", "window"],
    do_not_specialize_on_alignment=["block_table", "cu_seqlens", "seq_lens"],
)
def paged_attention(
    q: tl.tensor, out: tl.tensor, cache: tl.tensor, block_stride: tl.tensor, blocks: tl.tensor,
    block_table: tl.tensor, sequence_stride: tl.tensor, entry_stride: tl.tensor, entries: tl.tensor,
    cu_seqlens: tl.tensor, seq_lens: tl.tensor, sequences: tl.tensor, tokens: tl.tensor,
    partial: tl.tensor, log_sums: tl.tensor, arrivals: tl.tensor, split_keys: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, window: tl.tensor,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    tile, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if cu_seqlens is None:
        sequence, first, end = tile, tile, tile + 1
    else:
        sequence, wide_first, wide_end = find_segment(
            tile, cu_seqlens, sequences, 1, tokens, BLOCK_M // GROUP
        )
        first, end = wide_first.to(tl.int32), tl.minimum(wide_end, tokens).to(tl.int32)
    count = tl.minimum(end - first, BLOCK_M // GROUP)
    length = tl.minimum(tl.load(seq_lens + sequence), entries * BLOCK_SIZE)
    position = length - (end - first)  # of the tile's first token
    lowest, highest = tl.maximum(tl.maximum(position, 0) - window + 1, 0), position + count
    share = tl.maximum(tl.cdiv(highest - lowest, tl.num_programs(2)), split_keys)
    share = tl.cdiv(share, BLOCK_N) * BLOCK_N
    splits = tl.maximum(tl.cdiv(highest - lowest, share), 1)
    if (count <= 0) | (first < 0) | (split >= splits):
        return

    row, feature = tl.arange(0, BLOCK_M), tl.arange(0, WIDTH)[None, :]
    live = (row // GROUP < count)[:, None] & (feature < HEAD_DIM)
    head = ((first + row // GROUP).to(tl.int64) * tl.num_programs(1) + key_head) * GROUP
    places = (head + row % GROUP)[:, None] * HEAD_DIM + feature
    queries = tl.load(q + places, mask=live, other=0)
    positions = (position + row // GROUP)[:, None]
    cache += key_head * 2 * BLOCK_SIZE * HEAD_DIM
    block_table += sequence.to(tl.int64) * sequence_stride

    peak, total = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    sums = tl.zeros((BLOCK_M, WIDTH), tl.float32)
    stop = tl.minimum(lowest + (split + 1) * share, highest)
    for start in range(lowest + split * share, stop, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        block = tl.load(block_table + key // BLOCK_SIZE * entry_stride, mask=key < stop, other=0)
        block = tl.minimum(tl.maximum(block, 0), blocks - 1).to(tl.int64)
        stored = cache + (block * block_stride + key % BLOCK_SIZE * HEAD_DIM)[:, None] + feature
        inside = (key < stop)[:, None] & (feature < HEAD_DIM)
        keys = tl.load(stored, mask=inside, other=0)
        values = tl.load(stored + BLOCK_SIZE * HEAD_DIM, mask=inside, other=0)
        scores = dot(queries, tl.trans(keys), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)) * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        distance = positions - key[None, :]
        is_seen = (distance >= 0) & (distance < window) & (key[None, :] < stop)
        scores = tl.where(is_seen, scores * LOG2_E, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * kept + tl.sum(weights, axis=1)
        sums = dot(weights.to(values.dtype), values, sums * kept[:, None])
    total = tl.where(total == 0, 1, total)  # as for a row that only pads the batch
    sums /= total[:, None]
    if splits == 1:
        tl.store(out + places, sums, mask=live)
        return

    team = tile * tl.num_programs(1) + key_head
    parts = team * tl.num_programs(2) * BLOCK_M + row
    tl.store(partial + (parts + split * BLOCK_M)[:, None] * WIDTH + feature, sums, mask=live)
    tl.store(log_sums + parts + split * BLOCK_M, peak + tl.log2(total))
    tl.debug_barrier()  # one thread counts, and its release covers the stores of all
    if tl.atomic_add(arrivals + team, 1, sem="acq_rel") == splits - 1:
        tl.store(arrivals + team, 0)  # for the next layer
        tl.store(out + places, _merged(partial, log_sums, parts, splits, feature, live), mask=live)


@triton.jit
def _merged(
    partial: tl.tensor, log_sums: tl.tensor, parts: tl.tensor, splits: tl.tensor,
    feature: tl.tensor, live: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The loads pass the L1 cache, which may hold what these places held in an earlier layer."""
    peak, total = tl.full(parts.shape, LOWEST, tl.float32), tl.zeros(parts.shape, tl.float32)
    sums = tl.zeros(live.shape, tl.float32)
    for split in tl.range(splits, num_stages=1):
        part = parts + split * parts.shape[0]
        log_sum = tl.load(log_sums + part, cache_modifier=".cg")
        places = partial + part[:, None] * feature.shape[1] + feature
        result = tl.load(places, mask=live, other=0, cache_modifier=".cg")
        higher = tl.maximum(peak, log_sum)
        weight, kept = tl.exp2(log_sum - higher), tl.exp2(peak - higher)
        peak, total = higher, total * kept + weight
        sums = sums * kept[:, None] + result * weight[:, None]
    return sums / total[:, None]
