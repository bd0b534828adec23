"""Scoring plans, on requests that they were not made from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ctx2lora.errors import prefixed, require_choice, require_whole
from ctx2lora.placement.cost.batches import (
    LARGEST_TIMED_SIZE,
    TooFewTokens,
    cut_or_draw_batches,
    thinned,
    timed_batches,
)
from ctx2lora.placement.cost.dispatch import crossings, least_peak, loads_from_counts, nearest_loads
from ctx2lora.placement.cost.time_model import (
    Costs,
    TimeModel,
    estimated_parts,
    estimated_seconds,
    unit_costs,
)
from ctx2lora.placement.layouts import DISPATCHES, Floats, Ints, count_in_rows
from ctx2lora.placement.plans.plan import Plan, layout_for
from ctx2lora.placement.plans.planning import DEFAULT_BATCH_SIZE, plan_again
from ctx2lora.placement.search.baselines import contiguous
from ctx2lora.placement.traces.tally import KEPT_KEYS
from ctx2lora.placement.traces.trace import Trace, checked_phase, sampled_requests, split, subset

if TYPE_CHECKING:
    from ctx2lora.placement.plans.measuring import Meter

BATCH_SIZES = (8, 32, 128, 512, 2048, 8192)
BASES = {
    "unseen": "Scored on requests that the plans were not made from.",
    "remade": "The plans were made from this trace, so each was made again from three quarters "
    "of its requests and scored on the rest.",
    "seen": "Scored on what the plans were made from, which flatters them.",
    "unknown": "An engine's file does not say what it was made from. If that was this trace, its "
    "score is flattered.",
}


@dataclass(frozen=True)
class Score:
    """Imbalance is the busiest GPU's load over the mean load, averaged over the layers."""

    imbalance: float  # the mean over batches
    imbalance_p99: float
    lower_bound: float
    gpu_copies: float | None  # other GPUs that a token is sent to in a layer; None for counts
    node_copies: float | None
    batches: int
    requests: int
    basis: str  # a key of BASES
    time_ms: float  # an estimate, for a batch through all MoE layers


class Step(NamedTuple):
    """An engine's step: its tokens on all GPUs, and the phase whose routing they have."""

    size: int
    phase: str


class ScoringSet(NamedTuple):
    """Plans, the requests to score them on, and the key of BASES that says how fair that is."""

    plans: dict[str, Plan]
    trace: Trace
    phase: str
    basis: str


def score(
    plan: Plan,
    trace: Trace,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    dispatch: str = "even",
    phase: str | None = None,
    by_label: bool = False,
    held_out: bool = True,
    time_model: TimeModel | None = None,
) -> Score:
    """With `by_label`, each batch holds requests of one label.

    With `held_out`, requests that the plan was made from are left out. If that leaves none, the
    plan is made again from three quarters of them, and that plan is scored on the rest.
    """
    phase = checked_phase(trace, phase)
    scoring_set = compare({"the plan": plan}, trace, phase, held_out)
    costs = unit_costs(time_model, trace)
    return scores(scoring_set, batch_size, dispatch, costs, by_label)["the plan"][0]


def compare(plans: Mapping[str, Plan], trace: Trace, phase: str, held_out: bool) -> ScoringSet:
    """Chooses one set of requests that is fair to all the plans."""
    for name, plan in plans.items():
        with prefixed(name):
            layout_for(plan, trace)
    seen = {
        name: plan.origin.keys
        for name, plan in plans.items()
        if plan.origin is not None and not set(plan.origin.keys).isdisjoint(trace.request_hashes)
    }
    basis = "unknown" if any(plan.origin is None for plan in plans.values()) else "unseen"
    if not seen:
        return ScoringSet(dict(plans), trace, phase, basis)
    if held_out:
        unseen = set(sampled_requests(trace, phase))
        for keys in seen.values():
            # A full list is cut off: a request with a higher hash may have been seen too.
            is_whole = len(keys) < KEPT_KEYS
            unseen = {key for key in unseen - set(keys) if is_whole or key < keys[-1]}
        if unseen:
            return ScoringSet(dict(plans), subset(trace, unseen), phase, basis)
        if (parts := split(trace, phase)) is not None:
            remade = {name: plan_again(plans[name], parts[0]) for name in seen}
            basis = "remade" if basis == "unseen" else basis
            return ScoringSet({**plans, **remade}, parts[1], phase, basis)
    return ScoringSet(dict(plans), trace, phase, "seen")


