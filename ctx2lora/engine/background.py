"""The engine in a thread of its own, for requests that arrive at any time."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.request import Request
from ctx2lora.errors import first_line

Result = TypeVar("Result")
logger = logging.getLogger("ctx2lora")


class BackgroundEngine:
    """Other threads send it commands, which it carries out between steps.

    `report` is called in the engine's thread. It gets the requests that have a new token or have
    ended, and the size of their step, or 0 if they ended outside a step.
    """

    def __init__(
        self, core: EngineCore, report: Callable[[Sequence[Request], int], object]
    ) -> None:
        self._core, self._report = core, report
        self._unfinished: set[Request] = set()
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="ctx2lora engine", daemon=True)
        self.failure: str | None = None  # once the scheduler has failed, no request can run
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        """The engine releases each request's lease when that request ends."""
        self._commands.put(partial(self._start, requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        """Requests that have already ended are left as they are."""
        self._commands.put(partial(self._end, requests, "cancelled"))

    def between_steps(self, work: Callable[[], Result]) -> "Future[Result]":
        """Runs other work on the model in the engine's thread."""
        future: Future[Result] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

        self._commands.put(run)
        return future

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                while not self._unfinished or not self._commands.empty():
                    if (command := self._commands.get()) is None:
                        return
                    command()
                self._publish(self._core.step(), self._core.last_batch_size)
            except BaseException as error:  # a panic in a tokenizer's Rust is no Exception
                logger.exception("the scheduler failed")
                self.failure = first_line(error)
                self._core.clear()
                self._end(list(self._unfinished), "error", self.failure)

    def _start(self, requests: Sequence[Request]) -> None:
        self._unfinished.update(requests)
        if self.failure is not None:
            return self._end(requests, "error", self.failure)
        for request in requests:
            self._core.add(request)
            if request.finish_reason is not None:
                self._publish([request], 0)

    def _end(self, requests: Sequence[Request], reason: str, error: str | None = None) -> None:
        for request in filter(self._unfinished.__contains__, requests):
            self._core.end(request, reason, error)
            self._publish([request], 0)

    def _publish(self, requests: Sequence[Request], batch_size: int) -> None:
        for request in requests:
            if request.finish_reason is not None:
                self._unfinished.remove(request)
                self._core.runtime.pool.release(request.lease)
        self._report(requests, batch_size)
