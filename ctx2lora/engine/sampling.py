"""From logits to tokens and logprobs. The rules apply in vLLM's order.

Making a `PendingTokens` or a `PendingScores` launches the work and waits for no GPU. Reading waits.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice

import torch
from torch import Tensor

from ctx2lora.engine.request import Logprobs, Request, SampledToken, Scheduled
from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels import layers
from ctx2lora_kernels.core import Download, choose_backend, uploaded

# Logprobs are taken for so many rows at once. On a CPU they then stay in the cache.
_CPU_ROWS, _GPU_ROWS = 16, 256

# For each row, how many of the likeliest tokens get a logprob. None stands for no logprobs.
Counts = Sequence[int | None]


def sample(logits: Tensor, requests: Sequence[Request]) -> list[SampledToken]:
    return PendingTokens(logits, requests).read() if requests else []


def score_prompts(step: Sequence[Scheduled], logits: Tensor) -> Tensor:
    """Records the prompts' logprobs, and returns the rows to sample from."""
    if not any(each.num_scored for each in step):
        return logits
    scores, rest = PendingScores(step, logits), rows_to_sample(step, logits)
    scores.record()
    return rest


def rows_to_sample(step: Sequence[Scheduled], logits: Tensor) -> Tensor:
    sizes = [size for each in step for size in (each.num_scored, int(each.wants_logits))]
    return torch.cat(logits.split(sizes)[1::2])


def compile_sampling(vocabulary: int, sampled: Tensor) -> None:
    """Launches each of a GPU's sampling kernels once, so that no step waits for the compiler."""
    logits = sampled.new_zeros(1, vocabulary, dtype=torch.float32)
    layers.apply_masks("triton", logits, {0: b""})
    table = layers.RuleTable(layers.LogitRules(), [], [], logits)
    layers.apply_rules("triton", logits, [layers.RuledRow(0, table, 0, 0)], sampled)
    for settings in (layers.Sampling(), layers.Sampling(1.0), layers.Sampling(1.0, top_p=0.5)):
        layers.sample("triton", logits, [settings], [0.0])


class PendingTokens:
    """Chooses a token for each request from its row of fp32 logits, which it may overwrite.

    `sampled` holds the requests' pending tokens, and then gets the new ones. A request with a
    grammar must have none pending. One that has ended gets any token.
    """

    def __init__(
        self, logits: Tensor, requests: Sequence[Request], sampled: Tensor | None = None
    ) -> None:
        self.requests, backend, width = requests, choose_backend(logits), logits.shape[1]
        special = [
            (row, each)
            for row, each in enumerate(requests)
            if (each.matcher or each.suppressed_tokens or not each.params.is_plain)
            and not each.finish_reason
        ]
        counts: list[int | None] = [None] * len(requests)
        raw, processed = [], []
        if special:
            layers.apply_masks(backend, logits, _masks(special, width))
            for row, each in special:
                counts[row] = each.params.logprobs
            is_raw = [each.params.logprobs_mode == "raw" for each in requests]
            raw_counts = [n if wanted else None for n, wanted in zip(counts, is_raw, strict=True)]
            raw = [*_log_softmax(logits, raw_counts)]
            if ruled := _ruled_rows(special, logits):
                layers.apply_rules(backend, logits, ruled, sampled)
            processed = [(rows, logits[rows].clone()) for rows in _processed_runs(requests)]
        settings = [each.params.sampling for each in requests]
        out = None if sampled is None else sampled[: len(requests)]
        tokens = layers.sample(backend, logits, settings, _uniforms(requests), out)
        self._logprobs = None
        if raw or processed:
            ids = tokens.clamp(min=0)
            # These come last, since on a GPU a run of raw logprobs may span their rows.
            drawn_from = (
                (rows, layers.sampled_logprobs(each, settings[rows.start], ids[rows]))
                for rows, each in processed
            )
            self._logprobs = _PendingLogprobs(chain(raw, drawn_from), counts, ids)
        self._tokens = Download(tokens)

    def read(self) -> list[SampledToken]:
        logprobs = self._logprobs.read() if self._logprobs else [None] * len(self.requests)
        return [*zip(self.requests, self._tokens.wait()[0].tolist(), logprobs, strict=True)]


class PendingScores:
    """Takes the logprobs of the prompts' tokens from a step's logits."""

    def __init__(self, step: Sequence[Scheduled], logits: Tensor) -> None:
        self.sizes = {each.request: each.num_scored for each in step if each.num_scored}
        counts: list[int | None] = []
        tokens: list[int] = []
        for each in step:
            request, first, size = each.request, each.request.num_scores + 1, each.num_scored
            counts += [request.params.prompt_logprobs] * size + [None] * each.wants_logits
            tokens += request.tokens[first : first + size] + [0] * each.wants_logits
        if max(tokens) >= logits.shape[1]:  # a model may embed more tokens than it predicts
            raise Ctx2LoraError(f"the model gives no logprob for the prompt's token {max(tokens)}")
        ids = uploaded(torch.tensor(tokens, device="cpu"), logits.device)
        self._logprobs = _PendingLogprobs(_log_softmax(logits, counts), counts, ids)

    def record(self) -> None:
        """Adds them to their requests."""
        found = filter(None, self._logprobs.read())
        for request, size in self.sizes.items():
            scores = [*islice(found, size)]
            request.has_nan_scores |= any(math.isnan(sum(each.values())) for each in scores)
            request.prompt_logprobs += scores


