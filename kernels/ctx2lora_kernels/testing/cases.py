"""Random LoRA and expert problems with float64 answers, for the tests, doctor and benchmarks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels import LoraPool, LoraWeights, RowTable, experts
from ctx2lora_kernels.core.backends import Backend
from ctx2lora_kernels.testing.packed_cases import random_packed

# Relative error allowed against float64. In half precision that is one ulp: room for rounding the
# base product and the sum once each, and no more.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}
# The experts round four times, as transformers does, and the gate multiplies two rounded values.
EXPERT_TOLERANCE = {dtype: 2 * error for dtype, error in TOLERANCE.items()}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`; NaN if `actual` has one."""
    expected = expected.double().cpu()
    difference = (actual.double().cpu() - expected).norm()
    return 0.0 if difference == 0 else float(difference / expected.norm())


def _normal(
    generator: torch.Generator, device: str, *shape: int, dtype: torch.dtype, std: float = 1.0
) -> Tensor:
    """Draws on the CPU, so that all devices get the same numbers, unless the tensor is large."""
    if device != "cpu" and torch.Size(shape).numel() > 2**20:
        seed = int(torch.randint(2**31, (), generator=generator))
        generator = torch.Generator(device).manual_seed(seed)
    return (
        torch.randn(shape, generator=generator, device=generator.device).mul_(std).to(device, dtype)
    )


@dataclass(frozen=True)
class LoraCase:
    ids: Sequence[int]
    ranks: Sequence[int]
    inputs: int
    widths: Sequence[int]
    length: int = 1
    gain_and_bias: bool = False
    transposed: bool = False
    scheme: str | None = None  # a key of packed_cases.SCHEMES, or None for float weights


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
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        pool_dtype = pool_dtype or dtype
        normal = partial(_normal, generator, device, dtype=dtype)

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

        def base(width: int) -> Tensor:
            std = 0.0 if zero_base else case.inputs**-0.5
            if case.scheme and not zero_base:
                return random_packed(case.scheme, (width, case.inputs), dtype, device)
            if case.transposed:
                return normal(case.inputs, width, std=std).T
            return normal(width, case.inputs, std=std)

        self.case = case
        self.x = normal(len(case.ids), case.length, case.inputs)
        self.weights = list(map(base, case.widths))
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
        """The outputs in float64, computed row by row from the dequantised weights."""
        x, outs = self.x.double(), []
        for site, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            out = x @ weight.double().T + (0 if bias is None else bias.double())
            for row, slot in enumerate(self.case.ids):
                if slot < 0:
                    continue
                lora = self.adapters[slot][site]
                out[row] += lora.scale * (x[row] @ lora.a.double().T) @ lora.b.double().T
                out[row] = out[row].clone() * (1 if lora.gain is None else lora.gain)
                out[row] += 0 if lora.bias is None else lora.bias.double()
            outs.append(out)
        return outs


def clamped_interleaved_gate(gate_up: Tensor) -> Tensor:
    """An activation like gpt-oss's, whose gate and up columns alternate."""
    gate, up = gate_up[..., ::2].clamp(max=1.5), gate_up[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.7 * gate)


# name: (the op's argument, its reference, up's outputs for each of down's inputs)
ACTIVATIONS: dict[str, tuple[Any, Callable[[Tensor], Tensor], int]] = {
    "swiglu": ("swiglu", lambda h: F.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1], 2),
    "interleaved": (clamped_interleaved_gate, clamped_interleaved_gate, 2),
    "no gate": (torch.relu, torch.relu, 1),
}


@dataclass(frozen=True)
class ExpertCase:
    slots: Sequence[int]  # each row's adapter
    experts: int
    k: int
    hidden: int
    width: int
    length: int = 1
    ranks: Sequence[int] = ()
    activation: str = "swiglu"
    transposed: bool = False
    biased: bool = False
    placeholders: bool = False
    scheme: str | None = None  # a key of packed_cases.SCHEMES, or None for float weights


class ExpertProblem:
    """Tensors for a case, with routing that favours the low ids."""

    def __init__(
        self, case: ExpertCase, dtype: torch.dtype, device: str = "cpu", *, zero_base: bool = False
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        normal = partial(_normal, generator, device, dtype=dtype)

        def stack(outputs: int, inputs: int) -> Tensor:
            std = 0.0 if zero_base else inputs**-0.5
            if case.scheme and not zero_base:
                return random_packed(case.scheme, (case.experts, outputs, inputs), dtype, device)
            if case.transposed:
                return normal(case.experts, inputs, outputs, std=std).mT
            return normal(case.experts, outputs, inputs, std=std)

        def adapter(rank: int, weight: Tensor) -> LoraWeights:
            count, outputs, inputs = weight.shape
            a = normal(count, rank, inputs, std=inputs**-0.5)
            return LoraWeights(a, normal(count, outputs, rank, std=rank**-0.5 / 1.5), 1.5)

        self.case = case
        self.x = normal(len(case.slots), case.length, case.hidden)
        self.up = stack(case.width * ACTIVATIONS[case.activation][2], case.hidden)
        self.down = stack(case.hidden, case.width)
        self.up_bias, self.down_bias = (
            normal(*w.shape[:2]) if case.biased and not zero_base else None
            for w in (self.up, self.down)
        )
        self.adapters = [[adapter(r, self.up), adapter(r, self.down)] for r in case.ranks]
        self.pool = LoraPool.pack(self.adapters) if self.adapters else None
        self.rows = RowTable.from_ids(case.slots, self.pool) if self.pool else None

        logits = normal(len(case.slots) * case.length, case.experts, dtype=torch.float32)
        top = (logits - torch.linspace(0, 3, case.experts, device=device)).topk(case.k)
        self.weights, self.ids = top.values.softmax(-1), top.indices
        if case.placeholders:
            for first, placeholder in ((0, -1), (1, case.experts), (3, 2**40)):
                self.ids.view(-1)[first::7] = placeholder
                self.weights.view(-1)[first::7] = torch.inf

    def run(self, backend: Backend | None = None) -> Tensor:
        return experts(
            self.x, self.ids, self.weights, self.up, self.down,
            up_bias=self.up_bias, down_bias=self.down_bias,
            activation=ACTIVATIONS[self.case.activation][0],
            pool=self.pool, rows=self.rows, backend=backend,
        )  # fmt: skip

    def expected(self) -> Tensor:
        """The output in float64, computed with each adapter merged into the weights."""
        x = self.x.flatten(0, 1).double()
        out = torch.zeros_like(x)
        slots = torch.tensor(self.case.slots, device=x.device).repeat_interleave(self.case.length)
        for expert, slot in product(range(self.case.experts), set(self.case.slots)):
            tokens, choices = torch.where((self.ids == expert) & (slots[:, None] == slot))
            if len(tokens):
                hidden = self._linear(x[tokens], self.up, self.up_bias, expert, slot, 0)
                hidden = ACTIVATIONS[self.case.activation][1](hidden)
                y = self._linear(hidden, self.down, self.down_bias, expert, slot, 1)
                out.index_add_(0, tokens, y * self.weights[tokens, choices, None])
        return out.view(self.x.shape)

    def _linear(
        self, x: Tensor, stack: Tensor, bias: Tensor | None, expert: int, slot: int, site: int
    ) -> Tensor:
        weight = stack[expert].double()
        if slot >= 0:
            lora = self.adapters[slot][site]
            weight = weight + lora.scale * lora.b[expert].double() @ lora.a[expert].double()
        return x @ weight.T + (0 if bias is None else bias[expert].double())
