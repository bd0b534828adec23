"""Attention on a paged KV cache in Triton: one kernel, with tiles for decode and for prefill."""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.attention.paged import AttentionRule, Sequences
from ctx2lora_kernels.attention.triton_plan import WorkItem, load_item, plan_attention_kernel
from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_chain import await_input, chaining
from ctx2lora_kernels.core.triton_common import NO_SPILLS, dot, on_device_of

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # not -inf, so that a row that sees no key gives no NaN
NO_WINDOW = 2**31 - 1
MAX_PROGRAMS = 65_535  # along a grid's second axis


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
    if rule.sinks is not None and (rule.sinks.shape, rule.sinks.stride()) != ((heads,), (1,)):
        raise ValueError("the sinks must be contiguous, with one for each head")
    sequences = sequences._replace(block_table=sequences.block_table.contiguous())
    with on_device_of(query):
        return PagedAttention(cache, sequences, tokens, heads, rule).run(query, cache, rule.sinks)


class PagedAttention:
    """A step's attention, planned once for all the layers that share a block table and a rule.

    Sequences with one new token get a launch of their own. Memory bounds them, and in the tall tile
    that a prompt needs, arithmetic would.
    """

    def __init__(
        self, cache: Tensor, sequences: Sequences, tokens: int, heads: int, rule: AttentionRule,
        is_chained: bool = False,
    ) -> None:  # fmt: skip
        self._rule, self._is_chained = rule, is_chained
        launch = partial(_Launch, cache, sequences, tokens, heads, rule)
        self._decodes, self._prompts, self._flash = launch(takes_prompts=False), None, None
        if sequences.cu_seqlens is None:
            return
        key_heads, head_dim = cache.shape[1], cache.shape[4]
        is_plain = not rule.softcap and rule.sinks is None
        if is_plain and tuning.uses_flash(tokens, heads, key_heads, head_dim, cache.dtype):
            # It is imported late, because it loads torch's compiler.
            from ctx2lora_kernels.attention.flash import FlashPrefill

            self._flash = FlashPrefill(cache, sequences, tokens)
        keys_left = self._flash.keys_left if self._flash else None
        self._prompts = launch(takes_prompts=True, keys_left=keys_left)

    def run(self, q: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Runs one layer, given its own cache and sinks. `q` is contiguous, with a row a token."""
        flash = self._flash
        out, log_sums = flash.run(q, cache, self._rule) if flash else (torch.empty_like(q), None)
        self._decodes.run(q, cache, sinks, out, None, self._is_chained)
        if self._prompts is not None:
            self._prompts.run(q, cache, sinks, out, log_sums, self._is_chained)
        return out


class _Launch:
    """The work items and the workspace for the sequences with one new token, or for the others."""

    def __init__(
        self, cache: Tensor, sequences: Sequences, tokens: int, heads: int, rule: AttentionRule,
        takes_prompts: bool, keys_left: Tensor | None = None,
    ) -> None:  # fmt: skip
        seq_lens, table, cu_seqlens = sequences
        _, key_heads, _, block_size, head_dim = cache.shape
        self._table, self._rule, self._group = table, rule, heads // key_heads
        self._block_d = max(tuning.next_power_of_2(head_dim), 16)
        rows, max_keys = min(len(seq_lens), tokens), table.shape[1] * block_size
        self._tile = tile = tuning.attention_tile(
            tokens if takes_prompts else rows, not takes_prompts,
            key_heads, self._group, self._block_d, cache.dtype,
        )  # fmt: skip
        tile_tokens, split_keys = tile.block_m // self._group, tile.split_keys
        max_tiles = usual_tiles = rows
        if takes_prompts:
            max_tiles = tokens // tile_tokens + rows
            usual_tiles = tokens // tile_tokens + min(rows, tuning.USUAL_PROMPTS)
        elif cu_seqlens is not None:
            split_keys = min(split_keys, tuning.MIXED_SPLIT_KEYS)
        max_splits = min(max_keys, rule.window or max_keys) // split_keys
        partials = tuning.attention_partials(max_tiles, key_heads, max_splits, not takes_prompts)
        self._grid = key_heads, min(max(usual_tiles, partials), MAX_PROGRAMS)

        self._items = seq_lens.new_empty(max_tiles + partials, len(WorkItem._fields))
        self._num_items = seq_lens.new_empty(1)
        self._log_sums = cache.new_empty(partials * key_heads * tile.block_m, dtype=torch.float32)
        self._partial = self._log_sums.new_empty(len(self._log_sums), self._block_d)
        self._arrivals = seq_lens.new_zeros(partials * key_heads)
        block_items, block_sequences = tuning.attention_plan_tile(len(seq_lens))
        plan_attention_kernel[(tuning.cdiv(len(self._items), block_items),)](
            cu_seqlens_ptr=cu_seqlens, seq_lens_ptr=seq_lens, keys_left_ptr=keys_left,
            num_sequences=len(seq_lens), num_tokens=tokens, max_keys=max_keys,
            window=rule.window or NO_WINDOW, takes_prompts=int(takes_prompts),
            tile_tokens=tile_tokens, tile_keys=tile.block_n,
            min_split_keys=split_keys, max_partials=partials,
            items_ptr=self._items, max_items=len(self._items), num_items_ptr=self._num_items,
            BLOCK_ITEMS=block_items, BLOCK_SEQUENCES=block_sequences, **NO_SPILLS,
        )  # fmt: skip

    def run(
        self, q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor,
        out_log_sums: Tensor | None, is_chained: bool,
    ) -> None:  # fmt: skip
        tile, rule = self._tile, self._rule
        paged_attention_kernel[self._grid](
            q_ptr=q, out_ptr=out, out_log_sums_ptr=out_log_sums, num_tokens=len(q),
            cache_ptr=cache, cache_block_stride=cache.stride(0), num_blocks=len(cache),
            table_ptr=self._table, table_row_stride=self._table.stride(0),
            items_ptr=self._items, num_items_ptr=self._num_items,
            partial_ptr=self._partial, log_sums_ptr=self._log_sums, arrivals_ptr=self._arrivals,
            scale=float(rule.scale), softcap=float(rule.softcap) or None,
            window=rule.window or NO_WINDOW, sinks_ptr=sinks,
            GROUP=self._group, HEAD_DIM=cache.shape[4], BLOCK_SIZE=cache.shape[3],
            BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_D=self._block_d,
            num_warps=tile.warps, num_stages=tile.stages, **NO_SPILLS, **chaining(is_chained),
        )  # fmt: skip


@triton.jit(
    do_not_specialize=["num_tokens", "num_blocks", "table_row_stride", "window"],
    do_not_specialize_on_alignment=["table_ptr"],
)
def paged_attention_kernel(
    q_ptr: tl.tensor, out_ptr: tl.tensor, out_log_sums_ptr: tl.tensor, num_tokens: tl.tensor,
    cache_ptr: tl.tensor, cache_block_stride: tl.tensor, num_blocks: tl.tensor,
    table_ptr: tl.tensor, table_row_stride: tl.tensor,
    items_ptr: tl.tensor, num_items_ptr: tl.tensor,
    partial_ptr: tl.tensor, log_sums_ptr: tl.tensor, arrivals_ptr: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, window: tl.tensor, sinks_ptr: tl.tensor,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out = softmax(softcap(scale * q @ K.T)) @ V, causal and within a sliding window.

    q, out:       [num_tokens, key_heads * GROUP, HEAD_DIM]
    out_log_sums: [key_heads * GROUP, num_tokens], or None. An item that resumes finds the attention
                  to its tile's other keys in `out`, and here its log-sum-exp
    cache:        [num_blocks, key_heads, 2, BLOCK_SIZE, HEAD_DIM], the keys and then the values
    sinks:        [key_heads * GROUP], or None. The first split of a tile starts from this score
    table:        [sequences, blocks], the block table
    items:        [num_items, fields of WorkItem], from `plan_attention_kernel`
    partial:      [partials, key_heads, BLOCK_M, BLOCK_D], each split's output
    log_sums:     [partials, key_heads, BLOCK_M], each split's log-sum-exp, in base 2
    arrivals:     [partials, key_heads], which counts finished splits and is 0 between launches

    Grid: (key head, program). The programs take the items in turn.

    A tile has up to BLOCK_M // GROUP tokens, with all the query heads that share the key head. If
    its keys are split among programs, the last of them to finish merges their results in a fixed
    order, so there is no second launch and no program waits for another.
    """
    await_input(CHAINED)
    key_head, key_heads = tl.program_id(0), tl.num_programs(0)
    cache_ptr += key_head * 2 * BLOCK_SIZE * HEAD_DIM
    for index in tl.range(
        tl.program_id(1), tl.load(num_items_ptr), tl.num_programs(1), disable_licm=True
    ):
        item = load_item(items_ptr, index)
        row, dim = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
        token, head = (item.first_token + row // GROUP).to(tl.int64), key_head * GROUP + row % GROUP
        row_mask = row // GROUP < item.num_tokens
        q_mask = row_mask[:, None] & (dim < HEAD_DIM)
        q_offsets = (token * key_heads * GROUP + head)[:, None] * HEAD_DIM + dim
        queries = tl.load(q_ptr + q_offsets, mask=q_mask, other=0)
        positions = (item.position + row // GROUP)[:, None]
        blocks_ptr = table_ptr + item.sequence.to(tl.int64) * table_row_stride

        # FlashAttention's online softmax, in base 2.
        row_max, row_sum = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
        out = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        if sinks_ptr is not None:
            has_sink = row_mask & (item.split == 0)
            sinks = tl.load(sinks_ptr + head, mask=has_sink, other=0).to(tl.float32)
            row_max = tl.where(has_sink, tl.maximum(sinks * LOG2_E, LOWEST), LOWEST)
            row_sum = has_sink.to(tl.float32)
        if out_log_sums_ptr is not None:
            resumes = row_mask & (item.resumes != 0)
            log_sum_ptrs = out_log_sums_ptr + head.to(tl.int64) * num_tokens + token
            row_max = tl.load(log_sum_ptrs, mask=resumes, other=LOWEST) * LOG2_E
            out = tl.load(out_ptr + q_offsets, mask=q_mask & resumes[:, None], other=0)
            out, row_sum = out.to(tl.float32), resumes.to(tl.float32)
        for start in range(item.first_key, item.end_key, BLOCK_N):
            key = start + tl.arange(0, BLOCK_N)
            key_mask = key < item.end_key
            block = tl.load(blocks_ptr + key // BLOCK_SIZE, mask=key_mask, other=0)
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
            is_visible = (distance >= 0) & (distance < window) & (key[None, :] < item.end_key)
            scores = tl.where(is_visible, scores * LOG2_E, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, axis=1))
            weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, axis=1)
            out = dot(weights.to(values.dtype), values, out * rescale[:, None])
        row_sum = tl.where(row_sum == 0, 1, row_sum)  # a row that only pads the batch sees no key
        out /= row_sum[:, None]

        if item.num_splits == 1:
            tl.store(out_ptr + q_offsets, out, mask=q_mask)
        else:
            first, split_rows = item.first_partial * key_heads + key_head, key_heads * BLOCK_M
            rows = first * BLOCK_M + item.split * split_rows + row
            tl.store(partial_ptr + rows[:, None] * BLOCK_D + dim, out, mask=q_mask)
            tl.store(log_sums_ptr + rows, row_max + tl.log2(row_sum))
            # One thread runs the atomic. After the barrier, its release covers all their stores.
            tl.debug_barrier()
            if tl.atomic_add(arrivals_ptr + first, 1, sem="acq_rel") == item.num_splits - 1:
                tl.store(arrivals_ptr + first, 0)  # for the next layer
                merged = _merge_splits(
                    partial_ptr, log_sums_ptr, first * BLOCK_M + row, split_rows, item.num_splits,
                    dim, q_mask,
                )  # fmt: skip
                tl.store(out_ptr + q_offsets, merged, mask=q_mask)


@triton.jit
def _merge_splits(
    partial_ptr: tl.tensor, log_sums_ptr: tl.tensor, first_rows: tl.tensor, split_rows: tl.tensor,
    num_splits: tl.tensor, dim: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The splits' outputs, weighted by the softmax of their log-sum-exps.

    The loads bypass the L1 cache, which may still hold these addresses from an earlier layer.
    """
    row_max = tl.full(first_rows.shape, LOWEST, tl.float32)
    row_sum, out = tl.zeros(first_rows.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
    for split in tl.range(num_splits, num_stages=1):
        rows = first_rows + split * split_rows
        log_sum = tl.load(log_sums_ptr + rows, cache_modifier=".cg")
        partial_ptrs = partial_ptr + rows[:, None] * dim.shape[1] + dim
        split_out = tl.load(partial_ptrs, mask=mask, other=0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, log_sum)
        weight, rescale = tl.exp2(log_sum - new_max), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + weight
        out = out * rescale[:, None] + split_out * weight[:, None]
    return out / row_sum[:, None]
