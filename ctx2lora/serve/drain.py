"""Graceful shutdown: after the signal to stop, running requests get some time to finish."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from ctx2lora.serve.api.protocol import ApiError

Result = TypeVar("Result")


class Drain:
    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self.begun, self.over = asyncio.Event(), asyncio.Event()

    def begin(self) -> None:
        self.begun.set()
        asyncio.get_running_loop().call_later(self._seconds, self.over.set)

    def cancellation(self) -> ApiError:
        """The error for a request that was cancelled, by the shutdown or by its client."""
        return _stopping() if self.over.is_set() else ApiError(499, "the client has gone")


async def unless(event: asyncio.Event, work: Awaitable[Result]) -> Result:
    """The work's result, or a 503 if the event comes first."""
    task, waiting = asyncio.ensure_future(work), asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise _stopping()
        return task.result()
    finally:
        task.cancel()
        waiting.cancel()


def _stopping() -> ApiError:
    return ApiError(503, "the server is stopping; send the request again", code="shutting_down")
