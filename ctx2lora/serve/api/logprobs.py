"""Logprobs in the shapes of OpenAI's two routes."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

from ctx2lora.engine.request import Logprobs, Request
from ctx2lora.engine.text.detokenizer import Spelling
from ctx2lora.engine.text.token_text import Offsets, offsets_in, token_bytes

LEAST = -9999.0  # JSON has no infinity


class LogprobsWriter:
    """Writes the logprobs of one HTTP request's choices."""

    def __init__(self, spelling: Spelling, names_ids: bool) -> None:
        self._names_ids = names_ids  # a token is then called "token_id:N", and not by its text
        self._bytes, self._hidden = cache(partial(token_bytes, spelling)), spelling.hidden
        self._offsets: dict[Request, Offsets] = {}

    def for_chat(self, request: Request, new: slice) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelt = list(self._bytes(token))
            return {"token": self._text(token), "logprob": max(logprob, LEAST), "bytes": spelt}

        def with_the_best(token: int, logprobs: Logprobs) -> dict[str, Any]:
            best = [entry(*each) for each in islice(logprobs.items(), request.params.logprobs)]
            return entry(token, logprobs[token]) | {"top_logprobs": best}

        return {"content": list(map(with_the_best, request.new_tokens[new], request.logprobs[new]))}

    def for_completion(self, request: Request, new: slice, echo: str) -> dict[str, Any]:
        """The first call for a choice includes the prompt's logprobs, if they were asked for."""
        tokens, is_first = request.new_tokens[new], request not in self._offsets
        maps: Sequence[Logprobs | None] = request.logprobs[new]
        add = self._offsets.setdefault(request, Offsets(len(echo))).add
        offsets = [add(b"" if token in self._hidden else self._bytes(token)) for token in tokens]
        if is_first and request.params.prompt_logprobs is not None:
            prompt = request.tokens[: request.prompt_length]
            maps = [None, *(request.parent or request).prompt_logprobs, *maps]
            tokens, offsets = (
                prompt + tokens,
                [*offsets_in(echo, map(self._bytes, prompt)), *offsets],
            )
        pairs = list(zip(tokens, maps, strict=True))
        return {
            "tokens": list(map(self._text, tokens)),
            "token_logprobs": [max(each[token], LEAST) if each else None for token, each in pairs],
            "top_logprobs": [each and self._by_text(each) for each in maps],
            "text_offset": offsets,
        }

    def _by_text(self, logprobs: Logprobs) -> dict[str, float]:
        """If two tokens have the same text, the likelier one is given."""
        by_text: dict[str, float] = {}
        for token, logprob in logprobs.items():
            by_text.setdefault(self._text(token), max(logprob, LEAST))
        return by_text

    def _text(self, token: int) -> str:
        if self._names_ids:
            return f"token_id:{token}"
        return self._bytes(token).decode(errors="replace")
