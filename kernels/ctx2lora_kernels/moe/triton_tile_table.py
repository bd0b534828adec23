"""The tile table, which sorts a layer's pairs by expert and cuts them into the products' tiles.

A pair is one of a token's k choices: `token * k + choice`. A *tile* holds up to BLOCK_M pairs of
one expert. A program reads its tile's row of the table, and then knows which weights and which
inputs to load. With two experts and tiles of two, these ids give:

    ids [1, 0, 1, 1, -1]      expert  count  pairs
                                 0      1     1
                                 1      2     0 2
                                 1      1     3
                                 2      1     4       the placeholders come last
                                 2      0             a spare tile

The number of tiles follows from the shapes, so some are spare.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_chain import await_input, chaining
from ctx2lora_kernels.core.triton_common import FEW_REGISTERS, first_tile, on_device_of
from ctx2lora_kernels.core.triton_sorting import list_segment, measure_segment
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.quant.weight import Weight

FILL_BLOCK = tl.constexpr(32)  # tiles whose expert and count are written at a time


class TileTable(NamedTuple):
    """How a layer's experts are launched. It is made once, for the up and the down projection."""

    ids: Tensor  # [tokens, k]
    headers: Tensor  # int32, [tiles, 2]: each tile's expert and count
    pairs: Tensor  # int32, [tiles, block_m]. Those past a tile's count are not written
    tile: tuning.ProductTile
    is_chained: bool


def tile_pairs(
    ids: Tensor,
    weights: Sequence[Weight],
    dtype: torch.dtype,
    lora: LoraArgs | None,
    is_chained: bool | None = None,
) -> TileTable:
    """The table for products with these stacks of `weights`.

    With adapters, an expert's pairs are sorted by slot, so that a tile meets few adapters. A step
    says whether its kernels are chained. The public op leaves that to its own tuned choice.
    """
    tokens, num_pairs, shape = ids.shape[0], ids.numel(), weights[0].shape
    schemes, pool_dtype = [each.scheme for each in weights], lora and lora.factors.dtype
    with on_device_of(ids):
        if is_chained is None:
            is_chained = tuning.is_chained("experts", tokens, dtype, pool_dtype, *shape, *schemes)
        tile = tuning.expert_tile(tokens, num_pairs, shape, schemes, dtype, pool_dtype)
        num_tiles = min(num_pairs, num_pairs // tile.block_m + shape[0] + 1)  # as in `first_tile`
        headers, pairs = (ids.new_empty(num_tiles, n, dtype=torch.int32) for n in (2, tile.block_m))
        if num_pairs:
            tile_table_kernel[(shape[0] + 1,)](
                ids_ptr=ids, num_pairs=num_pairs, num_experts=shape[0],
                headers_ptr=headers, pairs_ptr=pairs, row_order_ptr=lora and lora.rows.order,
                pairs_per_row=1 if lora is None else num_pairs // len(lora.rows.ids),
                BLOCK_M=tile.block_m, BLOCK=tuning.sort_block(num_pairs),
                num_warps=tuning.SORT_WARPS, **chaining(is_chained), **FEW_REGISTERS,
            )  # fmt: skip
    return TileTable(ids, headers, pairs, tile, is_chained)


@triton.jit(
    do_not_specialize=["num_pairs", "num_experts", "pairs_per_row"],
    do_not_specialize_on_alignment=["ids_ptr", "row_order_ptr"],
)
def tile_table_kernel(
    ids_ptr: tl.tensor, num_pairs: tl.tensor, num_experts: tl.tensor,
    row_order_ptr: tl.tensor, pairs_per_row: tl.tensor,
    headers_ptr: tl.tensor, pairs_ptr: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """pairs[expert's tiles] = where(ids == expert); headers[tile] = expert, count

    ids:       [num_pairs]
    row_order: [num_pairs / pairs_per_row] or None; the order in which the batch's rows are visited
    headers:   [num_tiles, 2]
    pairs:     [num_tiles, BLOCK_M]

    Grid: (expert,), with one more for the placeholders. Each program reads all the ids.
    """
    await_input(CHAINED)
    expert = tl.program_id(0)
    num_before, count = measure_segment(ids_ptr, num_pairs, num_experts, expert, BLOCK)
    start = first_tile(expert, num_before, BLOCK_M).to(tl.int64)
    num_tiles = first_tile(expert + 1, num_before + count, BLOCK_M) - start
    count = list_segment(
        ids_ptr, num_pairs, num_experts, expert, row_order_ptr, pairs_per_row,
        pairs_ptr + start * BLOCK_M, count, BLOCK,
    )  # fmt: skip
    for first in range(0, num_tiles, FILL_BLOCK):
        tiles = tl.arange(0, FILL_BLOCK) + first
        header_ptrs, mask = headers_ptr + (start + tiles) * 2, tiles < num_tiles
        tl.store(header_ptrs, expert, mask=mask)
        counts = tl.minimum(tl.maximum(count - tiles * BLOCK_M, 0), BLOCK_M)
        tl.store(header_ptrs + 1, counts, mask=mask)


@triton.jit
def load_header(headers_ptr: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """A tile's expert, and its number of pairs."""
    return tl.load(headers_ptr + 2 * tile).to(tl.int64), tl.load(headers_ptr + 2 * tile + 1)
