"""Scoring plans, on requests that they were not made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctx2lora.errors import prefixed, require_choice, require_whole
from ctx2lora.placement.layouts import DISPATCHES, Floats
from ctx2lora.placement.planner import measures
from ctx2lora.placement.planner.batches import batches_of
from ctx2lora.placement.planner.planning import DEFAULT_BATCH_SIZE, plan_again
from ctx2lora.placement.planner.plans import Plan, layout_for
from ctx2lora.placement.traces.tally import KEPT_KEYS
from ctx2lora.placement.traces.trace import Trace, checked_phase, sampled_requests, split, subset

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


class Comparison(NamedTuple):
    plans: dict[str, Plan]
    trace: Trace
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
) -> Score:
    """With `by_label`, each batch holds requests of one label.

    With `held_out`, requests that the plan was made from are left out. If that leaves none, the
    plan is made again from three quarters of them, and that plan is scored on the rest.
    """
    phase = checked_phase(trace, phase)
    comparison = compare({"the plan": plan}, trace, phase, held_out)
    return measure(comparison, phase, batch_size, dispatch, by_label)["the plan"][0]


def compare(plans: Mapping[str, Plan], trace: Trace, phase: str, held_out: bool) -> Comparison:
    """Chooses one set of requests that is fair to all the plans."""
    for name, plan in plans.items():
        with prefixed(name):
            layout_for(plan, trace)
    seen = {
        name: plan._origin.keys
        for name, plan in plans.items()
        if plan._origin is not None and not set(plan._origin.keys).isdisjoint(trace._keys)
    }
    basis = "unknown" if any(plan._origin is None for plan in plans.values()) else "unseen"
    if not seen:
        return Comparison(dict(plans), trace, basis)
    if held_out:
        unseen = set(sampled_requests(trace, phase))
        for keys in seen.values():
            # A full list is cut off: a request with a higher hash may have been seen too.
            is_whole = len(keys) < KEPT_KEYS
            unseen = {key for key in unseen - set(keys) if is_whole or key < keys[-1]}
        if unseen:
            return Comparison(dict(plans), subset(trace, unseen), basis)
        if (parts := split(trace, phase)) is not None:
            remade = {name: plan_again(plans[name], parts[0]) for name in seen}
            return Comparison(
                {**plans, **remade}, parts[1], "remade" if basis == "unseen" else basis
            )
    return Comparison(dict(plans), trace, "seen")


def measure(
    comparison: Comparison,
    phase: str,
    batch_size: int,
    dispatch: str,
    by_label: bool = False,
    with_traffic: bool = True,
) -> dict[str, tuple[Score, Floats]]:
    """Each plan's score, and its GPUs' loads over the mean, [layers, GPUs]."""
    require_choice("dispatch", dispatch, DISPATCHES)
    batch_size = require_whole("batch_size", batch_size)
    plans, trace, basis = comparison
    experts, layers = trace.experts, len(trace.layers)
    has_tokens = trace.top_k is not None
    if has_tokens:
        batches = batches_of(trace, phase, batch_size, by_label)
    else:
        batches = np.stack([piece.values for piece in trace._sample[phase]])
    layouts = {name: layout_for(plan, trace) for name, plan in plans.items()}
    peaks = {name: np.empty((layers, len(batches))) for name in plans}
    totals = {name: np.empty((layers, plan.gpus)) for name, plan in plans.items()}
    sent = {name: np.zeros(2) for name in plans}
    bounds = {(plan.gpus, plan.slots): np.empty((layers, len(batches))) for plan in plans.values()}
    work = np.empty((layers, len(batches)))
    for layer in range(layers):
        ids = np.ascontiguousarray(batches[:, :, layer]) if has_tokens else None
        counts = batches[:, layer] if ids is None else measures.batch_counts(ids, experts)
        work[layer] = counts.sum(1)
        for cluster, bound in bounds.items():
            bound[layer] = measures.least_peak(counts, *cluster)
        for name, plan in plans.items():
            layout = layouts[name][layer]
            if ids is not None and dispatch == "nearest" and plan.slots > experts:
                loads = measures.nearest_loads(ids, layout, experts, plan.nodes)
            else:
                loads = measures.loads_from_counts(counts, layout, dispatch, plan.nodes)
            peaks[name][layer], totals[name][layer] = loads.max(1), loads.sum(0)
            if ids is not None and with_traffic:
                sent[name] += measures.crossings(ids, layout, experts, dispatch, plan.nodes)

    def by_batch(peak: Floats, gpus: int) -> Floats:
        # A step of counts may have nothing in some layer.
        ratios: Floats = (peak * gpus / np.where(work > 0, work, 1)).sum(0) / (work > 0).sum(0)
        return ratios

    results = {}
    for name, plan in plans.items():
        imbalance = by_batch(peaks[name], plan.gpus)
        gpu_copies, node_copies = (
            (sent[name] / layers).tolist() if has_tokens and with_traffic else (None, None)
        )
        result = Score(
            float(imbalance.mean()),
            float(np.percentile(imbalance, 99)),
            float(by_batch(bounds[plan.gpus, plan.slots], plan.gpus).mean()),
            gpu_copies,
            node_copies,
            len(batches),
            len(sampled_requests(trace, phase)),
            basis,
        )
        mean = totals[name].mean(1, keepdims=True)
        results[name] = result, totals[name] / np.where(mean > 0, mean, 1)
    return results
