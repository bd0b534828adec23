"""Runs a step on a GPU. It is launched before the previous one is read, so the GPU never idles."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora.adapters.pool import AdapterPool
from ctx2lora.engine.executors.paged import PagedExecutor
from ctx2lora.engine.request import Request, SampledToken, Scheduled
from ctx2lora.engine.sampling import sampling_settings
from ctx2lora.runner.cuda_graphs import DecodeGraphs
from ctx2lora.runner.runner import Runner
from ctx2lora_kernels.layers import Sampling
from ctx2lora_kernels.layers.triton_sampling import sample
from ctx2lora_kernels.step import Chunk, is_decode, staged


class _Launched(NamedTuple):
    """A step whose sampled tokens are on their way to the host."""

    requests: Sequence[Request] = ()
    tokens: Tensor | None = None  # on the host, once `done` has passed
    done: torch.cuda.Event | None = None

    def read(self) -> list[SampledToken]:
        if self.done is not None:
            self.done.synchronize()
        tokens = [] if self.tokens is None else self.tokens.tolist()
        return [SampledToken(*each) for each in zip(self.requests, tokens, strict=True)]


class GpuExecutor(PagedExecutor):
    """`run` returns the tokens of the previous step. Until then they are pending.

    A request that ends on such a token has computed one more, which is dropped. A step with a
    request that is not plain samples on the host, so `run` returns that step's tokens too.
    """

    def __init__(
        self, runner: Runner, pool: AdapterPool, blocks: int, batch_size: int, context_blocks: int
    ) -> None:
        super().__init__(runner, pool, blocks)
        self._graphs = DecodeGraphs(runner, self._cache, pool.view([]), batch_size, context_blocks)
        self._launched = _Launched()

    def run(self, step: Sequence[Scheduled]) -> list[SampledToken]:
        launched, sampled_now = _Launched(), []
        if any(
            not each.request.is_plain and (each.wants_logits or each.num_scored) for each in step
        ):
            sampled_now = self._choose(step, self._logits(step).float())
        elif step:
            launched = self._launch(step)
        chosen = self._launched.read()
        for request in self._launched.requests:
            request.pending_row = None
        for row, request in enumerate(launched.requests):
            request.pending_row = row
        self._launched = launched
        return chosen + sampled_now

    def _logits(self, step: Sequence[Scheduled]) -> Tensor:
        """Launches the model. The logits have its dtype or fp32, and last until the next launch."""
        chunks = self._prepare(step)
        if is_decode(chunks):
            return self._graphs.logits(chunks, self._pinned, self._slots)
        return self._runner.step(self._cache, chunks, self._lora(), self._graphs.sampled)

    def _launch(self, step: Sequence[Scheduled]) -> _Launched:
        logits = self._logits(step)
        if not (requests := [each.request for each in step if each.wants_logits]):
            return _Launched()
        sampled, settings = self._graphs.sampled[: len(requests)], sampling_settings(requests)
        sample(logits, Sampling(*staged(settings, sampled.device)), sampled)
        tokens = sampled.to("cpu", non_blocking=True, copy=True)
        done = torch.cuda.current_stream(sampled.device).record_event() if sampled.is_cuda else None
        return _Launched(requests, tokens, done)

    def _chunk(self, scheduled: Scheduled) -> Chunk:
        """The id -1 - n makes the device take the token from row n of the previous step's."""
        chunk, pending = super()._chunk(scheduled), scheduled.request.pending_row
        if pending is None or not chunk.wants_logits:
            return chunk
        return chunk._replace(token_ids=[*chunk.token_ids, -1 - pending])
