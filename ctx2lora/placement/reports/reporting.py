"""What the present layout costs, what a plan would save, and why."""

import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ctx2lora.errors import prefixed, require_whole
from ctx2lora.io.writing import write_text
from ctx2lora.placement.cost.assumptions import assumptions
from ctx2lora.placement.cost.batches import timed_batches
from ctx2lora.placement.cost.time_model import (
    TimeModel,
    estimated_seconds,
    unit_costs,
)
from ctx2lora.placement.plans.plan import Plan, layout_for, moves_between
from ctx2lora.placement.plans.planning import (
    DEFAULT_BATCH_SIZE,
    OURS,
    PlanOptions,
    named_regime,
    plan_baseline,
    plan_with_effort,
)
from ctx2lora.placement.plans.scoring import Score, by_batch_size, compare, scores, usual_steps
from ctx2lora.placement.reports import patterns
from ctx2lora.placement.reports.questions import Questions, drift
from ctx2lora.placement.reports.verdict import PLAN, decide, range_of_batches
from ctx2lora.placement.traces.trace import Trace, checked_phase, in_runs, split

CURRENT = "current"


class _Unnamed(int):
    """A default size, which can be told from the same number when the caller names it."""


_UNNAMED_BATCH_SIZE = _Unnamed(DEFAULT_BATCH_SIZE)


def report(
    trace: Trace,
    gpus: int,
    *,
    slots: int | None = None,
    nodes: int = 1,
    groups: int = 1,
    batch_size: int = _UNNAMED_BATCH_SIZE,
    dispatch: str = "even",
    phase: str | None = None,
    current: Plan | None = None,
    max_moves: int | None = None,
    objective: str = "load",
    time_model: TimeModel | None = None,
    test: Trace | None = None,
    measure: bool = False,
    device: Any = None,
    html: str | os.PathLike[str] | None = None,
    progress: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """The figures as plain data, and with `html` also as a page. Options are those of `plan`.

    Layouts are scored on `test`, or else on a quarter of the requests that planning leaves out.
    With `measure`, the verdict rests on the time that the experts take on `device`.
    """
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
        named_regime(time_model, batch_size),
    )
    is_phase_given, phase = phase is not None, checked_phase(trace, phase)
    is_size_given = batch_size is not _UNNAMED_BATCH_SIZE
    batch_size = require_whole("batch_size", batch_size)
    parts = (trace, test) if test else split(trace, phase) or _by_runs(trace, phase, batch_size)
    known, unknown = parts or (trace, trace)
    with prefixed("the trace to test on"):
        checked_phase(unknown, phase)
    costs = unit_costs(time_model, trace)
    drifted = drift(current, test or trace, phase, dispatch)

    progress = progress or (lambda _: None)
    progress("Planning")
    is_remade = False
    if current is not None and test is None:  # one made from this trace is made again from `known`
        fair = compare({CURRENT: current}, trace, phase, held_out=True)
        current, is_remade = fair.plans[CURRENT], fair.basis == "remade"
    options = options._replace(phase=phase, current=current)
    ours = plan_with_effort(known, gpus, options, 1)
    plans = {} if current is None else {CURRENT: current}
    for name in _baselines(ours, groups):
        plans[name] = plan_baseline(name, known, gpus, ours.slots, ours.nodes, groups, phase)
    plans[PLAN] = ours
    scoring_set = compare(plans, unknown, phase, held_out=True)
    if is_remade:
        scoring_set = scoring_set._replace(basis="remade")

    progress("Scoring")
    scored = scores(scoring_set, batch_size, dispatch, costs)
    present, eplb = next(iter(plans)), _baselines(ours, groups)[-1]
    before, after = (scored[name][0] for name in (present, PLAN))
    by_size = [
        row
        for by_label in ((False, True) if len(scoring_set.trace.labels) > 1 else (False,))
        for row in by_batch_size(
            scoring_set, usual_steps(phase, batch_size), dispatch, costs, by_label
        )
    ]

    progress("Timing small and large batches")
    held_out = scoring_set.trace
    given_size = batch_size if is_size_given else None
    batches = range_of_batches(held_out, ours.gpus, phase, is_phase_given, given_size)
    rivals = scoring_set._replace(plans={n: scoring_set.plans[n] for n in (present, eplb, PLAN)})
    meter, assumed = None, assumptions(costs, ours.gpus, ours.nodes)
    if measure:
        from ctx2lora.placement.plans.measuring import Meter

        meter = Meter(rivals.plans, held_out, dispatch, costs, device, progress)
        assumed.insert(0, meter.note)
    by_step = by_batch_size(rivals, batches.steps, dispatch, costs, meter=meter)
    typical = {
        name: timed_batches(held_out, s.phase, s.size) for name, s in batches.regimes.items()
    }

    def regime_ms(trial: Plan) -> dict[str, float]:
        layout = layout_for(trial, held_out)
        return {
            name: 1e3 * float(estimated_seconds(layout, ids, dispatch, trial.nodes, costs).sum())
            for name, ids in typical.items()
        }

    def score(trial: Plan) -> Score:
        alone = scoring_set._replace(plans={PLAN: trial})
        return scores(alone, batch_size, dispatch, costs, with_traffic=False)[PLAN][0]

    progress("Trying other slots, fewer moves and a shorter trace")
    questions = Questions(known, options, ours, costs, score, regime_ms)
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
            "verdict": decide(by_step, batches, present, eplb, ours.gpus, max_moves is not None),
            "range": by_step,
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
                "time_model": " ".join(assumed),
                "assumptions": assumed,
                "measured_on": meter and meter.description,
            },
            "trace": describe(trace),
            "layouts": {
                name: asdict(result) | {"slots": plans[name].slots, "gpu_loads": loads}
                for name, (result, loads) in scored.items()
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
