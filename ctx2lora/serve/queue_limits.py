"""How much the server has accepted and not yet finished."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ctx2lora.serve.api.protocol import ApiError
from ctx2lora.serve.settings import Limits


@dataclass
class Booking:
    """One request's."""

    owner: Hashable
    answers: int  # that have not ended
    places: int  # that it holds. They are fewer than its answers if no more were free


class Places:
    """Each answer takes one, and a request needs one to be free. Only the event loop uses this."""

    def __init__(self, limits: Limits) -> None:
        self.count = limits.batch_size + limits.queue
        self.reserve = limits.queue // 4  # for other models, when one has most of the places
        self._answers_of: Counter[Hashable] = Counter()
        self.requests = self.answers = self._taken = 0

    def take(self, owner: Hashable, answers: int) -> Booking:
        most = max(self._answers_of.values(), default=0)
        is_crowded_out = most > max(self.count // 2, 2 * self._answers_of[owner])
        if self.answers < self.count:
            places = min(answers, self.count - self._taken)
        elif is_crowded_out and (free := self.count + self.reserve - self._taken) > 0:
            places = min(answers, max(free // 2, 1))  # so that no request takes the whole reserve
        else:
            raise ApiError(429, f"{self.answers} answers are running or waiting", code="queue_full")
        self._answers_of[owner] += answers
        self.requests += 1
        self.answers += answers
        self._taken += places
        return Booking(owner, answers, places)

    def leave(self, booking: Booking, answers: int = 1) -> None:
        booking.answers -= answers
        freed = max(booking.places - booking.answers, 0)
        booking.places -= freed
        self._answers_of -= Counter({booking.owner: answers})
        self.requests -= not booking.answers
        self.answers -= answers
        self._taken -= freed

    @contextmanager
    def one(self, owner: Hashable) -> Iterator[None]:
        """For work that generates nothing."""
        booking = self.take(owner, 1)
        try:
            yield
        finally:
            self.leave(booking)
