"""Expert LoRA in Triton: the shrink, and the expand that the experts' product calls.

A tile's pairs are sorted by slot, and a *run* is a stretch of them that share an adapter. The
expand is more steps of the base product's own sum over k. Each run adds a *step* for each 16 of its
adapter's ranks, which multiplies 16 rows of B by the shrunk values of the run and by zeros for the
other pairs. So it needs no second accumulator, and a rank costs only its own steps:

    pair's slot     3   3   5   8   8   -1        step         0   1   2   3
    slot's rank    16  16  40   0   0             slot         3   5   5   5
    first step      0   0   1   -   -    -        rank block   0   0   1   2

The shrink lists each tile's steps, so that the expand is one plain loop that can be pipelined.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_chain import await_input
from ctx2lora_kernels.core.triton_common import dot, shrink_tile
from ctx2lora_kernels.lora.triton_pool import MAX_RANK, LoadedEntry, LoraPointers, load_entry
from ctx2lora_kernels.moe.triton_tile_table import load_header

BLOCK_R = tl.constexpr(tuning.EXPERT_BLOCK_R)
EXPAND_STAGES = tl.constexpr(tuning.EXPERT_EXPAND_STAGES)
MAX_STEPS = tl.constexpr(MAX_RANK.value // BLOCK_R.value)  # of one run
STEP_FIELDS = tl.constexpr(3)  # the offset of the adapter's B, its rank, and the block of ranks
NO_STEP = tl.constexpr(2**30)


class ExpandArgs(NamedTuple):
    """What the shrink leaves for the expand. Only the parts that are in use are written."""

    factors_ptr: tl.tensor  # from which the steps' offsets count, even if the pool has moved
    # In the pool's dtype, [num_pairs, MAX_RANK, terms]. In half precision a value is the sum of two
    # terms, which keep 16 bits or more, and each row of B is loaded twice to meet them.
    shrunk_ptr: tl.tensor
    # fp32, [num_pairs, MAX_STEPS]. To stay within fp16's range, a block of shrunk values counts in
    # units of a power of two. Other dtypes have no use for them.
    units_ptr: tl.tensor
    num_steps_ptr: tl.tensor  # int32, [num_tiles]
    first_steps_ptr: tl.tensor  # int32, [num_tiles, BLOCK_M]: that of each pair's run, or NO_STEP
    steps_ptr: tl.tensor  # int64, [num_tiles, BLOCK_M * MAX_STEPS, STEP_FIELDS]


@triton.jit
def _load_runs(
    pairs_ptr: tl.tensor, count: tl.tensor, lora: LoraPointers, pairs_per_row: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The first BLOCK of `count` pairs, their slots, and whether each begins a run."""
    index = tl.arange(0, BLOCK)
    pairs = tl.load(pairs_ptr + index)
    previous = tl.load(pairs_ptr + index - 1, mask=index > 0, other=0)
    slots = tl.load(lora.slots_ptr + pairs // pairs_per_row, mask=index < count, other=-1)
    has_previous = (index > 0) & (index < count)
    before = tl.load(lora.slots_ptr + previous // pairs_per_row, mask=has_previous, other=-1)
    return pairs.to(tl.int64), slots, slots != before


@triton.jit
def _number_steps(ranks: tl.tensor, begins_run: tl.tensor) -> tl.tuple:
    """For each pair, the first step of its run, and the one after the last."""
    num_steps = tl.cdiv(ranks, BLOCK_R)
    ends = tl.cumsum(tl.where(begins_run, num_steps, 0))
    return ends - num_steps, ends


@triton.jit(do_not_specialize=["num_slots", "num_experts", "pairs_per_input", "pairs_per_row"])
def shrink_kernel(
    x_ptr: tl.tensor, x_row_stride: tl.tensor, pairs_per_input: tl.tensor,
    headers_ptr: tl.tensor, pairs_ptr: tl.tensor, num_experts: tl.tensor,
    lora: LoraPointers, num_slots: tl.tensor, pairs_per_row: tl.tensor,
    out: ExpandArgs, num_inputs: tl.tensor, num_outputs: tl.tensor,
    BLOCK_M: tl.constexpr, STRIP: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """shrunk[pair] = scale * A[expert] @ x[pair // pairs_per_input], for pairs with an adapter

    x: [num_pairs / pairs_per_input, num_inputs]

    Grid: (strip, worker). A strip is STRIP pairs of a tile, since a whole tile would multiply too
    many rows of other runs. Its steps are dealt round to its workers. The last worker of a tile's
    first strip also lists the tile's steps.
    """
    await_input(CHAINED)
    strip, worker, num_workers = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    tile, first = strip * STRIP // BLOCK_M, strip * STRIP % BLOCK_M
    expert, count = load_header(headers_ptr, tile)
    if (first >= count) | (expert == num_experts):
        return
    pairs_ptr += strip * STRIP

    if (first == 0) & (worker == num_workers - 1):
        _, tile_slots, begins_tile_run = _load_runs(pairs_ptr, count, lora, pairs_per_row, BLOCK_M)
        _list_steps(
            out, tile, begins_tile_run,
            load_entry(lora, tile_slots, num_slots, num_inputs, num_outputs, num_experts),
        )  # fmt: skip

    pairs, slots, begins_run = _load_runs(pairs_ptr, count - first, lora, pairs_per_row, STRIP)
    entries = load_entry(lora, slots, num_slots, num_inputs, num_outputs, num_experts)
    first_steps, end_steps = _number_steps(entries.rank, begins_run)
    x_ptrs = (x_ptr + pairs // pairs_per_input * x_row_stride)[:, None]
    for step in range(worker, tl.max(end_steps), num_workers):
        in_run = (first_steps <= step) & (step < end_steps)
        slot = tl.max(tl.where(in_run, slots, -1))
        block = step - tl.max(tl.where(in_run, first_steps, 0))
        entry = load_entry(lora, slot, num_slots, num_inputs, num_outputs, num_experts)
        a_ptr = entry.a_ptr + expert * entry.rank * num_inputs
        ranks = block * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
        mask = in_run[:, None]
        sums = shrink_tile(x_ptrs, mask, a_ptr, ranks, entry.rank, num_inputs, 0, 1, BLOCK_K)
        _store_shrunk(out, pairs * MAX_STEPS + block, sums * entry.scale, in_run)


@triton.jit
def _store_shrunk(out: ExpandArgs, blocks: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Writes each row of fp32 `values` as the block of ranks with that row's index."""
    dtype: tl.constexpr = out.shrunk_ptr.dtype.element_ty
    if dtype == tl.float16:
        largest = tl.maximum(tl.max(tl.abs(values), axis=1), 2.0**-50)
        power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        units = power * 2.0**-14  # the largest value becomes 2^14 to 2^15
        tl.store(out.units_ptr + blocks, units, mask=mask)
        values /= units[:, None]
    if dtype != tl.float32:
        high = values.to(dtype).to(tl.float32)
        values = tl.interleave(high, values - high)
    WIDTH: tl.constexpr = values.shape[1]
    shrunk_ptrs = out.shrunk_ptr + blocks[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(shrunk_ptrs, values, mask=mask[:, None])


@triton.jit
def _list_steps(
    out: ExpandArgs, tile: tl.tensor, begins_run: tl.tensor, entries: LoadedEntry
) -> None:
    """Writes a tile's steps. `entries` has a value in each field for each pair."""
    BLOCK_M: tl.constexpr = begins_run.shape[0]
    first_steps, end_steps = _number_steps(entries.rank, begins_run)
    tl.store(out.num_steps_ptr + tile, tl.max(end_steps))
    first_step_ptrs = out.first_steps_ptr + tile * BLOCK_M + tl.arange(0, BLOCK_M)
    tl.store(first_step_ptrs, tl.where(entries.rank > 0, first_steps, NO_STEP))
    ITEM_SIZE: tl.constexpr = out.factors_ptr.dtype.element_ty.primitive_bitwidth // 8
    b_offsets = (entries.b_ptr.to(tl.int64) - out.factors_ptr.to(tl.int64)) // ITEM_SIZE
    for block in range(tl.max(end_steps - first_steps)):
        steps = first_steps + block
        step_ptrs = out.steps_ptr + (tile * BLOCK_M * MAX_STEPS + steps) * STEP_FIELDS
        mask = begins_run & (steps < end_steps)
        tl.store(step_ptrs, b_offsets, mask=mask)
        tl.store(step_ptrs + 1, entries.rank, mask=mask)
        tl.store(step_ptrs + 2, block, mask=mask)


@triton.jit
def expand_tile(
    args: ExpandArgs, tile: tl.tensor, num_steps: tl.tensor, expert: tl.tensor, pairs: tl.tensor,
    outputs: tl.tensor, mask: tl.tensor, num_outputs: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """B[expert, :, outputs] @ shrunk[pair] in fp32, with each pair's own adapter, or 0 for none.

    `pairs` is [BLOCK_M, 1], and `outputs` and their `mask` are [1, BLOCK_N].

    If one adapter's B holds inf or NaN, the other pairs' zeros turn it into NaN in their rows too.
    Looking at every B would take it through registers. So the sums are looked at instead, which is
    why they come before the base product, and only a tile that has a NaN is computed again.
    """
    sums = _sum_steps(args, tile, num_steps, expert, pairs, outputs, mask, num_outputs, False)
    total = tl.sum(sums)
    if total != total:
        sums = _sum_steps(args, tile, num_steps, expert, pairs, outputs, mask, num_outputs, True)
    return sums


@triton.jit
def _sum_steps(
    args: ExpandArgs, tile: tl.tensor, num_steps: tl.tensor, expert: tl.tensor, pairs: tl.tensor,
    outputs: tl.tensor, output_mask: tl.tensor, num_outputs: tl.tensor, CHECKS_B: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With CHECKS_B, a block of B that is not finite gives NaN to its own run alone."""
    BLOCK_M: tl.constexpr = pairs.shape[0]
    dtype: tl.constexpr = args.factors_ptr.dtype.element_ty
    TERMS: tl.constexpr = 32 // dtype.primitive_bitwidth
    first_steps = tl.load(args.first_steps_ptr + tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None])
    steps_ptr = args.steps_ptr + tile * BLOCK_M * MAX_STEPS * STEP_FIELDS
    sums = tl.zeros((BLOCK_M, outputs.shape[1]), tl.float32)
    k, units = tl.arange(0, BLOCK_R * TERMS), tl.full((BLOCK_M, 1), 1, tl.float32)
    STAGES: tl.constexpr = 1 if CHECKS_B else EXPAND_STAGES
    for step in tl.range(num_steps, num_stages=STAGES):
        step_ptr = steps_ptr + step * STEP_FIELDS
        b_ptr = args.factors_ptr + tl.multiple_of(tl.load(step_ptr), 4 * TERMS)  # 16 bytes
        rank, block = tl.load(step_ptr + 1).to(tl.int32), tl.load(step_ptr + 2).to(tl.int32)
        in_run, blocks = first_steps == step - block, pairs.to(tl.int64) * MAX_STEPS + block
        shrunk_ptrs = args.shrunk_ptr + blocks * (BLOCK_R * TERMS) + k[None, :]
        shrunk = tl.load(shrunk_ptrs, mask=in_run, other=0)
        ranks = block * BLOCK_R + k[:, None] // TERMS
        b_ptrs = b_ptr + (expert * rank + ranks) * num_outputs + outputs
        b = tl.load(b_ptrs, mask=(ranks < rank) & output_mask, other=0)
        if dtype == tl.float16:  # the sums go into this step's units, which rounds nothing
            new_units = tl.load(args.units_ptr + blocks, mask=in_run, other=1)
            sums, units = sums * (units / new_units), new_units
        if CHECKS_B:
            is_finite = tl.abs(b.to(tl.float32)) < float("inf")
            is_broken = in_run & (tl.min(is_finite.to(tl.int32)) == 0)
            shrunk = tl.where(is_broken, float("nan"), shrunk.to(tl.float32)).to(dtype)
            b = tl.where(is_finite, b.to(tl.float32), 0).to(dtype)
        sums = dot(shrunk, b, sums)
    return sums * units
