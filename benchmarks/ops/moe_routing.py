"""Batches of expert choices: from a user's trace, recorded from Granite, or uniform."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ctx2lora.bench import DATA
from ctx2lora.bench.harness.shapes import MoeShape
from ctx2lora.placement.cost.batches import TooFewTokens, cut_batches
from ctx2lora.placement.traces.reading import Reading
from ctx2lora.placement.traces.records import RequestRouting
from ctx2lora.placement.traces.sources import entries
from ctx2lora.placement.traces.trace import Trace

RECORDED_EXPERTS, RECORDED_K = 32, 8
BATCHES = 24  # different routings, which the timed calls rotate through

Batches = Sequence[Tensor]  # each [tokens, k]


def routings(shape: MoeShape, tokens: int, trace: Trace | None, phase: str) -> dict[str, Batches]:
    """The routings to time, by name.

    For a trace of counts, or one that is too short, tokens are drawn in proportion to the counts.
    """

    def each(draw: Callable[[int], Tensor]) -> Batches:
        return list(map(draw, range(BATCHES)))

    if trace is None:
        blocks, rest = divmod(shape.experts, RECORDED_EXPERTS)
        fits = shape.top_k == RECORDED_K and not rest and not RECORDED_K % blocks
        real = {"real": each(partial(_real, tokens, shape.experts))} if fits else {}
        return real | {"uniform": each(partial(_drawn, np.ones((1, shape.experts)), tokens, shape))}
    if trace.top_k:
        with suppress(TooFewTokens):
            return {"trace": each(partial(_traced, cut_batches(trace, phase, tokens, False)))}
    return {"counts": each(partial(_drawn, trace.counts(phase), tokens, shape))}


def _spread_index(batch: int, count: int) -> int:
    """Picks one of `count` items for this batch, so that the batches cover them evenly."""
    return batch * count // BATCHES if count > BATCHES else batch % count


def _traced(batches: np.ndarray, batch: int) -> Tensor:
    ids = batches[_spread_index(batch, len(batches)), :, _spread_index(batch, batches.shape[2])]
    return torch.from_numpy(ids.astype(np.int64))


def _drawn(counts: np.ndarray, tokens: int, shape: MoeShape, batch: int) -> Tensor:
    weights = torch.from_numpy(counts[_spread_index(batch, len(counts))] + 1e-9).expand(tokens, -1)
    return weights.multinomial(shape.top_k, generator=torch.Generator().manual_seed(batch))


@cache
def _recorded() -> Tensor:
    """Granite's recorded choices, as [requests, decode steps, layers, k]."""
    records = (entry.record for entry in entries([DATA / "granite-test.tar.gz"], Reading()))
    ids = np.stack([r.phases["decode"] for r in records if isinstance(r, RequestRouting)])
    return torch.tensor(ids).long()


def _real(tokens: int, experts: int, batch: int) -> Tensor:
    """One layer's choices for a token of each request, and then for their next tokens.

    More experts than were recorded are several layers side by side, each with its share of the k.
    """
    recorded = _recorded()
    requests, steps, layers, _ = recorded.shape
    token = torch.arange(tokens)
    request, step = (7 * token + batch) % requests, (token // requests + 5 * batch) % steps
    blocks = experts // RECORDED_EXPERTS
    parts = (
        recorded[request, step, (batch + block) % layers, : RECORDED_K // blocks]
        + block * RECORDED_EXPERTS
        for block in range(blocks)
    )
    return torch.cat(list(parts), dim=1)
