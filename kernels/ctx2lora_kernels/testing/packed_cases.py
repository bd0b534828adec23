"""Random packed weights of every kind that the kernels know."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.quant.weight import CENTRES, PARTS, UNIT_COLUMNS, Codes, Form, bits_of, pack


class Scheme(NamedTuple):
    form: Form
    group: int
    scales: torch.dtype = torch.float16  # int8 ones have units, and need whole stretches
    has_offsets: bool = False
    has_order: bool = False
    table_dtype: torch.dtype = torch.float32  # which its values fit


# Named for a format that has it.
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
# What `--quantize` calls some of them.
_OPTIONS = {"int4": "Q4_0", "int8": "Q8_0", "q4_k": "Q4_K", "q6_k": "Q6_K", "gptq": "GPTQ"}
_OPTIONS |= {"nf4": "NF4", "mxfp4": "MXFP4", "fp8": "block FP8"}
ROUNDED_TOLERANCE = 0.02  # with int8 activations
_DEVIATIONS = {Form.INT4: 5, Form.INT8: 74, Form.TABLE4: 1, Form.FLOAT8: 100}  # of random values


def random_codes(scheme: Scheme, rows: int, inputs: int, seed: int) -> Codes:
    """Every code occurs, and a product with it is about as large as its input."""
    generator = torch.Generator().manual_seed(seed)
    form, shape = scheme.form, (rows, -(-inputs // scheme.group))
    codes = torch.randint(
        1 << bits_of(form), (rows, inputs), generator=generator, dtype=torch.uint8
    )
    if form == Form.FLOAT8:
        codes[codes & 0x7F == 0x7F] = 0
    size, units = inputs**-0.5 / _DEVIATIONS[form], None
    scales = torch.randint(-63, 64, shape, generator=generator)
    offsets = -scales + torch.randint(-9, 10, shape, generator=generator)
    factors = torch.tensor([1, CENTRES.get(form, 0)]) * size / 36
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
    """A matrix, or a stack."""
    *experts, rows, inputs = shape
    matrices: list[Tensor] = [
        PackedTensor(pack(random_codes(SCHEMES[name], rows, inputs, 1000 * seed + n)), dtype)
        for n in range(experts[0] if experts else 1)
    ]
    return (torch.stack(matrices) if experts else matrices[0]).to(device)


def as_floats(weight: Tensor, dtype: torch.dtype) -> Tensor:
    cast = weight.to(dtype)
    return cast.floats() if isinstance(cast, PackedTensor) else cast


class Packing(NamedTuple):
    """How a benchmark holds its base weights."""

    quantize: str | None = None
    int8_activations: bool = False

    @property
    def scheme(self) -> str | None:
        return _OPTIONS[self.quantize] if self.quantize else None

    def __str__(self) -> str:
        weights = f" in {self.quantize}" if self.quantize else ""
        return weights + " with int8 activations" * self.int8_activations

    def check(self, shape: str, *inputs: int) -> None:
        scheme = SCHEMES.get(self.scheme or "")
        if self.int8_activations and (scheme is None or scheme.form not in CENTRES):
            raise Ctx2LoraError(
                "int8 activations need weights of integers, as from --quantize int4"
            )
        if scheme and scheme.scales == torch.int8 and any(each % UNIT_COLUMNS for each in inputs):
            raise Ctx2LoraError(
                f"{shape}: {self.quantize} needs inputs in multiples of {UNIT_COLUMNS}"
            )

    def tolerance(self, of_floats: float) -> float:
        """A kernel may round the weights as it unpacks them."""
        return (
            ROUNDED_TOLERANCE if self.int8_activations else of_floats * (2 if self.quantize else 1)
        )

    def copy(self, weight: Tensor) -> Tensor:
        """In memory of its own, which `clone` does not give a packed one."""
        if not isinstance(weight, PackedTensor):
            return weight.clone()
        parts = weight.weight.map(torch.clone, PARTS)
        return PackedTensor(parts._replace(int8_activations=self.int8_activations), weight.dtype)
