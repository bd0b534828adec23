"""The limit on how many answers the server has accepted and not yet finished."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ctx2lora.serve.api.protocol import ApiError
from ctx2lora.serve.settings import Limits


@dataclass
class Ticket:
    """What one HTTP request holds."""

    owner: Hashable
    answers: int  # that have not ended
    permits: int  # fewer than its answers, if no more were free


class QueueLimiter:
    """A request is accepted if one permit is free, and takes up to one for each of its answers.

    Only the event loop uses this class.
    """

    def __init__(self, limits: Limits) -> None:
        self.count = limits.batch_size + limits.queue
        self.reserve = limits.queue // 4  # for other models, when one has most of the permits
        self._answers_by_owner: Counter[Hashable] = Counter()
        self.requests = self.answers = self._taken = 0

    def take(self, owner: Hashable, answers: int) -> Ticket:
        most = max(self._answers_by_owner.values(), default=0)
        is_crowded_out = most > max(self.count // 2, 2 * self._answers_by_owner[owner])
        if self.answers < self.count:
            permits = min(answers, self.count - self._taken)
        elif is_crowded_out and (free := self.count + self.reserve - self._taken) > 0:
            permits = min(answers, max(free // 2, 1))  # so that no request takes the whole reserve
        else:
            raise ApiError(429, f"{self.answers} answers are running or waiting", code="queue_full")
        self._answers_by_owner[owner] += answers
        self.requests += 1
        self.answers += answers
        self._taken += permits
        return Ticket(owner, answers, permits)

    def leave(self, ticket: Ticket, answers: int = 1) -> None:
        ticket.answers -= answers
        freed = max(ticket.permits - ticket.answers, 0)
        ticket.permits -= freed
        self._answers_by_owner -= Counter({ticket.owner: answers})
        self.requests -= not ticket.answers
        self.answers -= answers
        self._taken -= freed

    @contextmanager
    def one(self, owner: Hashable) -> Iterator[None]:
        """Holds a permit during work that generates nothing."""
        ticket = self.take(owner, 1)
        try:
            yield
        finally:
            self.leave(ticket)
