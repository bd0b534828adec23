"""An answer's text as the parts of a message."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Function = Mapping[str, Any]  # as OpenAI describes one


class AnswerPart(NamedTuple):
    """The next piece of an answer.

    Its kind is "content", "reasoning", "name", which begins a call, or "arguments". An "id" that
    the model has given a call comes before its name.
    """

    kind: str
    text: str


class AnswerReader:
    """It is fed the text of one token at a time. This base class takes it all as content."""

    reasoning_tokens = 0

    def feed(self, text: str, is_last: bool) -> Iterator[AnswerPart]:
        yield AnswerPart("content", text)
