"""Improving layouts by swapping two copies between GPUs, in all layers at once.

The cost of a layout is the sum over GPUs of the expected squared load: the squared mean plus the
variance. A swap changes two terms of that sum, so swaps between different pairs of GPUs are
independent, and a few array operations try every swap in every pair of every layer.
"""

from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np

from ctx2lora.placement.cost.demand import Demand
from ctx2lora.placement.layouts import Floats, Ints, by_gpu, to_physical, traffic_split

# A GPU's mean load is 1, so this balances two of them to about 1e-5.
LEAST_GAIN = 1e-10


class Swaps:
    """The state of a search. `layout` and `fractions` are [layers, GPUs, width].

    A fraction is a copy's share of its expert's tokens, and it moves with the copy. `nodes` is
    given for dispatch to the nearest copy. There the shares depend on where the copies lie, so only
    swaps that preserve them are allowed. With `reach`, a copy stays within its aligned run of that
    many GPUs.
    """

    def __init__(
        self, demand: Demand, layout: Ints, nodes: int | None = None, reach: int | None = None
    ) -> None:
        experts, gpus = demand.mean.shape[1], layout.shape[1]
        fractions = traffic_split(layout, experts, "nearest" if nodes else "even", nodes or 1)
        self.layout, self.fractions = layout.copy(), fractions.astype(np.float32)
        self._layer = np.arange(len(layout))[:, None]
        self._mean, self._covariance = demand.mean.astype(np.float32), demand.covariance
        self._gpus_per_node, self._reach = gpus // nodes if nodes else None, reach or gpus
        # Under nearest-copy dispatch, the copies of an expert all move in this direction during a
        # round. Otherwise two could pass each other, which would change their shares.
        self._drift = 0
        matrix = by_gpu(layout, experts, fractions).astype(np.float32)
        if self._covariance is not None:
            self._variance = np.einsum("lee->le", self._covariance).copy()
            # The covariance of each GPU's load with each expert's.
            self._coupling = matrix @ self._covariance
        self._holds = matrix > 0
        self._loads = to_physical(self._mean, layout) * self.fractions
        self._surcharges: Floats | None = None

    def hold_copies(self, surcharges: Floats) -> None:
        """Freezes the experts that have several copies.

        Each of the others adds a surcharge, [layers, GPUs, experts], to the cost of its GPU.
        """
        self._surcharges = (surcharges / 2).astype(np.float32)

    def gpu_costs(self) -> Floats:
        costs: Floats = np.square(self._loads.sum(2, dtype=np.float64))
        if self._covariance is not None:
            costs += (np.take_along_axis(self._coupling, self.layout, 2) * self.fractions).sum(2)
        return costs

    def layer_costs(self) -> Floats:
        """Without a covariance the peak load is known, so it counts in place of the mean square."""
        costs = self.gpu_costs()
        by_layer: Floats = costs.max(1) if self._covariance is None else costs.mean(1)
        return by_layer

    def changes(self, left: Ints, right: Ints) -> Floats:
        """Half the change in cost of each swap: [layers, pairs, left index, right index]."""
        layer = self._layer
        left_loads, right_loads = self._loads[layer, left], self._loads[layer, right]
        gained = right_loads[:, :, None, :] - left_loads[:, :, :, None]
        lead = left_loads.sum(2) - right_loads.sum(2)
        change: Floats = gained * (gained + lead[:, :, None, None])
        change += self._leaving(left, right)[:, :, :, None]
        change += self._leaving(right, left)[:, :, None, :]
        if self._covariance is not None:
            experts = self._mean.shape[1]
            rows = (layer[:, :, None] * experts + self.layout[layer, left]) * experts
            between = self._covariance.take(rows[..., None] + self.layout[layer, right][:, :, None])
            between *= 2 * self.fractions[layer, left][:, :, :, None]
            between *= self.fractions[layer, right][:, :, None, :]
            change -= between
        return change

    def _leaving(self, source: Ints, target: Ints) -> Floats:
        """The terms that depend on one of the two copies alone; infinite if it may not move."""
        experts, fractions = self.layout[self._layer, source], self.fractions[self._layer, source]
        _, gpus, num_experts = self._holds.shape
        here = ((self._layer * gpus + source) * num_experts)[:, :, None] + experts
        there = here + ((target - source) * num_experts)[:, :, None]
        barred = (
            self._holds.take(there) | (source // self._reach != target // self._reach)[..., None]
        )
        if self._gpus_per_node is not None:
            barred |= (fractions < 1) & self._changes_fractions(source, target, here)
        terms = np.where(barred, np.float32(np.inf), np.float32(0))
        if self._surcharges is not None:
            added = self._surcharges.take(there) - self._surcharges.take(here)
            terms += np.where(fractions < 1, np.float32(np.inf), added)
        if self._covariance is not None:
            variance = fractions * self._variance[self._layer[:, :, None], experts]
            terms += fractions * (self._coupling.take(there) - self._coupling.take(here) + variance)
        return terms

    def _changes_fractions(self, source: Ints, target: Ints, here: Ints) -> Ints:
        """Whether a copy would leave its node, or pass another copy of its expert."""
        assert self._gpus_per_node is not None
        changes: Ints = (source // self._gpus_per_node != target // self._gpus_per_node)[:, :, None]
        distance, num_experts = (target - source)[:, :, None], self._holds.shape[2]
        changes |= distance * self._drift < 0
        for step in range(1, self._gpus_per_node - 1):
            is_between = step < np.abs(distance)
            passed = here + is_between * np.sign(distance) * step * num_experts
            changes = changes | (is_between & self._holds.take(passed))
        return changes

    def swap(self, layer: Ints, left: Ints, right: Ints, choice: Ints) -> None:
        """`choice` indexes the last two axes of `changes`, flattened."""
        first, second = np.divmod(choice, self.layout.shape[2])
        at_left, at_right = (layer, left, first), (layer, right, second)
        given, taken = self.layout[at_left], self.layout[at_right]
        if self._covariance is not None:
            gained = self.fractions[at_right][:, None] * self._covariance[layer, taken]
            gained -= self.fractions[at_left][:, None] * self._covariance[layer, given]
            self._coupling[layer, left] += gained
            self._coupling[layer, right] -= gained
        self._holds[layer, left, given] = self._holds[layer, right, taken] = False
        self._holds[layer, left, taken] = self._holds[layer, right, given] = True
        self.layout[at_left], self.layout[at_right] = taken, given
        for values in (self.fractions, self._loads):
            values[at_left], values[at_right] = values[at_right], values[at_left]

    def anneal(self, rounds: int, temperature: float, random: np.random.Generator) -> None:
        """Swaps between all pairs of GPUs, round after round.

        At first a swap may raise the cost by about `temperature` times a typical change. At the end
        it must lower the cost.
        """
        layers, gpus, width = self.layout.shape
        if gpus == 1:
            return
        pairings = list(_round_robin_pairs(gpus))
        sample = np.abs(self.changes(*pairings[0])).reshape(layers, -1)
        is_legal = np.isfinite(sample)
        typical = np.where(is_legal, sample, 0).sum(1) / np.maximum(is_legal.sum(1), 1)
        start = (temperature * typical).astype(np.float32)[:, None, None]
        noise = random.gumbel(size=2 * sample.size).astype(np.float32)
        # The last sweeps are cold, so that no swap that helps is left.
        warm_rounds = max(rounds - 3 * len(pairings), rounds // 2) if temperature else 0
        idle = 0
        for iteration, (left, right) in enumerate(islice(cycle(pairings), rounds)):
            self._drift = 1 - 2 * (iteration // len(pairings) % 2)
            change = self.changes(left, right).reshape(layers, -1, width * width)
            if iteration < warm_rounds:
                offset = random.integers(sample.size)
                drawn = noise[offset : offset + sample.size].reshape(change.shape)
                change -= drawn * (start * np.float32(1 - iteration / warm_rounds))
            choice = change.argmin(2)
            best = np.take_along_axis(change, choice[:, :, None], 2)[:, :, 0]
            layer, pair = np.nonzero(best < -LEAST_GAIN)
            self.swap(layer, left[0, pair], right[0, pair], choice[layer, pair])
            idle = 0 if len(layer) or iteration < warm_rounds else idle + 1
            if idle == len(pairings) * (1 if self._gpus_per_node is None else 2):
                break


def _round_robin_pairs(gpus: int) -> Iterator[tuple[Ints, Ints]]:
    """Rounds of disjoint pairs, as two arrays of [1, pairs]. Every pair meets once."""
    circle = gpus - 1 + gpus % 2
    steps = np.arange(1, circle // 2 + 1)
    for pivot in range(circle):
        left, right = (pivot + steps) % circle, (pivot - steps) % circle
        if gpus % 2 == 0:
            left, right = np.append(left, pivot), np.append(right, circle)
        yield left[None], right[None]
