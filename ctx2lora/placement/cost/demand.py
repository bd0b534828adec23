"""The load that a batch puts on each expert, as a mean and a covariance."""

from typing import NamedTuple

import numpy as np

from ctx2lora.placement.layouts import Floats, Ints, count_in_rows
from ctx2lora.placement.traces.trace import Trace

# How many more of a batch's tokens share a label than chance would have it. In cross-validation
# on recorded traces, this much helps batches of one label, and costs mixed ones little.
LABEL_CLUSTERING = 0.5


class Demand(NamedTuple):
    mean: Floats  # [layers, experts]
    covariance: Floats | None  # [layers, experts, experts]

    def normalised(self, gpus: int) -> "Demand":
        """Rescales the loads so that a GPU's mean load is 1."""
        total = self.mean.sum(1, keepdims=True)
        scale = gpus / np.where(total > 0, total, 1)
        if self.covariance is None:
            return Demand(self.mean * scale, None)
        squared = np.square(scale[:, :, None]).astype(np.float32)
        return Demand(self.mean * scale, self.covariance * squared)

    def select_layers(self, layers: Ints) -> "Demand":
        return Demand(
            self.mean[layers], None if self.covariance is None else self.covariance[layers]
        )

    def sum_groups(self, groups: int) -> "Demand":
        """Treats each group of consecutive experts as one expert."""
        layers, experts = self.mean.shape
        mean = self.mean.reshape(layers, groups, -1).sum(2)
        if self.covariance is None:
            return Demand(mean, None)
        size = experts // groups
        return Demand(mean, self.covariance.reshape(layers, groups, size, groups, size).sum((2, 4)))

    def split_experts(self, members: Ints) -> "Demand":
        """Treats each set in `members`, [layers, sets, experts of a set], as a separate layer."""
        layer, size = np.arange(len(members))[:, None, None], members.shape[2]
        mean = self.mean[layer, members].reshape(-1, size)
        if self.covariance is None:
            return Demand(mean, None)
        blocks = self.covariance[layer[..., None], members[..., None], members[:, :, None]]
        return Demand(mean, blocks.reshape(-1, size, size))


def estimate_demand(trace: Trace, phase: str, batch_size: int) -> Demand:
    counts = trace.counts(phase)
    pieces = trace.sample[phase]
    if trace.top_k is None:
        return demand_from_steps(np.stack([piece.values for piece in pieces]), counts)
    tokens = counts[0].sum() / trace.top_k
    lengths = np.array([len(piece.values) for piece in pieces])
    ids = np.concatenate([piece.values for piece in pieces])
    piece_of_token = np.repeat(np.arange(len(pieces)), lengths)
    _, label_of_piece = np.unique([piece.label for piece in pieces], return_inverse=True)

    # The mean is itself uncertain, by the spread between requests over their number. And a
    # prefill batch holds runs of tokens from one request.
    run = min(batch_size, lengths.mean()) if phase == "prefill" else 1
    request_weight = lengths.mean() / tokens + (run - 1) / batch_size
    experts = trace.experts
    covariance = np.empty((len(counts), experts, experts), np.float32)
    for layer in range(len(counts)):
        chosen = ids[:, layer].astype(np.intp)
        mean = count_in_rows(chosen[None], experts)[0] / len(ids)
        between_tokens = pair_counts(chosen, chosen, experts) / len(ids) - np.outer(mean, mean)
        between_requests = _spread(chosen, piece_of_token, mean)
        between_labels = _spread(chosen, label_of_piece[piece_of_token], mean)
        covariance[layer] = (between_tokens + LABEL_CLUSTERING * between_labels) / batch_size
        covariance[layer] += request_weight * between_requests
    return Demand(counts / tokens, covariance)


def demand_from_steps(steps: Floats, totals: Floats | None = None) -> Demand:
    """`steps` is counts of [steps, layers, experts], and may be a sample of those in `totals`.

    A step weighs as much as it has tokens.
    """
    count, layers, experts = steps.shape
    sums = steps.sum(0, dtype=np.float64)
    totals = sums if totals is None else totals
    if count == 1:
        return Demand(totals, None)
    covariance = np.empty((layers, experts, experts), np.float32)
    for layer, total in enumerate(sums):
        sizes, tokens = steps[:, layer].sum(1, np.float64, keepdims=True), total.sum() or 1
        deviations = (steps[:, layer] - sizes * total / tokens) / np.sqrt(np.maximum(sizes, 1))
        products = deviations.T @ deviations
        # With few steps, much of the covariance of two experts is sampling noise, so it is shrunk.
        # That noise adds about 1 a step to the matrix's trace. Fractional counts have none.
        chance = (count - 1) * (steps[:, layer] % 1 == 0).all() / (np.trace(products) or 1)
        trust = np.where(np.eye(experts), 1, max(count / (count + experts), 1 - chance))
        covariance[layer] = trust * products * totals[layer].sum() ** 2 / tokens
    return Demand(totals, covariance)


def pair_counts(first: Ints, second: Ints, experts: int) -> Ints:
    """Counts how often expert i is in a row of `first` while expert j is in that of `second`."""
    bins = first.astype(np.intp)[:, :, None] * experts + second[:, None, :]
    return np.bincount(bins.ravel(), minlength=experts**2).reshape(experts, experts)


def _spread(chosen: Ints, group: Ints, mean: Floats) -> Floats:
    """The covariance of the groups' means, each weighted by its tokens."""
    sizes, experts = np.bincount(group)[:, None], len(mean)
    counts = np.bincount((group[:, None] * experts + chosen).ravel(), None, len(sizes) * experts)
    deviations = (counts.reshape(-1, experts) - sizes * mean) / np.sqrt(sizes)
    spread: Floats = deviations.T @ deviations / len(group)
    return spread
