"""GGUF's block types. Each function takes the bytes as [rows, blocks, bytes of a block]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ctx2lora.checkpoints.formats.common import E2M1, signed_codes
from ctx2lora_kernels.quant import UNIT_COLUMNS, ZERO_POINTS, Codes, Form

_LEAST_GROUP = 16  # Q6_K's


def _halves(data: Tensor) -> Tensor:
    return data.flatten().clone().view(torch.float16).view(len(data), -1)


def _planes(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks fields of `bits`. A run of bytes has its first values in the lowest bits of each."""
    runs = data.unflatten(2, (-1, run))
    planes = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(planes, 3).flatten(1)


def _q8_0(data: Tensor) -> Codes:
    return Codes(Form.INT8, signed_codes(data[:, :, 2:]).flatten(1), 32, _halves(data[:, :, :2]))


def _small_blocks(data: Tensor, has_fifth_bit: bool, has_minimum: bool) -> Codes:
    codes = _planes(data[:, :, -16:], 4, 16)
    if has_fifth_bit:
        codes |= _planes(data[:, :, -20:-16], 1, 1) << 4
        codes += 0 if has_minimum else 128 - 16
    form, offsets = Form.INT8 if has_fifth_bit else Form.INT4, _halves(data[:, :, 2:4])
    return Codes(form, codes, 32, _halves(data[:, :, :2]), offsets if has_minimum else None)


def _k_blocks(data: Tensor, has_fifth_bit: bool) -> Codes:
    codes = _planes(data[:, :, -128:], 4, 32)
    if has_fifth_bit:
        codes |= _planes(data[:, :, 16:48], 1, 32) << 4
    # Eight scales and eight minimums of 6 bits share 12 bytes. The last four of each have their top
    # 2 bits in the bytes of the first four.
    scales, minimums, rest = data[:, :, 4:16].split(4, dim=2)
    scales, minimums = (
        torch.cat([first & 63, low | first >> 6 << 4], 2).flatten(1).view(torch.int8)
        for first, low in ((scales, rest & 15), (minimums, rest >> 4))
    )
    form = Form.INT8 if has_fifth_bit else Form.INT4
    return Codes(form, codes, 32, scales, -minimums, _halves(data[:, :, :4]))


def _q6_k(data: Tensor) -> Codes:
    codes = _planes(data[:, :, :128], 4, 64) | _planes(data[:, :, 128:192], 2, 32) << 4
    scales = data[:, :, 192:208].flatten(1).view(torch.int8)
    units = _halves(data[:, :, 208:]).repeat_interleave(2, dim=1)
    return Codes(Form.INT8, codes + (128 - 32), 16, scales, units=units)


def _mxfp4(data: Tensor) -> Codes:
    scales = data[:, :, 0].contiguous().view(torch.float8_e8m0fnu).bfloat16()
    return Codes(Form.TABLE4, _planes(data[:, :, 1:], 4, 16), 32, scales, table=E2M1)


def in_common_form(matrix: Codes) -> Codes:
    """The same values in a form that holds every type of integers, at 12 bits for each."""
    if matrix.table is not None:
        return matrix

    def by_group(part: Tensor, unit: int) -> Tensor:
        values = part.float().repeat_interleave(matrix.group // _LEAST_GROUP, dim=1)
        if matrix.units is None:
            return values
        units = matrix.units[:, unit::2].repeat_interleave(UNIT_COLUMNS // _LEAST_GROUP, dim=1)
        return values * units

    scales, zero = by_group(matrix.scales, 0), ZERO_POINTS[matrix.form]
    offsets = -zero * scales if matrix.offsets is None else by_group(matrix.offsets, 1)
    return Codes(Form.INT8, matrix.codes, _LEAST_GROUP, scales, offsets)


BLOCK_TYPES: dict[str, Callable[[Tensor], Codes]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_small_blocks, has_fifth_bit=False, has_minimum=False),
    "Q4_1": partial(_small_blocks, has_fifth_bit=False, has_minimum=True),
    "Q5_0": partial(_small_blocks, has_fifth_bit=True, has_minimum=False),
    "Q5_1": partial(_small_blocks, has_fifth_bit=True, has_minimum=True),
    "Q4_K": partial(_k_blocks, has_fifth_bit=False),
    "Q5_K": partial(_k_blocks, has_fifth_bit=True),
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}
