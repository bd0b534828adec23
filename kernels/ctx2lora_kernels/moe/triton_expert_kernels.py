"""The experts' kernels. A program takes a tile of one expert's pairs, gathered as it loads them.

The pairs of a tile may have different adapters, so the low-rank products loop over those present.
"""

import triton
import triton.language as tl

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import (
    MAX_RANK,
    POOL_COUNTS,
    dot,
    dot_shrunk,
    find_segment,
    load_entry,
    locate,
    shrink_tile,
)
from ctx2lora_kernels.quant.triton_dequant import FLOAT, unpack

BLOCK_R = tl.constexpr(tuning.EXPERT_BLOCK_R)
SUM_BLOCK = tl.constexpr(tuning.SUM_BLOCK)
NO_SLOT = tl.constexpr(2**30)
COUNTS = [*POOL_COUNTS, "pairs_per_input", "pairs_per_row", "pairs", "experts"]
_jit = triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["row_slots"])


@triton.jit
def _tile_pairs(
    order: tl.tensor, first: tl.tensor, end: tl.tensor, pairs: tl.tensor, BLOCK_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    positions = first + tl.arange(0, BLOCK_M)
    pair = tl.load(
        order + positions, mask=(positions >= 0) & (positions < tl.minimum(end, pairs)), other=-1
    )
    return pair.to(tl.int64)[:, None], ((pair >= 0) & (pair < pairs))[:, None]


@triton.jit
def _slots_of(
    pair: tl.tensor, live: tl.tensor, row_slots: tl.tensor, pairs_per_row: tl.tensor
) -> tl.tensor:
    slot = tl.load(row_slots + pair // pairs_per_row, mask=live, other=-1)
    return tl.where(slot >= 0, slot, NO_SLOT)


@_jit
def shrink(
    x: tl.tensor, x_stride: tl.tensor, pairs_per_input: tl.tensor,
    order: tl.tensor, offsets: tl.tensor, pairs: tl.tensor,
    row_slots: tl.tensor, pairs_per_row: tl.tensor, factors: tl.tensor, pool_size: tl.tensor,
    table: tl.tensor, slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    shrunk: tl.tensor,
    experts: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """scale * A x for each pair that has an adapter. A tile's programs take turns at its blocks."""
    expert, first, end = find_segment(tl.program_id(0), offsets, experts + 1, 1, pairs, BLOCK_M)
    if (first >= end) | (expert == experts):
        return
    pair, live = _tile_pairs(order, first, end, pairs, BLOCK_M)
    pair_slots = _slots_of(pair, live, row_slots, pairs_per_row)
    slot, turn, programs = tl.min(pair_slots), tl.program_id(1), tl.num_programs(1)
    pool, size = locate(factors, pool_size)
    while slot < NO_SLOT:
        rank, a, _b, _gain, _bias, scale = load_entry(
            table, slot, slots, site, sites, size, inputs, outputs, experts
        )
        a += expert.to(tl.int64) * rank * inputs
        blocks = tl.cdiv(rank, BLOCK_R)
        for block in range(turn, blocks, programs):
            ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
            sums = shrink_tile(
                x + pair // pairs_per_input * x_stride, live, pool + a, ranks, rank, inputs, 0, 1
            )
            tl.store(shrunk + pair * MAX_RANK + ranks, sums * scale, mask=pair_slots == slot)
        turn = (turn + programs - blocks % programs) % programs
        slot = tl.min(tl.where(pair_slots > slot, pair_slots, NO_SLOT))


@triton.jit
def _weight_tile(
    weight: tl.tuple, expert: tl.tensor, rows: tl.tensor, live: tl.tensor, start: tl.tensor,
    inputs: tl.tensor, FORM: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if FORM == FLOAT:
        k = (start + tl.arange(0, BLOCK_K))[:, None]
        places = expert * weight[1] + rows.to(tl.int64) * weight[2] + k.to(tl.int64) * weight[3]
        return tl.load(weight[0] + places, mask=live & (k < inputs), other=0)
    else:
        return unpack(weight, expert, rows, live, start, FORM, GROUP, BLOCK_K)


@_jit
def project(
    x: tl.tensor, x_stride: tl.tensor, pairs_per_input: tl.tensor,
    order: tl.tensor, offsets: tl.tensor, pairs: tl.tensor,
    weight: tl.tuple, FORM: tl.constexpr, GROUP: tl.constexpr, bias: tl.tensor,
    row_slots: tl.tensor, pairs_per_row: tl.tensor, factors: tl.tensor, pool_size: tl.tensor,
    table: tl.tensor, slots: tl.tensor, site: tl.tensor, sites: tl.tensor,
    shrunk: tl.tensor, out: tl.tensor,
    experts: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, width: tl.tensor,
    SWIGLU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """With SWIGLU, `sums` is the gate, and `ups` the same columns of the second half."""
    expert, first, end = find_segment(tl.program_id(0), offsets, experts + 1, 1, pairs, BLOCK_M)
    if first >= end:
        return
    pair, live = _tile_pairs(order, first, end, pairs, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    out += pair * width + columns
    if expert == experts:  # the placeholders
        tl.store(out, sums, mask=live & (columns < width))
        return

    ups = sums
    expert = expert.to(tl.int64)
    x += pair // pairs_per_input * x_stride
    for start in range(0, inputs, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        left = tl.load(x + k, mask=live & (k < inputs), other=0)
        right = _weight_tile(
            weight, expert, columns, columns < width, start, inputs, FORM, GROUP, BLOCK_K
        )
        sums = dot(left, right.to(left.dtype), sums)
        if SWIGLU:
            right = _weight_tile(
                weight,
                expert,
                columns + width,
                columns < width,
                start,
                inputs,
                FORM,
                GROUP,
                BLOCK_K,
            )
            ups = dot(left, right.to(left.dtype), ups)

    if bias is not None:
        bias += expert * outputs + columns
        sums += tl.load(bias, mask=columns < width, other=0).to(tl.float32)
        if SWIGLU:
            ups += tl.load(bias + width, mask=columns < width, other=0).to(tl.float32)

    if shrunk is not None:
        pair_slots = _slots_of(pair, live, row_slots, pairs_per_row)
        slot = tl.min(pair_slots)
        pool, size = locate(factors, pool_size)
        while slot < NO_SLOT:
            rank, _a, b, _gain, _bias, _scale = load_entry(
                table, slot, slots, site, sites, size, inputs, outputs, experts
            )
            mine = pair_slots == slot
            for block in tl.range(tl.cdiv(rank, BLOCK_R), num_stages=1):
                ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)
                small = tl.load(shrunk + pair * MAX_RANK + ranks[None, :], mask=mine, other=0)
                factor = pool + b + (expert * rank + ranks[:, None]) * outputs + columns
                held = (ranks[:, None] < rank) & (columns < width)
                # Zeros in the other rows would not protect them from an infinite factor.
                sums = tl.where(
                    mine, dot_shrunk(small, tl.load(factor, mask=held, other=0), sums), sums
                )
                if SWIGLU:
                    ups = tl.where(
                        mine,
                        dot_shrunk(small, tl.load(factor + width, mask=held, other=0), ups),
                        ups,
                    )
            slot = tl.min(tl.where(pair_slots > slot, pair_slots, NO_SLOT))

    if SWIGLU:
        sums = sums * tl.sigmoid(sums) * ups
    tl.store(out, sums, mask=live & (columns < width))


@triton.jit(do_not_specialize=["k", "experts"])
def weighted_sum(
    projected: tl.tensor, ids: tl.tensor, topk_weights: tl.tensor,
    out: tl.tensor,
    k: tl.tensor, experts: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    total = tl.zeros((SUM_BLOCK,), tl.float32)
    for choice in range(k):
        pair = token * k + choice
        expert = tl.load(ids + pair)
        weight = tl.where(
            (expert >= 0) & (expert < experts), tl.load(topk_weights + pair).to(tl.float32), 0
        )
        total += weight * tl.load(
            projected + pair * width + columns, mask=columns < width, other=0
        ).to(tl.float32)
    tl.store(out + token * width + columns, total, mask=columns < width)
