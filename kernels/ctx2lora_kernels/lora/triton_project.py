"""The candidate kernel that does a group of projections, and their adapters, in one launch.

    programs:  | adapters: shrink, then expand | weight 0 | weight 1 | weight 2 |

The adapters' programs come first, and run beside the others. With few tokens, a step is bound by
reading the weights, so the adapters add their bytes to that stream and no time of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ctx2lora_kernels.core.triton_chain import await_input
from ctx2lora_kernels.lora.triton_adapters import AdapterArgs, Blocks, Counts, adapter_program
from ctx2lora_kernels.quant.triton_dequant import WeightArgs
from ctx2lora_kernels.quant.triton_product import prefetch_tile, product_tile, split_steps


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
def _base_program(
    product: ProductArgs, program: tl.tensor, num_tokens: tl.tensor, num_splits: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies BLOCK_N rows of the weight with BLOCK_M tokens, over one split of the inputs."""
    token_blocks = tl.cdiv(num_tokens, BLOCK_M)
    program, first_token = program // token_blocks, program % token_blocks * BLOCK_M
    first_row, split = program // num_splits * BLOCK_N, program % num_splits
    num_inputs, width = product.num_inputs, product.width
    first_step, end_step = split_steps(num_inputs, split, num_splits, BLOCK_K)
    if CHAINED:
        prefetch_tile(product.weight, first_row, width, num_inputs, first_step, BLOCK_N, BLOCK_K)
    await_input(CHAINED)
    tokens = (first_token + tl.arange(0, BLOCK_M))[None, :].to(tl.int64)
    sums = product_tile(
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


@triton.jit(do_not_specialize=[*Counts._fields, "tile_programs", "num_shares", "num_splits"])
def project_kernel(
    products: tl.tuple, num_tokens: tl.tensor, num_splits: tl.tensor, NUM_PRODUCTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    adapters: AdapterArgs, num_groups: tl.tensor, num_rows: tl.tensor, tokens_per_row: tl.tensor,
    tile_programs: tl.tensor, num_shares: tl.tensor, blocks: Blocks, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """products[p].sums.sum(1) = x @ weight.T + bias
    adapters.out[p] as `expand_kernel` writes it, from the shrink of x

    `products` has a `ProductArgs` for each projection p, so each weight keeps its own storage and
    form. It may be empty. Or `adapters` may be None, along with its counts.

    Grid: (program,). The adapters' come first, and then each weight's
    [blocks of rows, splits, blocks of tokens].
    """
    program = tl.program_id(0)
    if num_groups is not None:
        num_programs = tile_programs * len(adapters.widths) * num_shares
        if program < num_programs:
            await_input(CHAINED)
            counts = Counts(num_groups, num_rows, tokens_per_row, num_tokens)
            adapter_program(adapters, counts, program, tile_programs, num_shares, blocks)
        program -= num_programs
    for p in tl.static_range(NUM_PRODUCTS):
        num_programs = tl.cdiv(products[p].width, BLOCK_N) * num_splits
        num_programs *= tl.cdiv(num_tokens, BLOCK_M)
        if (program >= 0) & (program < num_programs):
            _base_program(
                products[p], program, num_tokens, num_splits, BLOCK_M, BLOCK_N, BLOCK_K, CHAINED
            )
        program -= num_programs
