"""What a layout does to given batches."""

import numpy as np

from ctx2lora.placement.cost.batches import SPREAD, Dispatcher, home_gpus, slots_of_choices
from ctx2lora.placement.cost.demand import grouped_counts
from ctx2lora.placement.cost.lp_dispatch import best_loads
from ctx2lora.placement.layouts import Floats, Ints, by_gpu, traffic_split


def loads_from_counts(
    counts: Floats, layer: Ints, dispatch: str = "even", nodes: int = 1
) -> Floats:
    """[batches, GPUs], if each expert's tokens start evenly on all GPUs."""
    if dispatch == "lp":
        return best_loads(counts, layer)
    experts = counts.shape[1]
    matrix = by_gpu(layer[None], experts, traffic_split(layer[None], experts, dispatch, nodes))[0]
    loads: Floats = counts @ matrix.T
    return loads


def nearest_loads(ids: Ints, layer: Ints, experts: int, nodes: int) -> Floats:
    """[batches, GPUs], with each token starting on its own GPU."""
    (batches, size, k), (gpus, width) = ids.shape, layer.shape
    flat, batch = ids.reshape(-1, k).astype(np.intp), np.arange(batches).repeat(size)
    dispatcher = Dispatcher.of(layer, experts, "nearest", nodes)
    slots = dispatcher.fixed_slots(flat, home_gpus(batches, size, gpus).ravel())
    # Columns for the experts whose tokens are spread, and then for the GPUs.
    counts = grouped_counts(
        np.where(slots == SPREAD, flat, experts + slots // width), batch, experts + gpus
    )
    loads: Floats = loads_from_counts(counts[:, :experts], layer) + counts[:, experts:]
    return loads


def crossings(ids: Ints, layer: Ints, dispatch: str, nodes: int) -> Floats:
    """To how many other GPUs, and other nodes, a token is sent on average."""
    (batches, size, k), (gpus, width) = ids.shape, layer.shape
    homes = home_gpus(batches, size, gpus).ravel()
    targets = np.sort(slots_of_choices(ids, layer, dispatch, nodes).reshape(-1, k) // width, axis=1)

    def others(places: Ints, home: Ints) -> float:
        is_new = np.diff(places, axis=1, prepend=-1) != 0
        return np.count_nonzero(is_new & (places != home[:, None])) / len(places)

    per_node = gpus // nodes
    return np.array([others(targets, homes), others(targets // per_node, homes // per_node)])


def least_peak(counts: Floats, gpus: int, slots: int) -> Floats:
    """[batches]: a peak load that no layout gets below, even one made for that very batch."""
    spare = slots - counts.shape[1]
    ordered = np.sort(counts, axis=1)
    if spare == 0:  # the hottest expert shares its GPU with others, at best the coldest
        peak = ordered[:, -1] + ordered[:, : slots // gpus - 1].sum(1)
    else:  # each spare slot removes the largest of all values of load over copies
        hottest = ordered[:, ::-1]
        parts = [hottest[:, : (spare + 1) // copies] / copies for copies in range(1, spare + 2)]
        peak = -np.partition(-np.concatenate(parts, axis=1), spare, axis=1)[:, spare]
    least: Floats = np.maximum(peak, counts.sum(1) / gpus)
    return least