class _PendingLogprobs:
    """For each row with a count, the logprobs of so many likeliest tokens and of its own token."""

    def __init__(
        self, pieces: Iterable[tuple[slice, Tensor]], counts: Counts, tokens: Tensor
    ) -> None:
        self._counts, self._pieces = counts, []
        for rows, logprobs in pieces:
            most = min(max(count or 0 for count in counts[rows]), logprobs.shape[1])
            ids = torch.cat([logprobs.topk(most).indices, tokens[rows, None]], 1)
            self._pieces.append((rows, Download(ids, logprobs.gather(1, ids))))

    def read(self) -> list[Logprobs | None]:
        found: list[Logprobs | None] = [None] * len(self._counts)
        for rows, download in self._pieces:
            lists = (each.tolist() for each in download.wait())
            for row, (ids, values) in enumerate(zip(*lists, strict=True), rows.start):
                if (count := self._counts[row]) is not None:
                    best = zip(ids[:count], values[:count], strict=True)
                    allowed = {token: value for token, value in best if value > -math.inf}
                    found[row] = allowed | {ids[-1]: values[-1]}
        return found


def _log_softmax(logits: Tensor, counts: Counts) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of rows that cover those with a count.

    A GPU takes as few runs as it can, since launches cost more than rows. On a CPU a run has one
    count, so that the order of equal logprobs does not depend on the batch.
    """
    if not (wanted := [row for row, count in enumerate(counts) if count is not None]):
        return
    if logits.is_cuda:
        runs, most = [(wanted[0], wanted[-1] + 1)], _GPU_ROWS
    else:
        groups = ([*rows] for _, rows in groupby(range(len(counts)), counts.__getitem__))
        runs = [(rows[0], rows[-1] + 1) for rows in groups if counts[rows[0]] is not None]
        most = _CPU_ROWS
    for start, end in runs:
        for first in range(start, end, most):
            rows = slice(first, min(first + most, end))
            piece = logits[rows].float()
            yield rows, torch.log_softmax(piece, 1, out=layers.scratch_like(piece))


def _processed_runs(requests: Sequence[Request]) -> Iterator[slice]:
    """Runs of rows that want processed logprobs, and agree in their settings and their count."""

    def wish(row: int) -> object:
        params = requests[row].params
        is_wanted = params.logprobs_mode == "processed" and params.logprobs is not None
        return is_wanted and (params.sampling, params.logprobs)

    for is_wanted, run in groupby(range(len(requests)), wish):
        if is_wanted:
            rows = [*run]
            yield slice(rows[0], rows[-1] + 1)


def _masks(requests: Sequence[tuple[int, Request]], width: int) -> dict[int, bytes]:
    masks = {
        row: each.matcher.allowed(width, each.params.end_tokens)
        for row, each in requests
        if each.matcher
    }
    return {row: mask for row, mask in masks.items() if mask is not None}


def _ruled_rows(requests: Sequence[tuple[int, Request]], logits: Tensor) -> list[layers.RuledRow]:
    """A request's table is made on first need, so that a step does not walk through its tokens."""
    rows, width = [], logits.shape[1]
    for row, request in requests:
        params, length = request.params, request.num_generated
        if not (params.edits_logits or request.suppressed_tokens or length < params.min_tokens):
            continue
        if (table := request.rule_table) is None or not table.fits(width, length):
            rules = params.logit_rules(request.suppressed_tokens)
            prompt = request.tokens[: request.prompt_length]
            table = request.rule_table = layers.RuleTable(rules, prompt, request.new_tokens, logits)
        token = request.tokens[-1] if request.pending_row is None else -1 - request.pending_row
        rows.append(layers.RuledRow(row, table, length, token))
    return rows


def _uniforms(requests: Sequence[Request]) -> list[float]:
    """A random number for each request that is not greedy. Those without a seed share one call."""
    uniforms, unseeded = [0.0] * len(requests), []
    for row, request in enumerate(requests):
        if not request.params.temperature:
            continue
        if request.generator is None:
            unseeded.append(row)
        else:
            uniforms[row] = request.uniform()
    if unseeded:
        draws = torch.rand(len(unseeded), dtype=torch.float64, device="cpu").tolist()
        for row, draw in zip(unseeded, draws, strict=True):
            uniforms[row] = draw
    return uniforms
