"""Answers in OpenAI's shapes, whole or as server-sent events."""

import asyncio
import json
import secrets
import string
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

import orjson
from fastapi.responses import Response, StreamingResponse

from ctx2lora.serve.api.logprobs import LogprobsWriter
from ctx2lora.serve.api.protocol import ApiError, ChatBody, GenerationBody, NamedTool, model_name
from ctx2lora.serve.chat.history import ID_LENGTH
from ctx2lora.serve.chat.reader import AnswerPart, AnswerReader
from ctx2lora.serve.jobs import Job
from ctx2lora.serve.service import Update

_ID_CHARACTERS = string.ascii_letters + string.digits
_MAX_TOKENS_IN_THE_LOOP = 2048  # reading the markup of more would hold up other requests
ErrorJson = Callable[[ApiError], str]


class _ChoiceState:
    """How much of one choice has been parsed and sent."""

    def __init__(self, reader: AnswerReader) -> None:
        self.reader, self.calls = reader, 0
        self.read = self.sent = 0  # tokens
        self.is_begun = False
        self.given_id = ""  # by the model, to the call that is about to begin
        self.finish = "cancelled"


class ResponseBuilder:
    """Builds one response, whole or in chunks, and adds to the `notes` for its line in the log."""

    def __init__(self, body: GenerationBody, job: Job, notes: dict[str, Any]) -> None:
        self._body, self._job, self._notes = body, job, notes
        self._choices = [_ChoiceState(job.new_reader()) for _ in job.requests]
        spelling, self._logprobs = job.processor.rules.spelling, None
        if spelling is not None and job.requests[0].params.logprobs is not None:
            self._logprobs = LogprobsWriter(spelling, body.return_tokens_as_token_ids)
        is_chat = isinstance(body, ChatBody)
        messages = body.messages if isinstance(body, ChatBody) else []
        self._call_ids = {call.id for message in messages for call in message.tool_calls}
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: dict[str, Any] = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name(body.model),
            "system_fingerprint": f"fp_{job.requests[0].load_id:016x}",
        }
        # vLLM gives a chat's prompt once for the response, and a completion's with each choice.
        self._first_only: dict[str, Any] = {}
        if is_chat and body.return_token_ids:
            self._first_only["prompt_token_ids"] = job.requests[0].tokens[
                : job.requests[0].prompt_length
            ]
        notes["id"] = self._head["id"]

    async def whole(self, updates: AsyncIterator[Update]) -> Response:
        ends = sorted([update async for update in updates])

        def build() -> Response:
            # Each choice becomes JSON at once, since as objects its logprobs are ten times larger.
            choices = [orjson.Fragment(orjson.dumps(self._choice(each))) for each in ends]
            content = orjson.dumps(
                self._head | self._first_only | {"choices": choices, "usage": self._usage()}
            )
            return Response(content, media_type="application/json")

        is_slow = self._logprobs or sum(each.tokens for each in ends) > _MAX_TOKENS_IN_THE_LOOP
        response = await asyncio.to_thread(build) if is_slow else build()
        self._note_the_outcome()
        return response

    def stream(self, updates: AsyncIterator[Update], error_json: ErrorJson) -> Response:
        lines = (f"data: {each}\n\n" async for each in self._events(updates, error_json))
        return StreamingResponse(lines, media_type="text/event-stream")

    async def _events(
        self, updates: AsyncIterator[Update], error_json: ErrorJson
    ) -> AsyncIterator[str]:
        options = self._body.stream_options

        def event(update: Update) -> str | None:
            if (choice := self._choice(update)) is None:
                return None
            chunk, self._first_only = self._head | self._first_only | {"choices": [choice]}, {}
            if options.continuous_usage_stats or options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            return json.dumps(chunk)

        try:
            async for update in updates:
                is_slow = self._logprobs and update.tokens <= 1  # it may hold the prompt's logprobs
                if data := await asyncio.to_thread(event, update) if is_slow else event(update):
                    yield data
            if options.include_usage:
                yield json.dumps(self._head | {"choices": [], "usage": self._usage()})
        except ApiError as error:  # the status has been sent
            self._notes["failed"] = error.status
            yield error_json(error)
        finally:
            self._note_the_outcome()
        yield "[DONE]"

    def _usage(self) -> dict[str, Any]:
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

    def _note_the_outcome(self) -> None:
        usage = self._usage()
        self._notes |= {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
        self._notes["finish"] = ",".join(sorted({each.finish for each in self._choices}))

    def _choice(self, update: Update) -> dict[str, Any] | None:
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
            if is_first and not isinstance(body, ChatBody):
                choice["prompt_token_ids"] = request.tokens[: request.prompt_length]
        return choice

    def _message(
        self, state: _ChoiceState, parts: list[AnswerPart], is_first: bool
    ) -> dict[str, Any]:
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
