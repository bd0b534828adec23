"""Traces hold requests. This makes batches of them, and sends their tokens to slots."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.layouts import Ints, by_gpu, count_in_rows, slots_of_experts
from ctx2lora.placement.traces.tally import Piece
from ctx2lora.placement.traces.trace import Trace

SPREAD = -1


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

    def chosen_slots(self, ids: Ints, homes: Ints) -> Ints:
        """The same, with a copy drawn for each token that is spread."""
        draws = np.random.default_rng(0).integers(1 << 30, size=(len(ids), 1))
        drawn = self.slots[ids, draws % self.copies[ids]]
        fixed = self.fixed_slots(ids, homes)
        return np.where(fixed == SPREAD, drawn, fixed)
