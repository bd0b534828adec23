"""Steps on the runner."""

from collections.abc import Sequence

from torch import Tensor

from ctx2lora.adapters.pool import AdapterPool, Lease
from ctx2lora.engine.request import Scheduled
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.runner.runner import Runner, step_lora
from ctx2lora.model.runner.steps import Chunk
from ctx2lora_kernels.decoder import StepLora


class PagedExecutor:
    def __init__(self, runner: Runner, pool: AdapterPool, blocks: int) -> None:
        self._runner, self._pool = runner, pool
        try:
            self._cache = runner.new_cache(blocks)
        except RuntimeError as error:
            raise Ctx2LoraError("the cache does not fit the memory; lower cache_tokens") from error
        self._leases: list[Lease] = []
        self._lora: StepLora | None = None

    def run(self, step: Sequence[Scheduled]) -> Tensor:
        # The tables hold for as long as the leases do, which is for many steps.
        if (leases := [each.request.lease for each in step]) != self._leases:
            self._leases = []
            self._lora = step_lora(*self._pool.view_by_row(leases))
            self._leases = leases
        chunks = [
            Chunk(request.tokens[start:end], start, request.blocks, end == len(request.tokens))
            for request, start, end in step
        ]
        return self._runner.step(self._cache, chunks, self._lora)
