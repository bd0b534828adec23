"""The regular expressions of an adapter's config, which must not be able to hang the process."""

import re
import time
from collections.abc import Iterable
from typing import Any

import regex

from ctx2lora.errors import Ctx2LoraError

# Matching has a budget of CPU time. It holds at most MAX_SECONDS, and each module that is matched
# refills it by SECONDS_PER_MODULE.
MAX_SECONDS, SECONDS_PER_MODULE = 2.0, 0.02
# `regex` expands a counted repeat, so a pattern's size is its length times all its counts.
MAX_SIZE, MAX_PATTERNS = 250_000, 100_000  # in one field
_COUNTED_REPEAT = re.compile(r"\{([\d\s]*\d)")
_MODULE_PATH = re.compile(r"\^?[\w.]{0,256}")


class Patterns:
    """The expressions of one field, each put into `template`.

    Python's `re` cannot be stopped, and holds up all threads. So it gets only plain module paths,
    of which a config may have thousands, and the slower `regex` gets the rest, with a timeout.
    """

    def __init__(self, field: str, expressions: Iterable[str], template: str = "{}") -> None:
        self._field, self._seconds_left = field, MAX_SECONDS
        self._patterns: list[re.Pattern[str] | regex.Pattern[str]] = []
        size = 0
        try:
            for expression in expressions:
                is_plain = _MODULE_PATH.fullmatch(expression) is not None
                size += 0 if is_plain else _expanded_size(expression)
                if size > MAX_SIZE or len(self._patterns) == MAX_PATTERNS:
                    raise OverflowError("it is too long, or repeats too often")
                pattern = template.format(expression)
                self._patterns.append(
                    re.compile(pattern) if is_plain else regex.compile(pattern, cache_pattern=False)
                )
        except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
            cause = getattr(error, "msg", error)
            raise Ctx2LoraError(f"{field} holds a broken regular expression: {cause}") from None

    def first_match(self, path: str, *, whole: bool = False) -> tuple[int, Any] | None:
        """The index of the first pattern that matches at the start of the path, and its match."""
        if not self._patterns:
            return None
        allowed = min(self._seconds_left + SECONDS_PER_MODULE, MAX_SECONDS)
        deadline = time.thread_time() + allowed
        try:
            found = self._search(path, whole, deadline)
        except (TimeoutError, MemoryError):
            found, deadline = None, 0
        self._seconds_left = max(deadline - time.thread_time(), 0)
        if not self._seconds_left:
            raise Ctx2LoraError(
                f"{self._field} holds a regular expression that takes too long to match; "
                "simplify it, or list the modules"
            )
        return found

    def _search(self, path: str, whole: bool, deadline: float) -> tuple[int, Any] | None:
        for index, pattern in enumerate(self._patterns):
            match: Any
            if isinstance(pattern, re.Pattern):
                match = pattern.fullmatch(path) if whole else pattern.match(path)
            elif time.thread_time() > deadline:
                raise TimeoutError
            else:
                match = (pattern.fullmatch if whole else pattern.match)(path, timeout=MAX_SECONDS)
            if match:
                return index, match
        return None


def _expanded_size(expression: str) -> int:
    size = len(expression)
    for digits in _COUNTED_REPEAT.findall(expression):
        size = min(size * max(int("".join(digits.split())), 1), MAX_SIZE + 1)
    return size
