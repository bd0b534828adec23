"""Random packed weights of every kind that the kernels know."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.quant.weight import (
    PARTS,
    TILE_ROWS,
    TILED_PARTS,
    UNIT_COLUMNS,
    ZERO_POINTS,
    Codes,
    Form,
    Weight,
    code_bits,
    pack,
)


class Scheme(NamedTuple):
    form: Form
    group: int
    scales: torch.dtype = torch.float16  # int8 means units, and inputs in multiples of UNIT_COLUMNS
    has_offsets: bool = False
    has_order: bool = False
    table_dtype: torch.dtype = torch.float32  # a dtype in which the table's values are exact


# Each scheme is named after a checkpoint format that uses it.
SCHEMES = {
    "Q4_0": Scheme(Form.INT4, 32),
    "Q8_0": Scheme(Form.INT8, 32),
    "Q5_1": Scheme(Form.INT8, 32, has_offsets=True),
    "Q4_K": Scheme(Form.INT4, 32, torch.int8, has_offsets=True),
    "Q6_K": Scheme(Form.INT8, 16, torch.int8),
    "GPTQ": Scheme(Form.INT4, 128, has_offsets=True, has_order=True),
    "W8A8": Scheme(Form.INT8, 1 << 30, torch.bfloat16),
    "NF4": Scheme(Form.TABLE4, 64, torch.float32),
    "NF4, blocks cross rows": Scheme(Form.TABLE4, 8, torch.float32),
    "MXFP4": Scheme(Form.TABLE4, 32, torch.bfloat16, table_dtype=torch.bfloat16),
    "block FP8": Scheme(Form.FLOAT8, 128, torch.float32),
}
SAMPLE_ROWS = 256  # of a weight that is to be `tiled`
INT8_TOLERANCE = 0.02  # the relative error allowed with int8 activations
# The standard deviation of the values of random codes.
_DEVIATIONS = {Form.INT4: 5, Form.INT8: 74, Form.TABLE4: 1, Form.FLOAT8: 100}


def random_codes(scheme: Scheme, rows: int, inputs: int, seed: int) -> Codes:
    """Uniformly random codes, scaled so that a product's output is about as large as its input."""
    generator = torch.Generator().manual_seed(seed)
    form, shape = scheme.form, (rows, -(-inputs // scheme.group))
    codes = torch.randint(
        1 << code_bits(form), (rows, inputs), generator=generator, dtype=torch.uint8
    )
    if form == Form.FLOAT8:
        codes[codes & 0x7F == 0x7F] = 0
    size, units = inputs**-0.5 / _DEVIATIONS[form], None
    scales = torch.randint(-63, 64, shape, generator=generator)
    offsets = -scales + torch.randint(-9, 10, shape, generator=generator)
    factors = torch.tensor([1, ZERO_POINTS.get(form, 0)]) * size / 36
    if scheme.scales == torch.int8:
        spread = 0.5 + torch.rand(rows, inputs // UNIT_COLUMNS, 1, generator=generator)
        units = (spread * factors).flatten(1).half()
    else:
        scales, offsets = scales * factors[0], offsets * factors[1]
    table = torch.linspace(-1.2, 1.3, 16) ** 3
    return Codes(
        form,
        codes,
        scheme.group,
        scales.to(scheme.scales),
        offsets.to(scheme.scales) if scheme.has_offsets else None,
        units,
        table.to(scheme.table_dtype).float() if form == Form.TABLE4 else None,
        torch.randperm(inputs, generator=generator) if scheme.has_order else None,
    )


def random_packed(
    name: str, shape: Sequence[int], dtype: torch.dtype, device: str | torch.device, seed: int = 0
) -> Tensor:
    """A random `PackedTensor` of the named scheme: [out, in], or [experts, out, in]."""
    *experts, rows, inputs = shape
    matrices: list[Tensor] = [
        PackedTensor(pack(random_codes(SCHEMES[name], rows, inputs, 1000 * seed + n)), dtype)
        for n in range(experts[0] if experts else 1)
    ]
    return (torch.stack(matrices) if experts else matrices[0]).to(device)


def tiled(sample: Weight, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A `PackedTensor` whose tiles of rows are drawn from the sample's, on the device.

    Packing a whole weight on the host would take seconds.
    """
    *experts, rows, _ = shape
    sample, count = sample.map(lambda part: part.to(device), PARTS), len(sample.values)
    size = torch.Size([*experts, -(-rows // TILE_ROWS)])
    drawn = torch.randperm(size.numel(), device=device).view(size) % count
    weight = sample.map(lambda part: part[drawn], TILED_PARTS)._replace(rows=rows)
    return PackedTensor(weight.map(lambda order: order.repeat(*experts, 1), ["order"]), dtype)
