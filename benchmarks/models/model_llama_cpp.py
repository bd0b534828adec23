"""The engine with an adapter on every row, against llama.cpp with none."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctx2lora.bench import OURS, SMALL_MODEL
from ctx2lora.bench.harness.report import Result
from ctx2lora.bench.harness.samplers import Sampler
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models import llama_cpp_process
from ctx2lora.bench.models.engine_timing import first_token_seconds
from ctx2lora.bench.models.gguf_writer import write_gguf
from ctx2lora.bench.models.model_base import Workload
from ctx2lora.bench.models.model_engine import DECODE_STEPS, RANK, EngineBench, packed_bits
from ctx2lora.bench.models.model_moe import MoeBench
from ctx2lora.checkpoints.generation_config import context_window
from ctx2lora.checkpoints.origin import gguf_path
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.wrapper import MultiLoraModel

PEER = "llama.cpp"
FIRST_TURN, ANSWER, SECOND_TURN = 2000, 16, 16
SETTLE_SECONDS = 0.05  # until the other process's idle threads have stopped spinning

# By model and batch: llama.cpp's time over ours, in prefill and in decode.
GOALS = {
    SMALL_MODEL: {
        (1, 16): (1.0, 1.0),
        (8, 16): (1.3, 1.4),
        (32, 16): (1.3, 1.4),
        (8, 512): (1.3, 1.4),
        (1, 2048): (1.5, 1.1),
    },
    MoeBench.DEFAULT.model: {(1, 128): (1.5, 1.0), (8, 16): (1.5, 1.3)},
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": {(1, 128): (1.2, 1.0), (8, 16): (1.3, 1.5)},
}
# For a large quantised model, with activations rounded as llama.cpp rounds them.
ROUNDED_GOALS = {(1, 128): (1.5, 0.95), (8, 16): (1.5, 1.5)}


class LlamaCppBench(EngineBench):
    @classmethod
    def usual_workload(cls, model: str) -> Workload:
        batches = list(GOALS.get(model, [(1, 128), (8, 16)]))
        return Workload(model, max(rows for rows, _ in batches), RANK, batches)

    def __init__(self, ours: MultiLoraModel, workload: Workload, scratch: Path) -> None:
        given = None if workload.quantize else gguf_path(ours.model)
        if given is None and packed_bits(ours):
            raise Ctx2LoraError("llama.cpp needs the same weights, so give a quantised GGUF file")
        self._gguf = given or scratch / "model.gguf"
        if given is None:
            write_gguf(ours.model, self._gguf)
        super().__init__(ours, workload, scratch)
        self._engine = self.engines[OURS]
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    @property
    def path(self) -> str:
        return f"{super().path}; llama-cpp-python {version('llama-cpp-python')}"

    def close(self) -> None:
        self._process.shutdown()

    def error_limit(self, peer: str) -> float:
        """On K-quants llama.cpp rounds 256 activations together, and is 0.13 from exact itself."""
        return 0.2 if peer == PEER and self.bits else super().error_limit(peer)

    def first_logits(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        theirs = self._generate(inputs["input_ids"].tolist(), flash_attention=False)[1]
        return super().first_logits(inputs) | {PEER: torch.from_numpy(theirs)}

    def peers(self, prompts: list[list[int]], names: list[str]) -> dict[str, dict[str, Sampler]]:
        def sampler(flash_attention: bool) -> Sampler:
            return lambda: self._generate(prompts, flash_attention)[0]

        theirs = {"flash attention": sampler(True), "plain attention": sampler(False)}
        return super().peers(prompts, names) | {PEER: theirs}

    def targets(self, results: list[Result]) -> list[Target]:
        w, ratios = self.workload, {r.workload: r.timings[PEER] for r in results}
        is_usual = (w.rank, w.dtype) == (RANK, torch.bfloat16)
        by_batch = ROUNDED_GOALS if w.activations and self.is_large else GOALS.get(w.model, {})
        targets = [
            ratios[name].over_ours(f"{name}: {PEER} over ours", goal)
            for (rows, length), goals in by_batch.items()
            for phase, goal in zip(("prefill", "decode"), goals, strict=True)
            if is_usual and rows <= w.adapters and (name := f"{phase} {rows}x{length}") in ratios
        ]
        window = context_window(self.ours.config) or 0
        if (
            max(length for _, length in w.batches) >= FIRST_TURN
            and window > FIRST_TURN + ANSWER + SECOND_TURN
        ):
            name = "time to a second turn's first token, over the first's"
            targets.append(Target.median(name, [self._second_turn() for _ in range(3)], 0.1, True))
        return targets + super().targets(results)

    def _second_turn(self) -> float:
        text, names = self.prompts(1, FIRST_TURN + SECOND_TURN)[0].tolist(), ["adapter0"]
        first, second = text[:FIRST_TURN], text[FIRST_TURN:]
        self._engine.core.clear()
        seconds = first_token_seconds(self._engine, [first], names)
        (done,) = self._engine.generate([first], names, max_new_tokens=ANSWER, ignore_eos=True)
        return first_token_seconds(self._engine, [first + done.token_ids + second], names) / seconds

    def _generate(self, prompts: list[list[int]], flash_attention: bool) -> Any:
        arguments = str(self._gguf), prompts, DECODE_STEPS, flash_attention, torch.get_num_threads()
        time.sleep(SETTLE_SECONDS)
        result = self._process.submit(llama_cpp_process.generate, *arguments).result()
        time.sleep(SETTLE_SECONDS)
        return result
