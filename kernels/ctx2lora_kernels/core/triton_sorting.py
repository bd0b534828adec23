"""The sort into segments in Triton: a stable counting sort in one launch.

Each segment has a program, which reads all the ids. They lie in the L2 cache, and so there are no
atomics and no program waits for another. Ids that are out of range count as one more segment.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import FEW_REGISTERS, on_device_of


def sort_by_expert(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    sizes = ids.numel(), num_experts, num_experts + 1
    order, counts, starts = (ids.new_empty(size, dtype=torch.int32) for size in sizes)
    with on_device_of(ids):
        sort_kernel[(num_experts + 1,)](
            ids_ptr=ids, order_ptr=order, counts_ptr=counts, starts_ptr=starts,
            num_items=ids.numel(), num_segments=num_experts,
            BLOCK=tuning.sort_block(ids.numel()), num_warps=tuning.SORT_WARPS, **FEW_REGISTERS,
        )  # fmt: skip
    return order, counts, starts


@triton.jit
def _load_segments(
    ids_ptr: tl.tensor, items: tl.tensor, mask: tl.tensor, num_segments: tl.tensor
) -> tl.tensor:
    """The segment of each item. A masked item is in none."""
    ids = tl.load(ids_ptr + items, mask=mask, other=0)
    segments = tl.where((ids >= 0) & (ids < num_segments), ids.to(tl.int32), num_segments)
    return tl.where(mask, segments, num_segments + 1)


@triton.jit
def measure_segment(
    ids_ptr: tl.tensor, num_items: tl.tensor, num_segments: tl.tensor, segment: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The number of items in earlier segments, and in this one."""
    before, inside = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_items.to(tl.int64), BLOCK):
        items = tl.arange(0, BLOCK) + first
        segments = _load_segments(ids_ptr, items, items < num_items, num_segments)
        before += (segments < segment).to(tl.int32)
        inside += (segments == segment).to(tl.int32)
    return tl.sum(before), tl.sum(inside)


@triton.jit
def list_segment(
    ids_ptr: tl.tensor, num_items: tl.tensor, num_segments: tl.tensor, segment: tl.tensor,
    row_order_ptr: tl.tensor, items_per_row: tl.tensor, out_ptr: tl.tensor, capacity: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Writes up to `capacity` of the segment's items to `out`, and returns how many.

    They ascend, unless `row_order` gives the order in which rows of items are visited.
    """
    count = 0
    for first in range(0, num_items.to(tl.int64), BLOCK):
        items = tl.arange(0, BLOCK) + first
        mask, items = items < num_items, items.to(tl.int32)
        if row_order_ptr is not None:
            rows = tl.load(row_order_ptr + items // items_per_row, mask=mask, other=-1)
            mask = (rows >= 0) & (rows < num_items // items_per_row)
            items = rows * items_per_row + items % items_per_row
        matches = (_load_segments(ids_ptr, items, mask, num_segments) == segment).to(tl.int32)
        positions = count + tl.cumsum(matches) - 1
        tl.store(out_ptr + positions, items, mask=(matches == 1) & (positions < capacity))
        count += tl.sum(matches)
    return tl.minimum(count, capacity)


@triton.jit(
    do_not_specialize=["num_items", "num_segments"], do_not_specialize_on_alignment=["ids_ptr"]
)
def sort_kernel(
    ids_ptr: tl.tensor, order_ptr: tl.tensor, counts_ptr: tl.tensor, starts_ptr: tl.tensor,
    num_items: tl.tensor, num_segments: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """starts[s] = count(ids < s); order[starts[s]:][:counts[s]] = where(ids == s)

    ids, order: [num_items]
    counts:     [num_segments]
    starts:     [num_segments + 1]

    Grid: (segment,), with one more for the ids that are out of range.
    """
    segment = tl.program_id(0)
    start, count = measure_segment(ids_ptr, num_items, num_segments, segment, BLOCK)
    list_segment(
        ids_ptr, num_items, num_segments, segment, None, 1, order_ptr + start, count, BLOCK
    )
    tl.store(starts_ptr + segment, start)
    tl.store(counts_ptr + segment, count, mask=segment < num_segments)
