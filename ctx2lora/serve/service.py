"""From a checked request to a job of the engine, within the server's limits."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.model.text import TextGenerator, context_window, end_tokens
from ctx2lora.model.wrapper import runtime_of
from ctx2lora.serve.admission import Admission
from ctx2lora.serve.engine import Engine, Job, Update
from ctx2lora.serve.metrics import Metrics
from ctx2lora.serve.paged import PagedBatches
from ctx2lora.serve.protocol import ApiError, Chat, Completion, Generation
from ctx2lora.serve.sampling import Sampling
from ctx2lora.serve.settings import Limits
from ctx2lora.serve.transcript import Transcript

COMPLETION_TOKENS = 16  # OpenAI's default
# No tokenizer's tokens average more, so a longer text is refused without being tokenised.
MOST_CHARACTERS_A_TOKEN = 64


@dataclass(frozen=True)
class Answer:
    id: str
    prompt_tokens: int
    updates: AsyncIterator[Update]  # the last has a reason


class Service:
    """Its methods run in the event loop."""

    def __init__(self, generator: TextGenerator, base_name: str, limits: Limits) -> None:
        self.model, self._tokenizer, self.base_name = (
            generator.model,
            generator.tokenizer,
            base_name,
        )
        self._limits, self.metrics, self._in_flight = limits, Metrics(), 0
        inner = self.model.model
        if inner.config.is_encoder_decoder:
            raise Ctx2LoraError("serving needs a decoder-only model")
        batches = PagedBatches(
            inner,
            cache_tokens=limits.cache_tokens,
            batch_tokens=limits.batch_tokens,
            batch_size=limits.batch_size,
        )
        lengths = (*_windows(inner.config), limits.max_length, batches.max_request_tokens)
        self.max_length: int = min(filter(None, lengths))
        self._ends = set(end_tokens(inner, self._tokenizer))
        self._vocabulary = inner.get_input_embeddings().weight.shape[0]
        self.engine = Engine(self.model, batches, self.metrics)
        self._admission = Admission(runtime_of(self.model).pool)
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
        loop, updates, arrival = (
            asyncio.get_running_loop(),
            asyncio.Queue[Update](),
            time.monotonic(),
        )
        gone, is_first = asyncio.ensure_future(hung_up()), True

        def receive(update: Update) -> None:
            nonlocal is_first
            if update.token is not None and is_first:
                self.metrics.first_token.observe(time.monotonic() - arrival)
            if update.finish is not None:
                self.metrics.duration.observe(time.monotonic() - arrival)
                self.leave_place()
                gone.cancel()
            is_first = False
            updates.put_nowait(update)

        try:
            job = await asyncio.to_thread(
                self._job, body, lambda update: loop.call_soon_threadsafe(receive, update)
            )
            job.adapter = (
                None
                if body.model in (self.base_name, BASE_NAME)
                else await self._admission.adapter(body.model, gone)
            )
        except BaseException:
            self.leave_place()
            gone.cancel()
            raise
        self.engine.submit(job)
        gone.add_done_callback(lambda _: self.engine.cancel(job))

        async def until_the_end() -> AsyncIterator[Update]:
            try:
                while (update := await updates.get()).finish is None:
                    yield update
                yield update
            finally:
                gone.cancel()

        return Answer(job.id, len(job.prompt), until_the_end())

    def _job(self, body: Completion | Chat, deliver: Callable[[Update], object]) -> Job:
        if isinstance(body, Chat):
            param, prompt = "messages", self._chat_ids(body)
            if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
                raise ApiError(400, "max_tokens and max_completion_tokens differ", "max_tokens")
            wanted = body.max_completion_tokens or body.max_tokens
            max_tokens = wanted or max(self.max_length - len(prompt), 1)
        else:
            param, prompt = "prompt", self._completion_ids(body)
            max_tokens = body.max_tokens or COMPLETION_TOKENS
        if not prompt:
            raise ApiError(400, "the prompt has no tokens", param)
        if len(prompt) + max_tokens > self.max_length:
            raise self._too_long(f"{len(prompt)} tokens and {max_tokens} new ones", param)
        if not 0 <= min(prompt) <= max(prompt) < self._vocabulary:
            raise ApiError(400, f"token ids must be between 0 and {self._vocabulary - 1}", param)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        transcript = Transcript(self._tokenizer, stops, [] if isinstance(body, Chat) else prompt)
        ends = () if body.ignore_eos else self._ends
        return Job(prompt, max_tokens, ends, _sampling(body), transcript, deliver)

    def _completion_ids(self, body: Completion) -> list[int]:
        prompt: Any = body.prompt
        if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise ApiError(400, "send one prompt a request", "prompt", "unsupported_parameter")
            prompt = prompt[0]
        return self._encode(prompt, "prompt", True) if isinstance(prompt, str) else list(prompt)

    def _chat_ids(self, body: Chat) -> list[int]:
        if self._tokenizer.chat_template is None:
            raise ApiError(400, "the model has no chat template; use /v1/completions", "messages")
        turns = [message.as_turn() for message in body.messages]
        try:
            text = self._tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template refuses a conversation by raising what it likes
            raise ApiError(400, f"the chat template: {first_line(error)}", "messages") from None
        return self._encode(text, "messages", False)

    def _encode(self, text: str, param: str, add_special_tokens: bool) -> list[int]:
        if len(text) > MOST_CHARACTERS_A_TOKEN * self.max_length:
            raise self._too_long(f"{len(text)} characters", param)
        return list(
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def _too_long(self, size: str, param: str) -> ApiError:
        message = f"the request has {size}, but the limit is {self.max_length} tokens"
        return ApiError(400, message, param, "context_length_exceeded")


def _windows(config: Any) -> Iterator[int | None]:
    yield context_window(config)
    # Past its original length, LongRoPE changes its frequencies for all the requests of a step.
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            yield each["original_max_position_embeddings"]


def _sampling(body: Generation) -> Sampling:
    generator = torch.Generator()
    if body.seed is None:
        generator.seed()
    else:
        generator.manual_seed(body.seed)
    return Sampling(body.temperature, body.top_p, generator)
