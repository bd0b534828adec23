"""Running a request's answers on the engine, within the server's limits."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ctx2lora.adapters.mixture import Name
from ctx2lora.adapters.pool import Lease, UnknownAdapter
from ctx2lora.engine.background import BackgroundEngine
from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.fair_scheduler import FairScheduler
from ctx2lora.engine.inputs import InputProcessor, InputProcessors
from ctx2lora.engine.request import Request
from ctx2lora.engine.text.fair_share import adapters_in
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.serve.adapters.admission import Admission
from ctx2lora.serve.adapters.catalog import Catalog, being_written
from ctx2lora.serve.api.protocol import ApiError, GenerationBody, Model, model_name, no_such_model
from ctx2lora.serve.drain import Drain, unless
from ctx2lora.serve.jobs import Job, as_api_errors, job_for
from ctx2lora.serve.metrics import Metrics
from ctx2lora.serve.queue_limits import QueueLimiter
from ctx2lora.serve.settings import Limits
from ctx2lora.wrapper import MultiLoraModel

Result = TypeVar("Result")
ATTEMPTS = 3


class Update(NamedTuple):
    choice: int
    tokens: int  # generated so far. Their text and logprobs are final, and safe for any thread
    finish: str | None  # in a choice's last update


@dataclass
class _Listener:
    choice: int
    is_stream: bool
    arrival: float
    loop: asyncio.AbstractEventLoop
    receive: Callable[[Update], None]
    tokens: int = 0
    last_token: float = 0.0


class Service:
    """Connects the event loop with the engine's thread. Only `_report` runs in that thread."""

    def __init__(
        self,
        model: MultiLoraModel,
        tokenizer: Any,
        base_name: str,
        limits: Limits,
        adapter_dir: Path | None,
    ) -> None:
        self.model, self.limiter = model, QueueLimiter(limits)
        self.drain, self._logprobs_mode = Drain(limits.drain_seconds), limits.logprobs_mode
        runtime, sizes = model.runtime, (limits.batch_size, limits.batch_tokens)
        self._core = core = EngineCore(model, limits.cache_tokens, *sizes, policy=FairScheduler)
        runtime.pool.may_spill = True
        lengths = core.cache_tokens, limits.max_length
        self.processors = InputProcessors(runtime, tokenizer, *lengths, is_shared=True)
        for name in model.adapters:  # so that a tokenizer that does not load shows at once
            self.processors.for_adapter(name)
        with suppress(Ctx2LoraError):  # building this later would hold up the streams
            self.processors.for_adapter(None).rules.grammars.tokenizer()
        self.catalog = Catalog(runtime, base_name, adapter_dir)
        self.max_length, self.path = self.processors.limit.tokens, core.path
        self.graphs_summary = core.graphs_summary
        self.metrics = Metrics(core, self.limiter)
        self._listeners: dict[Request, _Listener] = {}
        self.engine = BackgroundEngine(core, self._report)
        self._admission = Admission(runtime.pool)
        # There is a thread for each request that the limiter can accept, so that a slow schema or
        # folder holds up only those who need it.
        self._readers = ThreadPoolExecutor(
            self.limiter.count + self.limiter.reserve, "ctx2lora read"
        )

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self.engine.close()

    def queue_owner(self, model: Model | None) -> tuple[str, ...]:
        """Whom a request counts against. All mixtures of the same adapters are one owner."""
        is_base = model is None or model in (self.catalog.base_name, BASE_NAME)
        return () if is_base else adapters_in(model or "")

    async def with_processor(
        self, model: Model | None, work: Callable[[InputProcessor], Result]
    ) -> tuple[Name | None, Result]:
        """Resolves the model and does the work, in a thread. The caller holds a permit."""

        def run() -> tuple[Name | None, Result]:
            try:
                with as_api_errors("model"):
                    name = self.catalog.resolve(model)
                    return name, work(self.processors.for_adapter(name))
            except UnknownAdapter:
                raise no_such_model(model_name(model)) from None

        return await self._in_a_thread(run)

    async def _in_a_thread(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._readers.submit(work))

    async def start(
        self, body: GenerationBody, hung_up: Callable[[], Awaitable[object]]
    ) -> tuple[Job, AsyncIterator[Update]]:
        """Submits a request's answers to the engine.

        `hung_up` returns when the client disconnects, or has received the whole response. A stream
        gets an update for each token, and any other request one for each choice.
        """
        unfinished = body.choices()
        ticket = self.limiter.take(self.queue_owner(body.model), unfinished)
        updates, arrival = asyncio.Queue[Update](), time.monotonic()
        gone = asyncio.ensure_future(self._given_up(hung_up))

        def receive(update: Update) -> None:
            nonlocal unfinished
            if update.finish is not None:
                unfinished -= 1
                self.limiter.leave(ticket)
            if not unfinished or update.finish == "error":
                gone.cancel()
            updates.put_nowait(update)

        try:
            job = await self._job_with_its_adapter(body, gone)
        except BaseException:
            self.limiter.leave(ticket, unfinished)
            gone.cancel()
            raise
        loop, requests = asyncio.get_running_loop(), job.requests
        for choice, request in enumerate(requests):
            self._listeners[request] = _Listener(choice, body.stream, arrival, loop, receive)
        self.metrics.prompt_tokens.inc(sum(each.prompt_length for each in requests[:: body.n]))
        self.engine.submit(requests)
        gone.add_done_callback(lambda _: self.engine.cancel(requests))

        async def until_the_end() -> AsyncIterator[Update]:
            try:
                while unfinished or not updates.empty():
                    if (update := await updates.get()).finish == "error":
                        raise _api_error(requests[update.choice])
                    if update.finish == "cancelled":
                        raise self.drain.cancellation()
                    yield update
            finally:
                gone.cancel()

        return job, until_the_end()

    async def reset_prefix_cache(self) -> None:
        def reset() -> None:
            self._core.scheduler.blocks.unpublish_all()

        await asyncio.wrap_future(self.engine.between_steps(reset))

    async def _job_with_its_adapter(
        self, body: GenerationBody, gone: "asyncio.Future[None]"
    ) -> Job:
        """Tokenises and leases, and starts again if the adapter's folder is replaced meanwhile."""

        def read(processor: InputProcessor) -> Job:
            job = job_for(body, processor, self._logprobs_mode)
            with as_api_errors("logprobs"):
                self._core.check_scoring(job.requests)
            return job

        for _ in range(ATTEMPTS):
            name, job = await self.with_processor(body.model, read)
            if name is None:
                return job
            with ExitStack() as leases:
                for request in job.requests:
                    leases.callback(self._core.runtime.pool.release, request.lease)
                if await self._lease(name, job.requests[0].lease, gone):
                    self._share_the_adapter(job.requests)
                    leases.pop_all()  # the engine releases them
                    return job
        raise being_written(model_name(body.model))

    async def _lease(self, name: Name, lease: Lease, gone: "asyncio.Future[None]") -> bool:
        """Waits for the adapter. Returns False if its folder changed while it was read."""
        has_changed = partial(self._in_a_thread, partial(self.catalog.has_changed, name))
        try:
            has_read = await self._admission.lease_adapter(name, lease, gone)
        except ApiError:
            if await has_changed():
                return False
            raise
        return not (has_read and await has_changed())

    async def _given_up(self, hung_up: Callable[[], Awaitable[object]]) -> None:
        with suppress(ApiError):
            await unless(self.drain.over, hung_up())

    def _share_the_adapter(self, requests: Sequence[Request]) -> None:
        pool, held = self._core.runtime.pool, requests[0].lease
        if not held.residents:
            raise self.drain.cancellation()
        for request in requests[1:]:
            pool.share(held, request.lease)
        parents = (each for each in requests if each.parent is None)
        if adapter_mismatch := next(filter(None, map(self._core.adapter_mismatch, parents)), None):
            raise ApiError(409, adapter_mismatch, "model")

    def _report(self, requests: Sequence[Request], batch_size: int) -> None:
        """Runs in the engine's thread, after each step.

        It wakes the event loop only when it must, since that competes with the kernels for a core.
        """
        metrics, now = self.metrics, time.monotonic()
        if batch_size:
            metrics.batch_size.observe(batch_size)
        deliveries, generated = [], 0
        for request in requests:
            listener, finish = self._listeners[request], request.finish_reason
            if new := len(request.tokens) - request.prompt_length - listener.tokens:
                if listener.tokens:
                    metrics.between_tokens.observe(now - listener.last_token)
                else:
                    metrics.first_token.observe(now - listener.arrival)
                    metrics.queued.observe((request.admitted_at or now) - listener.arrival)
                listener.tokens, listener.last_token = listener.tokens + new, now
                generated += new
            if finish is not None:
                del self._listeners[request]
                metrics.finished.labels(finish).inc()
                metrics.duration.observe(now - listener.arrival)
            if finish is not None or listener.is_stream:
                deliveries.append((listener, Update(listener.choice, listener.tokens, finish)))
        metrics.generated_tokens.inc(generated)
        if deliveries:
            deliveries[0][0].loop.call_soon_threadsafe(_deliver, deliveries)


def _api_error(request: Request) -> ApiError:
    is_clients_fault = request.matcher is not None and request.matcher.error is not None
    return ApiError(400 if is_clients_fault else 500, str(request.error))


def _deliver(deliveries: Sequence[tuple[_Listener, Update]]) -> None:
    for listener, update in deliveries:
        listener.receive(update)
