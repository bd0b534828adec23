"""From tokens to text as they come, up to a stop string."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice, product, repeat
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models

BROKEN = "\ufffd"
_CHARACTER_TOKENS = 4  # at most, where a tokenizer spells a character in bytes


class Spelling(NamedTuple):
    """What it takes to turn one tokenizer's tokens into text."""

    decoder: Tokenizer  # what `DecodeStream` takes
    hidden: Mapping[int, str]  # the special tokens, which the text leaves out


def make_spelling(tokenizer: Any) -> Spelling:
    """A tokenizer that is written in Python is wrapped, so that `DecodeStream` can use it."""
    added = tokenizer.added_tokens_decoder.items()
    hidden = {number: token.content for number, token in added if token.special}
    if isinstance(backend := getattr(tokenizer, "backend_tokenizer", None), Tokenizer):
        return Spelling(backend, hidden)
    shell = Tokenizer(models.WordLevel({str(n): n for n in range(len(tokenizer))}, "0"))
    shell.decoder = decoders.Decoder.custom(_PythonDecoder(tokenizer))
    return Spelling(shell, hidden)


class _PythonDecoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def decode_chain(self, numbers: list[str]) -> list[str]:
        options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
        return [self._tokenizer.decode([*map(int, numbers)], **options)]


class Detokenizer:
    """Decodes one answer token by token, and holds back text that may begin a stop string.

    A stop string is looked for in the text, and also in the text with its special tokens spelt out.
    """

    def __init__(
        self,
        spelling: Spelling,
        stops: Sequence[str],
        before: Sequence[int],
        shown_tokens: Collection[int] = (),
    ) -> None:
        """`before` are the tokens that the text continues, if it does. Of the special tokens, only
        `shown_tokens` are part of the text.
        """
        (self._decoder, self._hidden), self._stops = spelling, stops
        self._shown_tokens = shown_tokens
        shown = islice((token for token in reversed(before) if token not in self._hidden), 16)
        context, self._pending = _context(self._decoder, [*shown][::-1])  # with no text yet
        self._stream = decoders.DecodeStream(ids=context, skip_special_tokens=False)
        self._unsent = list(self._pending)
        # What may be the beginning of a stop string: characters, and whether each is shown.
        self._held: list[tuple[str, bool]] = []
        self.is_stopped = False

    def add(self, token: int, is_last: bool, is_end: bool = False, may_stop: bool = True) -> str:
        """Returns the text that this token makes certain. An end token is never part of it."""
        is_hidden = is_end or (token in self._hidden and token not in self._shown_tokens)
        text = "" if is_hidden else self._step(token)
        if is_last or is_end:
            text += self._decoder.decode(self._pending, skip_special_tokens=False)
        if not self._stops or not may_stop:
            return text
        hidden = (self._hidden.get(token) or self._decoder.decode([token])) if is_hidden else ""
        self._held += [*zip(text, repeat(True)), *zip(hidden, repeat(False))]
        spelt = range(len(self._held))
        shown = [at for at in spelt if self._held[at][1]]
        views = [
            (indices, "".join(self._held[at][0] for at in indices)) for indices in (shown, spelt)
        ]
        ends = [
            indices[at] for indices, view in views for s in self._stops if (at := view.find(s)) >= 0
        ]
        self.is_stopped = bool(ends)
        if not (ends or is_last or is_end):
            ends = [
                index
                for indices, view in views
                for at, index in enumerate(indices)
                if any(stop.startswith(view[at:]) for stop in self._stops)
            ]
        end = min(ends, default=len(self._held))
        certain, self._held = self._held[:end], self._held[end:]
        return "".join(character for character, is_shown in certain if is_shown)

    def _step(self, token: int) -> str:
        self._pending.append(token)
        # The stream takes a bare id about twice as fast as a list of one.
        tokens: int | list[int] = [*self._unsent, token] if self._unsent else token
        self._unsent = []
        try:
            text: str | None = self._stream.step(self._decoder, tokens)
        except Exception:  # a stray byte has changed how the bytes before it are spelt
            self._stream = decoders.DecodeStream(skip_special_tokens=False)
            text = self._stream.step(self._decoder, self._pending)
        if text is not None:
            self._pending = []
        return text or ""


def _context(decoder: Tokenizer, before: Sequence[int]) -> tuple[list[int], list[int]]:
    """Splits the prompt's end into some whole characters, and the tokens of an unfinished one.

    The stream starts with the first part, since a token may be spelt differently at a text's start.
    """
    text = decoder.decode(list(before))
    # A prompt may hold that very character, and then it is spelt as the tokenizer would spell it.
    is_whole = (
        text[-1:] == BROKEN
        and decoder.encode(text, add_special_tokens=False).ids[-2:] == before[-2:]
    )
    for cut, extra in product(range(_CHARACTER_TOKENS), repeat=2):
        end = max(len(before) - cut, 0)
        context = list(before[max(end - _CHARACTER_TOKENS - extra, 0) : end])
        text = decoder.decode(context)
        if BROKEN not in (text[:1], text[-1:]):
            return context, [] if is_whole else list(before[end:])
    return [], []
