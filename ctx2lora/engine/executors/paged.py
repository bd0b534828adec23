"""Runs a step on the runner, with keys and values in the paged cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctx2lora.adapters.pool import AdapterPool, Lease
from ctx2lora.engine.request import SampledToken, Scheduled
from ctx2lora.engine.sampling import sample, score_prompt
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.runner.runner import Runner, step_lora
from ctx2lora_kernels.lora import LoraArgs
from ctx2lora_kernels.step import Chunk


class PagedExecutor:
    def __init__(self, runner: Runner, pool: AdapterPool, blocks: int) -> None:
        self._runner, self._pool = runner, pool
        try:
            self._cache = runner.new_cache(blocks)
        except RuntimeError as error:
            raise Ctx2LoraError("the cache does not fit the memory; lower cache_tokens") from error
        self._leases: list[Lease] = []
        self._pinned, self._slots = pool.view_by_row([])
        self._step_lora: LoraArgs | None = None
        # New logits for every step would cost page faults, and leave holes in the heap.
        self._logits_buffer = torch.empty(
            0, runner.program.logits.width, dtype=torch.float32, device="cpu"
        )

    def run(self, step: Sequence[Scheduled]) -> list[SampledToken]:
        if not step:
            return []
        chunks = self._prepare(step)
        is_invariant = any(each.request.is_invariant for each in step)
        logits = self._runner.step(
            self._cache, chunks, self._lora(), is_invariant=is_invariant, out=self._logits_buffer
        )
        # The logits of a scored prompt, which outnumber the requests, are too large to keep.
        if len(self._logits_buffer) < len(logits) <= len(step):
            self._logits_buffer = logits
        return self._choose(step, logits)

    def _choose(self, step: Sequence[Scheduled], logits: Tensor) -> list[SampledToken]:
        """Takes the prompts' logprobs from the step's logits, and samples from the rest."""
        if any(each.num_scored for each in step):
            parts = logits.split([each.num_scored + each.wants_logits for each in step])
            logits = torch.cat([score_prompt(*each) for each in zip(step, parts, strict=True)])
        return sample(logits, [each.request for each in step if each.wants_logits])

    def _prepare(self, step: Sequence[Scheduled]) -> list[Chunk]:
        """The step's chunks. The adapters' tables are rebuilt only if the batch has changed."""
        if (leases := [each.request.lease for each in step]) != self._leases:
            self._leases, self._step_lora = [], None
            self._pinned, self._slots = self._pool.view_by_row(leases)
            self._runner.check_device(self._pinned)
            self._leases = leases
        return [self._chunk(each) for each in step]

    def _lora(self) -> LoraArgs | None:
        self._step_lora = self._step_lora or step_lora(self._pinned, self._slots)
        return self._step_lora

    def _chunk(self, scheduled: Scheduled) -> Chunk:
        request, start, end = scheduled
        return request.chunk(start, end, scheduled.num_scored)
