"""Layouts for the best split of each batch.

That split passes load between GPUs that share an expert. So the experts with several copies are
laid end to end round the GPUs, and load can pass from any GPU to any other.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ctx2lora.placement.cost.demand import Demand
from ctx2lora.placement.cost.lp_dispatch import COARSE, best_loads
from ctx2lora.placement.layouts import FREE, Floats, Ints, cheapest_layers, to_physical
from ctx2lora.placement.search.planner import TEMPERATURE, attempts_and_rounds, choose_need, search
from ctx2lora.placement.search.replication import copies_by_need
from ctx2lora.placement.search.swaps import Swaps

# A variant says whether an expert's first copy shares a GPU with the last copy of the one before,
# and how much less load and how many fewer heavy experts a GPU gets if it shares no expert.
# Each layer takes the variant that is best on simulated batches.
VARIANTS = ((True, 0.2, 0.3), (True, 0.1, 0.5), (False, 0.1, 0.0), (True, 0.3, 0.3))
# The spread of the logarithm of an expert's load between two workloads of DeepSeek's.
DRIFT = 0.3
SIMULATED_BATCHES = 128


def search_rings(demand: Demand, gpus: int, num_physical: int, effort: float) -> Ints:
    if num_physical == demand.mean.shape[1] or gpus == 1:
        return search(demand, gpus, num_physical, None, effort)
    even = search(demand, gpus, num_physical, None, effort / 4)
    demand = demand.normalised(gpus)
    random, candidates = np.random.default_rng(0), [even]
    _, rounds = attempts_and_rounds(demand, gpus, num_physical, effort / 2 / len(VARIANTS))
    need = choose_need(demand, gpus, num_physical, None)
    copies = copies_by_need(need, gpus, num_physical, None)
    for number, (overlaps, relief, caution) in enumerate(VARIANTS):
        layout = even.copy()
        for layer, (load, counts) in enumerate(zip(demand.mean, copies, strict=True)):
            # The ring's order affects the result at random, so each variant tries another.
            weight = load * np.exp(bool(number) * DRIFT * random.standard_normal(len(load)))
            if (ring := _ring(weight, counts, even.shape[1:], overlaps, random)) is not None:
                layout[layer] = _filled(ring, load, counts)
        swaps = Swaps(demand, layout)
        is_alone = (to_physical(copies, layout) == 1).all(2)
        surcharge = demand.mean * (2 * relief + caution * demand.mean)
        swaps.hold_copies(is_alone[:, :, None] * surcharge[:, None])
        swaps.anneal(rounds, 0 if demand.covariance is None else TEMPERATURE, random)
        candidates.append(np.sort(swaps.layout, axis=2))
    return cheapest_layers(candidates, expected_peaks(demand, candidates))


def expected_peaks(demand: Demand, layouts: list[Ints]) -> Floats:
    """Each layout's imbalance under the best split, on simulated batches: [layouts, layers]."""
    random, peaks = np.random.default_rng(0), np.zeros((len(layouts), len(demand.mean)))
    for layer, mean in enumerate(demand.mean):
        drift, noise = random.standard_normal((2, SIMULATED_BATCHES, len(mean)))
        if demand.covariance is not None:
            values, vectors = np.linalg.eigh(demand.covariance[layer])
            mean = np.maximum(mean + noise @ (vectors * np.sqrt(np.maximum(values, 0))).T, 0)
        batches = mean * np.exp(DRIFT * drift)
        for number, layout in enumerate(layouts):
            loads = best_loads(batches, layout[layer], COARSE)
            peaks[number, layer] = loads.max(1).sum() / (loads.mean(1).sum() or 1)
    return peaks


def _laps(gpus: int, random: np.random.Generator) -> Iterator[int]:
    """Yields the GPUs once round the ring, and then in random orders, which add short cuts."""
    yield from chain(range(gpus), [0])
    while True:
        yield from random.permutation(gpus).tolist()


def _ring(
    load: Floats, copies: Ints, shape: tuple[int, ...], overlaps: bool, random: np.random.Generator
) -> Ints | None:
    """Places one layer's experts that have several copies. Returns None if they find no room."""
    (gpus, width), layer = shape, np.full(shape, FREE)
    filled, laps = np.zeros(gpus, np.int64), _laps(gpus, random)
    shared = np.flatnonzero(copies > 1)
    shared = shared[np.argsort(-load[shared], kind="stable")]
    taken: list[int] = []
    # Heavy and light experts alternate, since a light one can pass on little load.
    for expert in np.stack([shared, shared[::-1]], 1).ravel()[: len(shared)]:
        if (filled < width).sum() < copies[expert]:
            return None
        taken = [gpu for gpu in taken[-1:] if overlaps and filled[gpu] < width]
        while len(taken) < copies[expert]:
            if filled[gpu := next(laps)] < width and gpu not in taken:
                taken.append(gpu)
        layer[taken, filled[taken]] = expert
        filled[taken] += 1
    return layer


def _filled(layer: Ints, load: Floats, copies: Ints) -> Ints:
    """Adds the other experts, heaviest first, each on the lightest GPU that has room."""
    filled = (layer != FREE).sum(1)
    totals = np.where(layer == FREE, 0, (load / copies)[layer]).sum(1)
    single = np.flatnonzero(copies == 1)
    for expert in single[np.argsort(-load[single], kind="stable")]:
        gpu = np.where(filled < layer.shape[1], totals, np.inf).argmin()
        layer[gpu, filled[gpu]] = expert
        totals[gpu] += load[expert]
        filled[gpu] += 1
    return layer
