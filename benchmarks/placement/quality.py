"""The planner against EPLB, on Granite's traces and on any that are given."""

import json
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ctx2lora.bench import DATA
from ctx2lora.bench.harness.targets import Target
from ctx2lora.placement import Trace, plan, score
from ctx2lora.placement.cost.batches import cut_batches
from ctx2lora.placement.layouts import Ints, count_in_rows

# What DeepSeek's own code (d52c72d, global mode) gives on the Granite traces that ship here, for
# (GPUs, slots): on mixed batches and on batches of one kind.
EPLB_ON_GRANITE = {(4, 32): (1.1547, 1.3224), (8, 32): (1.2946, 1.6566), (8, 40): (1.2801, 1.6108)}
# And on the counts of github.com/doramirdor/mbolt (e7e9dbf), planned and scored on the same.
EPLB_ON_COUNTS = {
    "qwen3-30b-a3b": {(8, 128): 1.0009, (32, 160): 1.0145, (64, 192): 1.1112},
    "qwen3-next-80b-a3b": {(64, 576): 1.0047},
    "glm-5.2": {(32, 288): 1.0061, (144, 288): 1.2021},
}
METHODS = ("ctx2lora", "eplb")
BATCHES = {"mixed": (24, False, 0.25), "one-kind": (6, True, 0.30)}
REPRODUCED_WITHIN = 0.005
STEPS_GOAL = 0.25
# For two workloads of 256 experts, by (GPUs, slots): the goals with the best split, and for both
# as two steps.
WORKLOAD_GOALS = {
    (16, 272): (0.6, None),
    (32, 288): (0.6, 0.8),
    (32, 320): (0.6, None),
    (48, 288): (0, None),
    (72, 288): (0, None),
    (144, 288): (0, None),
}


def granite_trace(part: str) -> Trace:
    return Trace.load(DATA / f"granite-{part}.tar.gz")


def held_out() -> Iterator[Target]:
    train, test = granite_trace("train"), granite_trace("test")
    gaps = []
    for (gpus, num_physical), published in EPLB_ON_GRANITE.items():
        plans = [plan(train, gpus, slots=num_physical, method=method) for method in METHODS]
        for (kind, (size, by_label, goal)), deepseeks in zip(
            BATCHES.items(), published, strict=True
        ):
            ours, eplb = (
                score(p, test, batch_size=size, by_label=by_label).imbalance for p in plans
            )
            gaps.append(abs(eplb - deepseeks))
            name = f"Granite, {kind}, {gpus} GPUs, {num_physical} slots"
            yield from _imbalances(name, ours, min(eplb, deepseeks), goal)
    yield Target("our EPLB against DeepSeek's, Granite", max(gaps), REPRODUCED_WITHIN, True)


def from_steps() -> Iterator[Target]:
    train, test = (
        _as_steps(cut_batches(each, "decode", each.requests, False), each.experts)
        for each in map(granite_trace, ("train", "test"))
    )
    for gpus, num_physical in list(EPLB_ON_GRANITE)[-2:]:
        yield from _removed(
            "Granite's counts with steps", [(train, test)], gpus, num_physical, STEPS_GOAL
        )


def named_traces(paths: Sequence[Path]) -> dict[str, Trace]:
    return {path.name.split(".json")[0].removesuffix(".counts"): Trace.load(path) for path in paths}


def on_given(paths: Sequence[Path], folder: Path) -> Iterator[Target]:
    """Two files of counts with one shape are taken for two workloads of one model."""
    traces = named_traces(paths)
    for name, trace in traces.items():
        yield from _on_halves(name, trace, folder) if trace.top_k else _on_counts(name, trace)
    counts = {name: trace.counts() for name, trace in traces.items() if trace.top_k is None}
    for first, second in combinations(counts, 2):
        if counts[first].shape == counts[second].shape:
            yield from _on_workloads(f"{first} and {second}", counts[first], counts[second])


