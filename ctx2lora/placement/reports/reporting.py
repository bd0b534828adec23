"""What the present layout costs, what a plan would save, and why."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ctx2lora.errors import require_whole
from ctx2lora.io.writing import write_text
from ctx2lora.placement.planner.batches import TooFewTokens
from ctx2lora.placement.planner.planning import DEFAULT_BATCH_SIZE, plan, plan_baseline
from ctx2lora.placement.planner.plans import Plan, moves_between
from ctx2lora.placement.planner.scoring import Comparison, compare, measure
from ctx2lora.placement.reports import patterns
from ctx2lora.placement.traces.trace import Trace, checked_phase, split

PLAN, CURRENT = "plan", "current"
BATCH_SIZES = (8, 32, 128, 512)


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
    test: Trace | None = None,
    html: str | os.PathLike[str] | None = None,
    progress: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """The figures as plain data, and with `html` also as a page. Options are those of `plan`.

    Layouts are scored on `test`, or else on a quarter of the requests that planning leaves out.
    """
    phase = checked_phase(trace, phase)
    parts = split(trace, phase) if test is None else (trace, test)
    known, unknown = parts or (trace, trace)
    checked_phase(unknown, phase)
    batch_size = require_whole("batch_size", batch_size)

    progress = progress or (lambda _: None)
    progress("Planning")
    is_remade = False
    if current is not None and test is None:  # if it was made from this trace, then from `known`
        fair = compare({CURRENT: current}, trace, phase, held_out=True)
        current, is_remade = fair.plans[CURRENT], fair.basis == "remade"
    ours = plan(
        known,
        gpus,
        slots=slots,
        nodes=nodes,
        groups=groups,
        batch_size=batch_size,
        dispatch=dispatch,
        phase=phase,
        current=current,
        max_moves=max_moves,
    )
    plans = {} if current is None else {CURRENT: current}
    for name in _baselines(ours, groups):
        plans[name] = plan_baseline(name, known, gpus, ours.slots, nodes, groups, phase)
    plans[PLAN] = ours
    comparison = compare(plans, unknown, phase, held_out=True)
    if is_remade:
        comparison = comparison._replace(basis="remade")

    progress("Scoring")
    measured = measure(comparison, phase, batch_size, dispatch)
    present = next(iter(plans))
    before, after = (measured[name][0].imbalance for name in (present, PLAN))
    sizes = [] if trace.top_k is None else sorted({*BATCH_SIZES, batch_size})

    progress("Looking for patterns")
    counts = trace.counts(phase)
    found: dict[str, Any] = _plain(
        {
            "answer": {
                "present": present,
                "present_imbalance": before,
                "plan_imbalance": after,
                "idle_share": 1 - 1 / before,
                "saved_share": 1 - after / before,
                "moves": moves_between(plans[present], ours, trace),
                "basis": comparison.basis,
            },
            "setup": {
                "gpus": ours.gpus,
                "nodes": ours.nodes,
                "slots": ours.slots,
                "batch_size": batch_size if sizes else None,
                "dispatch": dispatch,
                "phase": phase,
            },
            "trace": describe(trace),
            "layouts": {
                name: asdict(result) | {"slots": plans[name].slots, "gpu_loads": loads}
                for name, (result, loads) in measured.items()
            },
            "batch_sizes": _by_batch_size(comparison, phase, sizes, dispatch),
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
            phase: sum(len(piece.values) for piece in trace._sample[phase]) for phase in tokens
        },
        "notes": list(trace.notes),
    }


def _baselines(ours: Plan, groups: int) -> list[str]:
    """The first is taken for the present layout, if none is given."""
    eplb = ["eplb-hierarchical" if groups > 1 and ours.nodes > 1 else "eplb"]
    if ours.experts % ours.gpus:
        return eplb
    return [
        "contiguous",
        "round-robin",
        "duplicate" if ours.slots > ours.experts else "remap",
        *eplb,
    ]


def _by_batch_size(
    comparison: Comparison, phase: str, sizes: Sequence[int], dispatch: str
) -> list[dict[str, Any]]:
    rows = []
    for by_label in (False, True) if len(comparison.trace.labels) > 1 else (False,):
        for size in sizes:
            with suppress(TooFewTokens):
                measured = measure(comparison, phase, size, dispatch, by_label, with_traffic=False)
                imbalance = {name: result.imbalance for name, (result, _) in measured.items()}
                rows.append({"batch_size": size, "by_label": by_label, "imbalance": imbalance})
    return rows


def _plain(value: Any) -> Any:
    """What JSON can hold."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.round(4).tolist()
    return value
