"""From a packed weight's codes to floats, in registers."""

from typing import Any

import triton
import triton.language as tl

from ctx2lora_kernels.quant import weight as layout
from ctx2lora_kernels.quant.weight import Form, Weight

TILE_ROWS, UNIT_COLUMNS = tl.constexpr(layout.TILE_ROWS), tl.constexpr(layout.UNIT_COLUMNS)
FLOAT, INT4, TABLE4, INT8, FLOAT8 = (tl.constexpr(form.value) for form in Form)


def weight_arguments(w: Weight) -> tuple[Any, ...]:
    """A kernel's `weight`, `FORM` and `GROUP`."""
    if w.form == Form.FLOAT:
        return (w.values, *w.values.stride()), w.form, 0
    assert w.scales is not None
    tiles, words, _ = w.values.shape[-3:]
    sizes = (tiles * layout.TILE_ROWS, words, w.scales.shape[-2])
    return (w.values, w.scales, w.offsets, w.units, w.table, *sizes), w.form, w.group


@triton.jit
def _load_fields(
    part: tl.tensor, rows: tl.tensor, fields: tl.tensor, count: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    places = (rows // TILE_ROWS * count + fields) * TILE_ROWS + rows % TILE_ROWS
    return tl.load(part + places, mask=mask, other=0)


@triton.jit
def unpack(
    weight: tl.tuple, expert: tl.tensor, rows: tl.tensor, live: tl.tensor, start: tl.tensor,
    FORM: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCK_K columns from `start`, rows] in fp32. `rows` and `live` are [1, rows].

    Rows that are not live are 0, and columns past the last are finite.
    """
    PER_WORD: tl.constexpr = 8 if FORM == INT4 or FORM == TABLE4 else 4  # noqa: SIM109
    height, words, groups = weight[5], weight[6], weight[7]
    rows = rows.to(tl.int64) + expert * height
    word = (start // PER_WORD + tl.arange(0, BLOCK_K // PER_WORD))[:, None]
    inside, group = live & (word < words), word * PER_WORD // GROUP
    packed = _load_fields(weight[0], rows, word, words, inside)
    scale = _load_fields(weight[1], rows, group, groups, inside).to(tl.float32)
    if weight[3] is not None:
        pair, units = word * PER_WORD // UNIT_COLUMNS * 2, words * PER_WORD // UNIT_COLUMNS * 2
        scale *= _load_fields(weight[3], rows, pair, units, inside).to(tl.float32)

    column = tl.arange(0, PER_WORD)[None, :, None]
    codes = packed[:, None, :] >> (column % 4 * 8 + column // 4 * 4) & (1 << 32 // PER_WORD) - 1
    if FORM == TABLE4:
        values = tl.load(weight[4] + codes)
    elif FORM == FLOAT8:
        # In an fp16's places the bits keep their subnormals. Cards before sm_89 have no FP8 type.
        half = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.int16)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        # A conversion has an eighth of the rate. Floats next to 2^23 are 1 apart.
        CENTRE: tl.constexpr = 0 if weight[2] is not None else 8 if FORM == INT4 else 128
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + CENTRE)
    values *= scale[:, None, :]
    if weight[2] is not None:
        offset = _load_fields(weight[2], rows, group, groups, inside).to(tl.float32)
        if weight[3] is not None:
            offset *= _load_fields(weight[3], rows, pair + 1, units, inside).to(tl.float32)
        values += offset[:, None, :]
    return tl.reshape(values, (BLOCK_K, rows.shape[1]))
