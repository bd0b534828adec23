"""From a trace to a plan, by our method or by a baseline."""

import numpy as np

from ctx2lora.errors import Ctx2LoraError, prefixed, require_choice, require_whole
from ctx2lora.placement.layouts import (
    DISPATCHES,
    Floats,
    Ints,
    at_slots,
    by_gpu,
    copy_numbers,
    moves,
)
from ctx2lora.placement.planner import baselines
from ctx2lora.placement.planner.demand import Demand, demand_of
from ctx2lora.placement.planner.moving import improve, keeping_slots
from ctx2lora.placement.planner.plan_files import Origin
from ctx2lora.placement.planner.plans import Plan, check_cluster, layout_for
from ctx2lora.placement.planner.rings import expected_peaks, search_rings
from ctx2lora.placement.planner.search import cost_of, search, start_swaps
from ctx2lora.placement.traces.trace import Trace, checked_phase

OURS = "ctx2lora"
BLIND_METHODS = ("contiguous", "round-robin")
BASELINES = (*BLIND_METHODS, "remap", "duplicate", "eplb", "eplb-hierarchical")
_GROUP_KEEPERS = (OURS, "contiguous", "eplb-hierarchical")
METHODS = (OURS, *BASELINES)
DEFAULT_BATCH_SIZE = 32
# Far above any expert-parallel group. The search grows with the square of the slots.
MAX_GPUS, MAX_SLOTS = 4096, 16_384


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
) -> Plan:
    """A layout for batches of `batch_size` tokens. The same arguments give the same plan.

    With `groups`, each group of experts stays on one node. `max_moves` limits, in each layer, the
    copies that arrive on a GPU which lacks them under `current`, by default the contiguous layout.
    """
    phase = checked_phase(trace, phase)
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
    if groups > 1 and nodes > 1 and method not in _GROUP_KEEPERS:
        raise Ctx2LoraError(f"{method} does not keep groups on nodes; leave the groups out")
    if max_moves is not None:
        max_moves = require_whole("max_moves", max_moves, 0)
        if method != OURS:
            raise Ctx2LoraError(f"{method} cannot limit its moves")

    if method != OURS:
        layout = _baseline(method, trace.counts(phase), gpus, slots, nodes, groups)
    else:
        demand = demand_of(trace, phase, batch_size)
        layout = search_cluster(demand, gpus, slots, nodes, groups, dispatch)
        if max_moves is not None:
            before = baselines.contiguous(demand.mean, gpus) if before is None else before
            layout = _limited(layout, demand, before, max_moves, nodes, groups, dispatch)
        if before is not None:
            layout = keeping_slots(layout, before)

    made = _plan_of(layout, trace, nodes)
    settings = {
        "method": method,
        "slots": slots,
        "groups": groups,
        "batch_size": batch_size,
        "dispatch": dispatch,
        "phase": phase,
        "max_moves": max_moves,
        "current": None if max_moves is None or before is None else before.tolist(),
    }
    made._origin = Origin(settings, [] if method in BLIND_METHODS else trace._keys)
    return made


def plan_baseline(
    name: str, trace: Trace, gpus: int, slots: int | None, nodes: int, groups: int, phase: str
) -> Plan:
    """A baseline that has no use for spare slots, or for groups, gets none."""
    groups = groups if name in _GROUP_KEEPERS else 1
    slots = None if name in (*BLIND_METHODS, "remap") else slots
    return plan(trace, gpus, slots=slots, nodes=nodes, groups=groups, method=name, phase=phase)


def plan_again(made: Plan, trace: Trace) -> Plan:
    """The plan that the same settings give on another trace."""
    assert made._origin is not None
    settings = dict(made._origin.settings)
    try:
        if (before := settings.pop("current")) is not None:
            settings["current"] = _plan_of(np.array(before), trace, made.nodes)
        return plan(trace, made.gpus, nodes=made.nodes, **settings)
    except (LookupError, TypeError, ValueError) as error:
        raise Ctx2LoraError(f"the plan's settings are damaged: {error}") from error


def _plan_of(layout: Ints, trace: Trace, nodes: int) -> Plan:
    return Plan(
        layout.reshape(len(layout), -1),
        layout.shape[1],
        nodes=nodes,
        layers=trace.layers,
        model_layers=trace.model_layers,
    )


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


def search_cluster(
    demand: Demand, gpus: int, slots: int, nodes: int, groups: int, dispatch: str, effort: float = 1
) -> Ints:
    if groups == 1 or nodes == 1:
        if dispatch == "lp":
            return search_rings(demand, gpus, slots, effort)
        return search(demand, gpus, slots, _nearest_nodes(dispatch, nodes, groups), effort)
    # Each group goes to one node with its copies, and then each node is a cluster of its own.
    layers, size = len(demand.mean), demand.mean.shape[1] // groups
    packed = search(demand.of_groups(groups), nodes, groups, None, 0.05 * effort)
    members = (packed[..., None] * size + np.arange(size)).reshape(layers, nodes, -1)
    inner = demand.of_members(members)
    layout = search_cluster(inner, gpus // nodes, slots // nodes, 1, 1, dispatch, effort)
    return at_slots(members.reshape(layers * nodes, -1), layout).reshape(layers, gpus, -1)


def _nearest_nodes(dispatch: str, nodes: int, groups: int) -> int | None:
    """None where copies share evenly, as the nearest do when they all lie on one node."""
    return nodes if dispatch == "nearest" and nodes > 1 and groups == 1 else None


def _limited(
    free: Ints, demand: Demand, before: Ints, limit: int, nodes: int, groups: int, dispatch: str
) -> Ints:
    """`free` is the layout without a limit, which some layers may be able to afford."""
    (layers, gpus, width), experts = free.shape, demand.mean.shape[1]
    if before.shape[2] > width:
        raise Ctx2LoraError("with a limit on moves, a plan cannot have fewer slots than before")
    reach = gpus // nodes if groups > 1 else gpus
    on_nodes = by_gpu(before.reshape(layers, gpus // reach, -1) // (experts // groups), groups)
    if ((on_nodes > 0).sum(1) > 1).any():
        raise Ctx2LoraError("the layout in force spreads a group over nodes; leave the groups out")
    if ((on_nodes > 0).sum(2) * (experts // groups) < width).any():
        raise Ctx2LoraError(
            f"under the layout in force a node has too few experts for a GPU's {width} slots; "
            "leave the groups out"
        )
    nearest = _nearest_nodes(dispatch, nodes, groups)
    layout, cost = improve(demand, before, gpus * width, limit, nearest, reach)
    demand = demand.per_gpu(gpus)
    if dispatch == "lp":  # swaps that suit an even split can break a ring
        kept = before if before.shape == layout.shape else layout
        options = [layout, np.where(copy_numbers(kept).any((1, 2), keepdims=True), layout, kept)]
        *peaks, free_cost = expected_peaks(demand, [*options, free])
        layout, cost = np.choose(np.argmin(peaks, 0)[:, None, None], options), np.min(peaks, 0)
    else:
        free_cost = cost_of(demand, start_swaps(demand, free, nearest))
    is_cheaper = free_cost < cost
    return np.where(
        (is_cheaper & (moves(free, before, experts) <= limit))[:, None, None], free, layout
    )
