"""Random adapters for checking and timing kernels, and the ways in which a batch may use them."""

import random
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels import LoraPool, LoraWeights
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.quant.weight import to_floats
from ctx2lora_kernels.step.program import Linear

RANK = 16  # of the usual adapters, which are timed
HIGH_RANK, LOW_RANK = 40, 3  # neither fills a block, and one is above the kernels' hint
# A timing needs each usual adapter in memory of its own, but the reference takes a pass for each
# that has other values. So there are many copies of a few.
DISTINCT_USUAL, MAX_USUAL, MAX_USUAL_BYTES = 3, 32, 1 << 29


def random_factors(
    shape: Sequence[int],
    rank: int,
    normal: Callable[..., Tensor],
    size: float | Tensor = 1.0,
    has_gain: bool = False,
    has_bias: bool = False,
) -> LoraWeights:
    """For a weight whose rows have the norm `size`, the delta is half as large as the base product.

    So neither hides the other. `normal` draws a tensor of the given sizes.
    """
    *stack, outputs, inputs = shape
    a = normal(*stack, rank, inputs).mul_(inputs**-0.5)
    b = normal(*stack, outputs, rank).mul_(size * rank**-0.5)
    gain = 1 + 0.1 * normal(outputs) if has_gain and not stack else None
    bias = 0.1 * size * normal(outputs) if has_bias and not stack else None
    return LoraWeights(a, b, 0.5, gain, bias)


class Mix(NamedTuple):
    """Which adapter of the pool each slot holds, and which slot each row uses, or -1."""

    adapters: list[int]
    slots: list[int]


class RandomAdapters:
    """The pool begins with three unusual adapters, which have odd ranks, gains or biases.

    Usual ones follow if there are `usual_sites`, and change only those.
    """

    def __init__(
        self,
        linears: Iterable[Linear],
        num_sites: int,
        dtype: torch.dtype,
        usual_sites: Collection[int] = (),
    ) -> None:
        weights = {each.site: each.weight for each in linears}
        sizes = {site: _row_norm(weight) for site, weight in weights.items()}
        device = next(iter(weights.values())).device
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, generator=generator, device=device, dtype=dtype)

        def adapter(rank: int, sites: Iterable[int], **vectors: bool) -> list[LoraWeights | None]:
            made = {
                n: random_factors(weights[n].shape, rank, normal, sizes[n], **vectors)
                for n in sites
            }
            return [made.get(site) for site in range(num_sites)]

        adapters = [
            adapter(HIGH_RANK, weights, has_gain=True, has_bias=True),
            adapter(LOW_RANK, list(weights)[::2], has_bias=True),
            adapter(RANK, weights, has_gain=True),
        ]
        self._originals = list(range(len(adapters)))  # whose values each adapter of the pool has
        self._first_usual = len(adapters)
        if usual_sites:
            adapters += [adapter(RANK, usual_sites) for _ in range(DISTINCT_USUAL)]
            size = sum(each.a.nbytes + each.b.nbytes for each in adapters[-1] if each)
            count = max(min(MAX_USUAL_BYTES // size, MAX_USUAL), 1)
            self._originals += islice(cycle(range(self._first_usual, len(adapters))), count)
        self.pool = LoraPool.pack([adapters[original] for original in self._originals])
        self._table = self.pool.table.cpu()

    def mix(self, name: str, rows: int, slots: int) -> Mix:
        """It uses at most so many slots."""
        everyone, slots = range(self.pool.num_slots), min(rows, slots)
        if name == "usual adapters":
            in_turn = list(islice(cycle(range(slots)), rows))
            return Mix(list(islice(cycle(everyone[self._first_usual :]), slots)), in_turn)
        if name == "unusual adapters":
            # Slots are used unevenly and out of order, and some rows have none.
            drawn = random.Random(rows).choices(range(-1, slots), k=rows - 1)
            return Mix(list(islice(cycle(everyone), slots)), [0, *drawn])
        return Mix([0], [0 if name == "one adapter" else -1] * rows)

    def table(self, mix: Mix) -> Tensor:
        """[slots, sites, fields], on the CPU."""
        return self._table[mix.adapters]

    def compact(self, mix: Mix) -> LoraArgs:
        """Gives the rows the same values through the fewest slots, which suits the reference."""
        by_row = [self._originals[mix.adapters[slot]] if slot >= 0 else -1 for slot in mix.slots]
        used, pool = sorted(set(by_row) - {-1}) or [0], self.pool
        slots = [used.index(adapter) if adapter >= 0 else -1 for adapter in by_row]
        ids = torch.tensor(slots, dtype=torch.int32, device=pool.table.device)
        return LoraArgs(pool.factors, pool.table[used], 0, Segments(ids), pool.max_rank)


def _row_norm(weight: Tensor) -> Tensor:
    matrix = as_weight(weight).expert(0) if weight.dim() == 3 else as_weight(weight)
    some_rows = matrix.take_rows(slice(None, None, max(matrix.shape[0] // 64, 1)))
    norm: Tensor = to_floats(some_rows).float().norm(dim=1).mean()
    return norm
