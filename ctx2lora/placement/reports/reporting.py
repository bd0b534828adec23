"""What the present layout costs, what a plan would save, and why."""

import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ctx2lora.errors import require_whole
from ctx2lora.io.writing import write_text
from ctx2lora.placement.cost.time_model import TimeModel, unit_costs
from ctx2lora.placement.plans.plan import Plan, moves_between
from ctx2lora.placement.plans.planning import (
    DEFAULT_BATCH_SIZE,
    OURS,
    PlanOptions,
    plan_baseline,
    plan_with_effort,
)
from ctx2lora.placement.plans.scoring import Score, by_batch_size, compare, measure
from ctx2lora.placement.reports import patterns
from ctx2lora.placement.reports.questions import Questions, drift
from ctx2lora.placement.traces.trace import Trace, checked_phase, in_runs, split

PLAN, CURRENT = "plan", "current"


def report(
    trace: Trace,
    gpus: int,
    *,
    slots: int | None = None,
    nodes: int = 1,
    groups: int = 1,
    batch_size: int = DEFAULT_BATCH_SIZE,
    dispatch: str = "even",
    phase: str | None = None,
    current: Plan | None = None,
    max_moves: int | None = None,
    objective: str = "load",
    time_model: TimeModel | None = None,
    test: Trace | None = None,
    html: str | os.PathLike[str] | None = None,
    progress: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """The figures as plain data, and with `html` also as a page. Options are those of `plan`.

    Layouts are scored on `test`, or else on a quarter of the requests that planning leaves out.
    """
    phase = checked_phase(trace, phase)
    batch_size = require_whole("batch_size", batch_size)
    parts = (trace, test) if test else split(trace, phase) or _by_runs(trace, phase, batch_size)
    known, unknown = parts or (trace, trace)
    checked_phase(unknown, phase)
    costs, drifted = unit_costs(time_model, trace), drift(current, test or trace, phase, dispatch)

    progress = progress or (lambda _: None)
    progress("Planning")
    is_remade = False
    if current is not None and test is None:  # one made from this trace is made again from `known`
        fair = compare({CURRENT: current}, trace, phase, held_out=True)
        current, is_remade = fair.plans[CURRENT], fair.basis == "remade"
    options = PlanOptions(
        slots,
        nodes,
        groups,
        OURS,
        batch_size,
        dispatch,
        phase,
        current,
        max_moves,
        objective,
        time_model,
    )
    ours = plan_with_effort(known, gpus, options, 1)
    plans = {} if current is None else {CURRENT: current}
    for name in _baselines(ours, groups):
        plans[name] = plan_baseline(name, known, gpus, ours.slots, nodes, groups, phase)
    plans[PLAN] = ours
    scoring_set = compare(plans, unknown, phase, held_out=True)
    if is_remade:
        scoring_set = scoring_set._replace(basis="remade")

    progress("Scoring")
    measured = measure(scoring_set, batch_size, dispatch, costs)
    present = next(iter(plans))
    before, after = (measured[name][0] for name in (present, PLAN))
    by_size = [
        row
        for by_label in ((False, True) if len(scoring_set.trace.labels) > 1 else (False,))
        for row in by_batch_size(scoring_set, batch_size, dispatch, costs, by_label)
    ]

    def score(trial: Plan) -> Score:
        alone = scoring_set._replace(plans={PLAN: trial})
        return measure(alone, batch_size, dispatch, costs, with_traffic=False)[PLAN][0]

    progress("Trying other slots, fewer moves and a shorter trace")
    questions = Questions(known, options, ours, costs, score)
    answers = {
        "spare_slots": questions.spare_slots(),
        "moves": questions.moves(plans[present]),
        "length": questions.length(phase, scoring_set.basis),
        "drift": drifted,
        "loading": questions.loading(),
    }

    progress("Looking for patterns")
    counts = trace.counts(phase)
    found: dict[str, Any] = _plain(
        {
            "answer": {
                "present": present,
                "present_imbalance": before.imbalance,
                "plan_imbalance": after.imbalance,
                "idle_share": 1 - 1 / before.imbalance,
                "saved_share": 1 - after.imbalance / before.imbalance,
                "timed_batch_size": batch_size,
                "present_time_ms": before.time_ms,
                "plan_time_ms": after.time_ms,
                "time_saved_share": 1 - after.time_ms / before.time_ms,
                "moves": moves_between(plans[present], ours, trace),
                "basis": scoring_set.basis,
            },
            **answers,
            "setup": {
                "gpus": ours.gpus,
                "nodes": ours.nodes,
                "slots": ours.slots,
                "batch_size": batch_size if trace.top_k else None,
                "dispatch": dispatch,
                "phase": phase,
                "objective": objective,
                "architecture": ours.export_info.architecture,
                "time_model": costs.assumptions,
            },
            "trace": describe(trace),
            "layouts": {
                name: asdict(result) | {"slots": plans[name].slots, "gpu_loads": loads}
                for name, (result, loads) in measured.items()
            },
            "batch_sizes": [row for row in by_size if not row["drawn"]],
            "drawn_batch_sizes": [row for row in by_size if row["drawn"]],
            "load": counts / counts.mean(1, keepdims=True),
            "skew": patterns.skew(counts),
            "coactivation": patterns.coactivation(trace, phase),
            "layer_to_layer": patterns.layer_to_layer(trace, phase),
            "token_to_token": patterns.token_to_token(trace, phase),
            "prefill_to_decode": patterns.prefill_to_decode(trace),
            "labels": patterns.labels(trace, phase),
        }
    )
    if html is not None:
        from ctx2lora.placement.reports.page import render

        progress("Drawing")
        write_text(Path(html), render(found))
    return found


def describe(trace: Trace) -> dict[str, Any]:
    tokens = {}
    if trace.top_k is not None:
        tokens = {phase: int(trace.counts(phase)[0].sum()) // trace.top_k for phase in trace.phases}
    return {
        "requests": trace.requests,
        "layers": list(trace.layers),
        "experts": trace.experts,
        "top_k": trace.top_k,
        "tokens": tokens,
        "sampled_tokens": {
            phase: sum(len(piece.values) for piece in trace.sample[phase]) for phase in tokens
        },
        "notes": list(trace.notes),
    }


def _baselines(ours: Plan, groups: int) -> list[str]:
    """Names the baselines to compare with. If no layout is in force, the first stands for it."""
    eplb = "eplb-hierarchical" if groups > 1 and ours.nodes > 1 else "eplb"
    greedy = "duplicate" if ours.slots > ours.experts else "remap"
    return [eplb] if ours.experts % ours.gpus else ["contiguous", "round-robin", greedy, eplb]


def _by_runs(trace: Trace, phase: str, batch_size: int) -> tuple[Trace, Trace] | None:
    """Splits a trace of few requests by runs of tokens.

    A plan that is scored on the requests that it was made from seems far better than it is.
    """
    if trace.top_k is None or (parts := split(in_runs(trace, phase, batch_size), phase)) is None:
        return None
    return parts if parts[1].counts(phase)[0].sum() >= batch_size * trace.top_k else None


def _plain(value: Any) -> Any:
    """Converts NumPy's values to those that JSON can hold."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.round(4).tolist()
    return value