def _removed(
    name: str,
    pairs: Sequence[tuple[Trace, Trace]],
    gpus: int,
    num_physical: int,
    goal: float | None = None,
    dispatch: str = "even",
) -> Iterator[Target]:
    """Our plan and EPLB's are made from the first trace of each pair, and scored on the second."""

    def imbalance(method: str, train: Trace, test: Trace) -> float:
        made = plan(train, gpus, slots=num_physical, method=method, dispatch=dispatch)
        return score(made, test, dispatch=dispatch, held_out=False).imbalance

    ours, eplb = (fmean(imbalance(each, *pair) for pair in pairs) for each in METHODS)
    return _imbalances(f"{name}, {gpus} GPUs, {num_physical} slots", ours, eplb, goal)


def _imbalances(name: str, ours: float, eplb: float, goal: float | None) -> Iterator[Target]:
    """The two imbalances, and the share of EPLB's excess load that our plan removes."""
    yield Target(f"{name}: EPLB's imbalance", eplb)
    yield Target(f"{name}: our imbalance", ours, better="lower")
    yield Target(f"{name}: excess removed", (eplb - ours) / max(eplb - 1, 1e-9), goal)


def _as_steps(batches: Ints, experts: int) -> Trace:
    counts = [count_in_rows(layer, experts) for layer in np.moveaxis(batches, 2, 0)]
    return Trace.from_counts(np.stack(counts, 1))


def _on_counts(name: str, trace: Trace) -> Iterator[Target]:
    known, gaps = EPLB_ON_COUNTS.get(name, {}), []
    for gpus, num_physical in known or [(8, trace.experts + 8 + -trace.experts % 8)]:
        ours, eplb = (
            score(plan(trace, gpus, slots=num_physical, method=method), trace).imbalance
            for method in METHODS
        )
        gaps.append(abs(eplb - known.get((gpus, num_physical), eplb)))
        yield Target(f"{name}, {gpus} GPUs, {num_physical} slots: imbalance", ours, eplb, True)
    if known:
        yield Target(f"our EPLB against DeepSeek's, {name}", max(gaps), REPRODUCED_WITHIN, True)


def _on_workloads(name: str, first: Ints, second: Ints) -> Iterator[Target]:
    experts, one, other = first.shape[1], Trace.from_counts(first), Trace.from_counts(second)
    times = max(round(second.sum() / first.sum()), 1), max(round(first.sum() / second.sum()), 1)
    both = Trace.from_counts([times[0] * first, times[1] * second])
    goals: dict[tuple[int, int], Any] = {(8, experts + 8 + -experts % 8): (None, None)}
    for cluster, (with_lp, as_steps) in (WORKLOAD_GOALS if experts == 256 else goals).items():
        pairs = [(one, other), (other, one)]
        crossed = f"{name}, each on the other"
        yield from _removed(f"{crossed}, even split", pairs, *cluster, 0)
        yield from _removed(f"{crossed}, best split", pairs, *cluster, with_lp, "lp")
        yield from _removed(f"{name}, as two steps, in sample", [(both, both)], *cluster, as_steps)


def _on_halves(name: str, trace: Trace, folder: Path) -> Iterator[Target]:
    """The later half of the tokens comes as batches of 32 in a row."""
    ids = cut_batches(trace, trace.phases[0], 1, False)[:, 0]
    half = len(ids) // 64 * 32
    steps = [dict(enumerate(token)) for token in ids[:half].tolist()]
    (path := folder / "half.json").write_text(json.dumps({"decode_steps": steps}))
    train = Trace.load(path, experts=trace.experts)
    test = _as_steps(ids[half : 2 * half].reshape(-1, 32, *ids.shape[1:]), trace.experts)
    for gpus, spare in (8, 0), (16, 16):
        num_physical = trace.experts + spare + -trace.experts % gpus
        yield from _removed(
            f"{name}, one half on the other", [(train, test)], gpus, num_physical, 0
        )
