"""Quantising float weights at load time, to integers or to NF4."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora.checkpoints.formats.bitsandbytes import in_flat_blocks
from ctx2lora.checkpoints.formats.common import INTEGER_FORMS, as_tensor
from ctx2lora_kernels.quant import BLOCK_COLUMNS, TILE_ROWS, ZERO_POINTS, Codes

_VALUES_AT_ONCE = 1 << 19  # so that the temporaries stay in the CPU's cache
_NF4_BLOCK, _NESTED_BLOCK = 64, 256
# Quantiles of the normal distribution, from the QLoRA paper.
_NF4 = [-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635]
_NF4 += [-0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725]
_NF4 += [0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941]
_NF4 += [0.7229568362236023, 1]


def in_pieces(
    rows: Tensor, inputs: int, to_codes: Callable[[Tensor], Codes], dtype: torch.dtype
) -> Tensor:
    """Packs a matrix, or a stack of them, some rows at a time."""
    if rows.dim() == 3:
        return torch.stack([in_pieces(each, inputs, to_codes, dtype) for each in rows])
    step = max(_VALUES_AT_ONCE // inputs // TILE_ROWS, 1) * TILE_ROWS
    return torch.cat([as_tensor(to_codes(piece), dtype) for piece in rows.split(step)])


def to_integers(floats: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Quantises with a scale for each 32 values, like llama.cpp's Q4_0 and Q8_0."""
    return in_pieces(floats, floats.shape[-1], partial(_integers, bits=bits), dtype)


def _integers(floats: Tensor, bits: int) -> Codes:
    form, inputs = INTEGER_FORMS[bits], floats.shape[1]
    blocks = F.pad(floats.float(), (0, -inputs % BLOCK_COLUMNS)).unflatten(1, (-1, BLOCK_COLUMNS))
    lowest, highest, centre = blocks.amin(2), blocks.amax(2), ZERO_POINTS[form]
    # There is one more negative code than positive, so the sign of the scale maps the largest
    # magnitude there.
    scales = (torch.where(highest > -lowest, highest, lowest) / -centre).half()
    steps = (blocks / scales.float()[:, :, None]).nan_to_num_().round_().clamp_(-centre, centre - 1)
    codes = steps.add_(centre).to(torch.uint8).flatten(1)[:, :inputs]
    return Codes(form, codes, BLOCK_COLUMNS, scales)


def to_nf4(floats: Tensor, dtype: torch.dtype) -> Tensor:
    """Quantises as bitsandbytes does with double quantisation."""
    table = torch.tensor(_NF4, device=floats.device)
    codes, absmax = _nearest(floats.flatten().float(), table, _NF4_BLOCK)
    mean, decades = absmax.mean(), _decades(floats.device)
    inner, outer = _nearest(absmax - mean, decades, _NESTED_BLOCK)
    absmax = decades[inner.int()] * outer.repeat_interleave(_NESTED_BLOCK)[: len(inner)] + mean
    return as_tensor(in_flat_blocks(codes.view(floats.shape), table, absmax, _NF4_BLOCK), dtype)


def _nearest(values: Tensor, table: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Each value's nearest index in an ascending table, and each block's largest magnitude."""
    blocks = F.pad(values, (0, -len(values) % block)).view(-1, block)
    absmax = blocks.abs().amax(1)
    scaled = (blocks * (1 / absmax[:, None])).nan_to_num_()
    codes = torch.bucketize(scaled, (table[1:] + table[:-1]) / 2, out_int32=True)
    return codes.flatten()[: len(values)].to(torch.uint8), absmax


def _decades(device: torch.device) -> Tensor:
    """bitsandbytes' 8-bit table for scales. Each of 7 decades has twice the steps of the last."""
    edges = [torch.linspace(0.1, 1, 2**n + 1, device=device) for n in range(7)]
    sizes = torch.cat([(e[1:] + e[:-1]) / 2 * 10.0 ** (n - 6) for n, e in enumerate(edges)])
    return torch.cat([-sizes.flip(0), sizes.new_zeros(1), sizes, sizes.new_ones(1)])
