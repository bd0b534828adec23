"""One line for each request, with none of its text."""

import os
import queue
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PROBES = ("/health", "/metrics")
_LINES_WAITING = 10_000


class RequestLog:
    """A route adds to its line through `request.state.notes`.

    A thread writes the lines, and they are dropped if nobody reads, so that no stream ever waits.
    """

    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(_LINES_WAITING)
        self._writer = threading.Thread(target=self._write, name="ctx2lora log", daemon=True)
        self._writer.start()

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(1)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def logged(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            start, notes = time.monotonic(), {"status": 499}
            scope.setdefault("state", {})["notes"] = notes

            async def noting(message: Message) -> None:
                notes["status"] = message.get("status", notes["status"])
                await send(message)

            try:
                await app(scope, receive, noting)
            finally:
                route = getattr(scope.get("route"), "path", "-")
                if route not in _PROBES or notes["status"] != 200:
                    now = datetime.now(UTC).isoformat(timespec="seconds")
                    facts = " ".join(f"{name}={value!a:.300}" for name, value in notes.items())
                    seconds = f"seconds={time.monotonic() - start:.3f}"
                    with suppress(queue.Full):
                        self._lines.put_nowait(f"{now} {scope['method']} {route} {facts} {seconds}")

        return logged

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):  # not through sys.stderr, whose lock would hold up the exit
                os.write(2, f"{line}\n".encode())
