"""From a trace to a plan, by our method or by a baseline."""

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError, prefixed, require_choice, require_whole
from ctx2lora.placement.cost.batches import LARGEST_TIMED_SIZE, timed_batches
from ctx2lora.placement.cost.demand import estimate_demand
from ctx2lora.placement.cost.time_model import TimeModel, checked_time_model, unit_costs
from ctx2lora.placement.layouts import DISPATCHES, Floats, Ints
from ctx2lora.placement.plans.plan import (
    Plan,
    checked_division,
    inherit,
    layout_for,
    plan_from_layout,
)
from ctx2lora.placement.plans.plan_files import PlanOrigin, load_shares
from ctx2lora.placement.search import baselines, clusters
from ctx2lora.placement.search.clusters import Cluster
from ctx2lora.placement.search.migration import keep_positions, renumbered
from ctx2lora.placement.search.time_objective import TimeSearch
from ctx2lora.placement.traces.trace import Trace, checked_phase

OURS = "ctx2lora"
BLIND_METHODS = ("contiguous", "round-robin")  # these do not look at the load
BASELINES = (*BLIND_METHODS, "remap", "duplicate", "eplb", "eplb-hierarchical")
GROUP_KEEPERS = (OURS, "contiguous", "eplb-hierarchical")
METHODS = (OURS, *BASELINES)
OBJECTIVES = ("load", "time")
DEFAULT_BATCH_SIZE = 32
PLANNED_TOKENS = 16_384  # in the batches whose time is lowered
# These are far above any real cluster. The search grows with the square of the layout.
MAX_GPUS, MAX_PHYSICAL = 4096, 16_384


