"""Which experts get the spare slots. Arrays are [layers, experts]."""

from collections.abc import Callable

import numpy as np

from ctx2lora.placement.cost.demand import Demand
from ctx2lora.placement.layouts import Floats, Ints

# How much an expert's squared load counts beside its fluctuation; from cross-validation.
LOAD_WEIGHT = 0.3


def hand_out(priority: Callable[[Ints], Floats], shape: tuple[int, ...], slots: int) -> Ints:
    """Give one slot after the other to the expert whose `priority(copies)` is highest."""
    copies = np.ones(shape, np.int64)
    for _ in range(slots - shape[1]):
        copies[np.arange(len(copies)), priority(copies).argmax(1)] += 1
    return copies


def largest_share(copies: Ints, gpus: int, nodes: int | None) -> Floats:
    """Of an expert's tokens, on one copy. `nodes` is given for nearest-copy dispatch."""
    if nodes is None:
        return 1 / copies
    # Past one copy a node, a further copy takes over only the tokens of its own GPU.
    return np.where(copies <= nodes, 1 / copies, (gpus - copies + nodes) / (nodes * gpus))


def by_need(need: Floats, gpus: int, slots: int, nodes: int | None) -> Ints:
    """`need` is in units of load."""
    return hand_out(
        lambda copies: np.where(copies < gpus, need * largest_share(copies, gpus, nodes), -1),
        need.shape,
        slots,
    )


def need_of(demand: Demand) -> Floats:
    """Load, and the part of an expert's fluctuation that no neighbour can cancel."""
    assert demand.covariance is not None
    # The diagonal of the matrix's root: low where two experts stand in for each other.
    values, vectors = np.linalg.eigh(demand.covariance)
    own = np.einsum("lev,lv->le", np.square(vectors), np.sqrt(np.maximum(values, 0)))
    need: Floats = np.sqrt(_relative(own) + LOAD_WEIGHT * _relative(np.square(demand.mean)))
    return need


def _relative(values: Floats) -> Floats:
    relative: Floats = values / np.maximum(values.mean(1, keepdims=True), 1e-30)
    return relative


def refined(copies: Ints, load: Floats, gpus: int, steps: int) -> Ints:
    """Move spare slots between experts for as long as a quick packing improves.

    With few slots a GPU, splitting the heaviest experts is not the best: a heavy copy also needs
    light ones beside it.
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
    """[layers, slots]: the expert of each copy, with an expert's copies together."""
    order = np.argsort(-load / copies, axis=1, kind="stable")
    repeats = np.take_along_axis(copies, order, 1)
    return np.repeat(order.ravel(), repeats.ravel()).reshape(len(copies), -1)


def _packing(copies: Ints, load: Floats, gpus: int) -> tuple[Floats, Ints]:
    """A smooth peak load, and the experts of the busiest GPU, when each round of copies goes
    heaviest to lightest."""
    layer = np.arange(len(copies))[:, None]
    rounds = heaviest_first(copies, load).reshape(len(copies), -1, gpus)
    weights = (load / copies)[layer[:, :, None], rounds]
    totals = np.zeros((len(copies), gpus))
    for turn in range(rounds.shape[1]):
        lightest = totals.argsort(1, kind="stable")
        totals[layer, lightest] += weights[:, turn]
        rounds[layer, turn, lightest] = rounds[:, turn].copy()
    return (totals**32).sum(1), rounds[layer[:, 0], :, totals.argmax(1)]
