"""From requests to the sampling op's arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctx2lora.engine.request import Request
from ctx2lora_kernels.backends import choose_backend
from ctx2lora_kernels.sampling import Sampling, sample_op

Chosen = list[tuple[Request, int]]  # a token of -1 stands for logits that are not finite


def settings_of(requests: Sequence[Request]) -> Tensor:
    """[fields of Sampling, requests], on the CPU. Each request that samples makes one draw."""

    def draw(request: Request) -> float:
        if not request.params.temperature:
            return 0.0
        return float(torch.rand((), dtype=torch.float64, generator=request.generator, device="cpu"))

    columns = zip(*((r.params.temperature, r.params.top_p, draw(r)) for r in requests), strict=True)
    return torch.tensor(list(columns), dtype=torch.float64, device="cpu")


def sample(logits: Tensor, requests: Sequence[Request]) -> Chosen:
    if not requests:
        return []
    tokens = sample_op(choose_backend(logits), logits, Sampling(*settings_of(requests)))
    return list(zip(requests, tokens.tolist(), strict=True))
