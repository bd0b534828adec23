"""The server under traffic: a folder of many adapters, schemas, and arrivals at a rate."""

import os
import random
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ctx2lora.bench.harness.samplers import Sampler
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.serving.server_process import Server
from ctx2lora.errors import Ctx2LoraError

Body = dict[str, Any]
PERCENTILES = (50, 90, 99)

_PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["engineer", "manager", "designer"]},
    "is_active": {"type": "boolean"},
}
_RECORD = {"properties": _PERSON, "required": [*_PERSON], "additionalProperties": False}
# With enough records that no answer ends before its tokens do.
SCHEMA = {"type": "array", "items": {"type": "object"} | _RECORD, "minItems": 8}


def zipf_names(count: int, draws: int) -> list[str]:
    weights = [1 / rank for rank in range(1, count + 1)]
    return [str(each) for each in random.Random(0).choices(range(count), weights, k=draws)]


def fill_folder(root: Path, count: int, sources: Sequence[Path], asked: Sequence[str]) -> None:
    """Fills `root` with adapters. Those `asked` for are copies, and the rest are hard links."""
    for name in map(str, range(count)):
        copy = shutil.copyfile if name in asked else os.link
        shutil.copytree(sources[int(name) % len(sources)], root / name, copy_function=copy)


def answer_all(server: Server, bodies: Sequence[Body], clients: int) -> list[list[int]]:
    """Each client sends the next request when it has its answer."""

    def ask(body: Body) -> list[int]:
        status, answer = server.call("/v1/completions", body)
        if status != 200:
            raise Ctx2LoraError(f"the server refused a request: {answer['error']['message']}")
        return list(answer["choices"][0]["token_ids"])

    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(ask, bodies))


def seconds_a_token(server: Server, rounds: Iterator[Sequence[Body]], clients: int) -> Sampler:
    def sample() -> dict[str, float]:
        bodies, start = next(rounds), time.perf_counter()
        tokens = sum(map(len, answer_all(server, bodies, clients)))
        return {"token": (time.perf_counter() - start) / tokens}

    return sample


def latencies(server: Server, bodies: Sequence[Body], rate: float) -> Iterator[Target]:
    """Requests arrive at random times, whether or not the earlier ones have their answers."""
    draw, start = random.Random(0), time.perf_counter()
    arrivals = accumulate((draw.expovariate(rate) for _ in bodies[1:]), initial=start)

    def times(body: Body, arrival: float) -> list[float]:
        time.sleep(max(arrival - time.perf_counter(), 0))
        with server.open("/v1/completions", body | {"stream": True}) as response:
            if response.status != 200:
                raise Ctx2LoraError(f"the server answered {response.status}; lower the rate")
            return [arrival, *(time.perf_counter() for line in response if b'"choices"' in line)]

    with ThreadPoolExecutor(len(bodies)) as threads:
        streams = list(threads.map(times, bodies, arrivals))
    yield Target("arrivals a second", rate)
    yield from latency_percentiles(streams)


def latency_percentiles(streams: Sequence[Sequence[float]]) -> Iterator[Target]:
    """Each stream has the time of a request's arrival, and then those of its tokens."""
    waits = {
        "to the first token": [first - arrival for arrival, first, *_ in streams],
        "between tokens": [late - early for each in streams for early, late in pairwise(each[1:])],
    }
    for name, seconds in waits.items():
        for percent in PERCENTILES if seconds else ():
            yield Target(f"ms {name}, p{percent}", 1e3 * float(np.percentile(seconds, percent)))
