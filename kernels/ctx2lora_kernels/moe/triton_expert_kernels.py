"""The Triton kernels of the experts. A pair is one of a token's k choices: `token * k + choice`.

The pairs are sorted by expert. A program takes a *tile* of BLOCK_M pairs of one expert, and gathers
their inputs as it loads them. A tile's pairs may have different adapters, so the low-rank products
loop over the slots that occur in it.
"""

import triton
import triton.language as tl

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import dot, dot_shrunk, find_segment, shrink_tile
from ctx2lora_kernels.lora.triton_pool import MAX_RANK, LoraPointers, load_entry
from ctx2lora_kernels.quant.triton_dequant import WeightArgs, load_weight_tile

BLOCK_R = tl.constexpr(tuning.EXPERT_BLOCK_R)
SUM_BLOCK = tl.constexpr(tuning.SUM_BLOCK)
NO_SLOT = tl.constexpr(2**30)  # greater than any slot, so that a loop over slots ends at it
_COUNTS = ["site", "num_slots", "num_pairs", "num_experts", "pairs_per_input", "pairs_per_row"]


@triton.jit
def _load_pairs(
    order_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, num_pairs: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile's pairs and their mask, as columns."""
    positions = first + tl.arange(0, BLOCK_M)
    in_segment = (positions >= 0) & (positions < tl.minimum(end, num_pairs))
    pairs = tl.load(order_ptr + positions, mask=in_segment, other=-1)
    return pairs.to(tl.int64)[:, None], ((pairs >= 0) & (pairs < num_pairs))[:, None]


@triton.jit
def _load_slots(lora: LoraPointers, rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    slots = tl.load(lora.slots_ptr + rows, mask=mask, other=-1)
    return tl.where(slots >= 0, slots, NO_SLOT)


@triton.jit(do_not_specialize=_COUNTS)
def shrink_kernel(
    x_ptr: tl.tensor, x_row_stride: tl.tensor, pairs_per_input: tl.tensor,
    order_ptr: tl.tensor, starts_ptr: tl.tensor, num_pairs: tl.tensor, num_experts: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, pairs_per_row: tl.tensor,
    num_inputs: tl.tensor, num_outputs: tl.tensor, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """shrunk[pair] = scale * A[expert] @ x[pair // pairs_per_input], for pairs with an adapter

    x:      [num_pairs / pairs_per_input, num_inputs]
    shrunk: [num_pairs, MAX_RANK]

    Grid: (tile, worker). The blocks of ranks of a tile's adapters are dealt round to its workers.
    """
    expert, first, end = find_segment(
        tl.program_id(0), starts_ptr, num_experts + 1, 1, num_pairs, BLOCK_M
    )
    if (first >= end) | (expert == num_experts):
        return
    pairs, mask = _load_pairs(order_ptr, first, end, num_pairs, BLOCK_M)
    slots = _load_slots(lora, pairs // pairs_per_row, mask)
    slot, first_block, num_workers = tl.min(slots), tl.program_id(1), tl.num_programs(1)
    while slot < NO_SLOT:
        entry = load_entry(lora, slot, num_slots, site, num_inputs, num_outputs, num_experts)
        a_ptr = entry.a_ptr + expert.to(tl.int64) * entry.rank * num_inputs
        num_blocks = tl.cdiv(entry.rank, BLOCK_R)
        for block in range(first_block, num_blocks, num_workers):
            ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
            x_ptrs = x_ptr + pairs // pairs_per_input * x_row_stride
            sums = shrink_tile(x_ptrs, mask, a_ptr, ranks, entry.rank, num_inputs, 0, 1)
            shrunk_ptrs = lora.shrunk_ptr + pairs * MAX_RANK + ranks
            tl.store(shrunk_ptrs, sums * entry.scale, mask=slots == slot)
        first_block = (first_block + num_workers - num_blocks % num_workers) % num_workers
        slot = tl.min(tl.where(slots > slot, slots, NO_SLOT))


@triton.jit(do_not_specialize=_COUNTS)
def project_kernel(
    x_ptr: tl.tensor, x_row_stride: tl.tensor, pairs_per_input: tl.tensor,
    order_ptr: tl.tensor, starts_ptr: tl.tensor, num_pairs: tl.tensor, num_experts: tl.tensor,
    lora: LoraPointers, site: tl.tensor, num_slots: tl.tensor, pairs_per_row: tl.tensor,
    weight: WeightArgs, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    num_inputs: tl.tensor, num_outputs: tl.tensor, width: tl.tensor,
    SWIGLU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """y = weight[expert] @ x[pair // pairs_per_input] + bias[expert] + B[expert] @ shrunk[pair]
    out[pair] = silu(y[:width]) * y[width:] if SWIGLU, else y; or 0 if the pair has no expert

    x:      [num_pairs / pairs_per_input, num_inputs]
    weight: [num_experts, num_outputs, num_inputs]
    bias:   [num_experts, num_outputs] or None. `lora` may be None too
    out:    [num_pairs, width]

    Grid: (tile, block of columns).
    """
    expert, first, end = find_segment(
        tl.program_id(0), starts_ptr, num_experts + 1, 1, num_pairs, BLOCK_M
    )
    if first >= end:
        return
    pairs, mask = _load_pairs(order_ptr, first, end, num_pairs, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    column_mask = columns < width
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    out_ptr += pairs * width + columns
    if expert == num_experts:
        tl.store(out_ptr, y, mask=mask & column_mask)
        return

    up = y  # with SWIGLU, the same columns of the second half
    expert = expert.to(tl.int64)
    x_ptr += pairs // pairs_per_input * x_row_stride
    for start in range(0, num_inputs, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptr + k, mask=mask & (k < num_inputs), other=0)
        w = load_weight_tile(weight, expert, columns, column_mask, start, num_inputs, BLOCK_K)
        y = dot(x, w.to(x.dtype), y)
        if SWIGLU:
            rows = columns + width
            w = load_weight_tile(weight, expert, rows, column_mask, start, num_inputs, BLOCK_K)
            up = dot(x, w.to(x.dtype), up)

    if bias_ptr is not None:
        bias_ptr += expert * num_outputs + columns
        y += tl.load(bias_ptr, mask=column_mask, other=0).to(tl.float32)
        if SWIGLU:
            up += tl.load(bias_ptr + width, mask=column_mask, other=0).to(tl.float32)

    if lora is not None:
        slots = _load_slots(lora, pairs // pairs_per_row, mask)
        slot = tl.min(slots)
        while slot < NO_SLOT:
            entry = load_entry(lora, slot, num_slots, site, num_inputs, num_outputs, num_experts)
            has_slot = slots == slot
            for block in tl.range(tl.cdiv(entry.rank, BLOCK_R), num_stages=1):
                ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)
                shrunk_ptrs = lora.shrunk_ptr + pairs * MAX_RANK + ranks[None, :]
                shrunk = tl.load(shrunk_ptrs, mask=has_slot, other=0)
                b_rows = expert * entry.rank + ranks[:, None]
                b_ptrs = entry.b_ptr + b_rows * num_outputs + columns
                b_mask = (ranks[:, None] < entry.rank) & column_mask
                # The other pairs' zeros would not protect them from an infinite value in B.
                b = tl.load(b_ptrs, mask=b_mask, other=0)
                y = tl.where(has_slot, dot_shrunk(shrunk, b, y), y)
                if SWIGLU:
                    b = tl.load(b_ptrs + width, mask=b_mask, other=0)
                    up = tl.where(has_slot, dot_shrunk(shrunk, b, up), up)
            slot = tl.min(tl.where(slots > slot, slots, NO_SLOT))

    if SWIGLU:
        y = y * tl.sigmoid(y) * up
    tl.store(out_ptr, y, mask=mask & column_mask)


@triton.jit(do_not_specialize=["top_k", "num_experts"])
def weighted_sum_kernel(
    y_ptr: tl.tensor, ids_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor,
    top_k: tl.tensor, num_experts: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    """out[token] = sum(weights[pair] * y[pair]) over the token's pairs that have an expert

    y:            [num_tokens * top_k, width]
    ids, weights: [num_tokens, top_k]
    out:          [num_tokens, width]

    Grid: (token, block of columns).
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    total = tl.zeros((SUM_BLOCK,), tl.float32)
    for choice in range(top_k):
        pair = token * top_k + choice
        expert, weight = tl.load(ids_ptr + pair), tl.load(weights_ptr + pair).to(tl.float32)
        y = tl.load(y_ptr + pair * width + columns, mask=columns < width, other=0).to(tl.float32)
        total += tl.where((expert >= 0) & (expert < num_experts), weight, 0) * y
    tl.store(out_ptr + token * width + columns, total, mask=columns < width)
