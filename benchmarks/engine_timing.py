"""Timing `Engine.generate`."""

import statistics
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any
from unittest import mock

from ctx2lora.bench.timing import Sampler
from ctx2lora.engine.engine import Engine, core_of


def first_token_seconds(engine: Engine, prompts: list[list[int]], names: Sequence[str]) -> float:
    start = time.perf_counter()
    engine.generate(prompts, names, max_new_tokens=1)
    return time.perf_counter() - start


def on_engine(
    engine: Engine, prompts: list[list[int]], names: Sequence[str], steps: int
) -> Sampler:
    """Prefill is a whole call for one token, from an empty cache. Decode is the time from one step
    to the next in a second call, once every prompt has its first token.
    """
    core = core_of(engine)
    step = core.step

    def sample() -> dict[str, float]:
        times = []

        def timed_step() -> Any:
            if (
                all(each.new_tokens for each in core.scheduler.running)
                and not core.scheduler.waiting
            ):
                times.append(time.perf_counter())
            return step()

        core.clear()
        prefill = first_token_seconds(engine, prompts, names)
        with mock.patch.object(core, "step", timed_step):
            engine.generate(prompts, names, max_new_tokens=2 + steps, ignore_eos=True)
        decode = statistics.median(end - start for start, end in pairwise(times[: 1 + steps]))
        return {"prefill": prefill, "decode": decode}

    return sample
