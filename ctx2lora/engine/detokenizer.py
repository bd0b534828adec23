"""From tokens to text as they come, up to a stop string."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from tokenizers import Tokenizer, decoders, models

_BROKEN = "\ufffd"
_CHARACTER_TOKENS = 4  # at most, where a tokenizer spells a character in bytes


def decoder_of(tokenizer: Any) -> Tokenizer:
    """What `DecodeStream` takes. A tokenizer that is written in Python gets a shell around it."""
    if isinstance(backend := getattr(tokenizer, "backend_tokenizer", None), Tokenizer):
        return backend
    shell = Tokenizer(models.WordLevel({str(n): n for n in range(len(tokenizer))}, "0"))
    shell.decoder = decoders.Decoder.custom(_PythonDecoder(tokenizer))
    return shell


class _PythonDecoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def decode_chain(self, numbers: list[str]) -> list[str]:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [self._tokenizer.decode([*map(int, numbers)], **options)]


class Detokenizer:
    def __init__(self, decoder: Tokenizer, stops: Sequence[str], before: Sequence[int]) -> None:
        """`before` are the tokens that the text continues, if it does."""
        self._decoder, self._stops = decoder, stops
        context, self._pending = _context(decoder, before)  # pending tokens have given no text yet
        self._stream = decoders.DecodeStream(ids=context, skip_special_tokens=True)
        self._unsent = list(self._pending)
        self._held = ""  # text that may be the beginning of a stop string
        self.is_stopped = False

    def add(self, token: int | None, is_last: bool) -> str:
        """The text that is now certain."""
        if token is not None:
            self._held += self._step(token)
        if is_last:
            self._held += self._decoder.decode(self._pending)
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self.is_stopped = True
            return self._held[: min(found)]
        end = len(self._held)
        if self._stops and not is_last:
            starts = (at for at in range(end) for s in self._stops if s.startswith(self._held[at:]))
            end = next(starts, end)
        certain, self._held = self._held[:end], self._held[end:]
        return certain

    def _step(self, token: int) -> str:
        self._pending.append(token)
        tokens, self._unsent = [*self._unsent, token], []
        try:
            text: str | None = self._stream.step(self._decoder, tokens)
        except Exception:  # a stray byte has changed how the bytes before it are spelt
            self._stream = decoders.DecodeStream(skip_special_tokens=True)
            text = self._stream.step(self._decoder, self._pending)
        if text is not None:
            self._pending = []
        return text or ""


def _context(decoder: Tokenizer, before: Sequence[int]) -> tuple[list[int], list[int]]:
    """A token may be spelt differently at the start of a text, so some whole characters go before
    it. Those tokens, and the ones after them, which begin a character and do not finish it.
    """
    for cut, extra in product(range(_CHARACTER_TOKENS), repeat=2):
        end = max(len(before) - cut, 0)
        context = list(before[max(end - _CHARACTER_TOKENS - extra, 0) : end])
        text = decoder.decode(context)
        if _BROKEN not in (text[:1], text[-1:]):
            return context, list(before[end:])
    return [], []
