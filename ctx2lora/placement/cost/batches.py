"""Makes batches of tokens from a trace, which holds whole requests."""

from collections.abc import Sequence

import numpy as np

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.layouts import Ints
from ctx2lora.placement.traces.tally import Piece
from ctx2lora.placement.traces.trace import Trace

MAX_DRAWN_SIZE = 1 << 20
LARGEST_TIMED_SIZE = 1 << 17  # a larger batch only takes longer in proportion
ASSUMED_TOP_K = 8
# These are enough to estimate a mean time to within half a percent.
TIMED_TOKENS, LEAST_TIMED_BATCHES = 4096, 4
EVEN_SIZE = 8192  # larger batches differ so little that fewer will do


class TooFewTokens(Ctx2LoraError):
    pass


def cut_batches(trace: Trace, phase: str, size: int, by_label: bool) -> Ints:
    """Cuts the sampled tokens into batches of expert ids, [batches, size, layers, k].

    With `by_label`, each batch holds requests of one label.
    """
    streams: dict[str, list[Piece]] = {}
    for piece in trace.sample[phase]:
        streams.setdefault(piece.label if by_label else "", []).append(piece)
    batches = np.concatenate([_cut(pieces, phase, size) for _, pieces in sorted(streams.items())])
    if not len(batches):
        most = max(sum(len(piece.values) for piece in pieces) for pieces in streams.values())
        raise TooFewTokens(f"{most} {phase} tokens are too few to score batches of {size}")
    return batches


def cut_or_draw_batches(
    trace: Trace, phase: str, size: int, by_label: bool, tokens: int = TIMED_TOKENS
) -> tuple[Ints, bool]:
    """Returns batches, and whether they had to be drawn.

    Drawn batches mix the labels, so with `by_label` a trace that cannot be cut is refused.
    """
    if trace.top_k is None and by_label:
        raise TooFewTokens("a trace of counts has no requests, so it cannot be scored by label")
    if trace.top_k is not None:
        try:
            return cut_batches(trace, phase, size, by_label), False
        except TooFewTokens:
            if by_label:
                raise
    return drawn_batches(trace, phase, size, tokens), True


def timed_batches(trace: Trace, phase: str, size: int, tokens: int = TIMED_TOKENS) -> Ints:
    """Mixed batches with about so many tokens in all."""
    return thinned(cut_or_draw_batches(trace, phase, size, False, tokens)[0], tokens)


def drawn_batches(trace: Trace, phase: str, size: int, tokens: int = TIMED_TOKENS) -> Ints:
    """Draws batches like those of `cut_batches`, for a trace of counts or one that is too short.

    Whole tokens are drawn if the trace has them. Otherwise each choice is drawn independently, in
    proportion to the counts of a step.
    """
    random, count = np.random.default_rng(0), _batches_in(tokens, size)
    if size > MAX_DRAWN_SIZE:
        raise Ctx2LoraError(f"batches of {size:,} tokens; the limit is {MAX_DRAWN_SIZE:,}")
    steps = [piece.values for piece in trace.sample[phase]]
    if trace.top_k is not None:
        sample: Ints = np.concatenate(steps)
        return sample[random.integers(len(sample), size=(count, size))]
    k, total = trace.top_k_of_counts or min(ASSUMED_TOP_K, trace.experts), trace.counts(phase)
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
    """Keeps evenly spaced batches that have about so many tokens in all."""
    return batches[:: -(-len(batches) // _batches_in(tokens, batches.shape[1]))]


def _batches_in(tokens: int, size: int) -> int:
    """A batch of under 32 tokens counts as 32, since it takes as long to evaluate."""
    least = min(LEAST_TIMED_BATCHES, LEAST_TIMED_BATCHES * EVEN_SIZE // size)
    return max(tokens // max(size, 32), least, 1)


def _cut(pieces: Sequence[Piece], phase: str, size: int) -> Ints:
    ids = np.concatenate([piece.values for piece in pieces])
    count = len(ids) // size
    ids = ids[: count * size]
    if phase == "prefill":  # chunks of one prompt after the other
        return ids.reshape(count, size, *ids.shape[1:])
    # As in continuous batching: each row of the batch decodes one request after the other.
    return ids.reshape(size, count, *ids.shape[1:]).swapaxes(0, 1)


def home_gpus(batches: int, size: int, gpus: int) -> Ints:
    """The GPU where each token starts, [batches, size]. It rotates, so that no GPU is favoured."""
    homes: Ints = (np.arange(batches)[:, None] + np.arange(size)) % gpus
    return homes
