"""One tile of a base product, with a float or a packed weight."""

from typing import NamedTuple

import triton
import triton.language as tl

from ctx2lora_kernels.core.triton_chain import await_input, prefetch
from ctx2lora_kernels.core.triton_common import dot
from ctx2lora_kernels.quant.triton_dequant import (
    FLOAT,
    TILE_ROWS,
    UNIT_COLUMNS,
    TiledRows,
    WeightArgs,
    dequantize,
    load_weight_tile,
)
from ctx2lora_kernels.quant.triton_registers import add_product_in_registers

LINE_BITS = tl.constexpr(128 * 8)  # of a line of the L2 cache
PREFETCH_LINES = tl.constexpr(4)  # of each row of the weight


class ProductArgs(NamedTuple):
    """One base product: sums.sum(1) = x @ weight.T + bias"""

    x_ptr: tl.tensor  # [num_tokens, num_inputs], with its columns in the weight's order
    x_row_stride: int
    weight: WeightArgs  # [width, num_inputs]
    bias_ptr: tl.tensor  # [width] or None
    sums_ptr: tl.tensor  # [num_tokens, num_splits, width]
    num_inputs: int
    width: int


@triton.jit
def product_program(
    product: ProductArgs, token_block: tl.tensor, row_block: tl.tensor, split: tl.tensor,
    num_tokens: tl.tensor, num_splits: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies BLOCK_N rows of the weight with BLOCK_M tokens, over one split of the inputs.

    The first split adds the bias.
    """
    num_inputs, width, first_row = product.num_inputs, product.width, row_block * BLOCK_N
    num_steps = tl.cdiv(num_inputs, BLOCK_K)
    first_step, end_step = split * num_steps // num_splits, (split + 1) * num_steps // num_splits
    if CHAINED:
        _prefetch_tile(product.weight, first_row, width, num_inputs, first_step, BLOCK_N, BLOCK_K)
    await_input(CHAINED)
    tokens = (token_block * BLOCK_M + tl.arange(0, BLOCK_M))[None, :].to(tl.int64)
    sums = _product_tile(
        product.x_ptr + tokens * product.x_row_stride, tokens < num_tokens,
        product.weight, first_row, width, num_inputs, first_step, end_step, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    # In the layout of the whole tile, the bias's loads are wide.
    rows = tl.broadcast_to(first_row + tl.arange(0, BLOCK_N)[:, None], sums.shape)
    if product.bias_ptr is not None:
        bias = tl.load(product.bias_ptr + rows, mask=(rows < width) & (split == 0), other=0)
        sums += bias.to(tl.float32)
    sums_ptrs = product.sums_ptr + (tokens * num_splits + split) * width + rows
    tl.store(sums_ptrs, sums, mask=(tokens < num_tokens) & (rows < width))


@triton.jit
def _prefetch_tile(
    weight: WeightArgs, first_row: tl.tensor, num_rows: tl.tensor, num_inputs: tl.tensor,
    first_step: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Asks the L2 cache for the weights that `_product_tile` will read first."""
    if weight.FORM == FLOAT:
        PER_LINE: tl.constexpr = LINE_BITS // weight.values_ptr.dtype.element_ty.primitive_bitwidth
        rows = tl.minimum(first_row + tl.arange(0, BLOCK_N), num_rows - 1).to(tl.int64)
        k = first_step * BLOCK_K + tl.arange(0, PREFETCH_LINES) * PER_LINE
        k = tl.minimum(k, num_inputs - 1).to(tl.int64)
        offsets = rows[:, None] * weight.row_stride + k[None, :] * weight.column_stride
        prefetch(weight.values_ptr + offsets)
    else:
        tiles, first = _block_tiles(first_row, num_rows, BLOCK_N, 1), first_step * BLOCK_K
        LINES: tl.constexpr = PREFETCH_LINES * TILE_ROWS
        _prefetch_part(weight.values_ptr, tiles, first // weight.PER_WORD, weight.num_words, LINES)
        group = first // weight.GROUP
        _prefetch_part(weight.scales_ptr, tiles, group, weight.num_groups, LINES // 8)
        if weight.offsets_ptr is not None:
            _prefetch_part(weight.offsets_ptr, tiles, group, weight.num_groups, LINES // 8)
        if weight.units_ptr is not None:
            _prefetch_part(weight.units_ptr, tiles, first // UNIT_COLUMNS * 2, weight.num_units, 2)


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
def block_rows(
    first_row: tl.tensor, width: tl.tensor, BLOCK_N: tl.constexpr, PARTS: tl.constexpr,
    STEP: tl.constexpr = 1,
) -> tl.tuple:  # fmt: skip
    """Every STEP-th of a block's BLOCK_N rows, and whether it exists, as [1, rows].

    The weight has PARTS parts of `width` rows, such as a gate and an up projection, and the block
    takes the same rows from each.
    """
    position = tl.arange(0, BLOCK_N // STEP)[None, :] * STEP
    rows = first_row + position % (BLOCK_N // PARTS)
    return rows + position // (BLOCK_N // PARTS) * width, rows < width


@triton.jit
def _block_tiles(
    first_row: tl.tensor, width: tl.tensor, BLOCK_N: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """The tiles of a packed weight's block, as [tiles, 1]. Tile 0 stands in for those past it."""
    rows, mask = block_rows(first_row, width, BLOCK_N, PARTS, TILE_ROWS)
    return tl.trans(tl.where(mask, rows // TILE_ROWS, 0)).to(tl.int64)


@triton.jit
def _tiled_block_rows(
    first_row: tl.tensor, width: tl.tensor, BLOCK_N: tl.constexpr, PARTS: tl.constexpr
) -> TiledRows:
    """`block_rows` for a packed weight. Triton widens the loads only if it sees each part's rows
    divided as one unbroken range.
    """
    position = tl.arange(0, BLOCK_N)[None, :]
    rows = first_row + position.to(tl.int64)
    tile, lane = rows // TILE_ROWS, rows % TILE_ROWS
    for part in tl.static_range(1, PARTS):
        rows += width - BLOCK_N // PARTS
        is_in_part = position // (BLOCK_N // PARTS) == part
        tile = tl.where(is_in_part, rows // TILE_ROWS, tile)
        lane = tl.where(is_in_part, rows % TILE_ROWS, lane)
    return TiledRows(tile, lane)


@triton.jit
def add_product(
    sums: tl.tensor, x_ptrs: tl.tensor, token_mask: tl.tensor,
    weight: WeightArgs, expert: tl.tensor, first_row: tl.tensor, width: tl.tensor,
    num_inputs: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    PARTS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """sums + x @ weight[expert, `block_rows`].T, over at least one block of BLOCK_K inputs.

    `sums` is [tokens, BLOCK_N], and `x_ptrs` and `token_mask` are [tokens, 1]. The sums of rows
    that do not exist are not defined. To decode in registers, each part must start a tile of rows.
    """
    BLOCK_N: tl.constexpr = sums.shape[1]
    if weight.RUN > 0:
        tiles = _block_tiles(first_row, width, BLOCK_N, PARTS)
        tiles += expert * (weight.num_rows // TILE_ROWS)
        sums = add_product_in_registers(
            sums, x_ptrs, token_mask, weight, tiles, num_inputs, first_step, end_step, BLOCK_K
        )
    else:
        rows, row_mask = block_rows(first_row, width, BLOCK_N, PARTS)
        if weight.FORM != FLOAT:
            tiled = _tiled_block_rows(first_row + expert * weight.num_rows, width, BLOCK_N, PARTS)
        tl.assume(first_step < end_step)  # or ptxas would wait after every wgmma
        for step in range(first_step, end_step):
            first = step * BLOCK_K
            k = first + tl.arange(0, BLOCK_K)[None, :]
            x = tl.load(x_ptrs + k, mask=token_mask & (k < num_inputs), other=0)
            if weight.FORM == FLOAT:
                w = load_weight_tile(weight, expert, rows, row_mask, first, num_inputs, BLOCK_K)
            else:
                w = dequantize(weight, tiled, row_mask, first, BLOCK_K)
            sums = dot(x, w.to(x.dtype), sums)
    return sums


@triton.jit
def _product_tile(
    x_ptrs: tl.tensor, token_mask: tl.tensor,
    weight: WeightArgs, first_row: tl.tensor, num_rows: tl.tensor, num_inputs: tl.tensor,
    first_step: tl.tensor, end_step: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """weight[first_row:][:BLOCK_N] @ x.T in fp32, over the given blocks of BLOCK_K inputs.

    `x_ptrs` and `token_mask` are [1, tokens], and the result is [BLOCK_N, tokens]. A float weight
    is the tensor cores' tall operand, so that a small batch wastes none of their rows.
    """
    sums = tl.zeros((BLOCK_N, x_ptrs.shape[1]), tl.float32)
    if weight.FORM == FLOAT:
        rows, row_mask = block_rows(first_row, num_rows, BLOCK_N, 1)
        for step in range(first_step, end_step):
            k = step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
            x = tl.load(x_ptrs + k, mask=token_mask & (k < num_inputs), other=0)
            w = load_weight_tile(weight, 0, rows, row_mask, step * BLOCK_K, num_inputs, BLOCK_K)
            sums = dot(tl.trans(w.to(x.dtype)), x, sums)
    else:
        sums = add_product(
            sums.T, x_ptrs.T, token_mask.T, weight, 0, first_row, num_rows,
            num_inputs, first_step, end_step, 1, BLOCK_K,
        ).T  # fmt: skip
    return sums
