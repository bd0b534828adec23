"""One tile of a base product for few tokens, with a float or a packed weight.

The weight is the tensor cores' tall operand, so a small batch wastes none of their rows.
"""

import triton
import triton.language as tl

from ctx2lora_kernels.core.triton_chain import prefetch
from ctx2lora_kernels.core.triton_common import dot
from ctx2lora_kernels.quant.triton_dequant import FLOAT, WeightArgs, load_weight_tile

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


@triton.jit
def product_tile(
    x_ptrs: tl.tensor, token_mask: tl.tensor,
    weight: WeightArgs, first_row: tl.tensor, num_rows: tl.tensor, num_inputs: tl.tensor,
    first_step: tl.tensor, end_step: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """weight[first_row:][:BLOCK_N] @ x.T in fp32, over the given blocks of BLOCK_K inputs.

    `x_ptrs` and `token_mask` are [1, tokens], and the result is [BLOCK_N, tokens].
    """
    rows = first_row + tl.arange(0, BLOCK_N)[None, :]
    sums = tl.zeros((BLOCK_N, x_ptrs.shape[1]), tl.float32)
    for step in range(first_step, end_step):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        x = tl.load(x_ptrs + k, mask=token_mask & (k < num_inputs), other=0)
        w = load_weight_tile(weight, 0, rows, rows < num_rows, step * BLOCK_K, num_inputs, BLOCK_K)
        sums = dot(tl.trans(w.to(x.dtype)), x, sums)
    return sums
