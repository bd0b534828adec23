"""Random LoRA problems, their float64 answers and the error measure. The tests use them too."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ctx2lora_kernels import LoraPool, LoraWeights, RowTable

# Relative error allowed against float64. In half precision that is one ulp: room for rounding the
# base product and the sum once each, and no more.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`; NaN if `actual` has one."""
    expected = expected.double().cpu()
    difference = (actual.double().cpu() - expected).norm()
    return 0.0 if difference == 0 else float(difference / expected.norm())


@dataclass(frozen=True)
class LoraCase:
    ids: Sequence[int]
    ranks: Sequence[int]
    inputs: int
    widths: Sequence[int]
    length: int = 1
    gain_and_bias: bool = False
    transposed: bool = False


class LoraProblem:
    """Tensors for a case. The delta is about as large as the base, so neither hides the other."""

    def __init__(
        self,
        case: LoraCase,
        dtype: torch.dtype,
        device: str = "cpu",
        *,
        pool_dtype: torch.dtype | None = None,
        zero_base: bool = False,
        seed: int = 0,
    ) -> None:
        generator = torch.Generator(device).manual_seed(seed)
        pool_dtype = pool_dtype or dtype

        def normal(*shape: int, std: float = 1.0, dtype: torch.dtype = dtype) -> Tensor:
            return (torch.randn(shape, generator=generator, device=device) * std).to(dtype)

        def adapter(rank: int, width: int, slot: int) -> LoraWeights:
            scale = 0.5 + slot % 3
            a = normal(rank, case.inputs, std=case.inputs**-0.5, dtype=pool_dtype)
            b = normal(width, rank, std=max(rank, 1) ** -0.5 / scale, dtype=pool_dtype)
            if not case.gain_and_bias:
                return LoraWeights(a, b, scale)
            gain = 1 + normal(width, std=0.2, dtype=pool_dtype).double()
            bias = normal(width, dtype=pool_dtype)
            return LoraWeights(
                a, b, scale, None if slot == 1 else gain, None if slot == 2 else bias
            )

        self.case = case
        self.x = normal(len(case.ids), case.length, case.inputs)
        base_std = 0.0 if zero_base else case.inputs**-0.5
        self.weights = [
            normal(case.inputs, width, std=base_std).T
            if case.transposed
            else normal(width, case.inputs, std=base_std)
            for width in case.widths
        ]
        self.biases = [
            normal(width) if case.gain_and_bias and not zero_base else None for width in case.widths
        ]
        self.adapters = [
            [adapter(rank, width, slot) for width in case.widths]
            for slot, rank in enumerate(case.ranks)
        ]
        self.pool = LoraPool.pack(self.adapters)
        self.rows = RowTable.from_ids(case.ids, self.pool)

    def expected(self) -> list[Tensor]:
        """Row by row in float64, from the unpacked weights."""
        x, outs = self.x.double(), []
        for site, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            out = x @ weight.double().T + (0 if bias is None else bias.double())
            for row, slot in enumerate(self.case.ids):
                if slot < 0:
                    continue
                lora = self.adapters[slot][site]
                out[row] += lora.scale * (x[row] @ lora.a.double().T) @ lora.b.double().T
                out[row] *= 1 if lora.gain is None else lora.gain
                out[row] += 0 if lora.bias is None else lora.bias.double()
            outs.append(out)
        return outs
