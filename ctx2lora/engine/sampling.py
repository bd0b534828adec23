"""From logits to tokens and logprobs. The rules apply in vLLM's order."""

import math
from array import array
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ctx2lora.engine.request import Logprobs, Request, SampledToken, Scheduled
from ctx2lora_kernels.core import choose_backend
from ctx2lora_kernels.layers import Sampling, sample_op

_ROWS_AT_ONCE = 16  # so that their softmax stays in the CPU's cache


def sampling_settings(requests: Sequence[Request]) -> Tensor:
    """The sampling op's arguments, as [fields of Sampling, requests] on the CPU."""
    rows = (
        (each.params.temperature, each.params.top_p, each.params.temperature and each.uniform())
        for each in requests
    )
    columns = [[*map(float, column)] for column in zip(*rows, strict=True)]
    return torch.tensor(columns, dtype=torch.float64, device="cpu")


def sample(logits: Tensor, requests: Sequence[Request]) -> list[SampledToken]:
    """Chooses a token for each request from its row of fp32 logits, which it overwrites."""
    if not requests:
        return []
    raw: dict[Request, Tensor] = {}
    for row, request in enumerate(requests):
        if request.is_plain:
            continue
        row_logits = logits[row]
        if request.matcher is not None:
            barred = request.matcher.barred(len(row_logits), request.params.end_tokens)
            row_logits.masked_fill_(barred.to(row_logits.device), -torch.inf)
        if request.params.logprobs is not None:
            raw[request] = row_logits.log_softmax(0)
        _apply_penalties(row_logits, request)
        _apply_min_p_and_top_k(row_logits, request)
    tokens = sample_op(
        choose_backend(logits), logits, Sampling(*sampling_settings(requests))
    ).tolist()

    def logprobs(request: Request, token: int) -> Logprobs | None:
        if request not in raw or token < 0:
            return None
        return _top_logprobs(raw[request][None], [token], request.params.logprobs or 0)[0]

    return [
        SampledToken(r, token, logprobs(r, token))
        for r, token in zip(requests, tokens, strict=True)
    ]


def score_prompt(each: Scheduled, logits: Tensor) -> Tensor:
    """Records the prompt's logprobs from the first rows, and returns the row to sample, if any."""
    request, count = each.request, each.num_scored
    for rows in logits[:count].split(_ROWS_AT_ONCE) if count else ():
        tokens = request.tokens[len(request.prompt_logprobs) + 1 :][: len(rows)]
        logprobs = rows.float().log_softmax(1)
        request.has_nan_scores |= bool(logprobs[:, 0].isnan().any())
        best = request.params.prompt_logprobs or 0
        request.prompt_logprobs += _top_logprobs(logprobs, tokens, best)
    return logits[count:]


def _top_logprobs(logprobs: Tensor, tokens: Sequence[int], count: int) -> list[Logprobs]:
    """For each row, the logprobs of the `count` likeliest tokens and of its entry in `tokens`."""
    best = logprobs.topk(min(count, logprobs.shape[1])).indices
    ids = torch.cat([best, _ids(tokens, logprobs)[:, None]], 1)
    rows = zip(ids.tolist(), logprobs.gather(1, ids).tolist(), tokens, strict=True)
    return [
        {
            token: value
            for token, value in zip(*row, strict=True)
            if value > -math.inf or token == chosen
        }
        for *row, chosen in rows
    ]


def _apply_penalties(logits: Tensor, request: Request) -> None:
    params = request.params
    if params.logit_bias:
        biases = logits.new_tensor([*map(float, params.logit_bias.values())])
        logits[_ids(params.logit_bias, logits)] += biases
    ends = params.end_tokens if request.num_generated < params.min_tokens else ()
    if unwanted := [t for t in (*request.suppressed_tokens, *ends) if 0 <= t < len(logits)]:
        barred = logits.index_fill(0, _ids(unwanted, logits), -torch.inf)
        # A grammar may allow only these tokens, and then they stay.
        logits.copy_(torch.where(barred.max() > -torch.inf, barred, logits))
    if (penalty := float(params.repetition_penalty)) != 1:
        seen = _ids({token for token in request.tokens if token < len(logits)}, logits)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if (params.presence_penalty or params.frequency_penalty) and request.num_generated:
        generated, counts = _ids(request.new_tokens, logits).unique(return_counts=True)
        logits[generated] -= float(params.frequency_penalty) * counts + float(
            params.presence_penalty
        )


def _apply_min_p_and_top_k(logits: Tensor, request: Request) -> None:
    """Tokens that tie with the last one kept are kept too."""
    params = request.params
    if params.temperature and params.min_p:
        floor = logits.max() + params.temperature * math.log(params.min_p)
        logits.masked_fill_(logits < floor, -torch.inf)
    if params.temperature and 0 < params.top_k < len(logits):
        logits.masked_fill_(logits < logits.topk(params.top_k).values[-1], -torch.inf)


def _ids(tokens: Iterable[int], like: Tensor) -> Tensor:
    return torch.frombuffer(array("q", tokens), dtype=torch.int64).to(like.device)
