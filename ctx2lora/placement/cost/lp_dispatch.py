"""The best split of each batch: the shares of an expert's copies that make the peak load lowest.

It is a linear program, which SGLang's `lp` dispatch solves in each pass. Here each GPU has a
price, and an expert's tokens go to its copies by the softmax of their prices. Prices rise with
load until a lower bound shows that the peak cannot fall further.
"""

import numpy as np

from ctx2lora.placement.layouts import Floats, Ints, by_gpu, count_in_rows

TOLERANCE, COARSE = 1e-4, 2e-3  # of the peak load: for a score, and for an estimate
MAX_ROUNDS, CHECK_EVERY = 4000, 20
STEP, MOMENTUM = 1.5, 0.85
# A GPU this much cheaper than another takes all that they share.
LOWEST_PRICE = -200.0


def best_weights(counts: Floats, layer: Ints, tolerance: float = TOLERANCE) -> Floats:
    """Solves for a weight of each GPU, [batches, GPUs], from counts of [batches, experts].

    The copies of an expert share its tokens in proportion to their GPUs' weights.
    """
    holds = by_gpu(layer[None], counts.shape[1])[0] > 0
    is_shared = holds.sum(0) > 1
    weights = np.ones((len(counts), len(layer)))
    if not is_shared.any():
        return weights
    links = holds[:, is_shared].astype(np.float64)
    unit = np.maximum(counts.sum(1, keepdims=True), 1e-300) / len(layer)
    fixed = counts[:, ~is_shared] @ holds[:, ~is_shared].T / unit
    shared = counts[:, is_shared] / unit
    pending, prices, velocity = np.arange(len(counts)), np.zeros_like(weights), 0 * weights
    least, floor = np.full(len(counts), np.inf), np.ones(len(counts))
    for iteration in range(1, MAX_ROUNDS + 1):
        trial = np.exp(-prices)
        loads = fixed + trial * ((shared / (trial @ links)) @ links.T)
        peak = np.maximum(loads.max(1), 1e-300)  # a step of counts may leave a layer empty
        if iteration % CHECK_EVERY == 0:
            is_better = peak < least
            weights[pending[is_better]], least = trial[is_better], np.minimum(peak, least)
            floor = np.maximum(floor, _floor(np.argsort(-prices, axis=1), fixed, shared, links))
            if not (is_open := least > floor * (1 + tolerance)).any():
                break
            pending, prices, velocity, fixed, shared, loads, peak, least, floor = (
                each[is_open]
                for each in (pending, prices, velocity, fixed, shared, loads, peak, least, floor)
            )
        velocity = MOMENTUM * velocity + STEP * np.log(np.maximum(loads / peak[:, None], 0.5))
        prices = prices + velocity
        prices = np.maximum(prices - prices.max(1, keepdims=True), LOWEST_PRICE)
    return weights


def _floor(order: Ints, fixed: Floats, shared: Floats, links: Floats) -> Floats:
    """A lower bound on the peak load.

    The first n GPUs of `order` must bear all the experts that have no copy elsewhere.
    """
    rank = np.argsort(order, axis=1)
    expert, gpu = np.nonzero(links.T)
    last = np.maximum.reduceat(rank[:, gpu], np.searchsorted(expert, np.arange(links.shape[1])), 1)
    borne = np.take_along_axis(fixed, order, 1) + count_in_rows(last, len(links), shared)
    floor: Floats = (borne.cumsum(1) / np.arange(1, len(links) + 1)).max(1)
    return floor


def best_loads(counts: Floats, layer: Ints, tolerance: float = TOLERANCE) -> Floats:
    """The load of each GPU under the best split, [batches, GPUs]."""
    holds = (by_gpu(layer[None], counts.shape[1])[0] > 0).astype(np.float64)
    weights = best_weights(counts, layer, tolerance)
    loads: Floats = weights * ((counts / (weights @ holds)) @ holds.T)
    return loads
