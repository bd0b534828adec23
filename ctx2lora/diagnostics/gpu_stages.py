"""The stages of `make gpu-check`. Each prints a JSON line for every result, as soon as it has it.

    python -m ctx2lora.diagnostics.gpu_stages STAGE [ARGUMENT]

Without a card it rehearses, with tiny shapes in Triton's interpreter.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ctx2lora.bench.gpu import decode_step, graphs, tune
from ctx2lora.bench.gpu.model_shapes import DENSE, MOE, model_config
from ctx2lora.bench.harness.machine import versions
from ctx2lora.bench.ops import vllm_peers
from ctx2lora.diagnostics import doctor

Results = Iterator[dict[str, Any]]

IS_REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if IS_REHEARSAL else "cuda")
DTYPE = torch.float16 if IS_REHEARSAL else torch.bfloat16  # the interpreter's bf16 is wrong


def check(shard: str) -> Results:
    """`shard` is I/N. The goals come first, so that a run which ends early still lists them."""
    index, count = map(int, shard.split("/"))
    if not index:
        yield {"versions": versions(), "goals": [*decode_step.GOALS, *graphs.VLLM_GOALS]}
    for each in doctor.checks(DEVICE, [DTYPE], slice(index, None, count), on_cpu=False):
        yield asdict(each)


def model(name: str) -> Results:
    yield from map(asdict, decode_step.run(name, DEVICE, DTYPE, IS_REHEARSAL))


def ops() -> Results:
    yield {"vLLM's LoRA": vllm_peers.why_no_lora(DEVICE) or "a peer"}
    yield {"vLLM's experts": vllm_peers.why_no_experts(DEVICE) or "a peer"}
    yield from map(asdict, graphs.run(DEVICE, DTYPE, IS_REHEARSAL))


def tuning(seconds: str, output: str) -> Results:
    configs = [model_config(name, IS_REHEARSAL) for name in (DENSE, MOE)]
    sizes = tune.TINY_SIZES if IS_REHEARSAL else None
    for outcome in tune.tune(configs, DEVICE, DTYPE, float(seconds), Path(output), sizes):
        yield outcome.as_dict()


STAGES: dict[str, Callable[..., Results]] = {
    "check": check,
    "dense": lambda: model(DENSE),
    "moe": lambda: model(MOE),
    "ops": ops,
    "tune": tuning,
}


def main(stage: str, *arguments: str) -> int:
    has_failed = False
    for result in STAGES[stage](*arguments):
        print(json.dumps(result), flush=True)
        has_failed |= bool(result.get("failure"))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
