"""A worker of `make gpu-check`. It prints a JSON line for every result, as soon as it has it.

    echo '["time", "dense step"]' | python -m ctx2lora.diagnostics.gpu_stages

Each line of its input names one of `FUNCTIONS`, with the arguments. It ends at the first that
fails. Without a card it rehearses, with tiny shapes in Triton's interpreter.
"""

import gc
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ctx2lora.bench.gpu import decode_step, graphs, host_work, serving
from ctx2lora.bench.gpu.decode_step import Setup
from ctx2lora.bench.gpu.model_shapes import DENSE, INT4, MOE, random_model
from ctx2lora.bench.gpu.tune.models import sketch_of
from ctx2lora.bench.gpu.tune.run import Tuner
from ctx2lora.bench.gpu.tune.workloads import workloads_for
from ctx2lora.bench.harness.comparison import Settings
from ctx2lora.bench.harness.machine import versions
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.ops import vllm_peers
from ctx2lora.diagnostics import doctor
from ctx2lora_kernels.core import tuning as choices, tuning_table

Results = Iterator[dict[str, Any]]

IS_REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if IS_REHEARSAL else "cuda")
DTYPE = torch.float16 if IS_REHEARSAL else torch.bfloat16  # the interpreter's bf16 is wrong
SETUP = Setup(DEVICE, DTYPE)
if IS_REHEARSAL:
    SETUP = SETUP._replace(rows=2, context=1, steps=1, rounds=1, is_tiny=True)


def _host_work(setup: Setup) -> Iterator[Target]:
    tiny = {"LAYERS": 1, "CONTEXT": 16, "ROWS": [2], "PROMPT_TOKENS": [16], "STEPS": 2}
    with mock.patch.dict(vars(host_work), tiny if setup.is_tiny else {}):
        settings = Settings(setup.dtype, setup.device, setup.rounds)
        yield from (figures := list(host_work.figures(settings, lambda _: None)))
    slowest = max(each.measured for each in figures)
    yield Target("32 layers: ms of the host's work for a step with a prompt", slowest)


BENCHMARKS: dict[str, Callable[[Setup], Iterator[Any]]] = {
    "dense step": partial(decode_step.float_steps, DENSE),
    "MoE step": partial(decode_step.float_steps, MOE),
    "packed steps": decode_step.packed_steps,
    "ops": lambda setup: graphs.run(setup.device, setup.dtype, setup.machine(), setup.is_tiny),
    "host's work": _host_work,
    "serving": serving.run,
}


def check(shard: str) -> Results:
    """`shard` is I/N."""
    index, count = map(int, shard.split("/"))
    if not index:
        yield {"versions": versions()}
    for each in doctor.checks(DEVICE, [DTYPE], slice(index, None, count), on_cpu=False):
        yield asdict(each)


def compile_ahead(benchmark: str) -> Results:
    """Fills Triton's cache on disk. The figures are dropped, since others share the card."""
    figures = list(BENCHMARKS[benchmark](SETUP._replace(layers=2, steps=1, rounds=1)))
    yield {"compiled": benchmark, "figures": len(figures)}


def tuning(seconds: float, output: str) -> Results:
    tuner, meta = Tuner(DEVICE, seconds, Path(output)), torch.device("meta")
    kinds = [(DENSE, None, meta), (MOE, None, meta), (DENSE, INT4, DEVICE)]
    sketches = [sketch_of(random_model(*each, DTYPE, 2, IS_REHEARSAL)) for each in kinds]
    dense, moe, packed = (workloads_for([each], tuner.effort) for each in sketches)
    rows = SETUP.rows
    # What the targets need comes first. The dense model's other sizes get the time that is left.
    workloads = [each for each in dense + moe if each.tokens == rows]
    workloads += [each for each in packed if each.tokens in (1, rows) and "steps" in each.name]
    workloads += dense
    if IS_REHEARSAL:  # the quickest, since a whole step takes the interpreter minutes
        workloads = [each for each in moe if each.name.endswith("experts with no adapter")]
    for outcome in tuner.tune(workloads):
        yield outcome.as_dict()
    yield {"workloads left": len(tuner.unfinished(workloads))}


def time(benchmark: str, table: str | None = None) -> Results:
    """Each figure says how many choices the table had changed from their defaults by then."""
    if table:
        os.environ["CTX2LORA_TUNING"] = table
        tuning_table.forget_tables()
    if benchmark == "ops":
        yield {"vLLM's LoRA": vllm_peers.why_no_lora(DEVICE) or "a peer"}
        yield {"vLLM's experts": vllm_peers.why_no_experts(DEVICE) or "a peer"}
    changed = set()

    def choose(key: tuning_table.Key, candidates: tuple[Any, ...]) -> Any:
        choice = tuning_table.choose(key, candidates) if table else candidates[0]
        if choice != candidates[0]:
            changed.add(key)
        return choice

    with mock.patch.object(choices, "choose", choose):
        for figure in BENCHMARKS[benchmark](SETUP):
            yield asdict(figure) | {"tuned_choices": len(changed)}


FUNCTIONS: dict[str, Callable[..., Results]] = {
    "check": check,
    "compile": compile_ahead,
    "tune": tuning,
    "time": time,
}


def main() -> int:
    for function, *arguments in map(json.loads, sys.stdin):
        has_failed = False
        for result in FUNCTIONS[function](*arguments):
            print(json.dumps(result), flush=True)
            has_failed |= bool(result.get("failure"))
        if has_failed:
            return 1
        gc.collect()
        torch.cuda.empty_cache()
        print("The call is done.", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
