"""What runs in OpenVINO's process. It loads no torch, whose threads would interfere."""

import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from ctx2lora.errors import Ctx2LoraError

# Importing OpenVINO sends telemetry to Intel. It sends none if it cannot import this package.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402
import openvino_genai as genai  # noqa: E402

# The pipeline may choose another token than the plain graph does, if their logits are this close.
# The unit is the standard deviation of a row's logits.
NEAR_TIE = 0.5
# A pipeline in bf16 takes three times the size of its weights, and ours must stay in memory too.
MEMORY_OVER_WEIGHTS = 4.5


class Variant(NamedTuple):
    folder: str
    cache_precision: str  # of keys and values
    is_fp32: bool  # otherwise OpenVINO computes in bf16 if the processor can

    def properties(self, threads: int) -> dict[str, Any]:
        precision = {"INFERENCE_PRECISION_HINT": "f32"} if self.is_fp32 else {}
        return precision | {
            "KV_CACHE_PRECISION": self.cache_precision,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # or it might use fewer threads than we do
        }


_pipelines: dict[Variant, Any] = {}


def generate(
    variant: Variant, prompts: list[list[int]], steps: int, threads: int
) -> tuple[dict[str, float], Any]:
    """Decodes greedily. Returns the seconds of each phase, and each row's first token.

    As for our engine, prefill is a whole call for one token, and decode is timed in a second call.
    """
    if len(prompts) > (most := genai.SchedulerConfig().max_num_batched_tokens):
        raise Ctx2LoraError(f"OpenVINO's pipeline decodes at most {most} rows in a step")
    if variant not in _pipelines:
        _start_pipeline(variant, threads)
        _time(_pipelines[variant], prompts, 1)  # its first calls prepare the weights
    return _time(_pipelines[variant], prompts, steps)


def _time(pipeline: Any, prompts: list[list[int]], steps: int) -> tuple[dict[str, float], Any]:
    inputs = [ov.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    began = time.perf_counter()
    answers = pipeline.generate(inputs, [_greedy(1)] * len(inputs))
    prefill = time.perf_counter() - began

    # The first rows decode while the last are still read, and must outlast the timed steps.
    endless = _greedy(steps + sum(map(len, prompts)))
    requests = [pipeline.add_request(row, ids, endless) for row, ids in enumerate(inputs)]
    while not all(request.can_read() for request in requests):
        pipeline.step()
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        pipeline.step()
        seconds.append(time.perf_counter() - began)
    for request in requests:
        request.cancel()
    while pipeline.has_non_finished_requests():
        pipeline.step()
    tokens = [answer.m_generation_ids[0][0] for answer in answers]
    return {"prefill": prefill, "decode": statistics.median(seconds)}, tokens


def first_logits(
    variants: Sequence[Variant], prompts: list[list[int]], steps: int, threads: int
) -> tuple[dict[str, float], Any]:
    """As `generate`, but with the prefill's logits.

    The pipeline shows no logits. These come from the first variant's graph run directly, and the
    tokens of every variant's pipeline must agree with them.
    """
    ids = np.array(prompts, np.int64)
    inputs = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.ones_like(ids).cumsum(1) - 1,
        "beam_idx": np.arange(len(ids), dtype=np.int32),
    }
    path, properties = f"{variants[0].folder}/openvino_model.xml", variants[0].properties(threads)
    logits = ov.Core().compile_model(path, "CPU", properties)(inputs)["logits"][:, -1].copy()
    for variant in variants:
        seconds, tokens = generate(variant, prompts, steps, threads)
        shortfall = logits.max(1) - logits[range(len(ids)), tokens]
        if not (shortfall <= NEAR_TIE * logits.std(1)).all():
            raise Ctx2LoraError("the tokens of OpenVINO's pipeline disagree with its logits")
    return seconds, logits


def _greedy(tokens: int) -> Any:
    return genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)


def _start_pipeline(variant: Variant, threads: int) -> None:
    """Where two pipelines do not fit in memory, each replaces the other."""
    weights = Path(variant.folder, "openvino_model.bin").stat().st_size
    if psutil.virtual_memory().available < MEMORY_OVER_WEIGHTS * weights:
        _pipelines.clear()
    scheduler, properties = genai.SchedulerConfig(), variant.properties(threads)
    _pipelines[variant] = genai.ContinuousBatchingPipeline(
        variant.folder, scheduler, "CPU", properties
    )
