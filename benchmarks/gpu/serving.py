"""The engine on a card as a server drives it: first tokens, steady arrivals and sampling options.

No HTTP is involved, so this runs where the server's packages are missing.
"""

import random
import time
from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch

from ctx2lora.bench.gpu.decode_step import Batch, Setup, engine_with_adapters
from ctx2lora.bench.gpu.model_shapes import DENSE
from ctx2lora.bench.harness.random_adapters import random_prompts
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models.generation import first_token_seconds, step_seconds
from ctx2lora.bench.serving.traffic import latency_percentiles
from ctx2lora.engine.engine import Engine
from ctx2lora.engine.params import SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.errors import Ctx2LoraError

PROMPT_LENGTHS = (128, 1024, 4096)
# At this rate on an H100, most steps hold a prompt and about 20 requests run at a time.
ARRIVALS_A_SECOND, ARRIVAL_PROMPT_TOKENS, ARRIVAL_NEW_TOKENS = 60, 256, 32
REQUESTS_A_ROW = 6
SAMPLING_OPTIONS: dict[str, dict[str, Any]] = {
    "greedy sampling": {},
    "a temperature": {"temperature": 0.7},
    "top_p": {"temperature": 0.7, "top_p": 0.9},
    "top_k and top_p": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "min_p": {"temperature": 0.7, "min_p": 0.05},
    "penalties": {"temperature": 0.7, "repetition_penalty": 1.1, "frequency_penalty": 0.5},
    "logit_bias": {"logit_bias": {1: 5.0, 2: -5.0}},
    "5 logprobs": {"logprobs": 5},
}


@torch.no_grad()
def run(setup: Setup) -> Iterator[Target]:
    """Every request has an adapter."""
    rows = setup.rows
    engine = engine_with_adapters(setup.model(DENSE), setup, batch_size=2 * rows)
    for length in [setup.context] if setup.is_tiny else PROMPT_LENGTHS:
        times = [_first_token_milliseconds(engine, length) for _ in range(setup.rounds)]
        yield Target.median(f"{DENSE}: ms to the first token after {length:,} tokens", times)
    if not setup.is_tiny:
        _arrivals(engine, setup)  # a kernel that was compiled on the way would hold requests up
    yield from _arrivals(engine, setup)
    prompts, names = _prompts(engine, rows, setup.context), Batch(rows, rows).names()
    for name in ["penalties"] if setup.is_tiny else SAMPLING_OPTIONS:
        seconds = step_seconds(engine, prompts, names, setup.steps, **SAMPLING_OPTIONS[name])
        yield Target(f"{DENSE}: ms a step with {name}", 1e3 * seconds)


def _prompts(engine: Engine, rows: int, length: int) -> list[list[int]]:
    return random_prompts(engine.model.config.vocab_size, rows, length).tolist()


def _first_token_milliseconds(engine: Engine, length: int) -> float:
    engine.core.clear()  # or the prompt would be found in the prefix cache
    return 1e3 * first_token_seconds(engine, _prompts(engine, 1, length), ["0"])


def _arrivals(engine: Engine, setup: Setup) -> list[Target]:
    """Requests arrive at random times, whether or not the earlier ones have their answers."""
    core, pool = engine.core, engine.model.runtime.pool
    sizes = REQUESTS_A_ROW * setup.rows, ARRIVAL_PROMPT_TOKENS, ARRIVAL_NEW_TOKENS
    count, length, new_tokens = (2, setup.context, 2) if setup.is_tiny else sizes
    requests = [Request(ids, SamplingParams(new_tokens)) for ids in _prompts(engine, count, length)]
    core.clear()
    draw, start = random.Random(0), time.perf_counter()
    arrivals = accumulate((draw.expovariate(ARRIVALS_A_SECOND) for _ in requests), initial=start)
    # For each request, the time of its arrival and then those of its tokens.
    times = {request: [arrival] for request, arrival in zip(requests, arrivals, strict=False)}
    waiting = deque(zip(requests, Batch(count, setup.rows).names(), strict=True))
    while waiting or not core.is_idle:
        while waiting and times[waiting[0][0]][0] <= time.perf_counter():
            request, name = waiting.popleft()
            pool.acquire([name], request.lease)
            core.add(request)
        for request in () if core.is_idle else core.step():
            if request.error:
                raise Ctx2LoraError(f"a request failed: {request.error}")
            times[request].append(time.perf_counter())
            if request.finish_reason:
                pool.release(request.lease)
    rate, load = count * new_tokens / (time.perf_counter() - start), f"{ARRIVALS_A_SECOND} arrivals"
    figures = [Target("tokens a second", rate), *latency_percentiles(list(times.values()))]
    return [Target(f"{DENSE}, {load} a second: {each.name}", each.measured) for each in figures]
