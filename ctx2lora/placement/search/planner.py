"""The search for even and nearest-copy dispatch: choose the copies, deal them out, and anneal.

Effort is counted in operations, never in seconds, so that a plan is repeatable.
"""

import numpy as np

from ctx2lora.placement.cost.demand import Demand
from ctx2lora.placement.layouts import Floats, Ints
from ctx2lora.placement.search.replication import (
    copies_by_need,
    heaviest_first,
    refined,
    replica_need,
)
from ctx2lora.placement.search.swaps import Swaps

# The number of swaps to evaluate. That takes about 15 s with a covariance, and 0.5 s without.
EFFORT_WITH_COVARIANCE, EFFORT_WITH_COUNTS = 4e8, 3e7
# A round costs this much even when it has few swaps to weigh.
ROUND_OVERHEAD = 4e4
MAX_ATTEMPTS = 12
TEMPERATURE = 0.04
NEED_JITTER = 0.1
CLEARLY_LESS = 0.8  # for a quick search to tell two choices of copies apart
# Up to this many experts on a GPU, the copies' sizes limit the balance more than the search does.
FEW_PER_GPU = 4
REFINING_STEPS = 300


def search(demand: Demand, gpus: int, num_physical: int, nodes: int | None, effort: float) -> Ints:
    """Keeps the best of several attempts in each layer.

    `nodes` is given for dispatch to the nearest copy.
    """
    demand = demand.normalised(gpus)
    layers, experts = demand.mean.shape
    has_covariance = demand.covariance is not None
    attempts, rounds = attempts_and_rounds(demand, gpus, num_physical, effort)
    random = np.random.default_rng(0)
    need = choose_need(demand, gpus, num_physical, nodes)
    candidates = [copies_by_need(need, gpus, num_physical, nodes)]
    if nodes is not None and num_physical > experts:
        candidates.append(copies_by_need(need, gpus, num_physical, None))
    if not has_covariance and nodes is None and experts < num_physical <= FEW_PER_GPU * gpus:
        candidates.append(refined(candidates[0], demand.mean, gpus, REFINING_STEPS))

    best = np.zeros((layers, gpus, num_physical // gpus), np.int64)
    best_cost = np.full(layers, np.inf)
    for attempt in range(max(attempts, len(candidates))):
        if attempt < len(candidates):
            trial_need, copies = need, candidates[attempt]
        else:
            trial_need = need * np.exp(NEED_JITTER * random.standard_normal(need.shape))
            copies = copies_by_need(trial_need, gpus, num_physical, nodes)
        swaps = Swaps(demand, _deal_copies(copies, demand.mean, gpus, nodes or 1), nodes)
        swaps.anneal(rounds, TEMPERATURE if has_covariance else 0, random)
        cost = swaps.layer_costs()
        is_better = cost < best_cost
        best[is_better], best_cost[is_better] = swaps.layout[is_better], cost[is_better]
        need = np.where(is_better[:, None], trial_need, need)
    return np.sort(best, axis=2)


def choose_need(demand: Demand, gpus: int, num_physical: int, nodes: int | None) -> Floats:
    """Chooses, for each layer, the measure by which experts earn copies.

    The default is `replica_need`. The mean load plus one standard deviation replaces it where a
    quick search shows that to be clearly better, as when loads vary little or only together.
    """
    if demand.covariance is None or num_physical == demand.mean.shape[1]:
        return demand.mean
    needs = replica_need(demand), demand.mean + np.sqrt(np.einsum("lee->le", demand.covariance))
    excess = []
    for need in needs:
        copies = copies_by_need(need, gpus, num_physical, nodes)
        swaps = Swaps(demand, _deal_copies(copies, demand.mean, gpus, nodes or 1), nodes)
        swaps.anneal(2 * gpus, 0, np.random.default_rng(0))
        excess.append(swaps.layer_costs() - 1)
    return np.where((excess[1] < CLEARLY_LESS * excess[0])[:, None], needs[1], needs[0])


def attempts_and_rounds(
    demand: Demand, gpus: int, num_physical: int, effort: float
) -> tuple[int, int]:
    has_covariance = demand.covariance is not None
    budget = effort * (EFFORT_WITH_COVARIANCE if has_covariance else EFFORT_WITH_COUNTS)
    affordable = int(budget / (len(demand.mean) * num_physical**2 / (2 * gpus) + ROUND_OVERHEAD))
    # These rounds suffice for each pair of GPUs to meet a few times, and for each copy to move.
    least = max(4 * gpus, num_physical // gpus)
    wanted = 20 * num_physical if has_covariance else 3 * least
    attempts = int(np.clip(affordable // wanted, 1, MAX_ATTEMPTS))
    return attempts, max(min(affordable // attempts, 2 * wanted), least)


def _deal_copies(copies: Ints, load: Floats, gpus: int, nodes: int) -> Ints:
    """Deals the copies like cards, so that those of one expert land on different GPUs and nodes."""
    hands = heaviest_first(copies, load).reshape(len(copies), -1, gpus // nodes, nodes)
    return hands.transpose(0, 3, 2, 1).reshape(len(copies), gpus, -1)
