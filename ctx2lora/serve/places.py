"""How much the server has accepted and not yet finished."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ctx2lora.serve.protocol import ApiError
from ctx2lora.serve.settings import Limits


class Places:
    """Each answer takes one, and a request needs one to be free. Only the event loop uses this."""

    def __init__(self, limits: Limits) -> None:
        self.count = limits.batch_size + limits.queue
        self.reserve = limits.queue // 4  # for other models, when one has most of the places
        self._taken: Counter[str] = Counter()
        self.requests = self.answers = 0

    def take(self, model: str, answers: int) -> None:
        most = max(self._taken.values(), default=0)
        is_crowded_out = most > max(self.count // 2, 2 * self._taken[model])
        if self.answers >= self.count + self.reserve * is_crowded_out:
            raise ApiError(429, f"{self.answers} answers are running or waiting", code="queue_full")
        self._taken[model] += answers
        self.requests, self.answers = self.requests + 1, self.answers + answers

    def leave(self, model: str, is_last: bool, answers: int = 1) -> None:
        self._taken -= Counter({model: answers})
        self.requests, self.answers = self.requests - is_last, self.answers - answers

    @contextmanager
    def one(self) -> Iterator[None]:
        """For work that generates nothing."""
        self.take("", 1)
        try:
            yield
        finally:
            self.leave("", is_last=True)
