"""Chooses how many copies each expert gets. Arrays are [layers, experts]."""

from collections.abc import Callable

import numpy as np

from ctx2lora.placement.cost.demand import Demand
from ctx2lora.placement.layouts import Floats, Ints

# How much an expert's squared load counts beside its fluctuation; from cross-validation.
LOAD_WEIGHT = 0.3


def replicate(
    priority: Callable[[Ints], Floats], shape: tuple[int, ...], num_physical: int
) -> Ints:
    """Gives one redundant copy after another to the expert whose `priority(copies)` is highest."""
    copies = np.ones(shape, np.int64)
    for _ in range(num_physical - shape[1]):
        copies[np.arange(len(copies)), priority(copies).argmax(1)] += 1
    return copies


def largest_share(copies: Ints, gpus: int, nodes: int | None) -> Floats:
    """The largest share of an expert's tokens that one of its copies gets.

    `nodes` is given for dispatch to the nearest copy.
    """
    if nodes is None:
        return 1 / copies
    # Past one copy a node, a further copy takes over only the tokens of its own GPU.
    return np.where(copies <= nodes, 1 / copies, (gpus - copies + nodes) / (nodes * gpus))


def copies_by_need(need: Floats, gpus: int, num_physical: int, nodes: int | None) -> Ints:
    """Copies the experts whose busiest copy has the most `need`, which is in units of load."""
    return replicate(
        lambda copies: np.where(copies < gpus, need * largest_share(copies, gpus, nodes), -1),
        need.shape,
        num_physical,
    )


def replica_need(demand: Demand) -> Floats:
    """Combines an expert's load with the part of its fluctuation that no neighbour can cancel."""
    assert demand.covariance is not None
    # The diagonal of the matrix's root: low where two experts stand in for each other.
    values, vectors = np.linalg.eigh(demand.covariance)
    uncancelled = np.einsum("lev,lv->le", np.square(vectors), np.sqrt(np.maximum(values, 0)))
    need: Floats = np.sqrt(_relative(uncancelled) + LOAD_WEIGHT * _relative(np.square(demand.mean)))
    return need


def _relative(values: Floats) -> Floats:
    relative: Floats = values / np.maximum(values.mean(1, keepdims=True), 1e-30)
    return relative


def refined(copies: Ints, load: Floats, gpus: int, steps: int) -> Ints:
    """Moves redundant copies between experts for as long as a quick packing improves.

    With few experts on a GPU, splitting the heaviest is not the best: a heavy copy also needs light
    ones beside it.
    """
    random, layer = np.random.default_rng(0), np.arange(len(copies))
    cost, busiest = _packing(copies, load, gpus)
    for step in range(steps):
        donor = (random.random(copies.shape) * (copies > 1)).argmax(1)
        if step % 3:
            receiver = busiest[layer, random.integers(busiest.shape[1], size=len(layer))]
        else:
            receiver = random.integers(copies.shape[1], size=len(layer))
        is_allowed = copies[layer, receiver] < gpus
        trial = copies.copy()
        trial[layer, donor] -= is_allowed
        trial[layer, receiver] += is_allowed
        trial_cost, trial_busiest = _packing(trial, load, gpus)
        is_better = trial_cost < cost
        copies = np.where(is_better[:, None], trial, copies)
        busiest = np.where(is_better[:, None], trial_busiest, busiest)
        cost = np.minimum(cost, trial_cost)
    return copies


def heaviest_first(copies: Ints, load: Floats) -> Ints:
    """Lists the expert of each copy by falling load, with an expert's copies side by side."""
    order = np.argsort(-load / copies, axis=1, kind="stable")
    repeats = np.take_along_axis(copies, order, 1)
    return np.repeat(order.ravel(), repeats.ravel()).reshape(len(copies), -1)


def _packing(copies: Ints, load: Floats, gpus: int) -> tuple[Floats, Ints]:
    """Packs the copies in rounds, each of which gives its heaviest copy to the lightest GPU.

    Returns a smooth stand-in for the peak load, and the experts of the busiest GPU.
    """
    layer = np.arange(len(copies))[:, None]
    rounds = heaviest_first(copies, load).reshape(len(copies), -1, gpus)
    weights = (load / copies)[layer[:, :, None], rounds]
    totals = np.zeros((len(copies), gpus))
    for index in range(rounds.shape[1]):
        lightest = totals.argsort(1, kind="stable")
        totals[layer, lightest] += weights[:, index]
        rounds[layer, index, lightest] = rounds[:, index].copy()
    return (totals**32).sum(1), rounds[layer[:, 0], :, totals.argmax(1)]
