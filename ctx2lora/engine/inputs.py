"""From a prompt as the user gives it to a request that the engine can take."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.detokenizer import Detokenizer, decoder_of
from ctx2lora.engine.request import Request, SamplingParams
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.tables import checked_text
from ctx2lora.model.text import context_window, end_tokens, templated

# No tokenizer's tokens average more, so a longer text is refused without being tokenised.
MOST_CHARACTERS_A_TOKEN = 64


class TooLong(Ctx2LoraError):
    pass


class Inputs:
    """Errors speak of `subject`, such as "prompt 3". The tokenizer may be None."""

    def __init__(self, core: EngineCore, tokenizer: Any, max_length: int | None = None) -> None:
        model, self._tokenizer = core.runtime.model, tokenizer
        self._decoder = None if tokenizer is None else decoder_of(tokenizer)
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self.end_tokens = frozenset(end_tokens(model, tokenizer))
        limits = {
            "the model's": context_window(model.config),
            "the limit of": max_length,
            "the cache's": core.cache_tokens,
        }
        self.max_length, self._limit = min((size, name) for name, size in limits.items() if size)

    def token_ids(self, prompt: Any, subject: str) -> list[int]:
        """Of a text, a chat, or ids."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str):
            ids = self._encode(prompt, subject, add_special_tokens=True)
        elif is_chat(prompt):
            ids = self._encode(self._chat_text(prompt, subject), subject, add_special_tokens=False)
        elif isinstance(prompt, list | tuple | range):
            ids = list(prompt)
        else:
            raise Ctx2LoraError(
                f"{subject} must be a text, a chat or token ids, not {prompt!r:.40}"
            )
        if not ids:
            raise Ctx2LoraError(f"{subject} has no tokens")
        if {*map(type, ids)} != {int} or not 0 <= min(ids) <= max(ids) < self._vocabulary:
            ids = [self._checked_id(each, subject) for each in ids]
        return ids

    def request(
        self,
        ids: list[int],
        params: SamplingParams,
        subject: str,
        *,
        seed: int | None,
        stops: Sequence[str],
        continues_prompt: bool,
    ) -> Request:
        if len(ids) + params.max_new_tokens > self.max_length:
            raise self._too_long(
                f"{subject} has {len(ids)} tokens; with {params.max_new_tokens} new ones that"
            )
        request = Request(ids, params)
        if seed is not None:
            request.generator = torch.Generator().manual_seed(seed)
        if self._decoder is not None:
            request.detokenizer = Detokenizer(self._decoder, stops, ids if continues_prompt else [])
        elif stops:
            raise Ctx2LoraError("stop strings need a tokenizer")
        return request

    def _checked_id(self, token: Any, subject: str) -> int:
        if (
            isinstance(token, bool)
            or not isinstance(token, Integral)
            or not 0 <= int(token) < self._vocabulary
        ):
            raise Ctx2LoraError(
                f"{subject} has the token id {token!r:.40}, "
                f"but token ids must be between 0 and {self._vocabulary - 1}"
            )
        return int(token)

    def _chat_text(self, turns: Any, subject: str) -> str:
        if getattr(self._tokenizer, "chat_template", None) is None:
            raise Ctx2LoraError(f"{subject} is a chat, but the model has no chat template")
        try:
            return templated(self._tokenizer, turns)
        except Exception as error:  # a template refuses a conversation by raising what it likes
            raise Ctx2LoraError(f"{subject}: the chat template: {first_line(error)}") from error

    def _encode(self, text: str, subject: str, add_special_tokens: bool) -> list[int]:
        if self._tokenizer is None:
            raise Ctx2LoraError(f"{subject} is a text, but the model has no tokenizer; pass one")
        if len(text) > MOST_CHARACTERS_A_TOKEN * self.max_length:
            raise self._too_long(f"{subject} has {len(text)} characters, which")
        text = text and checked_text(text, subject)
        return list(
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def _too_long(self, size: str) -> TooLong:
        advice = "; raise cache_tokens" if self._limit == "the cache's" else ""
        return TooLong(f"{size} is over {self._limit} {self.max_length} tokens{advice}")


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
