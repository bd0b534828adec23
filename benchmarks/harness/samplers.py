"""Timing one call: by the clock on a CPU, and by events on a replayed graph on a GPU."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import cycle, islice
from typing import Any

import torch

from ctx2lora.runner.capture import CudaCapture

Call = Callable[[], object]
# Runs once, and gives the seconds that each of its phases took.
Sampler = Callable[[], Mapping[str, float]]

UNCACHED_BYTES = 256 * 2**20  # several times the last-level cache of a CPU or GPU
SAMPLE_SECONDS = 0.02
GRAPH_CALLS, MAX_REPLAYS = 128, 50


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def timed(call: Call, device: torch.device | None = None) -> float:
    """The seconds of one call. With a `device`, they include the work that it queued there."""
    start = time.perf_counter()
    call()
    return (clock(device) if device else time.perf_counter()) - start


def copies_for(size: int, device: torch.device, most: int = 512) -> int:
    """How many copies of `size` bytes to rotate, so that each leaves the cache before reuse."""
    return min(-(-UNCACHED_BYTES // size), most, GRAPH_CALLS if device.type == "cuda" else most)


def call_sampler(calls: Sequence[Call], device: torch.device, as_graph: bool = True) -> Sampler:
    """Times one call. The `calls` do the same on different memory, and are used in rotation."""
    return _by_events(calls, device, as_graph) if device.type == "cuda" else _by_clock(calls)


def waits_for_the_gpu(call: Call, device: torch.device) -> bool:
    """Such a call cannot be captured, and trying that would leave the stream unusable."""
    if device.type != "cuda":
        return False
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False


def output_of_a_replay(call: Call, device: torch.device) -> torch.Tensor:
    """The output is NaN where the graph does not write, as when a kernel ignores the stream."""
    outputs: list[Any] = []
    replay = CudaCapture(device)(lambda: outputs.append(call()))
    torch.cuda.synchronize(device)
    output: torch.Tensor = outputs[-1].fill_(torch.nan)
    replay()
    return output


def _by_clock(calls: Sequence[Call]) -> Sampler:
    rotation, count = cycle(calls), 1

    def sample() -> dict[str, float]:
        nonlocal count
        start = time.perf_counter()
        for call in islice(rotation, count):
            call()
        seconds = (time.perf_counter() - start) / count
        count = max(1, round(SAMPLE_SECONDS / seconds))
        return {"call": seconds}

    return sample


def _by_events(calls: Sequence[Call], device: torch.device, as_graph: bool) -> Sampler:
    def run_all() -> None:
        for call in calls:
            call()

    run, count = CudaCapture(device)(run_all) if as_graph else run_all, 1

    def sample() -> dict[str, float]:
        nonlocal count
        seconds = statistics.median(cold_seconds([run] * count, device))
        count = min(max(1, round(SAMPLE_SECONDS / seconds)), MAX_REPLAYS)
        return {"call": seconds / len(calls)}

    return sample


def cold_seconds(calls: Sequence[Call], device: torch.device) -> list[float]:
    """The seconds of each call. On a GPU, each starts with nothing in the L2 cache."""
    if device.type != "cuda":
        return list(map(timed, calls))
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in calls]
    with torch.cuda.device(device):
        for call, (start, end) in zip(calls, events, strict=True):
            _ballast(device).zero_()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
    return [float(start.elapsed_time(end)) / 1e3 for start, end in events]


@cache
def _ballast(device: torch.device) -> torch.Tensor:
    return torch.empty(UNCACHED_BYTES, dtype=torch.uint8, device=device)
