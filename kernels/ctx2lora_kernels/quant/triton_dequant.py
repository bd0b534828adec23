"""Loads a tile of a base weight in a Triton kernel, and dequantises it if it is packed."""

from typing import NamedTuple

import triton
import triton.language as tl

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import constant
from ctx2lora_kernels.quant import weight as layout
from ctx2lora_kernels.quant.weight import Form, Weight

TILE_ROWS, UNIT_COLUMNS = tl.constexpr(layout.TILE_ROWS), tl.constexpr(layout.UNIT_COLUMNS)
FLOAT, INT4, TABLE4, INT8, FLOAT8 = (tl.constexpr(form.value) for form in Form)


class WeightArgs(NamedTuple):
    """A `Weight` as one argument of a kernel. The fields that its form does not use are None."""

    FORM: tl.constexpr
    RUN: tl.constexpr  # `tuning.operand_run` for the product that decodes in registers, or else 0
    values_ptr: tl.tensor  # the floats, or the words of codes
    # A float weight has these. The stride between experts is 0 for a matrix.
    expert_stride: int | None = None
    row_stride: int | None = None
    column_stride: int | None = None
    # A packed weight has these.
    PER_WORD: tl.constexpr | None = None  # codes
    GROUP: tl.constexpr | None = None
    scales_ptr: tl.tensor | None = None
    offsets_ptr: tl.tensor | None = None
    units_ptr: tl.tensor | None = None
    table_ptr: tl.tensor | None = None
    num_rows: int | None = None  # of one expert, padded to whole tiles
    num_words: int | None = None  # in a row
    num_groups: int | None = None  # in a row
    num_units: int | None = None  # in a row


class TiledRows(NamedTuple):
    """Rows of a packed weight, as tile * TILE_ROWS + lane."""

    tile: tl.tensor
    lane: tl.tensor


def weight_args(weight: Weight, in_registers: bool = False) -> WeightArgs:
    form, data = constant(weight.form), weight.values
    if weight.form == Form.FLOAT:
        expert_stride = data.stride(0) if data.dim() == 3 else 0
        return WeightArgs(form, constant(0), data, expert_stride, *data.stride()[-2:])
    assert weight.scales is not None
    run = tuning.operand_run(weight.units is not None) if in_registers else 0
    return WeightArgs(
        form, constant(run), data, GROUP=constant(weight.group),
        PER_WORD=constant(32 // layout.code_bits(weight.form)),
        scales_ptr=weight.scales, offsets_ptr=weight.offsets,
        units_ptr=weight.units, table_ptr=weight.table,
        num_rows=data.shape[-3] * layout.TILE_ROWS,
        num_words=data.shape[-2], num_groups=weight.scales.shape[-2],
        num_units=None if weight.units is None else weight.units.shape[-2],
    )  # fmt: skip


@triton.jit
def load_weight_tile(
    weight: WeightArgs, expert: tl.tensor, rows: tl.tensor, row_mask: tl.tensor,
    first_column: tl.tensor, num_inputs: tl.tensor, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """weight[expert, rows, first_column : first_column + BLOCK_K], transposed to [BLOCK_K, rows].

    `rows` and `row_mask` are [1, rows], and masked rows are 0. A float weight keeps its dtype, and
    is 0 past `num_inputs`. A packed one comes in fp32, and is only known to be finite there.
    """
    if weight.FORM == FLOAT:
        k = (first_column + tl.arange(0, BLOCK_K))[:, None]
        offsets = expert * weight.expert_stride + rows.to(tl.int64) * weight.row_stride
        offsets += k.to(tl.int64) * weight.column_stride
        return tl.load(weight.values_ptr + offsets, mask=row_mask & (k < num_inputs), other=0)
    else:
        rows = rows.to(tl.int64) + expert * weight.num_rows
        rows = TiledRows(rows // TILE_ROWS, rows % TILE_ROWS)
        return dequantize(weight, rows, row_mask, first_column, BLOCK_K)


@triton.jit
def load_tiled(
    part_ptr: tl.tensor, rows: TiledRows, index: tl.tensor, row_length: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """part[rows, index], for a part of the weight that is interleaved in tiles of rows."""
    offsets = (rows.tile * row_length + index) * TILE_ROWS + rows.lane
    return tl.load(part_ptr + offsets, mask=mask, other=0)


@triton.jit
def load_group_part(
    weight: WeightArgs, part_ptr: tl.tensor, UNIT: tl.constexpr, rows: TiledRows,
    columns: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """These weights' scales or offsets in fp32. A K-quant's UNIT is 0 for scales, 1 for offsets."""
    part = load_tiled(part_ptr, rows, columns // weight.GROUP, weight.num_groups, mask)
    part = part.to(tl.float32)
    if weight.units_ptr is not None:
        unit = columns // UNIT_COLUMNS * 2 + UNIT
        part *= load_tiled(weight.units_ptr, rows, unit, weight.num_units, mask).to(tl.float32)
    return part


@triton.jit
def dequantize(
    weight: WeightArgs, rows: TiledRows, row_mask: tl.tensor, first_column: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """value(code) * scale + offset. A word's codes share a group, so scales are loaded by word."""
    FORM: tl.constexpr = weight.FORM
    PER_WORD: tl.constexpr = weight.PER_WORD
    word = tl.arange(0, BLOCK_K // PER_WORD)[:, None] + first_column // PER_WORD
    mask = row_mask & (word < weight.num_words)
    words = load_tiled(weight.values_ptr, rows, word, weight.num_words, mask)
    scale = load_group_part(weight, weight.scales_ptr, 0, rows, word * PER_WORD, mask)

    column = tl.arange(0, PER_WORD)[None, :, None]
    codes = words[:, None, :] >> (column % 4 * 8 + column // 4 * 4) & (15 if PER_WORD == 8 else 255)
    if FORM == TABLE4:
        values = tl.load(weight.table_ptr + codes)
    elif FORM == FLOAT8:
        # Cards before sm_89 have no FP8 type. Shifted into an fp16, the bits read as 1/256 of
        # their value, subnormal numbers included.
        half = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.int16)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        # Converting an integer to a float runs at an eighth of the rate of arithmetic. Floats next
        # to 2^23 are 1 apart, so a code in their low bits reads as 2^23 + code.
        ZERO_POINT: tl.constexpr = (
            0 if weight.offsets_ptr is not None else 8 if FORM == INT4 else 128
        )
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO_POINT)
    values *= scale[:, None, :]
    if weight.offsets_ptr is not None:
        offset = load_group_part(weight, weight.offsets_ptr, 1, rows, word * PER_WORD, mask)
        values += offset[:, None, :]
    return tl.reshape(values, (BLOCK_K, values.shape[2]))
