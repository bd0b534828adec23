"""Random adapters, and the ways in which a checked batch uses them."""

from collections.abc import Collection, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels import LoraPool, LoraWeights
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.lora.row_table import LoraArgs

RANK = 16  # of the adapters that are timed
HIGH_RANK, LOW_RANK = 40, 3  # neither fills a block, and one is above the kernels' hint
MAX_USUAL, MAX_BYTES = 32, 1 << 29  # further slots hold the same adapters again


def input_names(is_adapted: bool, is_timed: bool) -> list[str]:
    """A case that is not timed is there for its size, and gets only the hardest input."""
    adapted = ["usual adapters", "unusual adapters", "one adapter", "no adapter"]
    names = adapted if is_adapted else ["usual tokens", "other tokens", "yet other tokens"]
    return names if is_timed else names[1:2]


class Mix(NamedTuple):
    """Which adapter of the pool each slot holds, and which slot each row uses, or -1."""

    adapters: list[int]
    slots: list[int]


class RandomAdapters:
    """Each delta is about as large as its base product, so that neither hides the other."""

    def __init__(
        self, weights: Sequence[Tensor | None], like: Tensor, rare_sites: Collection[int] = ()
    ) -> None:
        """`weights` is by site. Only the unusual adapters change the `rare_sites`."""
        usual = [None if site in rare_sites else each for site, each in enumerate(weights)]
        shapes = [each.shape for each in usual if each is not None]
        size = sum(shape[:-2].numel() * RANK * sum(shape[-2:]) for shape in shapes) * like.itemsize
        count = max(min(MAX_BYTES // size, MAX_USUAL), 1)
        sparse = [None if site % 2 else each for site, each in enumerate(weights)]
        adapters = [
            [_factors(each, HIGH_RANK, like, has_gain=True, has_bias=True) for each in weights],
            [_factors(each, LOW_RANK, like, has_bias=True) for each in sparse],
            [_factors(each, RANK, like, has_gain=True) for each in weights],
        ]
        self._usual = range(len(adapters), len(adapters) + count)
        adapters += [[_factors(each, RANK, like) for each in usual] for _ in self._usual]
        self.pool = LoraPool.pack(adapters)
        self._table = self.pool.table.cpu()

    def mix(self, name: str, rows: int, slots: int) -> Mix:
        """It uses at most so many slots."""
        everyone, slots = range(self.pool.num_slots), min(rows, slots)
        in_turn = list(islice(cycle(range(slots)), rows))
        if name == "usual adapters":
            return Mix(list(islice(cycle(self._usual), slots)), in_turn)
        if name == "unusual adapters":
            # Slots are used unevenly and out of order, and some rows have none.
            drawn = torch.randint(-1, slots, (rows - 1,), device="cpu").tolist()
            return Mix(list(islice(cycle(everyone), slots)), [0, *drawn])
        return Mix([0], [0 if name == "one adapter" else -1] * rows)

    def table(self, mix: Mix) -> Tensor:
        """[slots, sites, fields], on the CPU."""
        return self._table[mix.adapters]

    def for_reference(self, mix: Mix) -> LoraArgs:
        """The reference takes a pass for each slot, so here no adapter has two."""
        used = sorted(set(mix.adapters))
        slots = [used.index(mix.adapters[slot]) if slot >= 0 else -1 for slot in mix.slots]
        ids = torch.tensor(slots, dtype=torch.int32, device=self.pool.table.device)
        return LoraArgs(self.pool.factors, self.pool.table[used], 0, Segments(ids), RANK)


def _factors(
    weight: Tensor | None, rank: int, like: Tensor, has_gain: bool = False, has_bias: bool = False
) -> LoraWeights | None:
    if weight is None:
        return None
    *experts, outputs, inputs = weight.shape
    a = like.new_empty(*experts, rank, inputs).normal_(std=inputs**-0.5)
    b = like.new_empty(*experts, outputs, rank).normal_(std=rank**-0.5)
    gain = like.new_empty(outputs).normal_(1, 0.2) if has_gain and not experts else None
    bias = like.new_empty(outputs).normal_(std=0.5) if has_bias and not experts else None
    return LoraWeights(a, b, 0.7, gain, bias)
