"""Published placement methods, written from their descriptions. `load` is [layers, experts]."""

import numpy as np

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.layouts import Floats, Ints, by_gpu, to_physical
from ctx2lora.placement.search.replication import replicate


def contiguous(load: Floats, gpus: int) -> Ints:
    layers, experts = load.shape
    if experts % gpus:
        raise Ctx2LoraError(f"{experts} experts do not divide among {gpus} GPUs")
    return np.tile(np.arange(experts).reshape(gpus, -1), (layers, 1, 1))


def round_robin(load: Floats, gpus: int) -> Ints:
    return contiguous(load, gpus).reshape(len(load), -1, gpus).transpose(0, 2, 1).copy()


def remap(load: Floats, gpus: int) -> Ints:
    """From "Patterns behind Chaos" (arXiv 2510.05497): greedy packing, with no copies."""
    contiguous(load, gpus)  # raises unless the experts divide among the GPUs
    return _packed(load, gpus)


WITHOUT_COPIES = {"contiguous": contiguous, "round-robin": round_robin, "remap": remap}


def duplicate(load: Floats, gpus: int, num_physical: int) -> Ints:
    """From the same paper: the contiguous layout, plus the copies that lower the peak most."""
    start = contiguous(load, gpus)
    (layers, experts), layer = load.shape, np.arange(len(load))
    layout = np.pad(start, ((0, 0), (0, 0), (0, (num_physical - experts) // gpus)))
    filled = np.full((layers, gpus), experts // gpus)
    holds = by_gpu(start, experts).transpose(0, 2, 1) > 0
    for _ in range(num_physical - experts):
        copies = holds.sum(2)
        now, after = load / copies, load / (copies + 1)
        # [layers, the expert that gets a copy, GPUs]
        totals = np.einsum("le,leg->lg", now, holds)[:, None] - holds * (now - after)[:, :, None]
        is_open = ~holds & (filled < layout.shape[2])[:, None]
        target = np.where(is_open, totals, np.inf).argmin(2)
        totals[layer[:, None], np.arange(experts), target] += after
        peak = np.where(is_open.any(2), totals.max(2), np.inf)
        expert = np.lexsort((np.square(totals).sum(2), peak))[:, 0]
        gpu = target[layer, expert]
        layout[layer, gpu, filled[layer, gpu]] = expert
        holds[layer, expert, gpu] = True
        filled[layer, gpu] += 1
    return layout


def eplb(load: Floats, gpus: int, num_physical: int) -> Ints:
    """DeepSeek's global mode. It can put two copies of an expert on one GPU."""
    layers, experts = load.shape
    load = load.astype(np.float32)
    copies = replicate(lambda copies: load / copies, load.shape, num_physical)
    owners = np.repeat(np.tile(np.arange(experts), layers), copies.ravel()).reshape(layers, -1)
    return to_physical(owners, _packed(to_physical(load / copies, owners), gpus))


def eplb_hierarchical(load: Floats, gpus: int, num_physical: int, nodes: int, groups: int) -> Ints:
    layers, size = len(load), load.shape[1] // groups
    packed = _packed(load.reshape(layers, groups, size).sum(2), nodes)
    members = (packed[..., None] * size + np.arange(size)).reshape(layers, nodes, -1)
    by_node = to_physical(load, members).reshape(layers * nodes, -1)
    inner = eplb(by_node, gpus // nodes, num_physical // nodes)
    return to_physical(members.reshape(layers * nodes, -1), inner).reshape(layers, gpus, -1)


def _packed(weights: Floats, bins: int) -> Ints:
    """Puts the items, heaviest first, each into the lightest bin that has room.

    Returns [layers, bins, items of a bin].
    """
    layers, items = weights.shape
    layer = np.arange(layers)
    packed = np.zeros((layers, bins, items // bins), np.int64)
    totals, filled = np.zeros((layers, bins)), np.zeros((layers, bins), np.int64)
    for item in np.argsort(-weights, axis=1, kind="stable").T:
        lightest = np.where(filled < items // bins, totals, np.inf).argmin(1)
        packed[layer, lightest, filled[layer, lightest]] = item
        totals[layer, lightest] += weights[layer, item]
        filled[layer, lightest] += 1
    return packed
