"""Our layout for a cluster: within its nodes, for its dispatch, and within a limit on moves."""

from typing import NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.cost.demand import Demand
from ctx2lora.placement.layouts import Floats, Ints, at_slots, by_gpu, copy_numbers, moves
from ctx2lora.placement.search.lp_layouts import expected_peaks, search_rings
from ctx2lora.placement.search.migration import improve
from ctx2lora.placement.search.planner import cost_of, search, start_swaps


class Cluster(NamedTuple):
    gpus: int
    slots: int
    nodes: int = 1
    groups: int = 1
    dispatch: str = "even"

    @property
    def reach(self) -> int:
        """An expert stays within its run of so many GPUs."""
        return self.gpus // self.nodes if self.groups > 1 else self.gpus

    @property
    def nearest_nodes(self) -> int | None:
        """None where copies share evenly, as the nearest do when they all lie on one node."""
        is_uneven = self.dispatch == "nearest" and self.nodes > 1 and self.groups == 1
        return self.nodes if is_uneven else None


def search_cluster(demand: Demand, cluster: Cluster, effort: float = 1) -> Ints:
    gpus, slots, nodes, groups, dispatch = cluster
    if cluster.reach == gpus:
        if dispatch == "lp":
            return search_rings(demand, gpus, slots, effort)
        return search(demand, gpus, slots, cluster.nearest_nodes, effort)
    # Each group goes to one node with its copies, and then each node is a cluster of its own.
    layers, size = len(demand.mean), demand.mean.shape[1] // groups
    packed = search(demand.of_groups(groups), nodes, groups, None, 0.05 * effort)
    members = (packed[..., None] * size + np.arange(size)).reshape(layers, nodes, -1)
    node = Cluster(gpus // nodes, slots // nodes, dispatch=dispatch)
    layout = search_cluster(demand.of_members(members), node, effort)
    return at_slots(members.reshape(layers * nodes, -1), layout).reshape(layers, gpus, -1)


def limited(free: Ints, demand: Demand, before: Ints, limit: int, cluster: Cluster) -> Ints:
    """`free` is the layout without a limit, which some layers may be able to afford."""
    (_, gpus, width), experts = free.shape, demand.mean.shape[1]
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
    layout, _ = improve(demand, before, cluster.slots, limit, cluster.nearest_nodes, cluster.reach)
    options = [layout, where(moves(free, before, experts) <= limit, free, layout)]
    demand = demand.per_gpu(gpus)
    if cluster.dispatch == "lp":  # swaps that suit an even split can break a ring
        options.insert(0, unchanged(before, layout, cluster))
        return cheapest(options, expected_peaks(demand, options))
    swaps = (start_swaps(demand, each, cluster.nearest_nodes) for each in options)
    return cheapest(options, np.stack([cost_of(demand, each) for each in swaps]))


def groups_on_nodes(layout: Ints, experts: int, cluster: Cluster) -> Ints:
    """[layers, nodes, groups]: whether a node has some expert of a group."""
    by_node = layout.reshape(len(layout), cluster.gpus // cluster.reach, -1)
    return by_gpu(by_node // (experts // cluster.groups), cluster.groups) > 0


def unchanged(before: Ints, other: Ints, cluster: Cluster) -> Ints:
    """The layout in force in the layers where it would do as a plan, and elsewhere the other."""
    if before.shape != other.shape:
        return other
    is_spread = groups_on_nodes(before, int(before.max()) + 1, cluster).sum(1) > 1
    return where(copy_numbers(before).any((1, 2)) | is_spread.any(1), other, before)


def where(by_layer: Ints, chosen: Ints, other: Ints) -> Ints:
    return np.where(by_layer[:, None, None], chosen, other)


def cheapest(layouts: list[Ints], costs: Floats) -> Ints:
    """Layer by layer, by costs of [layouts, layers]. Of equals, the first."""
    layout: Ints = np.stack(layouts)[costs.argmin(0), np.arange(costs.shape[1])]
    return layout
