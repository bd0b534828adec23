"""The one record in which a base weight reaches a kernel: floats, or packed codes.

A packed weight is `value(code) * scale + offset`, with a scale, and perhaps an offset, for each
group of columns in a row. There are four forms of code. Each checkpoint reader turns its format
into one of them, so the kernels know no checkpoint format.

`Codes` holds a packed matrix in plain row-major tensors, and `pack` turns that into a `Weight`,
which has the kernels' layout.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

# As in csrc/cpu/runtime/quant_weight.h.
TILE_ROWS, BLOCK_COLUMNS, UNIT_COLUMNS = 16, 32, 256
GROUP_STEP = 8  # a group is a multiple of this many columns, so that no word spans two groups


class Form(IntEnum):
    FLOAT = 0
    INT4 = 1  # unsigned; without offsets the value is code - 8
    TABLE4 = 2  # an index into a table of 16 values, as in NF4 and MXFP4
    INT8 = 3  # unsigned; without offsets the value is code - 128
    FLOAT8 = 4  # float8_e4m3fn, and never NaN


ZERO_POINTS = {Form.INT4: 8, Form.INT8: 128}


def code_bits(form: int) -> int:
    return 4 if form in (Form.INT4, Form.TABLE4) else 8


class Codes(NamedTuple):
    """A quantised matrix."""

    form: Form
    codes: Tensor  # uint8 [out, in]
    group: int
    scales: Tensor  # [out, groups]; the last group may be short
    offsets: Tensor | None = None
    # float16 [out, 2 * in / UNIT_COLUMNS], for GGUF's K-quants. Their scales and offsets are int8
    # multiples of a unit. Each UNIT_COLUMNS columns have one for scales, and then one for offsets.
    units: Tensor | None = None
    table: Tensor | None = None  # float32 [16]
    # [in]: the input that each column multiplies. GPTQ's act-order scatters a group's columns, so
    # the reader brings them together, and the kernels gather their input to match.
    order: Tensor | None = None

    def floats(self) -> Tensor:
        """The dequantised matrix in fp32. This is the definition that the kernels follow."""
        inputs = self.codes.shape[1]

        def by_column(part: Tensor, width: int) -> Tensor:
            return part.float().repeat_interleave(min(width, inputs), dim=1)[:, :inputs]

        def group_values(part: Tensor, unit: int) -> Tensor:
            units = 1 if self.units is None else by_column(self.units[:, unit::2], UNIT_COLUMNS)
            return by_column(part, self.group) * units

        if self.table is not None:
            values = self.table[self.codes.int()]
        elif self.form == Form.FLOAT8:
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = self.codes.float() - (ZERO_POINTS[self.form] if self.offsets is None else 0)
        values *= group_values(self.scales, 0)
        if self.offsets is not None:
            values += group_values(self.offsets, 1)
        return values if self.order is None else values[:, self.order.argsort()]

    @property
    def can_be_packed(self) -> bool:
        return self.group % GROUP_STEP == 0 or self.group >= self.codes.shape[1]


class Weight(NamedTuple):
    """A weight [out, in], or a stack [experts, out, in]. A float weight has only `values`.

    In a packed one, `values` holds the codes in int32 words. With 4 bits, byte b of a word has
    columns b and 4 + b, low nibble first. Columns are padded to a multiple of BLOCK_COLUMNS.

    The rows are interleaved in tiles of 16, so that one SIMD vector holds 16 outputs and no sum
    crosses lanes. `values` is then [..., tiles, words of a row, TILE_ROWS]:

        tile 0, word 0:   | row 0  | row 1  | ... | row 15 |
        tile 0, word 1:   | row 0  | row 1  | ... | row 15 |
        ...
        tile 1, word 0:   | row 16 | row 17 | ... | row 31 |

    The scales, offsets and units of `Codes` are interleaved in the same way.
    """

    values: Tensor
    scales: Tensor | None = None
    offsets: Tensor | None = None
    units: Tensor | None = None
    table: Tensor | None = None
    order: Tensor | None = None  # int32 [..., in]
    form: int = Form.FLOAT.value
    rows: int = 0
    inputs: int = 0
    group: int = 0
    int8_activations: bool = False  # a CPU quantises the input to int8, in blocks

    @property
    def scheme(self) -> str:
        """In words, all that a kernel is compiled for: "float", or such as "int4/32 float16"."""
        if self.scales is None:
            return "float"
        form = f"{Form(self.form).name.lower()}/{self.group}"
        offsets = "" if self.offsets is None else " offsets"
        return f"{form} {str(self.scales.dtype).removeprefix('torch.')}{offsets}"

    @property
    def shape(self) -> torch.Size:
        if self.form == Form.FLOAT:
            return self.values.shape
        return torch.Size([*self.values.shape[:-3], self.rows, self.inputs])

    @property
    def supports_int8_activations(self) -> bool:
        if 2 * self.group == BLOCK_COLUMNS:  # Q6_K's groups are half a block
            return self.form == Form.INT8 and self.offsets is None
        return self.form in ZERO_POINTS and self.group % BLOCK_COLUMNS == 0

    def map(self, function: Callable[[Tensor], Tensor], parts: Sequence[str]) -> Self:
        """The weight with `function` applied to those of the named tensors that it has."""
        present = (name for name in parts if getattr(self, name) is not None)
        changed: dict[str, Any] = {name: function(getattr(self, name)) for name in present}
        return self._replace(**changed)

    def expert(self, index: int | slice) -> Self:
        if self.form == Form.FLOAT:
            return self._replace(values=self.values[index])
        return self.map(lambda part: part[index], (*TILED_PARTS, "order"))

    def take_rows(self, index: slice | Tensor) -> Self:
        """These rows. Those of a packed weight are a copy that is still packed."""
        if self.form == Form.FLOAT:
            return self._replace(values=self.values[..., index, :])
        rows = torch.arange(self.rows, device=self.values.device)[index]
        tiles, lanes = rows // TILE_ROWS, rows % TILE_ROWS
        taken = self.map(lambda part: _tiled(part.mT[..., tiles, lanes, :]), TILED_PARTS)
        return taken._replace(rows=len(rows))


PARTS = Weight._fields[: Weight._fields.index("form")]
TILED_PARTS = PARTS[:4]


def pack(matrix: Codes) -> Weight:
    rows, inputs = matrix.codes.shape
    columns = -(-inputs // BLOCK_COLUMNS) * BLOCK_COLUMNS
    group = columns if matrix.group >= inputs else matrix.group
    words = _padded(matrix.codes, columns).flatten().view(torch.int32).view(rows, -1)
    if code_bits(matrix.form) == 4:
        words = words[:, 0::2] | words[:, 1::2] << 4
    order = None if matrix.order is None else matrix.order.int().contiguous()
    parts = (words, matrix.scales, matrix.offsets, matrix.units, matrix.table, order)
    weight = Weight(*parts, matrix.form.value, rows, inputs, group)
    weight = weight.map(lambda part: _padded(part, -(-columns // group)), ("scales", "offsets"))
    return weight.map(_tiled, TILED_PARTS)


def unpack(weight: Weight) -> Codes:
    """The inverse of `pack`. The weight is a matrix, not a stack."""
    w = weight.map(lambda part: _by_row(part, weight.rows), TILED_PARTS)
    words = w.values
    if code_bits(w.form) == 4:
        words = torch.stack([words, words >> 4], dim=2).flatten(1) & 0x0F0F0F0F
    assert w.scales is not None
    codes = words.contiguous().view(torch.uint8)[:, : w.inputs]
    return Codes(Form(w.form), codes, w.group, w.scales, w.offsets, w.units, w.table, w.order)


def to_floats(weight: Weight) -> Tensor:
    """A float matrix as it is, or a packed one in fp32."""
    return weight.values if weight.form == Form.FLOAT else unpack(weight).floats()


def stack(weights: Sequence[Weight]) -> Weight | None:
    """Stacks matrices along an axis of experts. Returns None if they are not packed alike."""
    first = weights[0]
    if not _are_alike(weights) or any(each.shape != first.shape[-2:] for each in weights):
        return None
    joined = _joined(weights, torch.stack)
    if all(each.order is None for each in weights):
        return joined
    identity = torch.arange(first.inputs, dtype=torch.int32, device=first.values.device)
    orders = [identity if each.order is None else each.order for each in weights]
    return joined._replace(order=torch.stack(orders))


def join_rows(weights: Sequence[Weight]) -> Weight | None:
    """Concatenates weights along their rows. Returns None if they are not packed alike."""
    first = weights[0]
    if not _are_alike(weights) or not all(
        each.shape[:-2] == first.shape[:-2] and _are_equal(each.order, first.order)
        for each in weights
    ):
        return None

    def join(parts: list[Tensor]) -> Tensor:
        if all(each.rows % TILE_ROWS == 0 for each in weights[:-1]):
            return torch.cat(parts, -3)
        by_row = [_by_row(part, each.rows) for part, each in zip(parts, weights, strict=True)]
        return _tiled(torch.cat(by_row, -2))

    return _joined(weights, join)._replace(rows=sum(each.rows for each in weights))


def _joined(weights: Sequence[Weight], join: Callable[[list[Tensor]], Tensor]) -> Weight:
    present = (name for name in TILED_PARTS if getattr(weights[0], name) is not None)
    parts: dict[str, Any] = {name: join([getattr(w, name) for w in weights]) for name in present}
    return weights[0]._replace(**parts)


def _are_alike(weights: Sequence[Weight]) -> bool:
    kinds = {
        (w.form, w.inputs, w.group, w.int8_activations, w.offsets is None, w.units is None)
        for w in weights
    }
    return len(kinds) == 1 and all(_are_equal(each.table, weights[0].table) for each in weights)


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def _padded(matrix: Tensor, width: int) -> Tensor:
    return matrix if matrix.shape[1] == width else F.pad(matrix, (0, width - matrix.shape[1]))


def _tiled(part: Tensor) -> Tensor:
    """From [..., rows, n] to [..., tiles, n, TILE_ROWS]. `_by_row` is the inverse."""
    if padding := -part.shape[-2] % TILE_ROWS:
        part = F.pad(part, (0, 0, 0, padding))
    return torch.unflatten(part, -2, (-1, TILE_ROWS)).mT.clone(
        memory_format=torch.contiguous_format
    )


def _by_row(part: Tensor, rows: int) -> Tensor:
    return part.mT.flatten(-3, -2)[..., :rows, :]
