"""The sort by expert in Triton. Each expert's program reads all the ids, which lie in the L2 cache,
so one launch does it with no atomics and no program waits for another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import on_device_of

BLOCK = tl.constexpr(tuning.SORT_BLOCK)


def sort_by_expert(
    ids: Tensor, experts: int, row_order: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """With `row_order`, an expert's pairs come in that order of the batch's rows."""
    order, counts, offsets = (
        ids.new_empty(size, dtype=torch.int32) for size in (ids.numel(), experts, experts + 1)
    )
    with on_device_of(ids):
        sort_kernel[(experts + 1,)](
            ids, order, counts, offsets, ids.numel(), experts,
            row_order, 1 if row_order is None else ids.numel() // len(row_order),
            num_warps=tuning.SORT_WARPS,
        )  # fmt: skip
    return order, counts, offsets


@triton.jit
def _buckets(ids: tl.tensor, pair: tl.tensor, pairs: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Placeholders go in the bucket after the last expert, and what lies past the end in none."""
    expert = tl.load(ids + pair, mask=pair < pairs, other=0)
    return tl.where(
        pair < pairs, tl.where((expert >= 0) & (expert < experts), expert, experts), experts + 1
    )


@triton.jit(
    do_not_specialize=["pairs", "experts", "pairs_per_row"], do_not_specialize_on_alignment=["ids"]
)
def sort_kernel(
    ids: tl.tensor, order: tl.tensor, counts: tl.tensor, offsets: tl.tensor,
    pairs: tl.tensor, experts: tl.tensor, row_order: tl.tensor, pairs_per_row: tl.tensor,
) -> None:  # fmt: skip
    mine, blocks = tl.program_id(0), tl.cdiv(pairs.to(tl.int64), BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for block in range(blocks):
        earlier += (_buckets(ids, tl.arange(0, BLOCK) + block * BLOCK, pairs, experts) < mine).to(
            tl.int32
        )
    start = tl.sum(earlier)
    end = start
    for block in range(blocks):
        pair = tl.arange(0, BLOCK) + block * BLOCK
        if row_order is not None:
            row = tl.load(row_order + pair // pairs_per_row, mask=pair < pairs, other=-1)
            pair = tl.where(row >= 0, row * pairs_per_row + pair % pairs_per_row, pairs).to(
                pair.dtype
            )
        is_mine = (_buckets(ids, pair, pairs, experts) == mine).to(tl.int32)
        place = end + tl.cumsum(is_mine) - 1
        tl.store(order + place, pair, mask=(is_mine == 1) & (place < pairs))
        end += tl.sum(is_mine)
    tl.store(offsets + mine, start)
    tl.store(counts + mine, end - start, mask=mine < experts)
