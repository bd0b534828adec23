"""Runs a step on the runner, with keys and values in the paged cache."""

from collections.abc import Callable, Sequence

import torch

from ctx2lora.adapters.pool import AdapterPool
from ctx2lora.engine.request import SampledToken, Scheduled
from ctx2lora.engine.sampling import sample, score_prompts
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.runner.adapter_table import AdapterTable
from ctx2lora.runner.runner import Runner
from ctx2lora_kernels.step import Chunk

Accept = Callable[[list[SampledToken]], object]  # appends tokens to their requests


class PagedExecutor:
    def __init__(self, runner: Runner, pool: AdapterPool, blocks: int, batch_size: int) -> None:
        self._runner = runner
        try:
            self._cache = runner.new_cache(blocks)
        except RuntimeError as error:
            raise Ctx2LoraError("the cache does not fit the memory; lower cache_tokens") from error
        # Each request of a step has a block of its own.
        self._adapters = AdapterTable(runner, pool, min(batch_size, blocks))
        # New logits for every step would cost page faults, and leave holes in the heap.
        self._logits_buffer = torch.empty(
            0, runner.program.logits.width, dtype=torch.float32, device="cpu"
        )

    def run(self, step: Sequence[Scheduled], accept: Accept) -> list[SampledToken]:
        """Returns the new tokens, but for those that a GPU has had to `accept` on the way."""
        if not step:
            return []
        chunks = self._prepare(step)
        is_invariant = any(each.request.is_invariant for each in step)
        lora, out = self._adapters.lora(), self._logits_buffer
        logits = self._runner.step(self._cache, chunks, lora, is_invariant=is_invariant, out=out)
        # The logits of a scored prompt, which outnumber the requests, are too large to keep.
        if len(self._logits_buffer) < len(logits) <= len(step):
            self._logits_buffer = logits
        requests = [each.request for each in step if each.wants_logits]
        return sample(score_prompts(step, logits), requests)

    def _prepare(self, step: Sequence[Scheduled]) -> list[Chunk]:
        """Gives the step's adapters their slots, and returns its chunks."""
        self._adapters.assign([each.request.lease for each in step])
        return [each.chunk() for each in step]
