"""The engine with an adapter on every row, against llama.cpp with none."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctx2lora.bench import SMALL_MODEL, llama_cpp_process
from ctx2lora.bench.cases import relative_error
from ctx2lora.bench.engine_timing import first_token_seconds, on_engine
from ctx2lora.bench.gguf_writer import write_gguf
from ctx2lora.bench.model_base import ModelBench, Workload, real_text
from ctx2lora.bench.model_moe import MoeBench
from ctx2lora.bench.report import Result, dtype_name, require_accuracy
from ctx2lora.bench.targets import Target
from ctx2lora.bench.timing import OURS, Sampler, compare
from ctx2lora.engine.engine import Engine, core_of
from ctx2lora.model.sites import Site
from ctx2lora.model.text import context_window
from ctx2lora.model.wrapper import MultiLoraModel

PEER, RANK, DECODE_STEPS = "llama.cpp", 16, 12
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


class LlamaCppBench(ModelBench):
    @classmethod
    def usual_workload(cls, model: str) -> Workload:
        batches = list(GOALS.get(model, [(1, 128), (8, 16)]))
        return Workload(model, max(rows for rows, _ in batches), RANK, batches)

    def __init__(self, ours: MultiLoraModel, workload: Workload, scratch: Path) -> None:
        self._gguf = scratch / "model.gguf"
        write_gguf(ours.model, self._gguf)
        super().__init__(ours, workload, scratch)
        self._engine = Engine(ours, batch_size=max(rows for rows, _ in workload.batches))
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    @property
    def path(self) -> str:
        return f"{self._engine.path}; llama-cpp-python {version('llama-cpp-python')}"

    def close(self) -> None:
        self._process.shutdown()

    def adapts(self, site: Site) -> bool:
        return not site.path.endswith("router")

    def prompts(self, rows: int, length: int) -> Tensor:
        return real_text(self.workload.model, rows, length)

    def measure(self, rows: int, length: int, rounds: int) -> list[Result]:
        bare, adapted = self.inputs(rows, length)
        prompts, names = bare["input_ids"].tolist(), adapted["adapter_names"]

        def theirs(flash_attention: bool) -> Any:
            options = DECODE_STEPS, flash_attention, torch.get_num_threads()
            return self._in_its_process(
                llama_cpp_process.generate, str(self._gguf), prompts, *options
            )

        def sampler(flash_attention: bool) -> Sampler:
            return lambda: theirs(flash_attention)[0]

        # That the two run the same model. The other benchmarks hold our adapters against PEFT's.
        options: dict[str, Any] = {
            "max_new_tokens": 1,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        ours = self.ours.generate(**bare, **options, pad_token_id=0).logits[0]
        errors = {PEER: relative_error(torch.from_numpy(theirs(False)[1]), ours)}
        require_accuracy(f"{rows}x{length}", errors, 0.1)
        work = self.work(bare, has_adapters=True)
        peers = {
            OURS: {
                dtype_name(self.workload.dtype): on_engine(
                    self._engine, prompts, names, DECODE_STEPS
                )
            },
            PEER: {"flash attention": sampler(True), "plain attention": sampler(False)},
        }
        return [
            Result(f"{phase} {rows}x{length}", timings, *work[phase], errors)
            for phase, timings in compare(peers, rounds).items()
        ]

    def targets(self, results: list[Result]) -> list[Target]:
        w, ratios = self.workload, {r.workload: r.timings[PEER].times_ours for r in results}
        is_usual = (w.rank, w.dtype) == (RANK, torch.bfloat16)
        targets = [
            Target(f"{name}: {PEER} over ours", ratios[name], goal)
            for (rows, length), goals in GOALS.get(w.model, {}).items()
            for phase, goal in zip(("prefill", "decode"), goals, strict=True)
            if is_usual and rows <= w.adapters and (name := f"{phase} {rows}x{length}") in ratios
        ]
        window = context_window(self.ours.config) or 0
        if (
            max(length for _, length in w.batches) >= FIRST_TURN
            and window > FIRST_TURN + ANSWER + SECOND_TURN
        ):
            ratio = statistics.median(self._second_turn() for _ in range(3))
            targets.append(
                Target("time to a second turn's first token, over the first's", ratio, 0.1, True)
            )
        memory = self.memory_over_need(on_engine=True)
        return [
            *targets,
            Target("resident memory over weights, factors and blocks", memory, 1.15, True),
        ]

    def _second_turn(self) -> float:
        text, names = self.prompts(1, FIRST_TURN + SECOND_TURN)[0].tolist(), ["adapter0"]
        first, second = text[:FIRST_TURN], text[FIRST_TURN:]
        core_of(self._engine).clear()
        seconds = first_token_seconds(self._engine, [first], names)
        (done,) = self._engine.generate([first], names, max_new_tokens=ANSWER, ignore_eos=True)
        return first_token_seconds(self._engine, [first + done.token_ids + second], names) / seconds

    def _in_its_process(self, function: Callable[..., Any], *arguments: Any) -> Any:
        time.sleep(SETTLE_SECONDS)
        result = self._process.submit(function, *arguments).result()
        time.sleep(SETTLE_SECONDS)
        return result
