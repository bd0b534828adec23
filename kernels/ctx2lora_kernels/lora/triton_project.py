"""The candidate kernel that does a group of projections, and their adapters, in one launch.

    programs:  | adapters: shrink, then expand | weight 0 | weight 1 | weight 2 |

The adapters' programs come first, and run beside the others. With few tokens, a step is bound by
reading the weights, so the adapters add their bytes to that stream and no time of their own.
"""

import triton
import triton.language as tl

from ctx2lora_kernels.core.triton_chain import await_input
from ctx2lora_kernels.lora.triton_adapters import AdapterArgs, Blocks, Counts, adapter_program
from ctx2lora_kernels.quant.triton_product import product_program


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
        token_blocks = tl.cdiv(num_tokens, BLOCK_M)
        num_programs = tl.cdiv(products[p].width, BLOCK_N) * num_splits * token_blocks
        if (program >= 0) & (program < num_programs):
            token_block, rest = program % token_blocks, program // token_blocks
            product_program(
                products[p], token_block, rest // num_splits, rest % num_splits,
                num_tokens, num_splits, BLOCK_M, BLOCK_N, BLOCK_K, CHAINED,
            )  # fmt: skip
        program -= num_programs
