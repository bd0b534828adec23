"""SentencePiece's BPE, which has a score for each token and no list of merges.

llama.cpp joins, again and again, the two neighbours that make the token with the best score, and
among equals the leftmost. `tokenizers` takes a list of merges in which no two are equal. The two
agree unless scores tie, and for such a vocabulary `LeftmostFirst` cuts the text.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise
from typing import Any

_SLICES_AT_ONCE = 32

Merge = tuple[str, str]


def derive_merges(scores: Mapping[str, float]) -> list[Merge]:
    """Each way to make a token of two symbols, the best first. Any character is a symbol.

    Among equals the longest left part comes first, so that a run of spaces grows from the left.
    """
    merges = [
        (token[:cut], token[cut:])
        for token in scores
        for cut in range(1, len(token))
        if (cut == 1 or token[:cut] in scores) and (cut == len(token) - 1 or token[cut:] in scores)
    ]
    return sorted(merges, key=lambda merge: (-scores[merge[0] + merge[1]], -len(merge[0])))


def has_harmful_ties(merges: Collection[Merge], scores: Mapping[str, float]) -> bool:
    """Whether the order of `merges` can differ from llama.cpp's choice of the leftmost.

    The ways to make one token never compete, since its characters always join in the same order.
    Llama's runs of 2, 3, 4, ... spaces tie, but the order of `derive_merges` is right for them.
    """
    by_score = defaultdict(set)
    for left, right in merges:
        by_score[scores[left + right]].add(left + right)
    for tied in by_score.values():
        character = next(iter(tied))[0]
        if len(tied) > 1 and not all(character * n in tied for n in range(2, len(tied) + 2)):
            return True
    return False


class LeftmostFirst:
    """A pre-tokenizer for `tokenizers` that leaves pieces of one token, or of one character.

    It runs in Python, which is about ten times slower than the library's merges.
    """

    def __init__(self, scores: Mapping[str, float]) -> None:
        self._scores = scores

    def pre_tokenize(self, text: Any) -> None:
        text.split(lambda _, part: _slices(part, self._lengths(part.normalized)))

    def _lengths(self, text: str) -> list[int]:
        # A symbol is known by where it starts. One that has been joined to another has no end.
        ends = [*range(1, len(text) + 1)]
        previous = [*range(-1, len(text))]
        queue: list[tuple[float, int, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and (middle := ends[start]) < len(text):
                score = self._scores.get(text[start : ends[middle]])
                if score is not None:
                    heapq.heappush(queue, (-score, start, middle, ends[middle]))

        for start in range(len(text)):
            offer(start)
        while queue:
            _, start, middle, end = heapq.heappop(queue)
            if ends[start] == middle and ends[middle] == end:
                ends[start], ends[middle], previous[end] = end, 0, start
                offer(previous[start])
                offer(start)
        return [end - start for start, end in enumerate(ends) if end]


def _slices(text: Any, lengths: list[int]) -> list[Any]:
    """A slice costs as much as the text that it is taken from, so a long text is halved first."""
    if len(lengths) <= _SLICES_AT_ONCE:
        return [text[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
    left, right = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
    return _slices(text[: sum(left)], left) + _slices(text[sum(left) :], right)
