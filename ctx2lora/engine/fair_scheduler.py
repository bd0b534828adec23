"""The server's scheduling policy, under which no adapter and no long prompt starves the others."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from ctx2lora.engine.request import Request, Scheduled
from ctx2lora.engine.scheduler import Scheduler
from ctx2lora.runner.kv_cache import CacheLayout


class FairScheduler(Scheduler):
    """This scheduler departs from the order of arrival in three ways.

    - Adapters get equal shares of a full batch, by preemption if need be.
    - While a prompt takes several steps, much shorter prompts get half of each.
    - Requests that fit may overtake one that does not, until it would fit without them.
    """

    def __init__(self, num_blocks: int, batch_size: int, batch_tokens: int) -> None:
        super().__init__(num_blocks, batch_size, batch_tokens)
        self._overtaken: dict[Request, set[Request]] = {}  # by the running request that overtook

    def restart(self, layout: CacheLayout | None = None) -> None:
        super().restart(layout)
        self._overtaken.clear()

    def _release(self, request: Request) -> None:
        super()._release(request)
        self._overtaken.pop(request, None)

    def schedule(self) -> list[Scheduled]:
        if self.waiting:
            self._preempt_for(self._waiting_by_share()[0])
        return super().schedule()

    def _waiting_by_share(self) -> list[Request]:
        """The adapter with the fewest running requests comes first."""
        if len(self.waiting) == 1:  # which is usual, and saves a pass over the batch
            return list(self.waiting)
        shares = Counter(each.load_id for each in self.running)
        return sorted(self.waiting, key=lambda each: shares[each.load_id])

    def _admit_next(self) -> Request | None:
        if not self.waiting or len(self.running) == self.batch_size:
            return None
        for position, request in enumerate(queue := self._waiting_by_share()):
            if not request.waits_for_parent and self._admit(request):
                self._overtaken[request] = set(queue[:position])
                return request
        return None

    def _preempt_for(self, request: Request) -> None:
        """Preempts requests until this one fits. If it cannot be made to fit, it preempts none."""
        if request.pending_row is not None or request.waits_for_parent:
            return
        prefix, candidates = self._cached_prefix(request), self._victims_for(request)
        victims: list[Request] = []

        def fits() -> bool:
            if len(self.running) - len(victims) == self.batch_size:
                return False
            return self.blocks.can_allocate(request.length, prefix, victims)

        while not fits():
            if (victim := next(candidates, None)) is None:
                return
            victims.append(victim)
        for victim in victims:
            self._preempt(victim)
        if victims:
            self._admit(request)

    def _victims_for(self, request: Request) -> Iterator[Request]:
        """Yields the requests that overtook this one, and then the busiest adapter's newest.

        It stops before that adapter would have fewer running than this request's adapter.
        """
        overtakers = [each for each in self.running if request in self._overtaken.get(each, ())]
        yield from reversed(overtakers)
        rest = [each for each in reversed(self.running) if each not in overtakers]
        shares = Counter(each.load_id for each in rest)
        while max(shares.values(), default=0) >= shares[request.load_id] + 2:
            rest.remove(newest := max(rest, key=lambda each: shares[each.load_id]))
            shares[newest.load_id] -= 1
            yield newest

    def _schedule_prefills(self, budget: int) -> list[Scheduled]:
        prefills, step = self._prefills(), []
        if budget <= 0 or (first := next(prefills, None)) is None:
            return []
        if (work := self._work(first, first.num_computed)) > budget:
            # A prompt that is nearly as long may be waiting for the same prefix.
            step = self._fill(self._shortest_prefills(work // 2), budget // 2)
            used = sum((end - start) * self._token_cost(each) for each, start, end in step)
            budget -= min(used, budget // 2)
        return step + self._fill(chain([first], prefills), budget)

    def _shortest_prefills(self, max_work: int) -> Iterator[Request]:
        started = self._started_prefills()
        work = {each: self._work(each, each.num_computed) for each in started}
        for each in self.waiting if len(self.running) < self.batch_size else ():
            if not each.waits_for_parent:
                work[each] = self._work(each, self._cached_prefix(each).num_tokens)
        short = sorted((each for each in work if work[each] <= max_work), key=work.__getitem__)
        return (each for each in short if each in started or self._admit(each))

    def _work(self, request: Request, start: int) -> int:
        return (request.length - start) * self._token_cost(request)