class PlanOptions(NamedTuple):
    """The keywords of `plan`, in one record that the report can vary for its trials."""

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
    time_model: TimeModel | None  # as `named_regime` gives it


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
    The `objective` "time" lowers the time that `time_model` estimates. A plan for "load" is kept as
    fast as EPLB's, unless both `batch_size` and `time_model` have their defaults.
    """
    options = PlanOptions(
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
        named_regime(time_model, batch_size),
    )
    return plan_with_effort(trace, gpus, options, 1)


def named_regime(time_model: TimeModel | None, batch_size: int) -> TimeModel | None:
    """The model of time, or None if the user has left both it and the batch size as they are."""
    model = checked_time_model(time_model)
    is_default = (
        require_whole("batch_size", batch_size) == DEFAULT_BATCH_SIZE and model == TimeModel()
    )
    return None if is_default else model


def plan_with_effort(trace: Trace, gpus: int, options: PlanOptions, effort: float) -> Plan:
    slots, nodes, groups, method, batch_size, dispatch, phase, current, max_moves, *_ = options
    phase, is_timed = checked_phase(trace, phase), options.objective == "time"
    time_model = _time_model_of_plan(trace, options)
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
    cluster = checked_cluster(trace.experts, Cluster(gpus, slots, nodes, groups, dispatch))
    if groups > 1 and nodes > 1 and method not in GROUP_KEEPERS:
        raise Ctx2LoraError(f"{method} does not keep groups on nodes; leave the groups out")
    if max_moves is not None:
        max_moves = require_whole("max_moves", max_moves, 0)
        if method != OURS:
            raise Ctx2LoraError(f"{method} cannot limit its moves")

    if method != OURS:
        with prefixed(method):
            layout = _baseline(method, trace.counts(phase), cluster)
    else:
        if max_moves is not None and before is None:
            before = baselines.contiguous(trace.counts(phase), cluster.gpus)
        demand = estimate_demand(trace, phase, batch_size)
        layout = clusters.search_cluster(demand, cluster, effort / 4 if is_timed else effort)
        if before is not None and max_moves is not None:
            layout = clusters.limit_moves(layout, demand, before, max_moves, cluster)
        elif cluster.nearest_nodes is None and before is not None:
            # No load depends on the order of the GPUs, so we take the order that moves least.
            fits = before.shape == layout.shape
            layout = renumbered(layout, before, trace.experts, cluster.nodes) if fits else layout
        if time_model is not None:
            size, costs = min(batch_size, LARGEST_TIMED_SIZE), unit_costs(time_model, trace)
            batches = timed_batches(trace, phase, size, PLANNED_TOKENS)
            tokens = sum(len(piece.values) for piece in trace.sample[phase])
            trust = tokens / (tokens + trace.experts) if trace.top_k else 1
            search = TimeSearch(demand, batches, trust, costs, cluster, before, max_moves, effort)
            layout = search.fastest(layout) if is_timed else search.no_slower_than_eplb(layout)
        if before is not None:
            layout = keep_positions(layout, before)

    made = plan_from_layout(layout, trace, nodes)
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
    if time_model is not None:
        settings |= {"objective": options.objective, "time_model": asdict(time_model)}
    made.origin = PlanOrigin(settings, [])
    if method not in BLIND_METHODS:
        made.origin = PlanOrigin(settings, trace.request_hashes, load_shares(trace.counts(phase)))
    return made


def _time_model_of_plan(trace: Trace, options: PlanOptions) -> TimeModel | None:
    """None if the plan does not look at time."""
    require_choice("objective", options.objective, OBJECTIVES)
    model = options.time_model
    if options.objective == "time":
        if options.method != OURS:
            raise Ctx2LoraError(f"{options.method} cannot plan for time")
        return model or TimeModel()
    has_size = model is not None and (model.dtype or trace.expert_size.dtype) is not None
    return model if has_size and options.method == OURS else None


def plan_baseline(
    name: str, trace: Trace, gpus: int, slots: int | None, nodes: int, groups: int, phase: str
) -> Plan:
    """Plans by a baseline, and leaves out the redundancy and groups that it cannot use."""
    groups = groups if name in GROUP_KEEPERS else 1
    slots = None if name in baselines.WITHOUT_COPIES else slots
    return plan(trace, gpus, slots=slots, nodes=nodes, groups=groups, method=name, phase=phase)


def plan_again(made: Plan, trace: Trace) -> Plan:
    """The plan that the same settings give on another trace."""
    assert made.origin is not None
    settings: dict[str, Any] = {"objective": "load", "time_model": None, **made.origin.settings}
    try:
        if (before := settings["current"]) is not None:
            settings["current"] = plan_from_layout(np.array(before), trace, made.nodes)
        if (model := settings["time_model"]) is not None:
            settings["time_model"] = TimeModel(**model)
        return plan_with_effort(trace, made.gpus, PlanOptions(nodes=made.nodes, **settings), 1)
    except (LookupError, TypeError, ValueError) as error:
        raise Ctx2LoraError(f"the plan's settings are damaged: {error}") from error


def checked_cluster(experts: int, cluster: Cluster) -> Cluster:
    """Raises unless the experts can be laid out on it. The counts returned are Python's ints."""
    gpus, num_physical, nodes, groups, _ = cluster
    if require_whole("gpus", gpus) > MAX_GPUS:
        raise Ctx2LoraError(f"{gpus:,} GPUs; the limit is {MAX_GPUS:,}")
    if num_physical > MAX_PHYSICAL:
        raise Ctx2LoraError(f"{num_physical:,} slots; the limit is {MAX_PHYSICAL:,}")
    gpus, nodes = checked_division(gpus, nodes, num_physical)
    if experts % groups:
        raise Ctx2LoraError(f"{experts} experts do not divide into {groups} groups")
    if groups > 1 and groups % nodes:
        raise Ctx2LoraError(f"{groups} groups do not divide among {nodes} nodes; leave them out")
    width, available = num_physical // gpus, experts // nodes if groups > 1 else experts
    if width > available:
        raise Ctx2LoraError(f"a GPU would have {width} slots for {available} different experts")
    return cluster._replace(gpus=gpus, nodes=nodes)


def _baseline(method: str, load: Floats, cluster: Cluster) -> Ints:
    gpus, num_physical, nodes, groups, _ = cluster
    if method == "eplb-hierarchical":
        if groups % nodes:
            raise Ctx2LoraError(f"it needs groups that divide among the {nodes} nodes")
        return baselines.eplb_hierarchical(load, gpus, num_physical, nodes, groups)
    if method == "eplb":
        return baselines.eplb(load, gpus, num_physical)
    if method == "duplicate":
        return baselines.duplicate(load, gpus, num_physical)
    if num_physical != load.shape[1]:
        raise Ctx2LoraError("it has no use for spare slots")
    return baselines.WITHOUT_COPIES[method](load, gpus)
