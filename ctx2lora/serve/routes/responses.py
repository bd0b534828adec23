"""Answers in OpenAI's shapes, whole or as server-sent events."""

import asyncio
import json
import secrets
import string
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import orjson
from fastapi.responses import Response, StreamingResponse

from ctx2lora.serve.api.logprobs import LogprobsWriter
from ctx2lora.serve.api.protocol import (
    ApiError,
    ChatBody,
    GenerationBody,
    NamedTool,
    model_name,
)
from ctx2lora.serve.chat.history import ID_LENGTH
from ctx2lora.serve.chat.reader import Part
from ctx2lora.serve.service import RunningJob, Update

_ID_CHARACTERS = string.ascii_letters + string.digits
_MAX_TOKENS_IN_THE_LOOP = 2048  # reading the markup of more would hold up other requests
ErrorJson = Callable[[ApiError], str]


async def respond(
    body: GenerationBody,
    running: RunningJob,
    notes: dict[str, Any],
    error_json: ErrorJson,
) -> Response:
    """`notes` collects what the request's line in the log will say."""
    builder = _ResponseBuilder(body, running)
    notes["id"] = builder.head["id"]
    if body.stream:
        events = _events(builder, body, running, notes, error_json)
        lines = (f"data: {each}\n\n" async for each in events)
        return StreamingResponse(lines, media_type="text/event-stream")
    updates = sorted([update async for update in running.updates])

    def whole() -> Response:
        # Each choice becomes text at once, since logprobs take ten times as much as objects.
        choices = [orjson.Fragment(orjson.dumps(builder.choice(each))) for each in updates]
        content = orjson.dumps(builder.head | {"choices": choices, "usage": builder.usage()})
        return Response(content, media_type="application/json")

    is_slow = builder.is_large or sum(each.tokens for each in updates) > _MAX_TOKENS_IN_THE_LOOP
    response = await asyncio.to_thread(whole) if is_slow else whole()
    notes |= builder.notes()
    return response


async def _events(
    builder: "_ResponseBuilder",
    body: GenerationBody,
    running: RunningJob,
    notes: dict[str, Any],
    error_json: ErrorJson,
) -> AsyncIterator[str]:
    options = body.stream_options

    def event(update: Update) -> str | None:
        if (choice := builder.choice(update)) is None:
            return None
        chunk = builder.head | {"choices": [choice]}
        if options.continuous_usage_stats or options.include_usage:
            chunk["usage"] = builder.usage() if options.continuous_usage_stats else None
        return json.dumps(chunk)

    try:
        async for update in running.updates:
            is_large = builder.is_large and update.tokens <= 1  # it may hold the prompt's logprobs
            if data := await asyncio.to_thread(event, update) if is_large else event(update):
                yield data
        if options.include_usage:
            yield json.dumps(builder.head | {"choices": [], "usage": builder.usage()})
    except ApiError as error:  # the status has been sent
        notes["failed"] = error.status
        yield error_json(error)
    finally:
        notes |= builder.notes()
    yield "[DONE]"


class _ChoiceState:
    """How much of one choice has been parsed and sent."""

    def __init__(self, running: RunningJob) -> None:
        self.reader, self.calls = running.job.new_reader(), 0
        self.read = self.sent = 0  # tokens
        self.is_begun = False
        self.given_id = ""  # by the model, to the call that is about to begin
        self.finish = "cancelled"


class _ResponseBuilder:
    """Builds the JSON of one response, whole or in chunks."""

    def __init__(self, body: GenerationBody, running: RunningJob) -> None:
        self._body, self._job = body, running.job
        self._choices = [_ChoiceState(running) for _ in running.job.requests]
        spelling, self._logprobs = running.job.processor.rules.spelling, None
        if spelling is not None and running.job.requests[0].params.logprobs is not None:
            self._logprobs = LogprobsWriter(spelling)
        self.is_large = self._logprobs is not None
        is_chat = isinstance(body, ChatBody)
        messages = body.messages if isinstance(body, ChatBody) else []
        self._call_ids = {call.id for message in messages for call in message.tool_calls}
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self.head: dict[str, Any] = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{running.id}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name(body.model),
        }

    def usage(self) -> dict[str, Any]:
        parents = self._job.requests[:: self._body.n]
        prompts = sum(each.prompt_length for each in parents)
        answers = sum(each.read for each in self._choices)
        return {
            "prompt_tokens": prompts,
            "completion_tokens": answers,
            "total_tokens": prompts + answers,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in parents)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.reader.reasoning_tokens for each in self._choices)
            },
        }

    def notes(self) -> dict[str, Any]:
        usage, finish = self.usage(), ",".join(sorted({each.finish for each in self._choices}))
        return {name: usage[name] for name in ("prompt_tokens", "completion_tokens")} | {
            "finish": finish
        }

    def choice(self, update: Update) -> dict[str, Any] | None:
        """The part of a choice that is new, or None if its new tokens have no certain text yet."""
        body, state = self._body, self._choices[update.choice]
        request, echo = self._job.requests[update.choice], self._job.echoes[update.choice // body.n]
        parts = [
            part
            for at in range(state.read, update.tokens)
            for part in state.reader.feed(
                request.pieces[at], update.finish is not None and at == update.tokens - 1
            )
            if part.text
        ]
        state.read, is_first = update.tokens, not state.is_begun
        if not (parts or update.finish or is_first):
            return None
        new, state.sent, state.is_begun = slice(state.sent, update.tokens), update.tokens, True
        choice: dict[str, Any] = {"index": update.choice, "logprobs": None}
        if isinstance(body, ChatBody):
            choice["delta" if body.stream else "message"] = self._message(state, parts, is_first)
            if self._logprobs is not None:
                choice["logprobs"] = self._logprobs.for_chat(request, new)
        else:
            choice["text"] = echo * is_first + "".join(part.text for part in parts)
            if self._logprobs is not None:
                choice["logprobs"] = self._logprobs.for_completion(request, new, echo)
        is_named = isinstance(body, ChatBody) and isinstance(body.tool_choice, NamedTool)
        has_called = update.finish == "stop" and state.calls and not is_named
        choice["finish_reason"] = "tool_calls" if has_called else update.finish
        state.finish = choice["finish_reason"] or state.finish
        if body.return_token_ids:
            choice["token_ids"] = request.new_tokens[new]
        return choice

    def _message(self, state: _ChoiceState, parts: list[Part], is_first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        calls: dict[int, dict[str, Any]] = {}
        for kind, text in parts:
            if kind == "id":
                state.given_id = text
            elif kind == "name":
                head = {"id": self._call_id(state.given_id), "type": "function"}
                calls[state.calls] = head | {"function": {"name": text, "arguments": ""}}
                state.calls += 1
            elif kind == "arguments":
                call = calls.setdefault(state.calls - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
            else:
                message[kind] = message.get(kind, "") + text
        message.setdefault("content", None if state.calls else "")
        if calls:
            numbered = [{"index": index} | call for index, call in calls.items()]
            message["tool_calls"] = numbered if self._body.stream else list(calls.values())
        return message

    def _call_id(self, given: str) -> str:
        """Keeps the model's id unless it is taken, so the next prompt shows what it wrote."""
        while not given or given in self._call_ids:
            given = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(ID_LENGTH))
        self._call_ids.add(given)
        return given
