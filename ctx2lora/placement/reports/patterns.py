"""Regularities in a trace, each beside what chance would give. Arrays run over the MoE layers."""

from typing import Any

import numpy as np

from ctx2lora.placement.cost.demand import pair_counts
from ctx2lora.placement.layouts import Floats, Ints
from ctx2lora.placement.traces.tally import count_choices
from ctx2lora.placement.traces.trace import Trace

LISTED_PAIRS, LISTED_LABELS = 10, 12


def skew(counts: Floats) -> dict[str, Any]:
    ordered = np.sort(counts, axis=1)[:, ::-1]
    tenth = max(1, round(counts.shape[1] / 10))
    return {
        "hottest_over_mean": ordered[:, 0] / ordered.mean(1),
        "hottest_tenth_share": ordered[:, :tenth].sum(1) / ordered.sum(1),
        "unused_experts": int((counts == 0).sum()),
    }


def coactivation(trace: Trace, phase: str) -> dict[str, Any] | None:
    """`excess` is the share of a token's pairs that chance does not account for."""
    if trace.top_k is None or trace.top_k < 2:
        return None
    ids = np.concatenate([piece.values for piece in trace.sample[phase]])
    random = np.random.default_rng(0)
    excess, noise, pairs, strongest = [], [], [], {}
    for row, layer in enumerate(trace.layers):
        together = pair_counts(ids[:, row], ids[:, row], trace.experts)
        np.fill_diagonal(together, 0)
        chance = _pairs_by_chance(together)
        excess.append(np.maximum(together - chance, 0).sum() / together.sum())
        noise.append(np.maximum(random.poisson(chance) - chance, 0).sum() / together.sum())
        if excess[-1] >= max(excess):
            strongest = {"layer": layer, "lift": (together + 1) / (chance + 1)}
        surprise = np.triu((together - chance) / np.sqrt(chance + 1), 1).ravel()
        for index in np.argsort(-surprise, kind="stable")[:LISTED_PAIRS]:
            pair = divmod(int(index), trace.experts)
            if surprise[index] > 0:
                found = {"layer": layer, "experts": pair, "tokens": int(together[pair])}
                pairs.append((surprise[index], found | {"lift": together[pair] / chance[pair]}))
    pairs.sort(key=lambda each: -each[0])
    return {
        "excess": np.array(excess),
        "chance": np.array(noise),
        "pairs": [found for _, found in pairs[:LISTED_PAIRS]],
        "strongest": strongest,
    }


def _pairs_by_chance(together: Ints) -> Floats:
    """The pair counts of independent choices with the same totals. No expert pairs with itself."""
    totals = together.sum(1).astype(np.float64)
    weights = totals / np.sqrt(totals.sum())
    for _ in range(30):
        weights = np.sqrt(weights * totals / np.maximum(weights.sum() - weights, 1e-12))
    chance: Floats = np.outer(weights, weights)
    np.fill_diagonal(chance, 0)
    return chance


def layer_to_layer(trace: Trace, phase: str) -> dict[str, Any] | None:
    """The share of a layer's choices guessed from the layer before, or from its hottest experts.

    The guess is learnt on half of the sample, and tried on the other half.
    """
    pieces, k = trace.sample[phase], trace.top_k
    if k is None or len(trace.layers) < 2 or sum(len(p.values) for p in pieces) < 2:
        return None
    ids = np.concatenate([piece.values for piece in pieces])
    learnt, tried = ids[: len(ids) // 2], ids[len(ids) // 2 :][:2048]
    guessed, chance = [], []
    for row in range(1, len(trace.layers)):
        follows = pair_counts(learnt[:, row - 1], learnt[:, row], trace.experts)
        likelihood = (follows / np.maximum(follows.sum(1, keepdims=True), 1)).astype(np.float32)
        votes = sum(likelihood[column] for column in tried[:, row - 1].T)
        guessed.append(_overlap(np.argpartition(-votes, k - 1, axis=1)[:, :k], tried[:, row]))
        chance.append(_overlap(np.argsort(-follows.sum(0))[None, :k], tried[:, row]))
    return {"guessed": np.array(guessed), "chance": np.array(chance)}


def token_to_token(trace: Trace, phase: str) -> dict[str, Any] | None:
    """The share of a token's experts that the next token, or any other, uses too."""
    runs = [piece.values for piece in trace.sample[phase] if len(piece.values) > 1]
    if trace.top_k is None or not runs:
        return None
    ids = np.concatenate(runs)
    has_next = np.ones(len(ids) - 1, bool)
    has_next[np.cumsum([len(run) for run in runs[:-1]], dtype=int) - 1] = False
    layers = ids.swapaxes(0, 1)
    reused = [_overlap(layer[:-1][has_next], layer[1:][has_next]) for layer in layers]
    rates = count_choices(ids[:: 1 + len(ids) // 4096], trace.experts)
    rates = rates / rates.sum(1, keepdims=True)
    return {"reused": np.array(reused), "chance": trace.top_k * np.square(rates).sum(1)}


def prefill_to_decode(trace: Trace) -> dict[str, Any] | None:
    """Correlation of loads: over the trace, and of a request with its own or another prompt."""
    if len(trace.phases) < 2:
        return None
    found = {"overall": _correlation(trace.counts("prefill"), trace.counts("decode"))}
    prompts, answers = (
        {piece.request: piece.values for piece in reversed(trace.sample[phase])}
        for phase in ("prefill", "decode")
    )
    keys = sorted(prompts.keys() & answers.keys())[:128]
    if len(keys) > 1:
        before, after = (
            [count_choices(part[key], trace.experts) for key in keys] for part in (prompts, answers)
        )
        for name, paired in (("own", before), ("other", before[1:] + before[:1])):
            found[name] = np.mean(list(map(_correlation, paired, after)), axis=0)
    return found


def labels(trace: Trace, phase: str) -> list[dict[str, Any]]:
    """The largest labels. A distance is the share of the load that falls on other experts."""
    present = [label for label, its_phase in trace.label_counts if its_phase == phase]
    if len(present) < 2:
        return []
    by_size = sorted(present, key=lambda label: (-trace.label_requests[label], label))
    counts = {label: trace.counts(phase, label) for label in by_size[:LISTED_LABELS]}
    return [
        {
            "label": label,
            "requests": trace.label_requests[label],
            "hottest_over_mean": skew(label_counts)["hottest_over_mean"].mean(),
            "distance_to_all": _distance(label_counts, trace.counts(phase)),
            "distances": [_distance(label_counts, other) for other in counts.values()],
        }
        for label, label_counts in counts.items()
    ]


def _overlap(first: Ints, second: Ints) -> float:
    matches = sum(np.count_nonzero(column[:, None] == second) for column in first.T)
    return float(matches / second.size)


def _correlation(first: Floats, second: Floats) -> Floats:
    first, second = (each - each.mean(1, keepdims=True) for each in (first, second))
    norms = np.sqrt(np.square(first).sum(1) * np.square(second).sum(1))
    correlation: Floats = (first * second).sum(1) / np.where(norms > 0, norms, 1)
    return correlation


def _distance(first: Floats, second: Floats) -> float:
    first, second = (each / each.sum(1, keepdims=True) for each in (first, second))
    return float(np.abs(first - second).sum(1).mean() / 2)
