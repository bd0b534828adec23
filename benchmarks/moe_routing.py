"""Batches of expert choices: recorded from a real model, or uniform."""

from functools import cache
from importlib.resources import as_file, files

import numpy as np
import torch
from torch import Tensor

from ctx2lora.placement.traces.reading import Reading
from ctx2lora.placement.traces.records import Request
from ctx2lora.placement.traces.sources import entries

RECORDED_EXPERTS, RECORDED_K = 32, 8


@cache
def _recorded() -> Tensor:
    """[requests, decode steps, layers, k]"""
    with as_file(files("ctx2lora.bench") / "data" / "granite-test.tar.gz") as path:
        requests = [entry.record for entry in entries([path], Reading())]
    return torch.tensor(
        np.stack([r.phases["decode"] for r in requests if isinstance(r, Request)])
    ).long()


def real_routing(tokens: int, experts: int, batch: int) -> Tensor:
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


def uniform_routing(tokens: int, experts: int, batch: int) -> Tensor:
    generator = torch.Generator().manual_seed(batch)
    return torch.rand(tokens, experts, generator=generator).topk(RECORDED_K).indices
