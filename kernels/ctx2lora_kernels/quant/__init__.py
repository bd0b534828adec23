"""Packed weights, and products with them."""

from ctx2lora_kernels.quant.linear import packed_linear_op
from ctx2lora_kernels.quant.packed_tensor import PackedTensor, as_weight
from ctx2lora_kernels.quant.weight import (
    BLOCK_COLUMNS,
    TILE_ROWS,
    UNIT_COLUMNS,
    ZERO_POINTS,
    Codes,
    Form,
    pack,
)
