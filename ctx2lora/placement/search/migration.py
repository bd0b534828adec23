"""Improving the layout in force with a limited number of moves."""

import numpy as np

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.cost.demand import Demand
from ctx2lora.placement.layouts import (
    FREE,
    Floats,
    Ints,
    by_gpu,
    cheapest_layers,
    copy_numbers,
    moves,
)
from ctx2lora.placement.search.planner import choose_need
from ctx2lora.placement.search.swaps import LEAST_GAIN, Swaps


def improve(
    demand: Demand,
    before: Ints,
    num_physical: int,
    limit: int,
    nodes: int | None,
    reach: int,
    rounds: int | None = None,
) -> Ints:
    """Returns a layout within `limit` moves of `before`.

    No copy leaves its run of `reach` GPUs. `nodes` is given for dispatch to the nearest copy.
    """
    _, gpus, width = before.shape
    demand, experts = demand.normalised(gpus), demand.mean.shape[1]
    need = choose_need(demand, gpus, num_physical, nodes)
    start = np.where(copy_numbers(before) == 0, before, FREE)
    start = np.pad(start, ((0, 0), (0, 0), (0, num_physical // gpus - width)), constant_values=FREE)
    if (required := (start == FREE).sum((1, 2)).max()) > limit:
        raise Ctx2LoraError(
            f"filling new slots and replacing repeats on one GPU takes {required} moves in a "
            f"layer, but the limit is {limit}"
        )
    layouts, costs = [], []
    # Giving a redundant position to another expert is one move, and a swap is two. Try some mixes.
    for part in (0, 0.25, 0.5, 1) if num_physical > experts else (0,):
        allowed = ((limit - (start == FREE).sum((1, 2))) * part).astype(int)
        layers = zip(start, need, demand.mean, allowed, strict=True)
        swaps = Swaps(demand, np.stack([_refilled(*each, reach) for each in layers]), nodes, reach)
        spare_moves = limit - moves(swaps.layout, before, experts)
        _descend(swaps, by_gpu(before, experts) > 0, spare_moves, rounds or 4 * num_physical)
        layouts.append(swaps.layout)
        costs.append(swaps.layer_costs())
    return cheapest_layers(layouts, costs)


def _refilled(start: Ints, need: Floats, load: Floats, changes: int, reach: int) -> Ints:
    """Fills one layer's free positions, and gives up to `changes` redundant ones to others."""
    layout = start.copy()
    copies = np.bincount(layout[layout != FREE], minlength=len(need))

    def neediest(gpu: int) -> int:
        nearby = layout[gpu - gpu % reach :][:reach]
        candidates = np.setdiff1d(nearby[nearby != FREE], layout[gpu])
        return int(candidates[(need / copies)[candidates].argmax()]) if len(candidates) else FREE

    while (has_room := (layout == FREE).any(1)).any():
        loads = np.where(layout == FREE, 0, (load / copies)[layout]).sum(1)
        gpu = int(np.where(has_room, loads, np.inf).argmin())
        layout[gpu, (layout[gpu] == FREE).argmax()] = expert = neediest(gpu)
        copies[expert] += 1
    for _ in range(changes):
        after_loss = np.where(copies > 1, need / np.maximum(copies - 1, 1), np.inf)[layout]
        gpu, index = map(int, np.unravel_index(after_loss.argmin(), layout.shape))
        expert = neediest(gpu)
        if expert == FREE or need[expert] / copies[expert] <= after_loss[gpu, index]:
            break
        copies[layout[gpu, index]] -= 1
        copies[expert] += 1
        layout[gpu, index] = expert
    return layout


def _descend(swaps: Swaps, was_there: Ints, spare_moves: Ints, rounds: int) -> None:
    """While moves are left, makes the best swap of the costliest GPU that has a useful one."""
    layers, gpus, width = swaps.layout.shape
    layer, others = np.arange(layers), np.arange(1, gpus)
    failures = np.zeros(layers, np.int64)

    def fetches(source: Ints, target: Ints) -> Ints:
        experts, rows = swaps.layout[layer[:, None], source], layer[:, None, None]
        stayed = was_there[rows, source[..., None], experts].astype(np.int8)
        added: Ints = stayed - was_there[rows, target[..., None], experts]
        return added

    for _ in range(rounds if gpus > 1 else 0):
        if (failures >= gpus).all():
            return
        ranking = np.argsort(-swaps.gpu_costs(), axis=1, kind="stable")
        focus = ranking[layer, np.minimum(failures, gpus - 1)][:, None]
        left, right = np.repeat(focus, gpus - 1, 1), (focus + others) % gpus
        price = fetches(left, right)[:, :, :, None] + fetches(right, left)[:, :, None, :]
        price, change = price.reshape(layers, -1), swaps.changes(left, right).reshape(layers, -1)
        change[price > spare_moves[:, None]] = np.inf
        best = change.argmin(1)
        gains = change[layer, best] < -LEAST_GAIN
        pair, choice = np.divmod(best[gains], width * width)
        swaps.swap(layer[gains], left[gains, pair], right[gains, pair], choice)
        spare_moves = spare_moves - np.where(gains, price[layer, best], 0)
        failures = np.where(gains, 0, failures + 1)


def renumbered(layout: Ints, before: Ints, experts: int, nodes: int) -> Ints:
    """Reorders the nodes, and then the GPUs of each, so that many experts stay where they were."""
    layers, gpus, width = layout.shape
    for shape in ((layers, nodes, gpus * width // nodes), (layers * nodes, gpus // nodes, width)):
        new, rows = layout.reshape(shape), np.arange(shape[0])
        had = by_gpu(before.reshape(shape), experts) > 0
        # The experts that would stay, as [rows, old node or GPU, new node or GPU].
        kept = np.stack([old[:, held].sum(2) for old, held in zip(had, new, strict=True)])
        layout = np.empty_like(new)
        for _ in range(shape[1]):
            target, source = np.divmod(kept.reshape(len(rows), -1).argmax(1), shape[1])
            layout[rows, target] = new[rows, source]
            kept[rows, target] = kept[rows, :, source] = -1
    return layout.reshape(before.shape)


def keep_positions(layout: Ints, before: Ints) -> Ints:
    """Reorders each GPU's experts, so that those which stay on it keep their positions."""
    if layout.shape != before.shape:
        return layout
    is_first = copy_numbers(before) == 0
    stays = is_first & (before[..., None] == layout[:, :, None]).any(3)
    arrives = ~(layout[..., None] == before[:, :, None]).any(3)
    arranged = before.copy()
    arranged[~stays] = layout[arrives]
    return arranged
