"""Dispatch: which copy of an expert each token goes to, and the loads and traffic that follow."""

import numpy as np

from ctx2lora.placement.cost.batches import home_gpus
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


def dispatch_choices(ids: Ints, layer: Ints, dispatch: str, nodes: int) -> Ints:
    """Maps ids of [batches, size, k] to physical experts in one layer of a layout, [GPUs, width].

    Where any copy will do, each token draws one.
    """
    (batches, size, _), width, experts = ids.shape, layer.shape[1], int(layer.max()) + 1
    ids, physical = ids.astype(np.intp), logical_to_physical(layer[None], experts)[0]
    copies = count_in_rows(layer[None], experts)[0, ids]
    draws = np.random.default_rng(0).integers(1 << 30, size=(batches, size, 1))
    copy = draws % copies
    if dispatch == "lp":
        weights = best_weights(count_in_rows(ids, experts), layer, COARSE)
        batch, token, _ = shared = np.nonzero(copies > 1)
        options = physical[ids[shared]]
        shares = np.where(options < 0, 0, weights[batch[:, None], options // width]).cumsum(1)
        copy[shared] = (shares <= shares[:, -1:] * draws[batch, token] / (1 << 30)).sum(1)
    drawn: Ints = physical[ids, copy]
    if dispatch != "nearest":
        return drawn
    nearest = _nearest_copies(ids, layer, experts, nodes)
    return np.where(nearest == SPREAD, drawn, nearest)


def _nearest_copies(ids: Ints, layer: Ints, experts: int, nodes: int) -> Ints:
    """Maps each choice to the copy nearest its token's home GPU, or to SPREAD."""
    gpus, width = layer.shape
    nearest = np.full((gpus, experts), SPREAD)
    for span in (gpus // nodes, 1):  # the node, and then the GPU itself
        first = logical_to_physical(layer.reshape(-1, span * width), experts)[:, :, 0]
        is_held = first >= 0
        if span > 1:  # where one node has all the copies, none is nearer than another
            is_held &= is_held.sum(0) > 1
        first += np.arange(len(first))[:, None] * span * width
        nearest = np.where(is_held.repeat(span, 0), first.repeat(span, 0), nearest)
    homes = home_gpus(len(ids), ids.shape[1], gpus)[:, :, None]
    physical: Ints = nearest.take(homes * experts + ids)
    return physical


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
    (gpus, width), physical = layer.shape, _nearest_copies(ids, layer, experts, nodes)
    # Columns for the experts whose tokens are spread, and then for the GPUs.
    columns = np.where(physical == SPREAD, ids, experts + physical // width)
    counts = count_in_rows(columns, experts + gpus)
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
