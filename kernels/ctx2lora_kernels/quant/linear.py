"""The two ops on a packed matrix: its product with an input, and some of its rows as floats."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.core.dispatch import RegisteredOp
from ctx2lora_kernels.quant.weight import BLOCK_COLUMNS, Weight, to_floats

# The reference widens this many values of a weight at a time. A large head would take gigabytes.
MAX_WIDENED = 1 << 24


def reference_product(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias in fp32 or wider, for a float or a packed matrix."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if weight.int8_activations and x.is_cpu:
        order = slice(None) if weight.order is None else weight.order.long()
        x = x.clone()
        x[..., order] = _fake_quantize(x[..., order])
    outputs, inputs = weight.shape

    def product(piece: Weight, rows: slice) -> Tensor:
        return F.linear(x, to_floats(piece).to(x), None if bias is None else bias[rows].to(x))

    if outputs * inputs <= MAX_WIDENED:
        return product(weight, slice(None))
    step = max(MAX_WIDENED // inputs, 1)
    pieces = (slice(start, start + step) for start in range(0, outputs, step))
    return torch.cat([product(weight.take_rows(rows), rows) for rows in pieces], -1)


def _fake_quantize(x: Tensor) -> Tensor:
    """Rounds x to int8 and back, with a scale for each block of columns."""
    blocks = torch.unflatten(F.pad(x, (0, -x.shape[-1] % BLOCK_COLUMNS)), -1, (-1, BLOCK_COLUMNS))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).nan_to_num().round() * step).flatten(-2)[..., : x.shape[-1]]


def _reference_linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return reference_product(x, weight, bias).to(x.dtype)


def _reference_rows(ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    """`ids` is a contiguous int64 vector."""
    return to_floats(weight.take_rows(ids)).to(dtype).contiguous()


packed_linear_op = RegisteredOp(
    "packed_linear",
    _reference_linear,
    lambda x, weight, _: x.new_empty(*x.shape[:-1], weight.rows),
    "quant.triton_linear.linear",
)
packed_rows_op = RegisteredOp(
    "packed_rows",
    _reference_rows,
    lambda ids, weight, dtype: ids.new_empty(ids.shape[0], weight.inputs, dtype=dtype),
    "quant.triton_linear.rows",
)
