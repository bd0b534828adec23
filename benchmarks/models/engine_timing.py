"""Timing `Engine.generate`."""

import statistics
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any
from unittest import mock

from ctx2lora.bench.harness.samplers import Call, Sampler
from ctx2lora.engine.engine import Engine


def first_token_seconds(engine: Engine, prompts: list[list[int]], names: Sequence[str]) -> float:
    start = time.perf_counter()
    engine.generate(prompts, names, max_new_tokens=1)
    return time.perf_counter() - start


def engine_steps(
    engine: Engine, prompts: list[list[int]], names: Sequence[str], steps: int, after_step: Call
) -> None:
    """Calls `after_step` once every prompt has its first token, and after each of `steps` more."""
    core = engine.core
    step, scheduler = core.step, core.scheduler

    def observed_step() -> Any:
        if all(each.new_tokens for each in scheduler.running) and not scheduler.waiting:
            after_step()
        return step()

    with mock.patch.object(core, "step", observed_step):
        engine.generate(prompts, names, max_new_tokens=2 + steps, ignore_eos=True)


def on_engine(
    engine: Engine, prompts: list[list[int]], names: Sequence[str], steps: int
) -> Sampler:
    """Prefill is a whole call for one token, from an empty cache. Decode is the time from one step
    to the next in a second call.
    """

    def sample() -> dict[str, float]:
        engine.core.clear()
        prefill, times = first_token_seconds(engine, prompts, names), list[float]()
        engine_steps(engine, prompts, names, steps, lambda: times.append(time.perf_counter()))
        decode = statistics.median(end - start for start, end in pairwise(times[: 1 + steps]))
        return {"prefill": prefill, "decode": decode}

    return sample
