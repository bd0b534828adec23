"""Runs a step on a GPU. It is launched before the previous one is read, so the GPU never idles."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ctx2lora.adapters.pool import AdapterPool
from ctx2lora.engine.executors.paged import Accept, PagedExecutor
from ctx2lora.engine.memory import free_bytes
from ctx2lora.engine.request import SampledToken, Scheduled
from ctx2lora.engine.sampling import PendingScores, PendingTokens, compile_sampling, rows_to_sample
from ctx2lora.runner.cuda_graphs import StepGraphs
from ctx2lora.runner.kv_cache import CacheLayout
from ctx2lora.runner.runner import Runner
from ctx2lora_kernels.step.padded import graph_shapes


class _Launched(NamedTuple):
    """A step whose results are on their way to the host."""

    tokens: PendingTokens | None = None
    scores: PendingScores | None = None


class GpuExecutor(PagedExecutor):
    """`run` returns the tokens of the previous step. Until then they are pending.

    A request that ends on such a token has computed one more, which is dropped. A grammar's mask
    depends on the pending token, so that token is read between the model and the sampling:

        GPU:   model 1, sample 1 | model 2 ..................................., sample 2 | model 3
        host:  launch model 2    | read 1, make the mask, launch sample 2 and model 3    | read 2
    """

    def __init__(
        self,
        runner: Runner,
        pool: AdapterPool,
        layout: CacheLayout,
        batch_size: int,
        batch_tokens: int,
        context_blocks: int,
    ) -> None:
        super().__init__(runner, pool, layout, batch_size)
        shapes = graph_shapes(batch_size, batch_tokens)
        device = runner.program.device
        free, began = free_bytes(device), time.perf_counter()
        self._graphs = StepGraphs(runner, self._cache, self._adapters.fixed, shapes, context_blocks)
        if device.type == "cuda":
            compile_sampling(runner.program.logits.width, self._graphs.sampled)
        size, seconds = free - free_bytes(device), time.perf_counter() - began
        self.graphs_summary = f"{len(self._graphs)} graphs, {size / 1e6:,.0f} MB, {seconds:.1f} s"
        self._launched = _Launched()

    def run(self, step: Sequence[Scheduled], accept: Accept) -> list[SampledToken]:
        try:
            launched = self._launch(step, accept) if step else _Launched()
        except Exception:
            # Sampling may have overwritten the pending tokens, so a retry takes the host's copy.
            accept(self._read())
            raise
        chosen, self._launched = self._read(), launched
        for row, request in enumerate(launched.tokens.requests if launched.tokens else ()):
            request.pending_row = row
        for request, size in launched.scores.sizes.items() if launched.scores else ():
            request.pending_scores = size
        return chosen

    def _read(self) -> list[SampledToken]:
        """Waits for the previous step, unless it has been read. Nothing is pending afterwards."""
        tokens, scores = self._launched
        chosen = tokens.read() if tokens else []
        for request in tokens.requests if tokens else ():
            request.pending_row = None
        if scores:
            scores.record()
            for request in scores.sizes:
                request.pending_scores = 0
        self._launched = _Launched()
        return chosen

    def _logits(self, step: Sequence[Scheduled]) -> Tensor:
        """Launches the model. Its fp32 logits last until the next launch."""
        chunks, adapters = self._prepare(step), self._adapters
        if (logits := self._graphs.logits(chunks, adapters.slots)) is not None:
            return logits
        return self._runner.step(self._cache, chunks, adapters.lora(), self._graphs.sampled)

    def _launch(self, step: Sequence[Scheduled], accept: Accept) -> _Launched:
        logits, scores = self._logits(step), None
        requests = [each.request for each in step if each.wants_logits]
        if len(logits) > len(requests):
            scores, logits = PendingScores(step, logits), rows_to_sample(step, logits)
        if any(each.matcher and each.pending_row is not None for each in requests):
            accept(self._read())
        tokens = PendingTokens(logits, requests, self._graphs.sampled) if requests else None
        return _Launched(tokens, scores)
