"""Traces hold requests. This makes batches of them, and sends their tokens to slots."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.cost.lp_dispatch import COARSE, best_weights
from ctx2lora.placement.layouts import Ints, by_gpu, count_in_rows, slots_of_experts
from ctx2lora.placement.traces.tally import Piece
from ctx2lora.placement.traces.trace import Trace

SPREAD = -1
MAX_DRAWN_SIZE = 1 << 20
ASSUMED_TOP_K = 8
# Enough for a mean time to within half a percent.
TIMED_TOKENS, LEAST_TIMED_BATCHES = 4096, 4


class TooFewTokens(Ctx2LoraError):
    pass


def batches_of(trace: Trace, phase: str, size: int, by_label: bool) -> Ints:
    """[batches, size, layers, k]. With `by_label`, a batch holds requests of one label."""
    streams: dict[str, list[Piece]] = {}
    for piece in trace._sample[phase]:
        streams.setdefault(piece.label if by_label else "", []).append(piece)
    batches = np.concatenate([_cut(pieces, phase, size) for _, pieces in sorted(streams.items())])
    if not len(batches):
        most = max(sum(len(piece.values) for piece in pieces) for pieces in streams.values())
        raise TooFewTokens(f"{most} {phase} tokens are too few to score batches of {size}")
    return batches


def drawn_batches(trace: Trace, phase: str, size: int, tokens: int = TIMED_TOKENS) -> Ints:
    """The same, with each choice drawn on its own, by the counts of a step or of the trace."""
    random, count = np.random.default_rng(0), _batches_in(tokens, size)
    if size > MAX_DRAWN_SIZE:
        raise Ctx2LoraError(f"batches of {size:,} tokens; the limit is {MAX_DRAWN_SIZE:,}")
    k = trace.top_k or trace._top_k_of_counts or min(ASSUMED_TOP_K, trace.experts)
    total = trace.counts(phase)
    steps = [total] if trace.top_k else [piece.values for piece in trace._sample[phase]]
    batches = np.empty((len(total), count, size * k), np.uint16)
    for layer, drawn in enumerate(batches):
        loads = np.stack([steps[batch % len(steps)][layer] for batch in range(count)], dtype=float)
        loads = np.where(
            loads.any(1, keepdims=True), loads, total[layer] + (not total[layer].any())
        )
        counts = random.multinomial(size * k, loads / loads.sum(1, keepdims=True))
        ids = np.tile(np.arange(trace.experts), count).repeat(counts.ravel())
        drawn[:] = random.permuted(ids.reshape(count, -1), axis=1)
    return batches.reshape(-1, count, size, k).transpose(1, 2, 0, 3)


def thinned(batches: Ints, tokens: int = TIMED_TOKENS) -> Ints:
    """Some of them, from the first to the last."""
    return batches[:: -(-len(batches) // _batches_in(tokens, batches.shape[1]))]


def _batches_in(tokens: int, size: int) -> int:
    """A small batch costs as much work as one of 32."""
    return max(tokens // max(size, 32), LEAST_TIMED_BATCHES)


def _cut(pieces: Sequence[Piece], phase: str, size: int) -> Ints:
    ids = np.concatenate([piece.values for piece in pieces])
    count = len(ids) // size
    ids = ids[: count * size]
    if phase == "prefill":  # chunks of one prompt after the other
        return ids.reshape(count, size, *ids.shape[1:])
    # As in continuous batching: each place of the batch decodes one request after the other.
    return ids.reshape(size, count, *ids.shape[1:]).swapaxes(0, 1)


def home_gpus(batches: int, size: int, gpus: int) -> Ints:
    """[batches, size]: where each token starts. It rotates, so that no GPU is favoured."""
    homes: Ints = (np.arange(batches)[:, None] + np.arange(size)) % gpus
    return homes


class Dispatcher(NamedTuple):
    """Finds the slot for each choice of a token, in one layer."""

    nearest: Ints  # [home GPU, expert]: a slot, or SPREAD
    slots: Ints  # [expert, copy]
    copies: Ints  # [expert]

    @classmethod
    def of(cls, layer: Ints, experts: int, dispatch: str, nodes: int) -> "Dispatcher":
        """`layer` is [GPUs, slots of a GPU]."""
        gpus, width = layer.shape
        slots = slots_of_experts(layer[None], experts)[0]
        nearest = np.full((gpus, experts), SPREAD)
        if dispatch == "nearest":
            for span in (gpus // nodes, 1):  # the node, and then the GPU itself
                places = layer.reshape(gpus // span, -1)
                first = slots_of_experts(places, experts)[:, :, 0]
                first += np.arange(len(places))[:, None] * span * width
                is_held = by_gpu(places[None], experts)[0] > 0
                if span > 1:  # where one node has all the copies, none is nearer than another
                    is_held &= is_held.sum(0) > 1
                nearest = np.where(is_held.repeat(span, 0), first.repeat(span, 0), nearest)
        return cls(nearest, slots, count_in_rows(layer[None], experts)[0])

    def fixed_slots(self, ids: Ints, homes: Ints) -> Ints:
        """For ids of [tokens, k]: the slot, or SPREAD where any copy will do."""
        slots: Ints = self.nearest.take(homes[:, None] * self.nearest.shape[1] + ids)
        return slots


def slots_of_choices(ids: Ints, layer: Ints, dispatch: str, nodes: int) -> Ints:
    """From one layer's [batches, size, k]. Where any copy will do, each token draws one."""
    (batches, size, k), (gpus, width), experts = ids.shape, layer.shape, int(layer.max()) + 1
    ids = ids.astype(np.intp)
    dispatcher = Dispatcher.of(layer, experts, dispatch, nodes)
    draws = np.random.default_rng(0).integers(1 << 30, size=(batches, size, 1))
    copy = draws % dispatcher.copies[ids]
    if dispatch == "lp":
        weights = best_weights(count_in_rows(ids, experts), layer, COARSE)
        batch, place, _ = shared = np.nonzero(dispatcher.copies[ids] > 1)
        options = dispatcher.slots[ids[shared]]
        shares = np.where(options < 0, 0, weights[batch[:, None], options // width]).cumsum(1)
        copy[shared] = (shares <= shares[:, -1:] * draws[batch, place] / (1 << 30)).sum(1)
    fixed = dispatcher.fixed_slots(ids.reshape(-1, k), home_gpus(batches, size, gpus).ravel())
    fixed = fixed.reshape(ids.shape)
    return np.where(fixed == SPREAD, dispatcher.slots[ids, copy], fixed)
