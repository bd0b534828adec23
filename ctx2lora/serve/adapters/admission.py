"""Leasing each request's adapter. Those that must be read, or need room, are served round-robin."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ctx2lora.adapters.mixture import Name
from ctx2lora.adapters.pool import AdapterPool, Lease, PoolBusy, Registration, UnknownAdapter
from ctx2lora.engine.text.fair_share import adapters_in
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.serve.api.protocol import ApiError, no_such_model

RETRY_SECONDS = 0.02  # about a step, after which a request may have ended


class _Waiter(NamedTuple):
    name: Name
    lease: Lease
    served: "asyncio.Future[None]"  # cancelled if the request gives up


class Admission:
    def __init__(self, pool: AdapterPool) -> None:
        self._pool, self._reader = pool, ThreadPoolExecutor(1, "ctx2lora pool")
        self._queues: dict[tuple[str, ...], list[_Waiter]] = {}  # by owner, the next one first
        self._serving: asyncio.Task[None] | None = None
        # New requests for these adapters wait too, or the room that is needed might never come.
        self._in_the_way: Collection[Registration] = ()

    async def lease_adapter(self, name: Name, lease: Lease, gone: "asyncio.Future[Any]") -> bool:
        """Leases the adapter, and returns whether its files had to be read.

        The lease stays empty if `gone` is done first.
        """
        try:
            # The pool refers to a mixture weakly, so this variable keeps its known size alive.
            found = self._pool.find(name)
            before = found.resident
            if found in self._in_the_way or not self._pool.take([name], lease):
                await self._wait(name, lease, gone)
        except UnknownAdapter:
            raise no_such_model(str(name)) from None
        except Ctx2LoraError as error:
            raise ApiError(400, str(error), "model") from None
        return any(resident is not before for resident in lease.residents)

    async def _wait(self, name: Name, lease: Lease, gone: "asyncio.Future[Any]") -> None:
        served: asyncio.Future[None] = asyncio.Future()
        self._queues.setdefault(adapters_in(name), []).append(_Waiter(name, lease, served))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        try:
            await asyncio.wait([served, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            has_given_up = served.cancel()
        if not has_given_up:
            served.result()

    async def _serve(self) -> None:
        while self._queues:
            owner, queue = next(iter(self._queues.items()))
            queue[:] = [waiter for waiter in queue if not waiter.served.done()]
            if queue:
                try:
                    await self._load_for([each for each in queue if each.name == queue[0].name])
                except PoolBusy as busy:
                    self._in_the_way = busy.in_the_way
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
            self._in_the_way = ()
            del self._queues[owner]
            if any(not waiter.served.done() for waiter in queue):
                self._queues[owner] = queue

    async def _load_for(self, waiters: list[_Waiter]) -> None:
        """One reading serves all who wait for the same adapter, and so does one failure."""
        held = Lease()
        reading = self._reader.submit(self._pool.acquire, [waiters[0].name], held, 0)
        await asyncio.wait([result := asyncio.wrap_future(reading)])
        if isinstance(failure := result.exception(), PoolBusy):
            raise failure
        for waiter in (each for each in waiters if not each.served.done()):
            if failure is not None:
                waiter.served.set_exception(failure)
            else:
                self._pool.share(held, waiter.lease)
                waiter.served.set_result(None)
        self._pool.release(held)
