"""The estimated time of our plans beside the engines' own layouts, on routing not planned from."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from pathlib import Path

import numpy as np

from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.placement.quality import granite_trace, named_traces
from ctx2lora.placement import Trace, plan
from ctx2lora.placement.cost.batches import timed_batches
from ctx2lora.placement.cost.time_model import estimated_seconds, unit_costs
from ctx2lora.placement.plans.planning import PLANNED_TOKENS
from ctx2lora.placement.traces.trace import in_runs, subset

TOKENS_PER_GPU = (4, 128, 1024)
EXPERTS_PER_GPU = 8
LIMIT = 1.01


def run(paths: Sequence[Path]) -> Iterator[Target]:
    for name, train, test in _pairs(paths):
        gpus = max(train.experts // EXPERTS_PER_GPU, 8)
        least = train.experts + -train.experts % gpus
        for slots in (least, least + gpus):
            for per_gpu in TOKENS_PER_GPU:
                label = f"{name}, {gpus} GPUs, {slots} slots, {per_gpu} tokens each"
                yield from _compared(label, train, test, gpus, slots, per_gpu * gpus)


def _compared(
    label: str, train: Trace, test: Trace, gpus: int, slots: int, size: int
) -> Iterator[Target]:
    batches, costs = timed_batches(test, "decode", size, PLANNED_TOKENS), unit_costs(None, test)
    plans = {
        "default": plan(train, gpus, slots=slots, batch_size=size),
        "time": plan(train, gpus, slots=slots, batch_size=size, objective="time"),
        "eplb": plan(train, gpus, slots=slots, method="eplb"),
    }
    if train.experts % gpus == 0:
        plans["contiguous"] = plan(train, gpus, method="contiguous")
    default, for_time, eplb, *others = (
        float(estimated_seconds(each.by_gpu, batches, "even", 1, costs).sum())
        for each in plans.values()
    )
    yield Target(f"{label}: the default plan's time over EPLB's", default / eplb, LIMIT, True)
    name = f"{label}: --objective time, over the better of EPLB and contiguous"
    yield Target(name, for_time / min([eplb, *others]), LIMIT, True)


def _pairs(paths: Sequence[Path]) -> Iterator[tuple[str, Trace, Trace]]:
    """Counts of one shape are two workloads of a model. Any other trace is cut into halves."""
    yield "Granite", granite_trace("train"), granite_trace("test")
    traces, paired = named_traces(paths), set()
    for (first, one), (second, other) in permutations(traces.items(), 2):
        if not one.top_k and not other.top_k and one.counts().shape == other.counts().shape:
            paired.add(first)
            yield f"{first} on {second}", one, other
    for name, trace in traces.items():
        if name not in paired:
            yield f"{name}, one half on the other", *_halves(trace)


def _halves(trace: Trace) -> tuple[Trace, Trace]:
    if trace.top_k is None:
        counts = trace.counts().astype(np.int64)
        half = np.random.default_rng(0).binomial(counts, 0.5)
        return Trace.from_counts(half), Trace.from_counts(counts - half)
    runs = in_runs(trace, "decode", 32)
    keys = [piece.request for piece in runs.sample["decode"]]
    return subset(runs, keys[: len(keys) // 2]), subset(runs, keys[len(keys) // 2 :])
