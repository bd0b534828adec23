"""The sort into segments in Triton: a stable counting sort in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import on_device_of

BLOCK = tl.constexpr(tuning.SORT_BLOCK)


def sort_by_expert(
    ids: Tensor, num_experts: int, row_order: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """With `row_order`, an expert's pairs come in that order of the batch's rows."""
    sizes = ids.numel(), num_experts, num_experts + 1
    order, counts, starts = (ids.new_empty(size, dtype=torch.int32) for size in sizes)
    with on_device_of(ids):
        sort_kernel[(num_experts + 1,)](
            ids_ptr=ids, row_order_ptr=row_order,
            order_ptr=order, counts_ptr=counts, starts_ptr=starts,
            num_items=ids.numel(), num_segments=num_experts,
            items_per_row=1 if row_order is None else ids.numel() // len(row_order),
            num_warps=tuning.SORT_WARPS,
        )  # fmt: skip
    return order, counts, starts


@triton.jit
def _load_segments(
    ids_ptr: tl.tensor, items: tl.tensor, num_items: tl.tensor, num_segments: tl.tensor
) -> tl.tensor:
    """An id that is out of range counts as one more segment. Items past the end are in none."""
    ids = tl.load(ids_ptr + items, mask=items < num_items, other=0)
    segments = tl.where((ids >= 0) & (ids < num_segments), ids, num_segments)
    return tl.where(items < num_items, segments, num_segments + 1)


@triton.jit(
    do_not_specialize=["num_items", "num_segments", "items_per_row"],
    do_not_specialize_on_alignment=["ids_ptr"],
)
def sort_kernel(
    ids_ptr: tl.tensor, row_order_ptr: tl.tensor,
    order_ptr: tl.tensor, counts_ptr: tl.tensor, starts_ptr: tl.tensor,
    num_items: tl.tensor, num_segments: tl.tensor, items_per_row: tl.tensor,
) -> None:  # fmt: skip
    """starts[s] = count(ids < s); order[starts[s]:][:counts[s]] = where(ids == s)

    ids, order: [num_items]
    row_order:  [num_items / items_per_row] or None; the order in which rows of items are visited
    counts:     [num_segments]
    starts:     [num_segments + 1]

    Grid: (segment,), with one more for the ids that are out of range. Every program reads all the
    ids, which lie in the L2 cache, so there are no atomics and no program waits for another.
    """
    segment, num_blocks = tl.program_id(0), tl.cdiv(num_items.to(tl.int64), BLOCK)
    num_before = tl.zeros((BLOCK,), tl.int32)
    for block in range(num_blocks):
        items = tl.arange(0, BLOCK) + block * BLOCK
        segments = _load_segments(ids_ptr, items, num_items, num_segments)
        num_before += (segments < segment).to(tl.int32)
    start = tl.sum(num_before)
    end = start
    for block in range(num_blocks):
        items = tl.arange(0, BLOCK) + block * BLOCK
        if row_order_ptr is not None:
            row = tl.load(row_order_ptr + items // items_per_row, mask=items < num_items, other=-1)
            reordered = row * items_per_row + items % items_per_row
            items = tl.where(row >= 0, reordered, num_items).to(items.dtype)
        matches = (_load_segments(ids_ptr, items, num_items, num_segments) == segment).to(tl.int32)
        positions = end + tl.cumsum(matches) - 1
        tl.store(order_ptr + positions, items, mask=(matches == 1) & (positions < num_items))
        end += tl.sum(matches)
    tl.store(starts_ptr + segment, start)
    tl.store(counts_ptr + segment, end - start, mask=segment < num_segments)
