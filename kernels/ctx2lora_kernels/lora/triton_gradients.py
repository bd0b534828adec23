"""The factors' gradients in Triton. `factor_gradients.py` has the formulas.

Both gradients have one form. One operand, X or G, is shrunk by its factor, and the result is
multiplied by the other operand. So each kernel is launched twice, with the two changing places.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import (
    NO_SPILLS,
    as_matrix,
    dot_shrunk,
    find_segment,
    on_device_of,
    shrink_tile,
)
from ctx2lora_kernels.core.tuning import cdiv
from ctx2lora_kernels.lora.entries import MAX_RANK
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.lora.triton_pool import LoraPointers, load_entry, lora_pointers

SHRUNK_WIDTH = tl.constexpr(MAX_RANK)  # the host does not know the ranks
_VARYING = ["num_slots", "num_rows", "tokens_per_row", "size"]


def factor_gradients(
    grad: Tensor, x: Tensor, offsets: Tensor, size: int, experts: int, lora: LoraArgs
) -> Tensor:
    grad, x = as_matrix(grad), as_matrix(x)
    tokens, rows, groups = len(x), len(lora.rows.ids), len(lora.table) * experts
    out = x.new_zeros(size, dtype=torch.float32)
    if not tokens or not size:
        return out
    block_m, block_r, block_n = tuning.GRADIENT_BLOCKS
    shrunk = x.new_empty(tokens, MAX_RANK, dtype=torch.float32)
    rank_shares = cdiv(max(lora.rank_hint, 1), block_r)
    shared = {
        "shrunk_ptr": shrunk, "lora": lora_pointers(lora, None), "offsets_ptr": offsets,
        "order_ptr": lora.rows.order, "starts_ptr": lora.rows.starts,
        "num_slots": len(lora.table), "num_rows": rows, "tokens_per_row": tokens // rows,
        "num_experts": experts, "num_inputs": x.shape[1], "num_outputs": grad.shape[1],
        "BLOCK_M": block_m, "BLOCK_R": block_r, "BLOCK_N": block_n,
        "num_warps": tuning.GRADIENT_WARPS, **NO_SPILLS,
    }  # fmt: skip
    tiles = min(tokens, tokens // block_m + groups)  # as `first_tile` numbers them
    with on_device_of(x):
        for is_for_a, (first, second) in ((True, (grad, x)), (False, (x, grad))):
            gradient_shrink_kernel[tiles, rank_shares](
                operand_ptr=first, row_stride=first.stride(0), FOR_A=is_for_a, **shared
            )
            gradient_sum_kernel[groups, cdiv(second.shape[1], block_n), rank_shares](
                out_ptr=out, size=size, operand_ptr=second, row_stride=second.stride(0),
                FOR_A=is_for_a, **shared,
            )  # fmt: skip
    return out


@triton.jit
def _tokens_at(
    positions: tl.tensor, end: tl.tensor, order_ptr: tl.tensor, num_rows: tl.tensor,
    tokens_per_row: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The tokens at these positions of the sorted order, and which of them exist."""
    mask = (positions >= 0) & (positions < end) & (positions // tokens_per_row < num_rows)
    rows = tl.load(order_ptr + positions // tokens_per_row, mask=mask, other=0)
    mask &= (rows >= 0) & (rows < num_rows)
    return rows.to(tl.int64) * tokens_per_row + positions % tokens_per_row, mask


@triton.jit(do_not_specialize=_VARYING[:3])
def gradient_shrink_kernel(
    operand_ptr: tl.tensor, row_stride: tl.tensor, shrunk_ptr: tl.tensor, lora: LoraPointers,
    offsets_ptr: tl.tensor, order_ptr: tl.tensor, starts_ptr: tl.tensor, num_slots: tl.tensor,
    num_rows: tl.tensor, tokens_per_row: tl.tensor, num_experts: tl.tensor, num_inputs: tl.tensor,
    num_outputs: tl.tensor, FOR_A: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """shrunk = scale * G B for the gradient of A, and scale * X A^T for that of B

    shrunk: [num_tokens, SHRUNK_WIDTH], in the sorted order

    Grid: (tile of one group's tokens, share of the ranks).
    """
    group, first, end = find_segment(
        tl.program_id(0), starts_ptr, num_slots * num_experts, tokens_per_row, BLOCK_M
    )
    slot, expert = group // num_experts, (group % num_experts).to(tl.int64)
    if first >= end or tl.load(offsets_ptr + slot) < 0:
        return
    entry = load_entry(lora, slot, num_slots, num_inputs, num_outputs, num_experts)
    width = num_outputs if FOR_A else num_inputs
    factor_ptr = (entry.b_ptr if FOR_A else entry.a_ptr) + expert * entry.rank * width
    positions = first + tl.arange(0, BLOCK_M)[:, None]
    tokens, mask = _tokens_at(positions, end, order_ptr, num_rows, tokens_per_row)
    for start in range(tl.program_id(1) * BLOCK_R, entry.rank, tl.num_programs(1) * BLOCK_R):
        ranks = start + tl.arange(0, BLOCK_R)[None, :]
        sums = shrink_tile(
            operand_ptr + tokens * row_stride, mask, factor_ptr, ranks, entry.rank, width, 0, 1,
            BLOCK_N,
        )  # fmt: skip
        tl.store(shrunk_ptr + positions * SHRUNK_WIDTH + ranks, sums * entry.scale, mask=mask)


@triton.jit(do_not_specialize=_VARYING)
def gradient_sum_kernel(
    out_ptr: tl.tensor, size: tl.tensor, operand_ptr: tl.tensor, row_stride: tl.tensor,
    shrunk_ptr: tl.tensor, lora: LoraPointers, offsets_ptr: tl.tensor, order_ptr: tl.tensor,
    starts_ptr: tl.tensor, num_slots: tl.tensor, num_rows: tl.tensor, tokens_per_row: tl.tensor,
    num_experts: tl.tensor, num_inputs: tl.tensor, num_outputs: tl.tensor, FOR_A: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """dA = shrunk^T X, or dB = G^T shrunk, over a group's tokens

    Grid: (group, block of the operand's columns, share of the ranks). A program goes through all
    of its group's tokens, so no two write the same element.
    """
    group = tl.program_id(0)
    slot, expert = group // num_experts, (group % num_experts).to(tl.int64)
    rank = load_entry(lora, slot, num_slots, num_inputs, num_outputs, num_experts).rank
    offset, stacked_rank = tl.load(offsets_ptr + slot), rank.to(tl.int64) * num_experts
    begin = tl.load(starts_ptr + group).to(tl.int64) * tokens_per_row
    end = tl.minimum(tl.load(starts_ptr + group + 1), num_rows).to(tl.int64) * tokens_per_row
    if begin >= end or offset < 0 or offset > size - stacked_rank * (num_inputs + num_outputs):
        return
    width = num_inputs if FOR_A else num_outputs
    out_ptr += offset + (0 if FOR_A else stacked_rank * num_inputs) + expert * rank * width
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    for start in range(tl.program_id(2) * BLOCK_R, rank, tl.num_programs(2) * BLOCK_R):
        ranks = start + tl.arange(0, BLOCK_R)
        sums = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)
        for first in range(begin, end, BLOCK_M):
            positions = first + tl.arange(0, BLOCK_M)[:, None]
            tokens, mask = _tokens_at(positions, end, order_ptr, num_rows, tokens_per_row)
            shrunk_ptrs = shrunk_ptr + positions * SHRUNK_WIDTH + ranks[None, :]
            shrunk = tl.load(shrunk_ptrs, mask=mask, other=0)
            operand_ptrs = operand_ptr + tokens * row_stride + columns
            operand = tl.load(operand_ptrs, mask=mask & (columns < width), other=0)
            sums = dot_shrunk(tl.trans(shrunk), operand, sums)
        places = ranks[:, None] * width + columns if FOR_A else columns * rank + ranks[:, None]
        tl.store(out_ptr + places, sums, mask=(ranks[:, None] < rank) & (columns < width))
