"""One tile of a base product for few tokens, with a float or a packed weight.

A float weight is the tensor cores' tall left operand, so a small batch wastes none of their rows.
So is a packed one in the candidate, `triton_registers.py`. The plain packed product keeps it on the
right, where on an H100 its trip through shared memory takes far fewer barriers.
"""

import triton
import triton.language as tl

from ctx2lora_kernels.core.triton_chain import prefetch
from ctx2lora_kernels.core.triton_common import dot
from ctx2lora_kernels.quant.triton_dequant import (
    FLOAT,
    TILE_ROWS,
    UNIT_COLUMNS,
    WeightArgs,
    load_weight_tile,
)
from ctx2lora_kernels.quant.triton_registers import product_in_registers

LINE_BITS = tl.constexpr(128 * 8)  # of a line of the L2 cache
PREFETCH_LINES = tl.constexpr(4)  # of each row of the weight


@triton.jit
def split_steps(
    num_inputs: tl.tensor, split: tl.tensor, num_splits: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """The first block of inputs that a split multiplies, and the end of its blocks."""
    num_steps = tl.cdiv(num_inputs, BLOCK_K)
    return split * num_steps // num_splits, (split + 1) * num_steps // num_splits


@triton.jit
def prefetch_tile(
    weight: WeightArgs, first_row: tl.tensor, num_rows: tl.tensor, num_inputs: tl.tensor,
    first_step: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Asks the L2 cache for the weights that `product_tile` will read first."""
    if weight.FORM == FLOAT:
        PER_LINE: tl.constexpr = LINE_BITS // weight.values_ptr.dtype.element_ty.primitive_bitwidth
        rows = tl.minimum(first_row + tl.arange(0, BLOCK_N), num_rows - 1).to(tl.int64)
        k = first_step * BLOCK_K + tl.arange(0, PREFETCH_LINES) * PER_LINE
        k = tl.minimum(k, num_inputs - 1).to(tl.int64)
        offsets = rows[:, None] * weight.row_stride + k[None, :] * weight.column_stride
        prefetch(weight.values_ptr + offsets)
    else:
        tiles, first = _row_tiles(first_row, num_rows, BLOCK_N), first_step * BLOCK_K
        LINES: tl.constexpr = PREFETCH_LINES * TILE_ROWS
        _prefetch_part(weight.values_ptr, tiles, first // weight.PER_WORD, weight.num_words, LINES)
        group = first // weight.GROUP
        _prefetch_part(weight.scales_ptr, tiles, group, weight.num_groups, LINES // 8)
        if weight.offsets_ptr is not None:
            _prefetch_part(weight.offsets_ptr, tiles, group, weight.num_groups, LINES // 8)
        if weight.units_ptr is not None:
            num_units = num_inputs // UNIT_COLUMNS * 2
            _prefetch_part(weight.units_ptr, tiles, first // UNIT_COLUMNS * 2, num_units, 2)


@triton.jit
def _prefetch_part(
    part_ptr: tl.tensor, tiles: tl.tensor, first: tl.tensor, row_length: tl.tensor,
    LINES: tl.constexpr,
) -> None:  # fmt: skip
    """For each tile of rows, LINES lines of a packed weight's part, from a row's field `first`."""
    PER_LINE: tl.constexpr = LINE_BITS // part_ptr.dtype.element_ty.primitive_bitwidth // TILE_ROWS
    fields = tl.minimum(first + tl.arange(0, LINES)[None, :] * PER_LINE, row_length - 1)
    prefetch(part_ptr + (tiles * row_length + fields) * TILE_ROWS)


@triton.jit
def _row_tiles(first_row: tl.tensor, num_rows: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """A packed weight's tiles that hold these rows, as a column. The last one fills the block."""
    tiles = first_row // TILE_ROWS + tl.arange(0, BLOCK_N // TILE_ROWS)[:, None]
    return tl.minimum(tiles, (num_rows - 1) // TILE_ROWS).to(tl.int64)


@triton.jit
def product_tile(
    x_ptrs: tl.tensor, token_mask: tl.tensor,
    weight: WeightArgs, first_row: tl.tensor, num_rows: tl.tensor, num_inputs: tl.tensor,
    first_step: tl.tensor, end_step: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """weight[first_row:][:BLOCK_N] @ x.T in fp32, over the given blocks of BLOCK_K inputs.

    `x_ptrs` and `token_mask` are [1, tokens], and the result is [BLOCK_N, tokens]. `first_row` is a
    multiple of BLOCK_N, and the rows past `num_rows` are not defined.
    """
    if weight.RUN > 0:
        tiles = _row_tiles(first_row, num_rows, BLOCK_N)
        return product_in_registers(
            x_ptrs, token_mask, weight, tiles, num_inputs, first_step, end_step, BLOCK_K
        )
    else:
        rows = first_row + tl.arange(0, BLOCK_N)[None, :]
        sums = tl.zeros((BLOCK_N, x_ptrs.shape[1]), tl.float32)
        sums = sums if weight.FORM == FLOAT else tl.trans(sums)
        for step in range(first_step, end_step):
            first = step * BLOCK_K
            k = first + tl.arange(0, BLOCK_K)[:, None]
            x = tl.load(x_ptrs + k, mask=token_mask & (k < num_inputs), other=0)
            w = load_weight_tile(weight, 0, rows, rows < num_rows, first, num_inputs, BLOCK_K)
            if weight.FORM == FLOAT:
                sums = dot(tl.trans(w.to(x.dtype)), x, sums)
            else:
                sums = dot(tl.trans(x), w.to(x.dtype), sums)
        return sums if weight.FORM == FLOAT else tl.trans(sums)
