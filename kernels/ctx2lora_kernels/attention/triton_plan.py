"""Divides a step's attention into work items, on the device and once for all layers.

An item is a tile of one sequence's new tokens, and a range of the keys that they see. Items are
listed without gaps, so empty sequences cost nothing, and a context is split in proportion to its
length, so one long sequence among many short ones does not hold up the step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ctx2lora_kernels.core import tuning

MAX_SPLITS = tl.constexpr(tuning.MAX_ATTENTION_SPLITS)


class WorkItem(NamedTuple):
    sequence: tl.tensor
    first_token: tl.tensor  # in the step
    num_tokens: tl.tensor
    position: tl.tensor  # of the first token, in its sequence
    first_key: tl.tensor
    end_key: tl.tensor
    split: tl.tensor  # which of the tile's items this is
    num_splits: tl.tensor
    first_partial: tl.tensor  # where the results of the tile's splits go, if it has several
    resumes: tl.tensor  # whether it starts from the result that another kernel has left


ITEM_FIELDS = tl.constexpr(len(WorkItem._fields))


@triton.jit
def load_item(items_ptr: tl.tensor, index: tl.tensor) -> WorkItem:
    item_ptr = items_ptr + index * ITEM_FIELDS
    return WorkItem(
        tl.load(item_ptr), tl.load(item_ptr + 1), tl.load(item_ptr + 2), tl.load(item_ptr + 3),
        tl.load(item_ptr + 4), tl.load(item_ptr + 5), tl.load(item_ptr + 6), tl.load(item_ptr + 7),
        tl.load(item_ptr + 8), tl.load(item_ptr + 9),
    )  # fmt: skip


@triton.jit
def _load_within(ptrs: tl.tensor, mask: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(ptrs, mask=mask, other=0), 0), most)


@triton.jit
def _gather(by_sequence: tl.tensor, is_owner: tl.tensor) -> tl.tensor:
    """For each item, the value of the sequence that it belongs to."""
    return tl.sum(tl.where(is_owner, by_sequence[None, :], 0), axis=1)


@triton.jit(
    do_not_specialize=[
        "num_sequences", "num_tokens", "max_keys", "window", "takes_prompts", "tile_tokens",
        "tile_keys", "min_split_keys", "max_partials", "max_items",
    ],
    do_not_specialize_on_alignment=["cu_seqlens_ptr", "seq_lens_ptr"],
)  # fmt: skip
def plan_attention_kernel(
    cu_seqlens_ptr: tl.tensor, seq_lens_ptr: tl.tensor, keys_left_ptr: tl.tensor,
    num_sequences: tl.tensor, num_tokens: tl.tensor, max_keys: tl.tensor, window: tl.tensor,
    takes_prompts: tl.tensor, tile_tokens: tl.tensor, tile_keys: tl.tensor,
    min_split_keys: tl.tensor, max_partials: tl.tensor,
    items_ptr: tl.tensor, max_items: tl.tensor, num_items_ptr: tl.tensor,
    BLOCK_ITEMS: tl.constexpr, BLOCK_SEQUENCES: tl.constexpr,
) -> None:  # fmt: skip
    """items[:num_items] = the work of the sequences with one new token, or of those with more

    cu_seqlens: [num_sequences + 1], or None if each sequence has one token
    seq_lens:   [num_sequences], of at most `max_keys`
    keys_left:  [num_sequences] or None. Another kernel has attended to the keys from there on
    items:      [max_items, fields of WorkItem]

    The tiles that are split have at most `max_partials` items in all.

    Grid: (block of items,). Each program holds all the sequences.
    """
    sequences = tl.arange(0, BLOCK_SEQUENCES)
    mask = sequences < num_sequences
    begins, counts = sequences, mask.to(tl.int32)
    if cu_seqlens_ptr is not None:
        begins = _load_within(cu_seqlens_ptr + sequences, mask, num_tokens)
        counts = _load_within(cu_seqlens_ptr + sequences + 1, mask, num_tokens) - begins
    seq_lens = _load_within(seq_lens_ptr + sequences, mask, max_keys)
    keys_left = seq_lens
    if keys_left_ptr is not None:
        keys_left = _load_within(keys_left_ptr + sequences, mask, seq_lens)
    is_finished = (keys_left == 0) & (seq_lens > 0)  # padding has no keys either, and gets zeros
    is_taken = (counts > 0) & ((counts > 1) == (takes_prompts != 0)) & (is_finished == 0)
    tiles = tl.where(is_taken, tl.cdiv(counts, tile_tokens), 0)
    keys = tl.maximum(keys_left - tl.maximum(tl.maximum(seq_lens - counts, 0) - window + 1, 0), 0)
    even_share = tl.cdiv(tl.sum(tiles.to(tl.int64) * keys), max_partials)
    splits = keys // tl.maximum(even_share, min_split_keys)
    splits = tl.minimum(tl.maximum(splits, 1), MAX_SPLITS).to(tl.int32)
    items, partials = tiles * splits, tl.where(splits > 1, tiles * splits, 0)
    first_items, num_items = tl.cumsum(items) - items, tl.minimum(tl.sum(items), max_items)
    tl.store(num_items_ptr, num_items, mask=tl.program_id(0) == 0)

    index = tl.program_id(0) * BLOCK_ITEMS + tl.arange(0, BLOCK_ITEMS)
    in_sequence = index[:, None] - first_items[None, :]
    is_owner = (in_sequence >= 0) & (in_sequence < items[None, :])
    number = index - _gather(first_items, is_owner)
    num_splits = tl.maximum(_gather(splits, is_owner), 1)
    split, count = number % num_splits, _gather(counts, is_owner)
    # The last tile sees the most keys, so it starts first.
    skipped = (tl.cdiv(count, tile_tokens) - 1 - number // num_splits) * tile_tokens
    seq_len, key_limit = _gather(seq_lens, is_owner), _gather(keys_left, is_owner)
    position, own_tokens = seq_len - count + skipped, tl.minimum(count - skipped, tile_tokens)
    first_key = tl.maximum(tl.maximum(position, 0) - window + 1, 0)
    end_key = tl.maximum(tl.minimum(position + own_tokens, key_limit), first_key)
    split_keys = tl.cdiv(end_key - first_key, num_splits * tile_keys) * tile_keys
    item = WorkItem(
        sequence=_gather(sequences, is_owner),
        first_token=_gather(begins, is_owner) + skipped,
        num_tokens=own_tokens,
        position=position,
        first_key=first_key + split * split_keys,
        end_key=tl.minimum(first_key + (split + 1) * split_keys, end_key),
        split=split,
        num_splits=num_splits,
        first_partial=_gather(tl.cumsum(partials) - partials, is_owner) + number - split,
        resumes=((key_limit < seq_len) & (split == 0)).to(tl.int32),
    )
    for field in tl.static_range(ITEM_FIELDS):
        tl.store(items_ptr + index * ITEM_FIELDS + field, item[field], mask=index < num_items)
