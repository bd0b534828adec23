"""From tokens to text as they come, up to a stop string."""

from collections.abc import Sequence
from typing import Any

# A tokenizer may spell a token differently at the start of a text, so some earlier ones go along.
CONTEXT_TOKENS = 4


class Transcript:
    def __init__(self, tokenizer: Any, stops: Sequence[str], before: Sequence[int]) -> None:
        """`before` are the tokens that the text continues, if it does."""
        self._tokenizer, self._stops = tokenizer, stops
        self._window = list(before[-CONTEXT_TOKENS:])
        self._spelt = len(self._window)  # the tokens of the window that are in the text already
        self._held = ""  # text that may be the beginning of a stop string
        self.is_stopped = False

    def add(self, token: int | None, is_last: bool) -> str:
        """The text that is now certain."""
        self._window += [] if token is None else [token]
        known, whole = self._decode(self._window[: self._spelt]), self._decode(self._window)
        if len(whole) > len(known) and (is_last or not whole.endswith("\ufffd")):
            self._held += whole[len(known) :]
            self._window = self._window[self._spelt :]
            self._spelt = len(self._window)
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self.is_stopped = True
            return self._held[: min(found)]
        unsure = (
            at
            for at in range(len(self._held))
            if not is_last and any(stop.startswith(self._held[at:]) for stop in self._stops)
        )
        end = next(unsure, len(self._held))
        certain, self._held = self._held[:end], self._held[end:]
        return certain

    def _decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(ids, **options))
