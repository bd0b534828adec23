"""The quantised base weights that `--quantize` and `--activations` give a benchmark."""

from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.quant.weight import PARTS, UNIT_COLUMNS, ZERO_POINTS
from ctx2lora_kernels.testing.packed_cases import INT8_TOLERANCE, SCHEMES

# The scheme of random weights for each value of `--quantize`.
_SCHEME_NAMES = {"int4": "Q4_0", "int8": "Q8_0", "q4_k": "Q4_K", "q6_k": "Q6_K", "gptq": "GPTQ"}
_SCHEME_NAMES |= {"nf4": "NF4", "mxfp4": "MXFP4", "fp8": "block FP8"}


class Quantization(NamedTuple):
    quantize: str | None = None
    int8_activations: bool = False

    @property
    def scheme(self) -> str | None:
        return _SCHEME_NAMES[self.quantize] if self.quantize else None

    def __str__(self) -> str:
        weights = f" in {self.quantize}" if self.quantize else ""
        return weights + " with int8 activations" * self.int8_activations

    def check(self, shape: str, *inputs: int) -> None:
        scheme = SCHEMES.get(self.scheme or "")
        if self.int8_activations and (scheme is None or scheme.form not in ZERO_POINTS):
            raise Ctx2LoraError(
                "int8 activations need weights of integers, as from --quantize int4"
            )
        if scheme and scheme.scales == torch.int8 and any(each % UNIT_COLUMNS for each in inputs):
            raise Ctx2LoraError(
                f"{shape}: {self.quantize} needs inputs in multiples of {UNIT_COLUMNS}"
            )

    def tolerance(self, for_floats: float) -> float:
        """The error allowed. It is higher, since a kernel may round weights as it decodes them."""
        return INT8_TOLERANCE if self.int8_activations else for_floats * (2 if self.quantize else 1)

    def copy(self, weight: Tensor) -> Tensor:
        """A copy in its own memory. `clone` would share a packed weight's codes."""
        if not isinstance(weight, PackedTensor):
            return weight.clone()
        parts = weight.weight.map(torch.clone, PARTS)
        return PackedTensor(parts._replace(int8_activations=self.int8_activations), weight.dtype)


def as_floats(weight: Tensor, dtype: torch.dtype) -> Tensor:
    cast = weight.to(dtype)
    return cast.floats() if isinstance(cast, PackedTensor) else cast
