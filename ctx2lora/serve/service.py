"""From a checked body to a request of the engine, within the server's limits."""

import asyncio
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctx2lora.adapters.pool import UnknownAdapter
from ctx2lora.engine.background import BackgroundEngine
from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.inputs import InputsByAdapter, TooLong
from ctx2lora.engine.request import Request, SamplingParams
from ctx2lora.engine.text import TextGenerator
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.model.wrapper import runtime_of
from ctx2lora.serve.admission import Admission
from ctx2lora.serve.drain import Drain, unless
from ctx2lora.serve.metrics import Metrics
from ctx2lora.serve.protocol import ApiError, Chat, Completion, no_such_model
from ctx2lora.serve.settings import Limits

COMPLETION_TOKENS = 16  # OpenAI's default


class Update(NamedTuple):
    text: str
    tokens: list[int]
    finish: (
        str | None
    )  # in the last one. With "error" the text is the cause, and `Answer` raises it


@dataclass(frozen=True)
class Answer:
    id: str
    request: Request
    updates: AsyncIterator[Update]  # one for each token of a stream, and otherwise one in all


@dataclass
class _Listener:
    is_stream: bool
    arrival: float
    loop: asyncio.AbstractEventLoop
    receive: Callable[[Update], None]
    sent: int = 0  # tokens


class Service:
    """Its methods run in the event loop, except for `_report`."""

    def __init__(
        self, generator: TextGenerator, base_name: str, limits: Limits, drain: Drain
    ) -> None:
        self.model, self.base_name, self.drain = generator.model, base_name, drain
        self._limits, self.metrics, self._in_flight = limits, Metrics(), 0
        runtime = runtime_of(self.model)
        core = EngineCore(runtime, limits.cache_tokens, limits.batch_size, limits.batch_tokens)
        self.inputs = InputsByAdapter(
            runtime, generator.tokenizer, core.cache_tokens, limits.max_length
        )
        for name in self.model.adapters:  # so that a tokenizer that does not load shows at once
            self.inputs.of(name)
        self._core, self.max_length, self.path = core, self.inputs.limit.tokens, core.path
        self._listeners: dict[Request, _Listener] = {}
        self.engine = BackgroundEngine(core, self._report)
        self._admission = Admission(runtime.pool)
        self.metrics.in_flight.set_function(lambda: self._in_flight)
        self.metrics.adapters.set_function(lambda: len(self.model.adapters))
        self.metrics.loaded_adapters.set_function(lambda: len(self.model.loaded_adapters))

    def close(self) -> None:
        self.engine.close()

    def take_place(self) -> None:
        if self._in_flight >= self._limits.batch_size + self._limits.queue:
            raise ApiError(
                429, f"{self._in_flight} requests are running or waiting", code="queue_full"
            )
        self._in_flight += 1

    def leave_place(self) -> None:
        self._in_flight -= 1

    async def start(
        self, body: Completion | Chat, hung_up: Callable[[], Awaitable[object]]
    ) -> Answer:
        """`hung_up` returns when the client has gone, or has its whole answer."""
        self.take_place()
        updates, arrival = asyncio.Queue[Update](), time.monotonic()
        gone = asyncio.ensure_future(self._given_up(hung_up))

        def receive(update: Update) -> None:
            if update.finish is not None:
                self.leave_place()
                gone.cancel()
            updates.put_nowait(update)

        try:
            name = None if body.model in (self.base_name, BASE_NAME) else body.model
            request = await asyncio.to_thread(self._request, body, name)
            if name is not None:
                await self._admission.adapter(name, request.lease, gone)
                self._check_adapter(request)
        except BaseException:
            self.leave_place()
            gone.cancel()
            raise
        self._listeners[request] = _Listener(
            body.stream, arrival, asyncio.get_running_loop(), receive
        )
        self.metrics.prompt_tokens.inc(request.prompt_length)
        self.engine.submit(request)
        gone.add_done_callback(lambda _: self.engine.cancel(request))

        async def until_the_end() -> AsyncIterator[Update]:
            try:
                while (update := await updates.get()).finish is None:
                    yield update
                if update.finish == "error":
                    raise ApiError(500, update.text)
                if update.finish == "cancelled":
                    raise self.drain.cancellation()
                yield update
            finally:
                gone.cancel()

        return Answer(uuid.uuid4().hex, request, until_the_end())

    async def _given_up(self, hung_up: Callable[[], Awaitable[object]]) -> None:
        with suppress(ApiError):
            await unless(self.drain.over, hung_up())

    def _check_adapter(self, request: Request) -> None:
        if request.adapter is None:
            raise self.drain.cancellation()
        if misfit := self._core.misfit(request):
            self._core.runtime.pool.release(request.lease)
            raise ApiError(409, misfit, "model")

    def _report(self, requests: Sequence[Request], batch_size: int) -> None:
        """In the engine's thread. The loop takes a core from it, so it is woken sparingly."""
        metrics, now = self.metrics, time.monotonic()
        if batch_size:
            metrics.batch_size.observe(batch_size)
            metrics.generated_tokens.inc(sum(each.error is None for each in requests))
        deliveries = []
        for request in requests:
            listener, finish = self._listeners[request], request.finish_reason
            if batch_size and request.error is None and len(request.pieces) == 1:
                metrics.first_token.observe(now - listener.arrival)
            if finish is not None:
                del self._listeners[request]
                metrics.finished.labels(finish).inc()
                metrics.duration.observe(now - listener.arrival)
            if finish is not None or listener.is_stream:
                text = request.error or "".join(request.pieces[listener.sent :])
                tokens = request.tokens[request.prompt_length + listener.sent :]
                listener.sent += len(tokens)
                deliveries.append((listener, Update(text, tokens, finish)))
        if deliveries:
            deliveries[0][0].loop.call_soon_threadsafe(_deliver, deliveries)

    def _request(self, body: Completion | Chat, name: str | None) -> Request:
        param = "messages" if isinstance(body, Chat) else "prompt"
        try:
            inputs = self.inputs.of(name)
            ids = inputs.token_ids(_prompt_of(body), "the prompt")
            max_tokens = body.max_tokens or COMPLETION_TOKENS
            if isinstance(body, Chat):
                if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
                    raise ApiError(400, "max_tokens and max_completion_tokens differ", "max_tokens")
                wanted = body.max_completion_tokens or body.max_tokens
                max_tokens = wanted or max(self.max_length - len(ids), 1)
            return inputs.request(
                ids,
                SamplingParams(max_tokens, (), body.temperature, body.top_p),
                "the prompt",
                seed=secrets.randbits(63) if body.seed is None else body.seed,
                stops=[body.stop] if isinstance(body.stop, str) else body.stop,
                ignore_eos=body.ignore_eos,
                continues_prompt=not isinstance(body, Chat),
            )
        except UnknownAdapter:
            raise no_such_model(body.model) from None
        except Ctx2LoraError as error:
            code = "context_length_exceeded" if isinstance(error, TooLong) else None
            raise ApiError(400, str(error), param, code) from None


def _deliver(deliveries: Sequence[tuple[_Listener, Update]]) -> None:
    for listener, update in deliveries:
        listener.receive(update)


def _prompt_of(body: Completion | Chat) -> Any:
    if isinstance(body, Chat):
        return [message.as_turn() for message in body.messages]
    if isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int):
        return body.prompt
    if len(body.prompt) > 1:
        raise ApiError(400, "send one prompt a request", "prompt", "unsupported_parameter")
    return body.prompt[0]
