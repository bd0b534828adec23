"""Planning for an engine that is running, from its counts."""

import sys
from typing import Any

import numpy as np

from ctx2lora.errors import Ctx2LoraError, require_whole
from ctx2lora.placement.cost.demand import Demand, demand_from_steps
from ctx2lora.placement.layouts import (
    Floats,
    Ints,
    copy_numbers,
    count_in_rows,
    logical_to_physical,
)
from ctx2lora.placement.plans.planning import checked_cluster
from ctx2lora.placement.search.clusters import Cluster, groups_on_nodes, search_cluster
from ctx2lora.placement.search.migration import improve, keep_positions, renumbered
from ctx2lora.placement.traces.records import parse_counts

# A layer takes the fewest moves that bring this much of what a new layout would gain, or that
# come this close to it, in units of a GPU's mean load.
ENOUGH_GAIN, NEGLIGIBLE = 0.9, 0.01
LIMITS = (1 / 16, 1 / 8, 1 / 4)  # limits on a layer's moves, as shares of its physical experts
# The engine waits for the result, and vLLM waits for no more than a minute.
EFFORT_WITH_STEPS, SWAPS_OF_A_TRIAL = 0.1, 3e7
JUDGED_STEPS = 256


def rebalance_experts(
    weight: Any, num_replicas: int, num_groups: int, num_nodes: int, num_gpus: int
) -> tuple[Any, Any, Any]:
    """A stand-in for EPLB's function: `phy2log`, `log2phy` and `logcnt`, from [layers, experts].

    Like EPLB it keeps groups on nodes if they divide among them, and returns CPU tensors. Given an
    array, it returns arrays.
    """
    torch: Any = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(weight, torch.Tensor)
    load = weight.detach().cpu().double().numpy() if is_tensor else weight
    steps = parse_counts(load).steps
    if np.ndim(load) != 2:
        raise Ctx2LoraError("weight must be [layers, experts]")
    results = eplb_maps(
        rebalance(steps, num_replicas, num_groups, num_nodes, num_gpus), steps.shape[2]
    )
    phy2log, log2phy, logcnt = map(torch.from_numpy, results) if is_tensor else results
    return phy2log, log2phy, logcnt


def eplb_maps(layout: Ints, experts: int) -> tuple[Ints, Ints, Ints]:
    flat = layout.reshape(len(layout), -1)
    return flat, logical_to_physical(layout, experts), count_in_rows(layout, experts)


def rebalance(
    steps: Floats,
    num_physical: int,
    groups: int,
    nodes: int,
    gpus: int,
    in_force: Ints | None = None,
) -> Ints:
    """Plans from counts of [steps, layers, experts], with few moves from the `phy2log` in force.

    Each rank plans alone, and we cannot compare their plans: the engines pass no process group, and
    vLLM plans in a process of its own.
    """
    _, layers, experts = steps.shape
    num_physical = require_whole("num_replicas", num_physical, experts)
    groups, nodes = require_whole("num_groups", groups), require_whole("num_nodes", nodes)
    groups, nodes = (1, 1) if groups % nodes else (groups, nodes)
    cluster = checked_cluster(experts, Cluster(gpus, num_physical, nodes, groups))
    steps = steps[steps.any((1, 2))] if steps.any() else steps[:1]
    demand = demand_from_steps(steps)
    effort = 1 if demand.covariance is None else EFFORT_WITH_STEPS
    fresh = search_cluster(demand, cluster, effort)
    # While a cluster grows or shrinks, its map has another size, or holes.
    if in_force is None or in_force.shape != (layers, num_physical) or in_force.min() < 0:
        return fresh
    before = in_force.astype(np.int64).reshape(fresh.shape)
    if before.max() >= experts or not count_in_rows(before, experts).all():
        return fresh
    judged = steps[:: -(-len(steps) // JUDGED_STEPS)]
    return _with_few_moves(fresh, before, demand, judged, cluster)


def _with_few_moves(
    fresh: Ints, before: Ints, demand: Demand, steps: Floats, cluster: Cluster
) -> Ints:
    """In each layer, takes the fewest moves from `before` that gain nearly as much as `fresh`."""
    (gpus, num_physical, nodes, groups, _), experts = cluster, steps.shape[2]
    best, present = _peaks(fresh, steps), _peaks(before, steps)
    enough = best + np.maximum((1 - ENOUGH_GAIN) * (present - best), NEGLIGIBLE)
    # A layout that spreads a group over nodes, as an engine's first one may, cannot stay.
    held = groups_on_nodes(before, experts, cluster)
    can_stay = (held.sum(1) == 1).all(1) & (held.sum(2) * nodes == groups).all(1)
    stays = (can_stay & (present <= enough)) | (present == 0)
    moved = keep_positions(renumbered(fresh, before, experts, nodes), before)
    layout, is_open = np.where(stays[:, None, None], before, moved), can_stay & ~stays
    repeats = (copy_numbers(before) > 0).sum((1, 2))
    for part in LIMITS:
        limit = max(round(part * num_physical), 2)
        if len(tried := np.flatnonzero(is_open & (repeats <= limit))):
            start, swaps = before[tried], len(tried) * num_physical**2 // gpus
            rounds = max(min(2 * limit, int(SWAPS_OF_A_TRIAL / swaps)), 1)
            trial = improve(
                demand.select_layers(tried), start, num_physical, limit, None, gpus // nodes, rounds
            )
            is_enough = _peaks(trial, steps[:, tried]) <= enough[tried]
            layout[tried[is_enough]] = keep_positions(trial, start)[is_enough]
            is_open[tried[is_enough]] = False
    return layout


def _peaks(layout: Ints, steps: Floats) -> Floats:
    """For each layer, the busiest GPU's load over the mean, with both summed over the steps."""
    copies, peaks = count_in_rows(layout, steps.shape[2]), np.zeros(len(layout))
    for layer, layer_layout in enumerate(layout):
        loads = (steps[:, layer] / copies[layer])[:, layer_layout].sum(2)
        peaks[layer] = loads.max(1).sum() / (loads.mean(1).sum() or 1)
    return peaks
