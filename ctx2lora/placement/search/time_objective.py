"""Layouts that lower the estimated time, and not the load.

With few tokens an expert costs one reading of its weights, however many they are. A copy of a hot
expert is then one more to read, and parting experts that fire together sends a token to more GPUs.
"""

from collections.abc import Iterator

import numpy as np

from ctx2lora.placement.cost.demand import Demand, pair_counts
from ctx2lora.placement.cost.dispatch import dispatch_choices
from ctx2lora.placement.cost.time_model import Costs, layer_seconds
from ctx2lora.placement.layouts import (
    Floats,
    Ints,
    cheapest_layers,
    count_in_rows,
    logical_to_physical,
    moves,
    where_layers,
)
from ctx2lora.placement.search.baselines import contiguous
from ctx2lora.placement.search.clusters import Cluster, keep_current, limit_moves
from ctx2lora.placement.search.planner import TEMPERATURE, attempts_and_rounds
from ctx2lora.placement.search.swaps import Swaps

# How much of the traffic that two experts save by sharing a GPU is set against the imbalance.
# The right part depends on how far the peak lies above the mean, so several are tried.
TRAFFIC_WEIGHTS = (0, 0.3, 1.5)
# A smaller gain on the planned batches does not carry over to others.
CHANCE = 0.005


def fastest(
    for_load: Ints,
    batches: Ints,
    costs: Costs,
    cluster: Cluster,
    before: Ints | None,
    limit: int | None,
    effort: float,
) -> Ints:
    """Picks the fastest of several layouts in each layer, among them `for_load` and `before`."""
    gpus, experts = cluster.gpus, int(for_load.max()) + 1
    options = [for_load, *_candidates(for_load, batches, costs, cluster, effort * 3 / 4)]
    if before is not None and limit is not None:
        demand = _demand_in_time(for_load, batches, costs, cluster)
        options = [where_layers(moves(o, before, experts) <= limit, o, for_load) for o in options]
        options.append(limit_moves(for_load, demand, before, limit, cluster))
    if before is None and experts % gpus == 0:
        before = contiguous(np.empty((len(for_load), experts)), gpus)
    if before is not None:
        options.append(keep_current(before, for_load, cluster))
    seconds = [
        estimated_seconds(each, batches, cluster.dispatch, cluster.nodes, costs) for each in options
    ]
    return cheapest_layers(options, [seconds[0] * (1 - CHANCE), *seconds[1:]])


def estimated_seconds(
    layout: Ints, batches: Ints, dispatch: str, nodes: int, costs: Costs
) -> Floats:
    """Each layer's mean time over the batches, which are [batches, size, layers, k]."""
    seconds = np.empty(len(layout))
    for number, layer in enumerate(layout):
        physical = dispatch_choices(batches[:, :, number], layer, dispatch, nodes)
        seconds[number] = layer_seconds(physical, layer.shape, nodes, costs).mean()
    return seconds


def _demand_in_time(layout: Ints, batches: Ints, costs: Costs, cluster: Cluster) -> Demand:
    """Measures each expert's demand as its time in a batch, with its copies in `layout`.

    The unit is one reading of an expert's weights.
    """
    experts, count, exchange = int(layout.max()) + 1, len(batches), _exchange(costs, cluster)
    mean = np.empty((len(layout), experts))
    covariance = np.empty((len(layout), experts, experts), np.float32)
    trust = np.where(np.eye(experts), 1, count / (count + experts))
    for number, layer in enumerate(layout):
        physical = dispatch_choices(batches[:, :, number], layer, "even", 1)
        tokens = count_in_rows(physical, layer.size)
        by_copy = (costs.expert_seconds(tokens) + exchange * tokens) / costs.read
        seconds = count_in_rows(np.tile(layer.ravel(), (count, 1)), experts, by_copy)
        mean[number] = seconds.mean(0)
        covariance[number] = trust * ((seconds - mean[number]).T @ (seconds - mean[number])) / count
    return Demand(mean, covariance)


def _exchange(costs: Costs, cluster: Cluster) -> float:
    """The mean time to send a token to its expert and to fetch the result."""
    return 2 * max(costs.link * (1 - 1 / cluster.gpus), costs.network * (1 - 1 / cluster.nodes))


def _candidates(
    start: Ints, batches: Ints, costs: Costs, cluster: Cluster, effort: float
) -> Iterator[Ints]:
    (_, gpus, width), experts, reach = start.shape, int(start.max()) + 1, cluster.reach
    starts = [start]
    if gpus * width > experts:
        starts.append(_with_cold_copies(start, batches, reach))
    for layout in starts:
        demand = _demand_in_time(layout, batches, costs, cluster)
        # What a pair on one GPU saves of both exchanges, in units of a GPU's time for experts.
        worth = _exchange(costs, cluster) * batches.shape[1] / (costs.read * demand.mean.sum(1))
        demand = demand.normalised(gpus)
        assert demand.covariance is not None
        for weight in TRAFFIC_WEIGHTS:
            covariance = demand.covariance.copy()
            for number in range(len(layout) if weight else 0):
                ids = batches[:, :, number].reshape(-1, batches.shape[3])
                together = pair_counts(ids, ids, experts) * (1 - np.eye(experts)) / len(ids)
                covariance[number] -= weight * worth[number] * gpus / width * together
            swaps = Swaps(Demand(demand.mean, covariance), layout, reach=reach)
            part = effort / len(starts) / len(TRAFFIC_WEIGHTS)
            rounds = attempts_and_rounds(demand, gpus, gpus * width, part)[1]
            swaps.anneal(rounds, TEMPERATURE, np.random.default_rng(0))
            yield np.sort(swaps.layout, axis=2)


def _with_cold_copies(start: Ints, batches: Ints, reach: int) -> Ints:
    """Gives each redundant position to one of the coldest experts nearby, which is seldom read."""
    layout, width, experts = start.copy(), start.shape[2], int(start.max()) + 1
    for number, (layer, physical) in enumerate(
        zip(layout, logical_to_physical(start, experts), strict=True)
    ):
        load = np.bincount(batches[:, :, number].ravel(), minlength=experts) + 1.0
        for copy in physical[:, 1:][physical[:, 1:] >= 0]:
            gpu = copy // width
            nearby = np.setdiff1d(start[number, gpu - gpu % reach :][:reach], layer[gpu])
            if len(nearby):
                layer[gpu, copy % width] = coldest = nearby[load[nearby].argmin()]
                load[coldest] *= 2
    return layout
