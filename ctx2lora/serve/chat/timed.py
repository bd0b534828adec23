"""Regular expressions with a limit on their time, since an adapter may bring its own.

Answers are read in the event loop, where a pattern that backtracks would hold up every request.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import regex
from transformers.utils.chat_parsing.response_templates import load_response_template

from ctx2lora.serve.api.protocol import ApiError

# One request's searches may take this much CPU time at a stretch, and each search earns some more.
MAX_SECONDS, SECONDS_PER_SEARCH = 1.0, 1e-4
# Once a stranger's template has used that up, its requests are refused at once for so long.
PAUSE_SECONDS = 60
_paused_until = WeakKeyDictionary[Any, float]()  # by tokenizer


class TooSlow(ApiError):
    def __init__(self) -> None:
        super().__init__(400, "the response template takes too long to match", "model")


class Budget:
    """The time that one request's patterns have left.

    `stranger` is the adapter's own tokenizer, if the patterns come from one.
    """

    def __init__(self, stranger: Any = None) -> None:
        self._seconds_left, self._stranger = MAX_SECONDS, stranger

    def compile(self, pattern: str) -> "TimedPattern":
        return TimedPattern(regex.compile(pattern, regex.DOTALL), self)

    def load(self, response_template: Mapping[str, Any]) -> Any:
        """A template for transformers' parser, whose markers are searched within the budget."""
        loaded: Any = load_response_template(dict(response_template))
        for field in loaded.fields.values():
            field.open_re = field.open_re and TimedPattern(field.open_re, self)
            field.close_re = field.close_re and TimedPattern(field.close_re, self)
        return loaded

    def spend(self, search: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        is_strangers = self._stranger is not None
        is_paused = is_strangers and time.monotonic() < _paused_until.get(self._stranger, 0)
        if self._seconds_left <= 0 or is_paused:
            raise TooSlow
        start = time.thread_time()
        try:
            # `regex` counts the CPU time of all threads, so its timeout is only the last resort.
            return search(*arguments, **options, timeout=2 * MAX_SECONDS, concurrent=False)
        except TimeoutError:
            self._seconds_left = 0
            raise TooSlow from None
        finally:
            elapsed = time.thread_time() - start - SECONDS_PER_SEARCH
            self._seconds_left = min(self._seconds_left - elapsed, MAX_SECONDS)
            if self._seconds_left <= 0 and is_strangers:
                _paused_until[self._stranger] = time.monotonic() + PAUSE_SECONDS


class TimedPattern:
    def __init__(self, compiled: "regex.Pattern[str]", budget: Budget) -> None:
        self._compiled, self._budget, self.pattern = compiled, budget, compiled.pattern

    def search(self, *arguments: Any, **options: Any) -> Any:
        return self._budget.spend(self._compiled.search, *arguments, **options)

    def match(self, *arguments: Any, **options: Any) -> Any:
        return self._budget.spend(self._compiled.match, *arguments, **options)

    def matches(self, text: str, start: int = 0) -> list["regex.Match[str]"]:
        def find_all(**options: Any) -> list["regex.Match[str]"]:
            return list(self._compiled.finditer(text, start, **options))

        return list(self._budget.spend(find_all))
