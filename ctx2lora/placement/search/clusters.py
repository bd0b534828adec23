"""The entry to our planner. It picks the search that suits the cluster and a limit on moves."""

from typing import NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.cost.demand import Demand
from ctx2lora.placement.layouts import (
    Ints,
    by_gpu,
    cheapest_layers,
    copy_numbers,
    moves,
    to_physical,
    where_layers,
)
from ctx2lora.placement.search.lp_layouts import expected_peaks, search_rings
from ctx2lora.placement.search.migration import improve
from ctx2lora.placement.search.planner import search
from ctx2lora.placement.search.swaps import Swaps


class Cluster(NamedTuple):
    gpus: int
    num_physical: int
    nodes: int = 1
    groups: int = 1
    dispatch: str = "even"

    @property
    def reach(self) -> int:
        """An expert stays within one aligned run of this many GPUs: a node, or the cluster."""
        return self.gpus // self.nodes if self.groups > 1 else self.gpus

    @property
    def nearest_nodes(self) -> int | None:
        """The number of nodes, if dispatch to the nearest copy splits an expert's tokens unevenly.

        It is None for an even split, which also results when all the copies lie on one node.
        """
        is_uneven = self.dispatch == "nearest" and self.nodes > 1 and self.groups == 1
        return self.nodes if is_uneven else None


def search_cluster(demand: Demand, cluster: Cluster, effort: float) -> Ints:
    gpus, num_physical, nodes, groups, dispatch = cluster
    if cluster.reach == gpus:
        if dispatch == "lp":
            return search_rings(demand, gpus, num_physical, effort)
        return search(demand, gpus, num_physical, cluster.nearest_nodes, effort)
    # Each group goes to one node with its copies, and then each node is a cluster of its own.
    layers, size = len(demand.mean), demand.mean.shape[1] // groups
    packed = search(demand.sum_groups(groups), nodes, groups, None, 0.05 * effort)
    members = (packed[..., None] * size + np.arange(size)).reshape(layers, nodes, -1)
    node = Cluster(gpus // nodes, num_physical // nodes, dispatch=dispatch)
    layout = search_cluster(demand.split_experts(members), node, effort)
    return to_physical(members.reshape(layers * nodes, -1), layout).reshape(layers, gpus, -1)


def limit_moves(
    unlimited: Ints, demand: Demand, before: Ints, limit: int, cluster: Cluster
) -> Ints:
    """Finds a layout that is at most `limit` moves from `before` in each layer.

    A layer keeps its `unlimited` layout if that is within the limit and better.
    """
    (_, gpus, width), experts = unlimited.shape, demand.mean.shape[1]
    if before.shape[2] > width:
        raise Ctx2LoraError("with a limit on moves, a plan cannot have fewer slots than before")
    held = groups_on_nodes(before, experts, cluster)
    if (held.sum(1) > 1).any():
        raise Ctx2LoraError("the layout in force spreads a group over nodes; leave the groups out")
    if (held.sum(2) * (experts // cluster.groups) < width).any():
        raise Ctx2LoraError(
            f"under the layout in force a node has too few experts for a GPU's {width} slots; "
            "leave the groups out"
        )
    layout = improve(demand, before, gpus * width, limit, cluster.nearest_nodes, cluster.reach)
    options = [layout, where_layers(moves(unlimited, before, experts) <= limit, unlimited, layout)]
    demand = demand.normalised(gpus)
    if cluster.dispatch == "lp":  # swaps that suit an even split can break a ring
        options.insert(0, keep_current(before, layout, cluster))
        return cheapest_layers(options, expected_peaks(demand, options))
    costs = [Swaps(demand, each, cluster.nearest_nodes).layer_costs() for each in options]
    return cheapest_layers(options, costs)


def groups_on_nodes(layout: Ints, experts: int, cluster: Cluster) -> Ints:
    """Whether a node has some expert of a group, as [layers, nodes, groups]."""
    by_node = layout.reshape(len(layout), cluster.gpus // cluster.reach, -1)
    return by_gpu(by_node // (experts // cluster.groups), cluster.groups) > 0


def keep_current(before: Ints, other: Ints, cluster: Cluster) -> Ints:
    """Takes the layout in force in the layers where it is a valid plan, and `other` elsewhere."""
    if before.shape != other.shape:
        return other
    is_spread = groups_on_nodes(before, int(before.max()) + 1, cluster).sum(1) > 1
    return where_layers(copy_numbers(before).any((1, 2)) | is_spread.any(1), other, before)
