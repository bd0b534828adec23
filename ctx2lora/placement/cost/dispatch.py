"""Dispatch: which copy of an expert each token goes to, and the loads and traffic that follow."""

from typing import NamedTuple

import numpy as np

from ctx2lora.placement.cost.batches import home_gpus
from ctx2lora.placement.cost.demand import grouped_counts
from ctx2lora.placement.cost.lp_dispatch import COARSE, best_loads, best_weights
from ctx2lora.placement.layouts import (
    Floats,
    Ints,
    by_gpu,
    count_in_rows,
    logical_to_physical,
    traffic_split,
)

SPREAD = -1  # in place of a physical expert, where any copy will do


class Dispatcher(NamedTuple):
    """Finds the physical expert for each choice of a token, in one layer."""

    nearest: Ints  # [home GPU, expert]: a physical expert, or SPREAD
    physical: Ints  # [expert, copy]
    copies: Ints  # [expert]

    @classmethod
    def of(cls, layer: Ints, experts: int, dispatch: str, nodes: int) -> "Dispatcher":
        """`layer` is one layer of a layout, [GPUs, width]."""
        gpus, width = layer.shape
        physical = logical_to_physical(layer[None], experts)[0]
        nearest = np.full((gpus, experts), SPREAD)
        if dispatch == "nearest":
            for span in (gpus // nodes, 1):  # the node, and then the GPU itself
                domains = layer.reshape(gpus // span, -1)
                first = logical_to_physical(domains, experts)[:, :, 0]
                first += np.arange(len(domains))[:, None] * span * width
                is_held = by_gpu(domains[None], experts)[0] > 0
                if span > 1:  # where one node has all the copies, none is nearer than another
                    is_held &= is_held.sum(0) > 1
                nearest = np.where(is_held.repeat(span, 0), first.repeat(span, 0), nearest)
        return cls(nearest, physical, count_in_rows(layer[None], experts)[0])

    def nearest_copies(self, ids: Ints, homes: Ints) -> Ints:
        """Maps ids of [tokens, k] to physical experts, or to SPREAD where any copy will do."""
        physical: Ints = self.nearest.take(homes[:, None] * self.nearest.shape[1] + ids)
        return physical


def dispatch_choices(ids: Ints, layer: Ints, dispatch: str, nodes: int) -> Ints:
    """Maps one layer's ids, [batches, size, k], to physical experts.

    Where any copy will do, each token draws one.
    """
    (batches, size, k), (gpus, width), experts = ids.shape, layer.shape, int(layer.max()) + 1
    ids = ids.astype(np.intp)
    dispatcher = Dispatcher.of(layer, experts, dispatch, nodes)
    draws = np.random.default_rng(0).integers(1 << 30, size=(batches, size, 1))
    copy = draws % dispatcher.copies[ids]
    if dispatch == "lp":
        weights = best_weights(count_in_rows(ids, experts), layer, COARSE)
        batch, token, _ = shared = np.nonzero(dispatcher.copies[ids] > 1)
        options = dispatcher.physical[ids[shared]]
        shares = np.where(options < 0, 0, weights[batch[:, None], options // width]).cumsum(1)
        copy[shared] = (shares <= shares[:, -1:] * draws[batch, token] / (1 << 30)).sum(1)
    fixed = dispatcher.nearest_copies(ids.reshape(-1, k), home_gpus(batches, size, gpus).ravel())
    fixed = fixed.reshape(ids.shape)
    return np.where(fixed == SPREAD, dispatcher.physical[ids, copy], fixed)


def loads_from_counts(
    counts: Floats, layer: Ints, dispatch: str = "even", nodes: int = 1
) -> Floats:
    """The load of each GPU, [batches, GPUs], if each expert's tokens start evenly on all GPUs."""
    if dispatch == "lp":
        return best_loads(counts, layer)
    experts = counts.shape[1]
    matrix = by_gpu(layer[None], experts, traffic_split(layer[None], experts, dispatch, nodes))[0]
    loads: Floats = counts @ matrix.T
    return loads


def nearest_loads(ids: Ints, layer: Ints, experts: int, nodes: int) -> Floats:
    """The load of each GPU, [batches, GPUs], if each token goes to the copy nearest its home."""
    (batches, size, k), (gpus, width) = ids.shape, layer.shape
    flat, batch = ids.reshape(-1, k).astype(np.intp), np.arange(batches).repeat(size)
    dispatcher = Dispatcher.of(layer, experts, "nearest", nodes)
    physical = dispatcher.nearest_copies(flat, home_gpus(batches, size, gpus).ravel())
    # Columns for the experts whose tokens are spread, and then for the GPUs.
    counts = grouped_counts(
        np.where(physical == SPREAD, flat, experts + physical // width), batch, experts + gpus
    )
    loads: Floats = loads_from_counts(counts[:, :experts], layer) + counts[:, experts:]
    return loads


def crossings(ids: Ints, layer: Ints, dispatch: str, nodes: int) -> Floats:
    """To how many other GPUs, and other nodes, a token is sent on average."""
    (batches, size, k), (gpus, width) = ids.shape, layer.shape
    homes = home_gpus(batches, size, gpus).ravel()
    targets = np.sort(dispatch_choices(ids, layer, dispatch, nodes).reshape(-1, k) // width, axis=1)

    def others(destinations: Ints, home: Ints) -> float:
        is_new = np.diff(destinations, axis=1, prepend=-1) != 0
        return np.count_nonzero(is_new & (destinations != home[:, None])) / len(destinations)

    per_node = gpus // nodes
    return np.array([others(targets, homes), others(targets // per_node, homes // per_node)])


def least_peak(counts: Floats, gpus: int, num_physical: int) -> Floats:
    """A lower bound on each batch's peak load, even under a layout made for that very batch."""
    redundant = num_physical - counts.shape[1]
    ordered = np.sort(counts, axis=1)
    if redundant == 0:  # the hottest expert shares its GPU with others, at best the coldest
        peak = ordered[:, -1] + ordered[:, : num_physical // gpus - 1].sum(1)
    else:  # each redundant copy removes the largest of all the values of load / copies
        hottest = ordered[:, ::-1]
        parts = [
            hottest[:, : (redundant + 1) // copies] / copies for copies in range(1, redundant + 2)
        ]
        peak = -np.partition(-np.concatenate(parts, axis=1), redundant, axis=1)[:, redundant]
    least: Floats = np.maximum(peak, counts.sum(1) / gpus)
    return least