def scores(
    scoring_set: ScoringSet,
    batch_size: int,
    dispatch: str,
    costs: Costs,
    by_label: bool = False,
    with_traffic: bool = True,
) -> dict[str, tuple[Score, Floats]]:
    """Each plan's score, and its GPUs' loads over the mean, [layers, GPUs]."""
    require_choice("dispatch", dispatch, DISPATCHES)
    batch_size = require_whole("batch_size", batch_size)
    plans, trace, phase, basis = scoring_set
    batches, _ = cut_or_draw_batches(trace, phase, batch_size, by_label)
    timed, ids = thinned(batches), None if trace.top_k is None else batches
    if ids is None:  # the recorded steps give the imbalance, and the drawn batches only the time
        steps = np.stack([piece.values for piece in trace.sample[phase]], 1, dtype=float)
    counts = steps if ids is None else _CountsByLayer(ids, trace.experts)
    clusters = {(plan.gpus, plan.slots) for plan in plans.values()}
    work = np.stack([layer.sum(1) for layer in counts])
    bounds = {c: np.stack([least_peak(layer, *c) for layer in counts]) for c in clusters}
    results = {}
    for name, plan in plans.items():
        layout, copies = layout_for(plan, trace), [None, None]
        peaks, totals = _loads(layout, plan.nodes, counts, ids, dispatch)
        imbalance = _over_the_mean(peaks, work, plan.gpus)
        if ids is not None and with_traffic:
            sent = [
                crossings(ids[:, :, number], layer, dispatch, plan.nodes)
                for number, layer in enumerate(layout)
            ]
            copies = np.mean(sent, 0).tolist()
        result = Score(
            float(imbalance.mean()),
            float(np.percentile(imbalance, 99)),
            float(_over_the_mean(bounds[plan.gpus, plan.slots], work, plan.gpus).mean()),
            copies[0],
            copies[1],
            len(imbalance),
            len(sampled_requests(trace, phase)),
            basis,
            1e3 * float(estimated_seconds(layout, timed, dispatch, plan.nodes, costs).sum()),
        )
        mean = totals.mean(1, keepdims=True)
        results[name] = result, totals / np.where(mean > 0, mean, 1)
    return results


def spare_slots_cost(made: Plan, trace: Trace) -> float:
    """The share of a plan's time that the contiguous layout saves, in the regime it was made for.

    It is 0 for a plan that was made for none, or has no spare slots.
    """
    settings = {} if made.origin is None else made.origin.settings
    if "time_model" not in settings or made.slots == made.experts or made.experts % made.gpus:
        return 0
    size, dispatch = min(settings["batch_size"], LARGEST_TIMED_SIZE), settings["dispatch"]
    batches = timed_batches(trace, settings["phase"], size)
    costs = unit_costs(TimeModel(**settings["time_model"]), trace)
    ours, plain = (
        estimated_seconds(layout, batches, dispatch, made.nodes, costs).sum()
        for layout in (made.by_gpu, contiguous(trace.counts(), made.gpus))
    )
    return float(1 - plain / ours)


def usual_steps(phase: str, batch_size: int) -> list[Step]:
    return [Step(size, phase) for size in sorted({*BATCH_SIZES, batch_size})]


def by_batch_size(
    scoring_set: ScoringSet,
    steps: Sequence[Step],
    dispatch: str,
    costs: Costs,
    by_label: bool = False,
    meter: "Meter | None" = None,
) -> list[dict[str, Any]]:
    """Each plan's imbalance and time. Mixed batches that the trace cannot fill are drawn."""
    trace, rows, to_measure = scoring_set.trace, [], []
    for size, phase in steps:
        try:
            ids, is_drawn = cut_or_draw_batches(trace, phase, size, by_label)
        except TooFewTokens:
            continue
        row: dict[str, Any] = {"batch_size": size, "by_label": by_label, "drawn": is_drawn}
        timed = thinned(ids)
        ids = timed if dispatch == "lp" else ids  # each takes a linear program in each layer
        counts, imbalance, parts = _CountsByLayer(ids, trace.experts), {}, {}
        for name, plan in scoring_set.plans.items():
            layout = layout_for(plan, trace)
            peaks, _ = _loads(layout, plan.nodes, counts, ids, dispatch)
            imbalance[name] = float(peaks.mean() * plan.gpus / ids[0, :, 0].size)
            parts[name] = estimated_parts(layout, timed, dispatch, plan.nodes, costs)
        time_ms = {name: 1e3 * float(each.sum(0).mean(1).sum()) for name, each in parts.items()}
        rows.append(row | {"phase": phase, "imbalance": imbalance, "time_ms": time_ms})
        if meter is not None:
            to_measure.append((timed, parts))
    if meter is None:
        return rows
    return [row | {"measured": each} for row, each in zip(rows, meter.run(to_measure), strict=True)]


@dataclass
class _CountsByLayer:
    """Yields each layer's counts, [batches, experts]. All at once, they could take gigabytes."""

    ids: Ints
    experts: int

    def __iter__(self) -> Iterator[Ints]:
        return (count_in_rows(layer, self.experts) for layer in np.moveaxis(self.ids, 2, 0))


def _loads(
    layout: Ints, nodes: int, counts: Iterable[Floats], ids: Ints | None, dispatch: str
) -> tuple[Floats, Floats]:
    """Returns the peak loads, [layers, batches], and each GPU's total load, [layers, GPUs]."""
    peaks, totals = [], []
    for number, (layer, layer_counts) in enumerate(zip(layout, counts, strict=True)):
        if ids is not None and dispatch == "nearest" and layer.size > layer_counts.shape[1]:
            loads = nearest_loads(ids[:, :, number], layer, layer_counts.shape[1], nodes)
        else:
            loads = loads_from_counts(layer_counts, layer, dispatch, nodes)
        peaks.append(loads.max(1))
        totals.append(loads.sum(0))
    return np.stack(peaks), np.stack(totals)


def _over_the_mean(peaks: Floats, work: Floats, gpus: int) -> Floats:
    """Averages peak over mean load across the layers. A step of counts may leave one empty."""
    ratios: Floats = (peaks * gpus / np.where(work > 0, work, 1)).sum(0) / (work > 0).sum(0)
    return ratios
