"""The LoRA op on the rows of LoWRA-Bench, each fine-tune on a row of one batch."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora.adapters.lowra import FineTune, Subset
from ctx2lora.bench.harness.comparison import Settings, require_accuracy
from ctx2lora.bench.harness.quantization import Quantization
from ctx2lora.bench.harness.report import Parameters, Report, Result
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.ops.lora import measure, op_name
from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels import LoraPool, LoraWeights, RowTable, batched_lora
from ctx2lora_kernels.testing.cases import TOLERANCE, LoraCase, LoraProblem, relative_error

LENGTHS = (1, 16)


class RowProblem(LoraProblem):
    def __init__(self, weight: Tensor, tunes: list[FineTune], length: int, like: Tensor) -> None:
        ranks, slots = [len(tune.a) for tune in tunes], range(len(tunes))
        self.case = LoraCase(slots, ranks, weight.shape[1], [len(weight)], length)
        generator = torch.Generator().manual_seed(0)
        self.x = torch.randn(len(tunes), length, weight.shape[1], generator=generator).to(like)
        self.weights, self.biases = [weight.to(like)], [None]
        self.adapters = [
            [LoraWeights(a.to(like), b.to(like), alpha / len(a))] for a, b, alpha in tunes
        ]
        self.pool = LoraPool.pack(self.adapters)
        self.rows = RowTable.from_ids(list(slots), self.pool)

    def expected(self) -> list[Tensor]:
        """Computes the answer from the merged weights, in float64."""
        base = self.weights[0].double()
        merged = (base.addmm(w.b.double(), w.a.double(), alpha=w.scale) for (w,) in self.adapters)
        return [torch.stack(list(map(F.linear, self.x.double(), merged)))]

    def error(self) -> float:
        actual = batched_lora(self.x, self.weights[0], self.pool, self.rows)
        return max(map(relative_error, actual, self.expected()[0]))


def run(path: Path, delta_only: bool, settings: Settings) -> Report:
    figures = _figures(Subset(path), path, delta_only, settings)
    return settings.report("LoWRA-Bench", op_name(delta_only), figures)


def _figures(
    subset: Subset, path: Path, delta_only: bool, settings: Settings
) -> Iterator[Result | Target]:
    """Checks every row, and times the first of each shape."""
    like = torch.empty(0, dtype=settings.dtype, device=settings.device)
    rows, shapes, errors = subset.rows(["pre_ft_weight"], range(subset.size)), set(), []
    for _, (location, row) in zip(settings.progress(range(subset.count_rows())), rows, strict=True):
        weight, tunes = row["pre_ft_weight"], [row[str(index)] for index in range(subset.size)]
        if any((len(tune.b), tune.a.shape[1]) != weight.shape for tune in tunes):
            raise Ctx2LoraError(f"{location}: the factors do not fit pre_ft_weight")
        # Real deltas are small beside the base, so the check needs fp32, and also a base of zero.
        for base in (weight, torch.zeros_like(weight)):
            errors.append(RowProblem(base, tunes, 2, like.float()).error())
            require_accuracy(location, {"ctx2lora": errors[-1]}, TOLERANCE[torch.float32])
        for length in LENGTHS if weight.shape not in shapes else ():
            problem = RowProblem(weight * (not delta_only), tunes, length, like)
            shape = f"{weight.shape[1]} to {len(weight)}"
            sizes: Parameters = {"shape": shape, "rows": len(tunes), "tokens": length}
            name = f"{shape} {len(tunes)}x{length}"
            yield measure(name, sizes, problem, Quantization(), delta_only, settings)
        shapes.add(weight.shape)
    if not errors:
        raise Ctx2LoraError(f"{path} holds no rows")
    name = f"fp32 error against the merged weights, worst of {len(errors) // 2} rows"
    yield Target(name, max(errors), TOLERANCE[torch.float32], is_upper_limit=True)
