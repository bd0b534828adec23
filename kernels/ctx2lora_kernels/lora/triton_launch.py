"""Launches the adapters' kernels, for the pool and for stacks. Grids depend on shapes alone."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.triton_chain import chaining
from ctx2lora_kernels.core.triton_common import constant, register_limit
from ctx2lora_kernels.core.tuning import cdiv
from ctx2lora_kernels.lora.entries import MAX_RANK
from ctx2lora_kernels.lora.triton_adapters import (
    AdapterArgs,
    Blocks,
    StackPointers,
    expand_kernel,
    shrink_kernel,
)
from ctx2lora_kernels.lora.triton_pool import LoraPointers
from ctx2lora_kernels.lora.triton_project import project_kernel
from ctx2lora_kernels.quant.triton_product import ProductArgs


class Adapters(NamedTuple):
    """The adapters of projections that share an input."""

    factors: LoraPointers | StackPointers
    rows: Segments  # by group
    num_groups: int
    num_rows: int
    tokens_per_row: int
    num_tokens: int
    num_inputs: int
    widths: tuple[int, ...]
    rank_hint: int  # for stacks, their rank
    dtype: torch.dtype  # of the factors

    @property
    def stack_rank(self) -> int:
        return self.rank_hint if isinstance(self.factors, StackPointers) else 0

    def new_shrunk(self, like: Tensor, splits: int) -> Tensor:
        shape = splits, len(self.widths), self.num_tokens, self.stack_rank or MAX_RANK
        return like.new_empty(shape, dtype=torch.float32)

    def tile_programs(self, block_m: int) -> int:
        if self.rows.order is None:
            return self.num_tokens
        return tuning.tile_programs(self.num_tokens, self.num_groups, block_m)

    def count_splits(self, blocks: tuning.AdapterBlocks) -> int:
        """For the shrink, which must fill the GPU even if all tokens share one adapter."""
        tiles = self.num_tokens if self.rows.order is None else cdiv(self.num_tokens, blocks.m)
        programs = tiles * self.rank_shares(blocks) * len(self.widths)
        return tuning.shrink_splits(programs, self.num_inputs, blocks.m)

    def rank_shares(self, blocks: tuning.AdapterBlocks) -> int:
        return cdiv(max(self.rank_hint, 1), blocks.shrink_r)

    def arguments(
        self, x: Tensor | None, shrunk: Tensor, outs: Sequence[Tensor], is_in_place: bool
    ) -> AdapterArgs:
        return AdapterArgs(
            self.rows, self.factors,
            x_ptr=x, x_row_stride=0 if x is None else x.stride(0),
            tokens_per_input=1 if x is None else self.num_tokens // x.shape[0],
            num_inputs=self.num_inputs, shrunk_ptr=shrunk,
            out_ptrs=tuple(outs), out_row_strides=tuple(out.stride(0) for out in outs),
            widths=self.widths,
            IN_PLACE=constant(is_in_place), STACK_RANK=constant(self.stack_rank),
        )  # fmt: skip


def shrink(
    adapters: Adapters, x: Tensor, shrunk: Tensor, blocks: tuning.AdapterBlocks, is_chained: bool
) -> None:
    splits = shrunk.shape[0]
    shares = adapters.rank_shares(blocks) * splits
    shrink_kernel[adapters.tile_programs(blocks.m), shares, len(adapters.widths)](
        args=adapters.arguments(x, shrunk, (), is_in_place=False),
        num_groups=adapters.num_groups, num_rows=adapters.num_rows,
        tokens_per_row=adapters.tokens_per_row, num_tokens=adapters.num_tokens,
        num_splits=splits, blocks=_constants(blocks),
        num_warps=blocks.warps, **chaining(is_chained), **register_limit(blocks.shrink_registers),
    )  # fmt: skip


def expand(
    adapters: Adapters,
    shrunk: Tensor,
    outs: Sequence[Tensor],
    blocks: tuning.AdapterBlocks,
    is_chained: bool,
    is_in_place: bool = True,
) -> None:
    tile_programs, projections = adapters.tile_programs(blocks.m), len(adapters.widths)
    splits = shrunk.shape[0]
    shares = tuning.expand_shares(tile_programs * projections, max(adapters.widths), blocks.n)
    expand_kernel[tile_programs, shares, projections](
        args=adapters.arguments(None, shrunk, outs, is_in_place),
        num_groups=adapters.num_groups, num_rows=adapters.num_rows,
        tokens_per_row=adapters.tokens_per_row, num_tokens=adapters.num_tokens,
        num_splits=splits, MAX_SPLITS=tuning.max_splits(blocks.m) if splits > 1 else 1,
        blocks=_constants(blocks),
        num_warps=blocks.warps, **chaining(is_chained), **register_limit(blocks.registers),
    )  # fmt: skip


def adapt_in_place(
    adapters: Adapters, x: Tensor, outs: Sequence[Tensor], kernel: tuning.LoraKernel
) -> None:
    """Adds the adapters to base products that are done."""
    job = "lora on stacks" if adapters.stack_rank else "lora"
    sizes = adapters.num_inputs, sum(adapters.widths)
    is_chained = tuning.is_chained(job, adapters.num_tokens, x.dtype, adapters.dtype, *sizes)
    if kernel.path == "one launch":
        in_one_launch(x, (), tuning.NO_PRODUCT, adapters, outs, is_chained)
        return
    blocks = tuning.adapter_blocks(kernel.block_m, adapters.rank_hint, x.dtype, adapters.dtype)
    shrunk = adapters.new_shrunk(x, adapters.count_splits(blocks))
    shrink(adapters, x, shrunk, blocks, is_chained)
    expand(adapters, shrunk, outs, blocks, is_chained)


def in_one_launch(
    x: Tensor,
    products: tuple[ProductArgs, ...],
    tile: tuning.ProjectionTile,
    adapters: Adapters | None,
    outs: Sequence[Tensor],
    is_chained: bool,
) -> None:
    """Beside products, the adapters write their deltas to `outs`. Alone, they work in place."""
    splits = products[0].sums_ptr.shape[1] if products else 1
    programs = splits * tuning.product_programs(len(x), [each.width for each in products], tile)
    arguments, blocks, tile_programs, shares, registers = None, None, 0, 0, tile.registers
    if adapters is not None:
        blocks = tuning.adapter_program_blocks(x.dtype, adapters.dtype)
        tile_programs, projections = adapters.tile_programs(blocks.m), len(adapters.widths)
        shares = tuning.adapter_program_shares(
            tile_programs * projections, max(adapters.widths), is_alone=not products
        )
        arguments = adapters.arguments(x, adapters.new_shrunk(x, shares), outs, not products)
        programs += tile_programs * projections * shares
        registers = max(registers, blocks.registers)
    project_kernel[(programs,)](
        products=products, num_tokens=adapters.num_tokens if adapters else len(x),
        num_splits=splits, NUM_PRODUCTS=len(products),
        BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_K=tile.block_k,
        adapters=arguments, num_groups=adapters and adapters.num_groups,
        num_rows=adapters and adapters.num_rows,
        tokens_per_row=adapters and adapters.tokens_per_row,
        tile_programs=tile_programs, num_shares=shares, blocks=blocks and _constants(blocks),
        num_warps=tile.warps, num_stages=tile.stages,
        **chaining(is_chained), **register_limit(registers),
    )  # fmt: skip


@cache
def _constants(blocks: tuning.AdapterBlocks) -> Blocks:
    return Blocks(*map(constant, blocks[: len(Blocks._fields)]))
