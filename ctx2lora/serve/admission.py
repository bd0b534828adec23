"""Getting each request its adapter, in the order of arrival when the pool is short."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ctx2lora.adapters.mixture import Name
from ctx2lora.adapters.pool import AdapterPool, Lease, PoolBusy, UnknownAdapter
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.serve.protocol import ApiError, no_such_model

RETRY_SECONDS = 0.02  # about a step, after which a request may have ended


class Admission:
    def __init__(self, pool: AdapterPool) -> None:
        self._pool, self._turn = pool, asyncio.Lock()
        self._reader = ThreadPoolExecutor(1, "ctx2lora pool")
        # While one request waits for room, later ones wait too, or the pool might never empty.
        self._is_short = False

    async def adapter(self, name: Name, lease: Lease, gone: "asyncio.Future[Any]") -> bool:
        """Whether it may have read files. The lease stays empty if `gone` is done first."""
        try:
            _found = self._pool.find(name)  # so a mixture remembers its size
            if not self._is_short and self._pool.take([name], lease):
                return False
            turn = asyncio.ensure_future(self._turn.acquire())
            try:
                await asyncio.wait([turn, gone], return_when=asyncio.FIRST_COMPLETED)
                while not gone.done():
                    try:
                        reading = self._reader.submit(self._pool.acquire, [name], lease, 0)
                        await asyncio.wrap_future(reading)
                        return True
                    except PoolBusy:
                        self._is_short = True
                        await asyncio.wait([gone], timeout=RETRY_SECONDS)
            finally:
                if not turn.cancel():  # it had its turn
                    self._is_short = False
                    self._turn.release()
        except UnknownAdapter:
            raise no_such_model(str(name)) from None
        except Ctx2LoraError as error:
            raise ApiError(400, str(error), "model") from None
        return False
