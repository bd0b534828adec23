"""Our planner. Effort is counted in operations, never in seconds, so a plan is repeatable."""

import numpy as np

from ctx2lora.placement.cost.demand import Demand
from ctx2lora.placement.layouts import Floats, Ints, traffic_split
from ctx2lora.placement.search.replication import by_need, heaviest_first, need_of, refined
from ctx2lora.placement.search.swaps import Swaps

# Swaps to weigh in all, which takes about 15 seconds with a covariance and half of one without.
EFFORT_WITH_COVARIANCE, EFFORT_WITH_COUNTS = 4e8, 3e7
# A round costs this much even when it has few swaps to weigh.
ROUND_OVERHEAD = 4e4
MAX_ATTEMPTS = 12
HEAT = 0.04
NEED_JITTER = 0.1
CLEARLY_LESS = 0.8  # for a quick search to tell two choices of copies apart
# Up to this many slots a GPU, the sizes of the copies limit the balance more than the search does.
FEW_SLOTS = 4
REFINING_STEPS = 300


def search(demand: Demand, gpus: int, slots: int, nodes: int | None, effort: float) -> Ints:
    """The best of several attempts, layer by layer. `nodes` is given for nearest-copy dispatch."""
    demand = demand.per_gpu(gpus)
    layers, experts = demand.mean.shape
    has_covariance = demand.covariance is not None
    attempts, rounds = attempts_and_rounds(demand, gpus, slots, effort)
    random = np.random.default_rng(0)
    need = fitting_need(demand, gpus, slots, nodes)
    candidates = [by_need(need, gpus, slots, nodes)]
    if nodes is not None and slots > experts:
        candidates.append(by_need(need, gpus, slots, None))
    if not has_covariance and nodes is None and experts < slots <= FEW_SLOTS * gpus:
        candidates.append(refined(candidates[0], demand.mean, gpus, REFINING_STEPS))

    best = np.zeros((layers, gpus, slots // gpus), np.int64)
    best_cost = np.full(layers, np.inf)
    for attempt in range(max(attempts, len(candidates))):
        if attempt < len(candidates):
            trial_need, copies = need, candidates[attempt]
        else:
            trial_need = need * np.exp(NEED_JITTER * random.standard_normal(need.shape))
            copies = by_need(trial_need, gpus, slots, nodes)
        swaps = start_swaps(demand, _dealt(copies, demand.mean, gpus, nodes or 1), nodes)
        swaps.anneal(rounds, HEAT if has_covariance else 0, random)
        cost = cost_of(demand, swaps)
        is_better = cost < best_cost
        best[is_better], best_cost[is_better] = swaps.layout[is_better], cost[is_better]
        need = np.where(is_better[:, None], trial_need, need)
    return np.sort(best, axis=2)


def fitting_need(demand: Demand, gpus: int, slots: int, nodes: int | None) -> Floats:
    """What earns an expert a copy. Where loads vary little, or only together, its load alone."""
    if demand.covariance is None or slots == demand.mean.shape[1]:
        return demand.mean
    needs = need_of(demand), demand.mean + np.sqrt(np.einsum("lee->le", demand.covariance))
    excess = []
    for need in needs:
        start = _dealt(by_need(need, gpus, slots, nodes), demand.mean, gpus, nodes or 1)
        swaps = start_swaps(demand, start, nodes)
        swaps.anneal(2 * gpus, 0, np.random.default_rng(0))
        excess.append(cost_of(demand, swaps) - 1)
    return np.where((excess[1] < CLEARLY_LESS * excess[0])[:, None], needs[1], needs[0])


def attempts_and_rounds(demand: Demand, gpus: int, slots: int, effort: float) -> tuple[int, int]:
    has_covariance = demand.covariance is not None
    budget = effort * (EFFORT_WITH_COVARIANCE if has_covariance else EFFORT_WITH_COUNTS)
    affordable = int(budget / (len(demand.mean) * slots**2 / (2 * gpus) + ROUND_OVERHEAD))
    # Enough for each pair of GPUs to meet a few times, and for each copy to move.
    least = max(4 * gpus, slots // gpus)
    wanted = 20 * slots if has_covariance else 3 * least
    attempts = int(np.clip(affordable // wanted, 1, MAX_ATTEMPTS))
    return attempts, max(min(affordable // attempts, 2 * wanted), least)


def start_swaps(demand: Demand, layout: Ints, nodes: int | None) -> Swaps:
    experts, gpus = demand.mean.shape[1], layout.shape[1]
    if nodes is None:
        return Swaps(demand, layout, traffic_split(layout, experts))
    return Swaps(demand, layout, traffic_split(layout, experts, "nearest", nodes), gpus // nodes)


def cost_of(demand: Demand, swaps: Swaps) -> Floats:
    """With plain loads the peak is known, so it is what counts."""
    costs = swaps.gpu_costs()
    cost: Floats = costs.max(1) if demand.covariance is None else costs.mean(1)
    return cost


def _dealt(copies: Ints, load: Floats, gpus: int, nodes: int) -> Ints:
    """Like cards, node after node: an expert's copies land on different GPUs and nodes."""
    hands = heaviest_first(copies, load).reshape(len(copies), -1, gpus // nodes, nodes)
    return hands.transpose(0, 3, 2, 1).reshape(len(copies), gpus, -1)
