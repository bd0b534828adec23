"""Getting each request its adapter, in the order of arrival when the pool is short."""

import asyncio
from typing import Any

from ctx2lora.adapters.pool import AdapterPool, Lease, PoolBusy, UnknownAdapter
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.serve.protocol import ApiError, no_such_model

RETRY_SECONDS = 0.02  # about a step, after which a request may have ended


class Admission:
    def __init__(self, pool: AdapterPool) -> None:
        self._pool, self._turn = pool, asyncio.Lock()
        # While one request waits for room, later ones wait too, or the pool might never empty.
        self._is_short = False

    async def adapter(self, name: str, lease: Lease, gone: "asyncio.Future[Any]") -> None:
        """The caller must release the lease. It stays empty if `gone` is done first."""
        try:
            self._pool.find(name)
            if not self._is_short and self._pool.take([name], lease):
                return None
            turn = asyncio.ensure_future(self._turn.acquire())
            try:
                await asyncio.wait([turn, gone], return_when=asyncio.FIRST_COMPLETED)
                while not gone.done():
                    try:
                        return await asyncio.to_thread(self._pool.acquire, [name], lease, 0)
                    except PoolBusy:
                        self._is_short = True
                        await asyncio.wait([gone], timeout=RETRY_SECONDS)
            finally:
                if not turn.cancel():  # it had its turn
                    self._is_short = False
                    self._turn.release()
        except UnknownAdapter:
            raise no_such_model(name) from None
        except Ctx2LoraError as error:
            raise ApiError(400, str(error), "model") from None
        return None
