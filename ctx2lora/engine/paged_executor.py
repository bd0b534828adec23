"""Steps on the runner."""

from collections.abc import Sequence

from ctx2lora.adapters.pool import AdapterPool, Lease
from ctx2lora.engine.request import Scheduled
from ctx2lora.engine.sampling import Chosen, sample
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.runner.runner import RankedLora, Runner, step_lora
from ctx2lora.model.runner.steps import Chunk


class PagedExecutor:
    def __init__(self, runner: Runner, pool: AdapterPool, blocks: int) -> None:
        self._runner, self._pool = runner, pool
        try:
            self._cache = runner.new_cache(blocks)
        except RuntimeError as error:
            raise Ctx2LoraError("the cache does not fit the memory; lower cache_tokens") from error
        self._leases: list[Lease] = []
        self._pinned, self._slots = pool.view_by_row([])
        self._step_lora: RankedLora | None = None

    def run(self, step: Sequence[Scheduled]) -> Chosen:
        if not step:
            return []
        self._follow_adapters(step)
        logits = self._runner.step(self._cache, [self._chunk(each) for each in step], self._lora())
        return sample(logits, [each.request for each in step if each.wants_logits])

    def _follow_adapters(self, step: Sequence[Scheduled]) -> None:
        """The tables hold for as long as the leases do, which is for many steps."""
        if (leases := [each.request.lease for each in step]) != self._leases:
            self._leases, self._step_lora = [], None
            self._pinned, self._slots = self._pool.view_by_row(leases)
            self._leases = leases

    def _lora(self) -> RankedLora | None:
        self._step_lora = self._step_lora or step_lora(self._pinned, self._slots)
        return self._step_lora

    def _chunk(self, scheduled: Scheduled) -> Chunk:
        request, start, end = scheduled
        return Chunk(request.tokens[start:end], start, request.blocks, scheduled.wants_logits)
