"""Cutting a text into pieces, at the ends of sentences where it can."""

import re
from collections.abc import Callable, Iterator

_SENTENCE_END = re.compile(
    r"(?<=\w\w[.!?])(?=\s)|(?<=[)\"”][.!?])(?=\s)|(?=\n[ \t]*\n)"
    r"|(?<=[。！？])"  # noqa: RUF001
)


def sentences(text: str) -> list[str]:
    """Splits a text into sentences, and loses none of its characters."""
    return [each for each in _SENTENCE_END.split(text) if each]


def pieces(text: str, limit: int, measure: Callable[[str], int]) -> list[str]:
    """Cuts a text into pieces of about equal size.

    In each, the sentences add up to at most `limit`.
    """
    if measure(text) <= limit:
        return [text.strip()]
    units = [unit for each in sentences(text) for unit in _halved(each, limit, measure)]
    total = sum(size for _, size in units)
    usual, made, length = total / -(-total // limit), [""], 0
    for unit, size in units:
        if length + size > limit or length >= usual:
            made, length = [*made, ""], 0
        made[-1] += unit
        length += size
    return [piece.strip() for piece in made if piece.strip()]


def _halved(text: str, limit: int, measure: Callable[[str], int]) -> Iterator[tuple[str, int]]:
    if (size := measure(text)) <= limit or len(text) == 1:
        yield text, size
        return
    middle = max(text.rfind(" ", len(text) // 4, len(text) // 2 + 4), 0) or len(text) // 2
    yield from _halved(text[:middle], limit, measure)
    yield from _halved(text[middle:], limit, measure)
