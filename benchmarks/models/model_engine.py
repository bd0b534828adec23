"""The engine with an adapter on every row. A quantised model runs against the same in floats."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.comparison import require_accuracy
from ctx2lora.bench.harness.profiling import Stepper
from ctx2lora.bench.harness.report import Result, dtype_name
from ctx2lora.bench.harness.samplers import Sampler
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models.engine_timing import engine_steps, on_engine
from ctx2lora.bench.models.model_base import ModelBench, Workload, real_text
from ctx2lora.engine.engine import Engine
from ctx2lora.model.sites import Site
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.quant.weight import bits_of
from ctx2lora_kernels.testing.cases import relative_error

FLOATS, RANK, DECODE_STEPS = "ours in floats", 16, 12
# For exact products with four bits, on a model that is too large for the caches.
FLOAT_GOALS = {"decode 1x128": 2.0, "prefill 1x128": 0.9, "prefill 8x16": 0.9}
LARGE = 10**9  # parameters


def packed_bits(model: Any) -> int | None:
    """The fewest that a weight has, or None if none is packed."""
    packed = (each for each in model.parameters() if isinstance(each, PackedTensor))
    return min((bits_of(each.weight.form) for each in packed), default=None)


class EngineBench(ModelBench):
    @classmethod
    def usual_workload(cls, model: str) -> Workload:
        return Workload(model, 8, RANK, [(1, 128), (8, 16)])

    def __init__(self, ours: MultiLoraModel, workload: Workload, scratch: Path) -> None:
        super().__init__(ours, workload, scratch)
        self.bits, rows = packed_bits(ours), max(rows for rows, _ in workload.batches)
        self.is_large = ours.model.num_parameters() >= LARGE
        self._models = {OURS: ours}
        if self.bits:
            options: dict[str, Any] = {
                "quantize": workload.quantize,
                "quantization_config": {"dequantize": True},
            }
            floats = MultiLoraModel.from_pretrained(workload.model, dtype=workload.dtype, **options)
            self._models[FLOATS] = floats.to(self.device)
            for adapter, folder in self.folders.items():
                floats.load_adapter(folder, adapter)
        self.engines = {peer: Engine(m, batch_size=rows) for peer, m in self._models.items()}

    @property
    def path(self) -> str:
        return self.engines[OURS].path

    def adapts(self, site: Site) -> bool:
        return not site.path.endswith("router")

    def prompts(self, rows: int, length: int) -> Tensor:
        return real_text(self.workload.model, rows, length)

    def measure(self, rows: int, length: int, rounds: int) -> list[Result]:
        bare, adapted = self.inputs(rows, length)
        # First, since its hooks make the next call build the runner anew.
        work = self.work(bare, has_adapters=True)
        # That all run the same model. The other benchmarks hold our adapters against PEFT's.
        logits = self.first_logits(bare)
        ours = logits.pop(OURS)
        errors = {peer: relative_error(each.to(ours.device), ours) for peer, each in logits.items()}
        for peer, error in errors.items():
            require_accuracy(f"{rows}x{length}", {peer: error}, self.error_limit(peer))
        peers = self.peers(bare["input_ids"].tolist(), adapted["adapter_names"])
        # The check has warmed a large model up, and each further pass would take seconds.
        by_phase = compare(peers, rounds, screen=not self.is_large)
        return [
            Result(f"{phase} {rows}x{length}", timings, *work[phase], errors)
            for phase, timings in by_phase.items()
        ]

    def stepper(self, rows: int, length: int) -> Stepper:
        inputs, engine = self.inputs(rows, length)[1], self.engines[OURS]
        engine.core.clear()
        return partial(engine_steps, engine, inputs["input_ids"].tolist(), inputs["adapter_names"])

    def error_limit(self, peer: str) -> float:
        return 0.1

    def first_logits(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        options: dict[str, Any] = {"output_logits": True, "return_dict_in_generate": True}
        return {
            peer: model.generate(**inputs, **options, max_new_tokens=1, pad_token_id=0).logits[0]
            for peer, model in self._models.items()
        }

    def peers(self, prompts: list[list[int]], names: list[str]) -> dict[str, dict[str, Sampler]]:
        dtype = dtype_name(self.workload.dtype)
        return {
            peer: {dtype: on_engine(engine, prompts, names, DECODE_STEPS)}
            for peer, engine in self.engines.items()
        }

    def targets(self, results: list[Result]) -> list[Target]:
        w = self.workload
        if self.device.type != "cpu":
            return []
        is_usual = self.is_large and (self.bits, w.activations, w.dtype) == (
            4,
            None,
            torch.bfloat16,
        )
        targets = [
            r.timings[FLOATS].over_ours(f"{r.workload}: {FLOATS} over ours", goal)
            for r in results
            if is_usual and (goal := FLOAT_GOALS.get(r.workload))
        ]
        memory, limit = self.memory_over_need(on_engine=True), 1.2 if self.bits else 1.15
        name = "resident memory over weights, factors and blocks"
        return [*targets, Target(name, memory, limit, True)]
