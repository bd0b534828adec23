"""Runs a step on a GPU. It is launched before the previous one is read, so the GPU never idles."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora.adapters.pool import AdapterPool
from ctx2lora.engine.executors.paged import PagedExecutor
from ctx2lora.engine.memory import free_bytes
from ctx2lora.engine.request import Request, SampledToken, Scheduled
from ctx2lora.engine.sampling import sampling_settings
from ctx2lora.runner.cuda_graphs import StepGraphs
from ctx2lora.runner.runner import Runner
from ctx2lora_kernels.core import BLOCK_SIZE
from ctx2lora_kernels.layers import Sampling
from ctx2lora_kernels.layers.triton_sampling import sample
from ctx2lora_kernels.step import staged
from ctx2lora_kernels.step.padded import graph_shapes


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
        self,
        runner: Runner,
        pool: AdapterPool,
        blocks: int,
        batch_size: int,
        batch_tokens: int,
        context_blocks: int,
    ) -> None:
        super().__init__(runner, pool, blocks, batch_size)
        shapes = graph_shapes(batch_size, min(batch_tokens, blocks * BLOCK_SIZE))
        free, began = free_bytes(runner.program.device), time.perf_counter()
        self._graphs = StepGraphs(runner, self._cache, self._adapters.fixed, shapes, context_blocks)
        size, seconds = free - free_bytes(runner.program.device), time.perf_counter() - began
        self.graphs_summary = f"{len(self._graphs)} graphs, {size / 1e6:,.0f} MB, {seconds:.1f} s"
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
        chunks, adapters = self._prepare(step), self._adapters
        if (logits := self._graphs.logits(chunks, adapters.slots)) is not None:
            return logits
        return self._runner.step(self._cache, chunks, adapters.lora(), self._graphs.sampled)

    def _launch(self, step: Sequence[Scheduled]) -> _Launched:
        logits = self._logits(step)
        if not (requests := [each.request for each in step if each.wants_logits]):
            return _Launched()
        sampled, settings = self._graphs.sampled[: len(requests)], sampling_settings(requests)
        sample(logits, Sampling(*staged(settings, sampled.device)), sampled)
        tokens = sampled.to("cpu", non_blocking=True, copy=True)
        done = torch.cuda.current_stream(sampled.device).record_event() if sampled.is_cuda else None
        return _Launched(requests, tokens, done)
