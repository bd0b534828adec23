"""Answers in OpenAI's shapes, whole or as server-sent events."""

import json
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, Response, StreamingResponse

from ctx2lora.serve.protocol import ApiError, Chat, Generation
from ctx2lora.serve.service import Answer, Update


async def respond(body: Generation, answer: Answer) -> Response:
    shape = _Shape(body, answer)
    if body.stream:
        events = (f"data: {each}\n\n" async for each in _events(shape, body, answer))
        return StreamingResponse(events, media_type="text/event-stream")
    updates = [update async for update in answer.updates]
    return JSONResponse(shape.whole(updates))


async def _events(shape: "_Shape", body: Generation, answer: Answer) -> AsyncIterator[str]:
    pending, is_first = [], True
    try:
        async for update in answer.updates:
            pending.append(update)
            if update.text or update.finish or is_first:
                yield json.dumps(shape.chunk(pending, is_first))
                pending, is_first = [], False
        if body.stream_options.include_usage:
            yield json.dumps(shape.head | {"choices": [], "usage": shape.usage()})
    except ApiError as error:  # the status has been sent
        yield json.dumps(error.body)
    yield "[DONE]"


class _Shape:
    def __init__(self, body: Generation, answer: Answer) -> None:
        self._body, self._request = body, answer.request
        self._is_chat = isinstance(body, Chat)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self.head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{answer.id}",
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self, updates: list[Update]) -> dict[str, Any]:
        choice = self._choice(updates, "message", {"role": "assistant"})
        return self.head | {"choices": [choice], "usage": self.usage()}

    def chunk(self, updates: list[Update], is_first: bool) -> dict[str, Any]:
        role = {"role": "assistant"} if is_first else {}
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return self.head | {"choices": [self._choice(updates, "delta", role)]} | usage

    def usage(self) -> dict[str, Any]:
        """Once the request has ended."""
        request = self._request
        return {
            "prompt_tokens": request.prompt_length,
            "completion_tokens": len(request.new_tokens),
            "total_tokens": len(request.tokens),
            "prompt_tokens_details": {"cached_tokens": request.cached_tokens},
        }

    def _choice(self, updates: list[Update], key: str, role: dict[str, str]) -> dict[str, Any]:
        text = "".join(update.text for update in updates)
        choice: dict[str, Any] = {"index": 0, "logprobs": None, "finish_reason": updates[-1].finish}
        choice |= {key: role | {"content": text}} if self._is_chat else {"text": text}
        if self._body.return_token_ids:
            choice["token_ids"] = [token for update in updates for token in update.tokens]
        return choice
