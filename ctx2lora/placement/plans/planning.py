"""From a trace to a plan, by our method or by a baseline."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError, prefixed, require_choice, require_whole
from ctx2lora.placement.cost.batches import TooFewTokens, batches_of, drawn_batches, thinned
from ctx2lora.placement.cost.demand import demand_of
from ctx2lora.placement.cost.time_model import TimeModel, costs_of
from ctx2lora.placement.layouts import DISPATCHES, Floats, Ints
from ctx2lora.placement.plans.plan import (
    Plan,
    check_cluster,
    inherit,
    layout_for,
    plan_of,
)
from ctx2lora.placement.plans.plan_files import Origin, shares_of
from ctx2lora.placement.search import baselines, clusters, time_objective
from ctx2lora.placement.search.clusters import Cluster
from ctx2lora.placement.search.migration import keeping_slots, renumbered
from ctx2lora.placement.traces.trace import Trace, checked_phase

OURS = "ctx2lora"
BLIND_METHODS = ("contiguous", "round-robin")
BASELINES = (*BLIND_METHODS, "remap", "duplicate", "eplb", "eplb-hierarchical")
GROUP_KEEPERS = (OURS, "contiguous", "eplb-hierarchical")
METHODS = (OURS, *BASELINES)
OBJECTIVES = ("load", "time")
DEFAULT_BATCH_SIZE = 32
PLANNED_TOKENS = 16_384  # in the batches whose time is lowered
# Far above any expert-parallel group. The search grows with the square of the slots.
MAX_GPUS, MAX_SLOTS = 4096, 16_384


class Request(NamedTuple):
    """The options of `plan`."""

    slots: int | None
    nodes: int
    groups: int
    method: str
    batch_size: int
    dispatch: str
    phase: str | None
    current: Plan | None
    max_moves: int | None
    objective: str
    time_model: TimeModel | None


def plan(
    trace: Trace,
    gpus: int,
    *,
    slots: int | None = None,
    nodes: int = 1,
    groups: int = 1,
    method: str = OURS,
    batch_size: int = DEFAULT_BATCH_SIZE,
    dispatch: str = "even",
    phase: str | None = None,
    current: Plan | None = None,
    max_moves: int | None = None,
    objective: str = "load",
    time_model: TimeModel | None = None,
) -> Plan:
    """A layout for batches of `batch_size` tokens. The same arguments give the same plan.

    With `groups`, each group of experts stays on one node. `max_moves` limits, in each layer, the
    copies that arrive on a GPU which lacks them under `current`, by default the contiguous layout.
    The `objective` "time" lowers the time that `time_model` estimates.
    """
    request = Request(
        slots,
        nodes,
        groups,
        method,
        batch_size,
        dispatch,
        phase,
        current,
        max_moves,
        objective,
        time_model,
    )
    return plan_with_effort(trace, gpus, request, 1)


def plan_with_effort(trace: Trace, gpus: int, request: Request, effort: float) -> Plan:
    slots, nodes, groups, method, batch_size, dispatch, phase, current, max_moves, *_ = request
    phase, is_timed = checked_phase(trace, phase), request.objective == "time"
    require_choice("objective", request.objective, OBJECTIVES)
    if is_timed and method != OURS:
        raise Ctx2LoraError(f"{method} cannot plan for time")
    costs = costs_of(request.time_model, trace) if is_timed else None
    require_choice("method", method, METHODS)
    require_choice("dispatch", dispatch, DISPATCHES)
    batch_size, groups = require_whole("batch_size", batch_size), require_whole("groups", groups)
    before = None
    if current is not None:
        with prefixed("the layout in force"):
            before = layout_for(current, trace)
            if current.gpus != gpus:
                raise Ctx2LoraError(f"it has {current.gpus} GPUs, not {gpus}")
    if slots is None:
        slots = trace.experts if current is None else current.slots
    slots = require_whole("slots", slots, trace.experts)
    gpus, nodes = plannable_cluster(gpus, nodes, slots)
    check_groups(trace.experts, gpus, slots, nodes, groups)
    if groups > 1 and nodes > 1 and method not in GROUP_KEEPERS:
        raise Ctx2LoraError(f"{method} does not keep groups on nodes; leave the groups out")
    if max_moves is not None:
        max_moves = require_whole("max_moves", max_moves, 0)
        if method != OURS:
            raise Ctx2LoraError(f"{method} cannot limit its moves")

    if method != OURS:
        layout = _baseline(method, trace.counts(phase), gpus, slots, nodes, groups)
    else:
        cluster = Cluster(gpus, slots, nodes, groups, dispatch)
        if max_moves is not None and before is None:
            before = baselines.contiguous(trace.counts(phase), gpus)
        demand = demand_of(trace, phase, batch_size)
        layout = clusters.search_cluster(demand, cluster, effort / 4 if is_timed else effort)
        if before is not None and max_moves is not None:
            layout = clusters.limited(layout, demand, before, max_moves, cluster)
        if costs is not None:  # time does depend on the order of the GPUs
            batches = _planned_batches(trace, phase, batch_size)
            layout = time_objective.fastest(
                layout, batches, costs, cluster, before, max_moves, effort
            )
        elif max_moves is None and cluster.nearest_nodes is None and before is not None:
            # No load depends on the order of the GPUs, so they take that which moves least.
            fits = before.shape == layout.shape
            layout = renumbered(layout, before, trace.experts, nodes) if fits else layout
        if before is not None:
            layout = keeping_slots(layout, before)

    made = plan_of(layout, trace, nodes)
    if current is not None:
        inherit(made, current, trace)
    settings: dict[str, Any] = {
        "method": method,
        "slots": slots,
        "groups": groups,
        "batch_size": batch_size,
        "dispatch": dispatch,
        "phase": phase,
        "max_moves": max_moves,
        "current": None if max_moves is None or before is None else before.tolist(),
    }
    if is_timed:
        settings |= {"objective": "time", "time_model": asdict(request.time_model or TimeModel())}
    made._origin = Origin(settings, [])
    if method not in BLIND_METHODS:
        made._origin = Origin(settings, trace._keys, shares_of(trace.counts(phase)))
    return made


def plan_baseline(
    name: str, trace: Trace, gpus: int, slots: int | None, nodes: int, groups: int, phase: str
) -> Plan:
    """A baseline that has no use for spare slots, or for groups, gets none."""
    groups = groups if name in GROUP_KEEPERS else 1
    slots = None if name in (*BLIND_METHODS, "remap") else slots
    return plan(trace, gpus, slots=slots, nodes=nodes, groups=groups, method=name, phase=phase)


def plan_again(made: Plan, trace: Trace) -> Plan:
    """The plan that the same settings give on another trace."""
    assert made._origin is not None
    settings = dict(made._origin.settings)
    try:
        if (before := settings.pop("current")) is not None:
            settings["current"] = plan_of(np.array(before), trace, made.nodes)
        if "time_model" in settings:
            settings["time_model"] = TimeModel(**settings["time_model"])
        return plan(trace, made.gpus, nodes=made.nodes, **settings)
    except (LookupError, TypeError, ValueError) as error:
        raise Ctx2LoraError(f"the plan's settings are damaged: {error}") from error


def _planned_batches(trace: Trace, phase: str, size: int) -> Ints:
    if trace.top_k is not None:
        with suppress(TooFewTokens):
            return thinned(batches_of(trace, phase, size, by_label=False), PLANNED_TOKENS)
    return drawn_batches(trace, phase, size, PLANNED_TOKENS)


def plannable_cluster(gpus: int, nodes: int, slots: int) -> tuple[int, int]:
    for name, count, most in (
        ("GPUs", require_whole("gpus", gpus), MAX_GPUS),
        ("slots", slots, MAX_SLOTS),
    ):
        if count > most:
            raise Ctx2LoraError(f"{count:,} {name}; the limit is {most:,}")
    return check_cluster(gpus, nodes, slots)


def check_groups(experts: int, gpus: int, slots: int, nodes: int, groups: int) -> None:
    if experts % groups:
        raise Ctx2LoraError(f"{experts} experts do not divide into {groups} groups")
    if groups > 1 and groups % nodes:
        raise Ctx2LoraError(f"{groups} groups do not divide among {nodes} nodes; leave them out")
    available = experts // nodes if groups > 1 else experts
    if slots // gpus > available:
        raise Ctx2LoraError(
            f"a GPU would have {slots // gpus} slots for {available} different experts"
        )


def _baseline(method: str, load: Floats, gpus: int, slots: int, nodes: int, groups: int) -> Ints:
    with prefixed(method):
        if method == "eplb-hierarchical":
            if groups % nodes:
                raise Ctx2LoraError(f"it needs groups that divide among the {nodes} nodes")
            return baselines.eplb_hierarchical(load, gpus, slots, nodes, groups)
        if method in ("eplb", "duplicate"):
            return (baselines.eplb if method == "eplb" else baselines.duplicate)(load, gpus, slots)
        if slots != load.shape[1]:
            raise Ctx2LoraError("it has no use for spare slots")
        without_copies = {
            "contiguous": baselines.contiguous,
            "round-robin": baselines.round_robin,
            "remap": baselines.remap,
        }
        return without_copies[method](load, gpus)
