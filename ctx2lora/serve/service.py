"""Running a request's answers on the engine, within the server's limits."""

import asyncio
import time
import uuid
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
from ctx2lora.engine.inputs import Inputs, InputsByAdapter
from ctx2lora.engine.request import Request
from ctx2lora.engine.text.fair_share import parts_of
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.serve.adapters.admission import Admission
from ctx2lora.serve.adapters.catalog import Catalog, being_written
from ctx2lora.serve.api.protocol import ApiError, Chat, Completion, Model, model_name, no_such_model
from ctx2lora.serve.drain import Drain, unless
from ctx2lora.serve.jobs import Job, about, job_for
from ctx2lora.serve.metrics import Metrics
from ctx2lora.serve.queue_limits import Places
from ctx2lora.serve.settings import Limits
from ctx2lora.wrapper import MultiLoraModel

Result = TypeVar("Result")
ATTEMPTS = 3


class Update(NamedTuple):
    choice: int
    tokens: int  # the new ones so far. The engine does not touch what its request says of these
    finish: str | None  # in a choice's last update


@dataclass(frozen=True)
class Answer:
    id: str
    job: Job
    updates: AsyncIterator[Update]  # of a stream for each token, and otherwise for each choice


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
    """Its methods run in the event loop, except for `_report`."""

    def __init__(
        self,
        model: MultiLoraModel,
        tokenizer: Any,
        base_name: str,
        limits: Limits,
        drain: Drain,
        adapter_dir: Path | None,
    ) -> None:
        self.model, self.drain, self.places = model, drain, Places(limits)
        runtime, sizes = self.model.runtime, (limits.batch_size, limits.batch_tokens)
        self._core = core = EngineCore(
            self.model, limits.cache_tokens, *sizes, policy=FairScheduler
        )
        runtime.pool.may_spill = True
        lengths = core.cache_tokens, limits.max_length
        self.inputs = InputsByAdapter(runtime, tokenizer, *lengths, is_shared=True)
        for name in self.model.adapters:  # so that a tokenizer that does not load shows at once
            self.inputs.of(name)
        with suppress(Ctx2LoraError):  # later it would hold up the streams
            self.inputs.of(None).rules.grammars.tokenizer()
        self.catalog = Catalog(runtime, base_name, adapter_dir)
        self.max_length, self.path = self.inputs.limit.tokens, core.path
        self.metrics = Metrics(core, self.places)
        self._listeners: dict[Request, _Listener] = {}
        self.engine = BackgroundEngine(core, self._report)
        self._admission = Admission(runtime.pool)
        # One for each place, so that a schema or a folder holds up only those who need it.
        self._readers = ThreadPoolExecutor(self.places.count + self.places.reserve, "ctx2lora read")

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self.engine.close()

    def owner_of(self, model: Model | None) -> tuple[str, ...]:
        """Whose places a request takes. All mixtures of the same adapters count as one."""
        is_base = model is None or model in (self.catalog.base_name, BASE_NAME)
        return () if is_base else parts_of(model or "")

    async def with_inputs(
        self, model: Model | None, work: Callable[[Inputs], Result]
    ) -> tuple[Name | None, Result]:
        """Does the work in a thread. The caller holds a place."""

        def run() -> tuple[Name | None, Result]:
            try:
                name = self.catalog.resolve(model)
                with about("model"):
                    return name, work(self.inputs.of(name))
            except UnknownAdapter:
                raise no_such_model(model_name(model)) from None

        return await self._in_a_thread(run)

    async def _in_a_thread(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._readers.submit(work))

    async def start(
        self, body: Completion | Chat, hung_up: Callable[[], Awaitable[object]]
    ) -> Answer:
        """`hung_up` returns when the client has gone, or has its whole answer."""
        unfinished = body.choices()
        booking = self.places.take(self.owner_of(body.model), unfinished)
        updates, arrival = asyncio.Queue[Update](), time.monotonic()
        gone = asyncio.ensure_future(self._given_up(hung_up))

        def receive(update: Update) -> None:
            nonlocal unfinished
            if update.finish is not None:
                unfinished -= 1
                self.places.leave(booking)
            if not unfinished or update.finish == "error":
                gone.cancel()
            updates.put_nowait(update)

        try:
            job = await self._job_with_its_adapter(body, gone)
        except BaseException:
            self.places.leave(booking, unfinished)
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
                        raise _failure_of(requests[update.choice])
                    if update.finish == "cancelled":
                        raise self.drain.cancellation()
                    yield update
            finally:
                gone.cancel()

        return Answer(uuid.uuid4().hex, job, until_the_end())

    async def _job_with_its_adapter(
        self, body: Completion | Chat, gone: "asyncio.Future[None]"
    ) -> Job:
        """A folder may be replaced while the request waits for room. Then it starts again."""

        def read(inputs: Inputs) -> Job:
            job = job_for(body, inputs)
            with about("logprobs"):
                self._core.check_scoring(job.requests)
            return job

        for _ in range(ATTEMPTS):
            name, job = await self.with_inputs(body.model, read)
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
        """False if the adapter's folder changed while it was read."""
        has_changed = partial(self._in_a_thread, partial(self.catalog.has_changed, name))
        try:
            has_read = await self._admission.adapter(name, lease, gone)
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
        originals = (each for each in requests if each.parent is None)
        if misfit := next(filter(None, map(self._core.misfit, originals)), None):
            raise ApiError(409, misfit, "model")

    def _report(self, requests: Sequence[Request], batch_size: int) -> None:
        """In the engine's thread. The loop takes a core from it, so it is woken sparingly."""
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


def _failure_of(request: Request) -> ApiError:
    is_clients_fault = request.matcher is not None and request.matcher.error is not None
    return ApiError(400 if is_clients_fault else 500, str(request.error))


def _deliver(deliveries: Sequence[tuple[_Listener, Update]]) -> None:
    for listener, update in deliveries:
        listener.receive(update)
