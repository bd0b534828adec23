"""Layouts, and array operations on them.

As in EPLB, a *physical expert* is one position on a GPU that holds an expert's weights. The manual
calls it a slot. An expert in several positions has several *copies*, and those beyond its first are
*redundant*. A *layout* gives the expert in each position, as [layers, GPUs, width], where `width`
is the number of physical experts on one GPU.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[Any]
Floats = NDArray[Any]

DISPATCHES = ("even", "nearest", "lp")
FREE = -1  # a position that holds no expert yet


def count_in_rows(values: Ints, width: int, weights: Floats | None = None) -> Ints:
    """Runs `bincount` on each entry of the first axis, and returns [rows, width]."""
    rows = len(values)
    bins = values.reshape(rows, -1) + width * np.arange(rows)[:, None]
    flat = None if weights is None else weights.ravel()
    return np.bincount(bins.ravel(), flat, rows * width).reshape(rows, width)


def to_physical(by_expert: Floats, layout: Ints) -> Floats:
    """Gathers values of [layers, experts] into the shape of the layout."""
    return np.take_along_axis(by_expert, layout.reshape(len(layout), -1), 1).reshape(layout.shape)


def by_gpu(layout: Ints, experts: int, weights: Floats | None = None) -> Floats:
    """Counts each expert's copies on each GPU, or sums their weights: [layers, GPUs, experts]."""
    layers, gpus, width = layout.shape
    return count_in_rows(layout.reshape(-1, width), experts, weights).reshape(layers, gpus, -1)


def copy_numbers(ids: Ints) -> Ints:
    """For each entry, how many equal ones come before it along the last axis."""
    order = np.argsort(ids, axis=-1, kind="stable")
    ordered, position = np.take_along_axis(ids, order, -1), np.arange(ids.shape[-1])
    starts = np.where(np.diff(ordered, axis=-1, prepend=-1) != 0, position, 0)
    numbers = np.empty_like(order)
    np.put_along_axis(numbers, order, position - np.maximum.accumulate(starts, axis=-1), -1)
    return numbers


def logical_to_physical(layout: Ints, experts: int) -> Ints:
    """EPLB's `log2phy`, [layers, experts, most copies]: ascending, and padded with -1."""
    flat = layout.reshape(len(layout), -1)
    numbers = copy_numbers(flat)
    physical = np.full((len(flat), experts, numbers.max() + 1), -1, np.int64)
    physical[np.arange(len(flat))[:, None], flat, numbers] = np.arange(flat.shape[1])
    return physical


def traffic_split(layout: Ints, experts: int, dispatch: str = "even", nodes: int = 1) -> Floats:
    """The share of its expert's tokens that each copy gets, if tokens start evenly on all GPUs.

    Nearest-copy dispatch takes the copy on the token's GPU, else the first on its node if another
    node has one too, and otherwise spreads over all copies.
    """
    copies = to_physical(count_in_rows(layout, experts), layout)
    if dispatch == "even":
        return 1 / copies
    layers, gpus, _ = layout.shape
    per_node = gpus // nodes
    holders = (by_gpu(layout, experts) > 0).reshape(layers, nodes, per_node, experts).sum(2)
    in_nodes = layout.reshape(layers, nodes, -1)
    is_near = (holders > 0) & ((holders > 0).sum(1, keepdims=True) > 1)
    others = per_node - holders
    neighbours = (copy_numbers(in_nodes) == 0) * np.take_along_axis(is_near * others, in_nodes, 2)
    strangers = to_physical((~is_near * others).sum(1), layout)
    sources = (copy_numbers(layout) == 0) + neighbours.reshape(layout.shape) + strangers / copies
    result: Floats = sources / gpus
    return result


def where_layers(by_layer: Ints, chosen: Ints, other: Ints) -> Ints:
    """Takes `chosen` in the layers where `by_layer` is true, and `other` in the rest."""
    return np.where(by_layer[:, None, None], chosen, other)


def cheapest_layers(layouts: list[Ints], costs: Floats | list[Floats]) -> Ints:
    """Picks each layer from the layout that costs least there. `costs` is [layouts, layers]."""
    layout: Ints = np.stack(layouts)[np.argmin(costs, 0), np.arange(len(layouts[0]))]
    return layout


def moves(layout: Ints, before: Ints, experts: int) -> Ints:
    """Counts, in each layer, the copies whose weights a GPU has to fetch."""
    fetched: Ints = ((by_gpu(layout, experts) > 0) & (by_gpu(before, experts) == 0)).sum((1, 2))
    return fetched
