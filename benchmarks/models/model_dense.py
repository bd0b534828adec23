"""A dense model with an adapter on every row, against PEFT and against having no adapter."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ctx2lora.bench import OURS, SMALL_MODEL
from ctx2lora.bench.harness.comparison import require_accuracy
from ctx2lora.bench.harness.report import Result, dtype_name
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models.generation import generating, peft_variants, second_logits
from ctx2lora.bench.models.model_base import DECODE_STEPS, ModelBench, Workload
from ctx2lora.model.sites import Site
from ctx2lora_kernels.testing.cases import relative_error

PEFT, BARE = "PEFT", "no adapter"
# The ratio of two rounding errors scatters from 0.2 to 3.3 on single rows.
ROWS_FOR_ACCURACY = 8


class DenseBench(ModelBench):
    DEFAULT = Workload(SMALL_MODEL, 32, 16, [(1, 16), (8, 16), (32, 16)])
    GOALS: ClassVar = {
        ("decode 1x16", PEFT): (8.0, False),
        ("decode 8x16", PEFT): (7.0, False),
        ("decode 32x16", PEFT): (12.0, False),
        ("decode 32x16", BARE): (1.0, False),
        ("prefill 32x16", PEFT): (1.8, False),
    }

    def adapts(self, site: Site) -> bool:
        return True

    def prompts(self, rows: int, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(len(self.head.weight), (rows, length), generator=generator)

    @cached_property
    def peft(self) -> dict[str, Any]:
        return peft_variants(self.workload.model, self.folders, self.workload.dtype, self.device)

    def measure(self, rows: int, length: int, rounds: int) -> list[Result]:
        (bare, inputs), dtype = self.inputs(rows, length), dtype_name(self.workload.dtype)
        expected = second_logits(self.peft["float32"], inputs)
        errors = {
            OURS: relative_error(second_logits(self.ours, inputs), expected),
            PEFT: relative_error(second_logits(self.peft[dtype], inputs), expected),
        }
        require_accuracy(f"{rows}x{length}", errors, 1e-3 + 3 * errors[PEFT])
        errors[BARE] = relative_error(second_logits(self.stock[torch.float32], bare), expected)
        work = self.work(bare, has_adapters=True)
        peers = {
            OURS: {dtype: generating(self.ours, inputs, DECODE_STEPS)},
            PEFT: {v: generating(model, inputs, DECODE_STEPS) for v, model in self.peft.items()},
            BARE: {
                dtype_name(v): generating(model, bare, DECODE_STEPS)
                for v, model in self.stock.items()
            },
        }
        return [
            Result(
                f"{phase} {rows}x{length}",
                timings,
                *work[phase],
                errors,
            )
            for phase, timings in compare(peers, rounds).items()
        ]

    def targets(self, results: list[Result]) -> list[Target]:
        rows = max(rows for rows, _ in self.workload.batches)
        if self.workload.dtype == torch.float32 or rows < ROWS_FOR_ACCURACY:
            return super().targets(results)
        errors = max(results, key=lambda result: result.flops).errors
        accuracy = Target("error of the logits over PEFT's", errors[OURS] / errors[PEFT], 1.5, True)
        return [*super().targets(results), accuracy]
