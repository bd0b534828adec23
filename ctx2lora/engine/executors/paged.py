"""Runs a step on the runner, with keys and values in the paged cache."""

from collections.abc import Callable, Sequence

import torch

from ctx2lora.adapters.pool import AdapterPool
from ctx2lora.engine.request import SampledToken, Scheduled
from ctx2lora.engine.sampling import sample, score_prompts
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.runner.adapter_table import AdapterTable
from ctx2lora.runner.kv_cache import CacheLayout
from ctx2lora.runner.runner import Runner
from ctx2lora_kernels.step import Chunk

Accept = Callable[[list[SampledToken]], object]  # appends tokens to their requests


class PagedExecutor:
    def __init__(
        self, runner: Runner, pool: AdapterPool, layout: CacheLayout, batch_size: int
    ) -> None:
        self._runner, self._max_chunk = runner, layout.max_chunk
        try:
            self._cache = runner.new_cache(layout)
        except RuntimeError as error:
            sizes = "cache_tokens or batch_size" if layout.num_places else "cache_tokens"
            raise Ctx2LoraError(f"the cache does not fit the memory; lower {sizes}") from error
        # Each request of a step has a block of its own.
        self._adapters = AdapterTable(runner, pool, min(batch_size, len(self._cache[0])))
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

    def restore_states(self, failed: Scheduled) -> None:
        """Computes its recurrent states anew, since the failed step may have moved them."""
        request, info = failed.request, failed.request.info
        if not self._runner.program.is_recurrent or info is None or info.source != info.place:
            return
        self._adapters.assign([request.lease])
        for start in range(0, failed.start, self._max_chunk):
            tokens = request.tokens[start : min(start + self._max_chunk, failed.start)]
            chunk = Chunk(tokens, start, request.block_tables, False, info=info._replace(kept=-1))
            lora = self._adapters.lora()
            self._runner.step(self._cache, [chunk], lora, is_invariant=request.is_invariant)

    def _prepare(self, step: Sequence[Scheduled]) -> list[Chunk]:
        """Gives the step's adapters their slots, and returns its chunks."""
        self._adapters.assign([each.request.lease for each in step])
        return [each.chunk() for each in step]
