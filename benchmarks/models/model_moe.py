"""A MoE model on real text, against stock transformers, and with adapters on its experts."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import peft
import torch
from torch import Tensor

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.comparison import require_accuracy
from ctx2lora.bench.harness.report import Result, dtype_name
from ctx2lora.bench.harness.samplers import Sampler
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models.generation import generating, second_logits
from ctx2lora.bench.models.model_base import DECODE_STEPS, ModelBench, Workload, real_text
from ctx2lora.model.sites import Site
from ctx2lora_kernels.testing.cases import relative_error

STOCK, ADAPTED = "transformers", "ours with adapters"
# For prefill and for decode. batched_mm copies an expert for every pair, so as in transformers'
# own choice it serves decode only.
IMPLEMENTATIONS = (("eager", "eager"), ("grouped_mm", "grouped_mm"), ("grouped_mm", "batched_mm"))


class MoeBench(ModelBench):
    DEFAULT = Workload("ibm-granite/granite-3.1-1b-a400m-instruct", 8, 8, [(1, 128), (8, 16)])
    GOALS: ClassVar = {
        ("decode 1x128", STOCK): (2.0, False),
        ("decode 8x16", STOCK): (3.0, False),
        ("prefill 1x128", STOCK): (1.5, False),
        ("decode 8x16", ADAPTED): (1.25, True),
    }
    TIMES_ADAPTERS: ClassVar = False

    def adapts(self, site: Site) -> bool:
        return len(site.shape) == 3

    def prompts(self, rows: int, length: int) -> Tensor:
        return real_text(self.workload.model, rows, length)

    def measure(self, rows: int, length: int, rounds: int) -> list[Result]:
        (bare, adapted), dtype = self.inputs(rows, length), self.workload.dtype
        errors = self._errors(bare, adapted)
        # A near-tie that rounds the other way swaps an expert, so errors scatter more than in
        # a dense model.
        require_accuracy(f"{rows}x{length}", errors, 1e-3 + 4 * errors[STOCK])
        stock = {
            f"{dtype_name(each)} {pair[1]}": _generating_with(model, bare, *pair)
            for each, model in self.stock.items()
            for pair in IMPLEMENTATIONS
        }
        peers = {
            OURS: {dtype_name(dtype): generating(self.ours, bare, DECODE_STEPS)},
            STOCK: stock,
            ADAPTED: {dtype_name(dtype): generating(self.ours, adapted, DECODE_STEPS)},
        }
        work = self.work(bare, has_adapters=False)
        return [
            Result(f"{phase} {rows}x{length}", timings, *work[phase], errors)
            for phase, timings in compare(peers, rounds).items()
        ]

    def _errors(self, bare: dict[str, Any], adapted: dict[str, Any]) -> dict[str, float]:
        """Against fp32: the eager model, and for the first row's adapter, PEFT with it alone."""
        for model in self.stock.values():
            model.set_experts_implementation("eager")
        exact = self.stock[torch.float32]
        expected = second_logits(exact, bare)
        with warnings.catch_warnings(action="ignore"):
            alone = peft.PeftModel.from_pretrained(exact, self.folders["adapter0"])
        first_row = second_logits(alone, {key: value[:1] for key, value in bare.items()})
        alone.unload()
        return {
            OURS: relative_error(second_logits(self.ours, bare), expected),
            STOCK: relative_error(second_logits(self.stock[self.workload.dtype], bare), expected),
            ADAPTED: relative_error(second_logits(self.ours, adapted)[:1], first_row),
        }


def _generating_with(model: Any, inputs: Mapping[str, Any], prefill: str, decode: str) -> Sampler:
    select = model.set_experts_implementation
    sample = generating(model, inputs, DECODE_STEPS, after_prefill=lambda: select(decode))

    def select_and_sample() -> Mapping[str, float]:
        select(prefill)
        return sample()

    return select_and_sample
