"""Layouts that lower the estimated time, and not the load.

With few tokens an expert costs one reading of its weights, however many they are. A copy of a hot
expert is then one more to read, and parting experts that fire together sends a token to more GPUs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctx2lora.placement.cost.demand import Demand, pair_counts
from ctx2lora.placement.cost.dispatch import dispatch_choices
from ctx2lora.placement.cost.time_model import Costs, estimated_seconds
from ctx2lora.placement.layouts import (
    Floats,
    Ints,
    by_gpu,
    cheapest_layers,
    copy_numbers,
    count_in_rows,
    logical_to_physical,
    moves,
    where_layers,
)
from ctx2lora.placement.search.baselines import contiguous, eplb, eplb_hierarchical
from ctx2lora.placement.search.clusters import Cluster, keep_current, limit_moves
from ctx2lora.placement.search.planner import TEMPERATURE, attempts_and_rounds
from ctx2lora.placement.search.swaps import Swaps

# How much of the traffic that two experts save by sharing a GPU is set against the imbalance.
# The right part depends on how far the peak lies above the mean, so several are tried.
TRAFFIC_WEIGHTS = (0, 0.3, 1.5)
# A smaller difference on the planned batches does not carry over to others, so it counts as a tie.
CHANCE = 0.005
# One total of counts does not show how the load varies, so a layout of ours must gain this much.
CHANCE_FROM_A_TOTAL = 0.02


@dataclass
class TimeSearch:
    """Chooses each layer from several layouts, by its estimated time on the `batches`."""

    demand: Demand  # in load
    batches: Ints
    pair_trust: float  # how far the pairs of experts in the batches will hold in others
    costs: Costs
    cluster: Cluster
    before: Ints | None  # the layout in force
    limit: int | None  # on the moves from that
    effort: float

    def fastest(self, for_load: Ints) -> Ints:
        """Ours compete with EPLB's layout, the contiguous one and the one in force."""
        ours = self._our_layouts(for_load)
        options = ours + self._standard_layouts(for_load)
        seconds = np.array([*map(self.seconds, options)])
        if self.demand.covariance is None:
            seconds[: len(ours)] *= 1 + CHANCE_FROM_A_TOTAL
        return self._most_even(options, seconds <= seconds.min(0) * (1 + CHANCE))

    def no_slower_than_eplb(self, for_load: Ints) -> Ints:
        """If `for_load` is slower on the whole, its slower layers are replaced."""
        allowed = self.seconds(self._eplb) * (1 + CHANCE)
        if self.seconds(for_load).sum() <= allowed.sum():
            return for_load
        options = self._our_layouts(for_load) + self._standard_layouts(for_load)
        seconds = np.array([*map(self.seconds, options)])
        return self._most_even(options, seconds <= np.maximum(allowed, seconds.min(0)))

    def _most_even(self, options: list[Ints], is_allowed: Ints) -> Ints:
        """The first option is the plan for load, which is the most even under its own dispatch."""
        demand, nodes = self.demand.normalised(self.cluster.gpus), self.cluster.nearest_nodes
        loads = np.array([Swaps(demand, each, nodes).layer_costs() for each in options])
        loads[0] = -np.inf
        return cheapest_layers(options, np.where(is_allowed, loads, np.inf))

    def seconds(self, layout: Ints) -> Floats:
        cluster = self.cluster
        return estimated_seconds(layout, self.batches, cluster.dispatch, cluster.nodes, self.costs)

    @cached_property
    def _eplb(self) -> Ints:
        gpus, num_physical, nodes, groups, _ = self.cluster
        if self.cluster.reach < gpus:
            return eplb_hierarchical(self.demand.mean, gpus, num_physical, nodes, groups)
        return eplb(self.demand.mean, gpus, num_physical)

    def _standard_layouts(self, for_load: Ints) -> list[Ints]:
        """Where one of them is no valid plan, `for_load` stands in."""
        load, gpus = self.demand.mean, self.cluster.gpus
        layouts = [] if self.before is None else [self.before]
        layouts.append(_without_repeats(self._eplb, load, self.cluster.reach))
        if load.shape[1] % gpus == 0:
            layouts.append(
                _filled_with_the_coldest(contiguous(load, gpus), load, for_load.shape[2])
            )
        valid = (keep_current(each, for_load, self.cluster) for each in layouts)
        return [self._within_limit(each, for_load) for each in valid]

    def _our_layouts(self, for_load: Ints) -> list[Ints]:
        problem = self.batches, self.costs, self.cluster
        layouts = [for_load, *_candidates(for_load, *problem, self.pair_trust, self.effort * 3 / 4)]
        if self.before is not None and self.limit is not None:
            demand = _demand_in_time(for_load, *problem)
            layouts.append(limit_moves(for_load, demand, self.before, self.limit, self.cluster))
        return [self._within_limit(each, for_load) for each in layouts]

    def _within_limit(self, layout: Ints, for_load: Ints) -> Ints:
        if self.before is None or self.limit is None:
            return layout
        count = moves(layout, self.before, self.demand.mean.shape[1])
        return where_layers(count <= self.limit, layout, for_load)


def _filled_with_the_coldest(layout: Ints, load: Floats, width: int) -> Ints:
    """Widens each GPU with copies of the experts that are least often read."""
    others = np.where(by_gpu(layout, load.shape[1]) > 0, np.inf, load[:, None])
    coldest = np.argsort(others, axis=2, kind="stable")[:, :, : width - layout.shape[2]]
    return np.concatenate([layout, coldest], axis=2)


def _without_repeats(start: Ints, load: Floats, reach: int) -> Ints:
    """Swaps each second copy on a GPU with the copy nearby that is most alike in its load."""
    layout, by_copy = start.copy(), load / count_in_rows(start, load.shape[1])
    for number, gpu, index in np.argwhere(copy_numbers(start) > 0):
        layer, expert = layout[number], start[number, gpu, index]
        if layer[gpu, index] != expert or np.sum(layer[gpu] == expert) == 1:
            continue  # an earlier swap has settled it
        nearby = layer[gpu - gpu % reach :][:reach]
        is_allowed = ~(nearby == expert).any(1, keepdims=True) & ~np.isin(nearby, layer[gpu])
        if is_allowed.any():
            gaps = np.where(
                is_allowed, abs(by_copy[number, nearby] - by_copy[number, expert]), np.inf
            )
            other = np.unravel_index(gaps.argmin(), gaps.shape)
            layer[gpu, index], nearby[other] = nearby[other], expert
    return layout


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
    far_share = 1 - costs.gpus_per_node(cluster.gpus, cluster.nodes) / cluster.gpus
    return 2 * max(costs.link * (1 - 1 / cluster.gpus), costs.network * far_share)


def _candidates(
    start: Ints, batches: Ints, costs: Costs, cluster: Cluster, pair_trust: float, effort: float
) -> Iterator[Ints]:
    (_, gpus, width), experts, reach = start.shape, int(start.max()) + 1, cluster.reach
    starts = [start]
    if gpus * width > experts:
        starts.append(_with_cold_copies(start, batches, reach))
    for layout in starts:
        demand = _demand_in_time(layout, batches, costs, cluster)
        # What a pair on one GPU saves of both exchanges, in units of a GPU's time for experts.
        worth = _exchange(costs, cluster) * batches.shape[1] / (costs.read * demand.mean.sum(1))
        worth, demand = pair_trust * worth, demand.normalised(gpus)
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
