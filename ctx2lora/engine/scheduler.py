"""Continuous batching: which tokens of which requests the next step computes."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from ctx2lora.engine.kept_states import KeptStates
from ctx2lora.engine.request import Request, Scheduled
from ctx2lora.runner.kv_cache import BlockManager, CacheLayout, PagedGroup, Prefix
from ctx2lora.runner.sequence import fill_step
from ctx2lora_kernels.core import BLOCK_SIZE

MAX_SCORED_TOKENS = 512  # that get prompt logprobs in one step, since each has a row of logits


@dataclass
class SchedulerStats:
    prompt_tokens: int = 0  # that were looked up in the prefix cache
    cached_tokens: int = 0  # that were found there
    preemptions: int = 0


class Scheduler:
    """First come, first served. A step takes all decodes, and then prompts, a long one in chunks.

    When the blocks run out, the newest request is preempted, and later computed again. Each request
    must fit the cache alone, so the oldest always advances and all of them finish.
    """

    def __init__(self, num_blocks: int, batch_size: int, batch_tokens: int) -> None:
        self._use(CacheLayout([PagedGroup(num_blocks)]))  # until `restart` says otherwise
        self.stats = SchedulerStats()
        self.batch_size, self.batch_tokens = batch_size, batch_tokens
        self.running: list[Request] = []  # the oldest first
        self.waiting: deque[Request] = deque()

    def schedule(self) -> list[Scheduled]:
        """The step's tokens count as computed from here on. Call `settle` once it has run.

        If some of them could not be computed, call `restart`.
        """
        if self.blocks.layout.rope_limit is not None:
            self._requeue_those_that_turn_long()
        step = self._schedule_decodes()
        return step + self._schedule_prefills(self.batch_tokens - len(step))

    def settle(self, has_succeeded: bool) -> None:
        if self._kept is not None:
            self._kept.settle(has_succeeded)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def restart(self, layout: CacheLayout | None = None) -> None:
        """Forgets all that the cache holds. Running requests wait to be computed again."""
        self._use(layout or self.blocks.layout)
        for request in self.running:
            request.forget_cache()
        self.waiting.extendleft(reversed(self.running))
        self.running = []

    def _use(self, layout: CacheLayout) -> None:
        self.blocks = BlockManager(layout)
        self._kept = KeptStates(self.blocks.places) if layout.num_places else None

    def _requeue_those_that_turn_long(self) -> None:
        """Past LongRoPE's limit, all of a request's keys have other frequencies."""
        for request in self.running[::-1]:
            if request.info is not None and request.info.is_long != self.blocks.is_long(request):
                self._release(request)
                self.waiting.appendleft(request)

    def _schedule_decodes(self) -> list[Scheduled]:
        """It also moves the windows of the prompts under way, so that the oldest get room first."""
        step = []
        for request in self.running:  # preemption shortens this list, but only from its end
            # This runs for every row of every step, so it does without `Request`'s properties.
            start, is_pending = request.num_computed, request.pending_row is not None
            if len(request.tokens) + is_pending != (end := start + 1):
                self._make_room(request)
                continue
            if is_pending and end - request.prompt_length >= request.params.max_new_tokens:
                continue  # the GPU is sampling its last token
            # Inside a block, only the first decode has work: the window leaves the prompt behind.
            if start % BLOCK_SIZE and end % BLOCK_SIZE and start > request.admitted_length:
                request.num_computed = end
                step.append(Scheduled(request, start, end))
            elif self._make_room(request):
                request.num_computed = end
                step.append(self._scheduled(request, start, end))
        return step

    def _schedule_prefills(self, budget: int) -> list[Scheduled]:
        return self._fill(self._prefills(), budget)

    def _prefills(self) -> Iterator[Request]:
        """Yields the prompts under way, and then admits new ones, until one has been cut short."""
        started = deque(self._started_prefills())
        while request := started.popleft() if started else self._admit_next():
            yield request
            if request.num_computed < request.length:
                return

    def _started_prefills(self) -> list[Request]:
        unfinished = (each for each in self.running if each.num_computed < len(each.tokens))
        return [each for each in unfinished if each.length - each.num_computed > 1]

    def _fill(self, requests: Iterator[Request], budget: int) -> list[Scheduled]:
        return [self._scheduled(*span) for span in fill_step(requests, budget, self._token_cost)]

    def _token_cost(self, request: Request) -> int:
        return -(-self.batch_tokens // MAX_SCORED_TOKENS) if request.is_scoring else 1

    def _scheduled(self, request: Request, start: int, end: int) -> Scheduled:
        """Publishes the blocks that these tokens fill, before they have been computed.

        A step writes all keys before it reads any, so its later requests can share these blocks.
        """
        # On a GPU the token before `start` may not have been read back in the last step, so its
        # block may have no prefix-cache hash yet.
        first, num_known = max(start - 1, 0) // BLOCK_SIZE, min(end, len(request.tokens))
        if first < num_known // BLOCK_SIZE:
            self.blocks.publish(request.block_tables, first, request.block_keys(num_known)[first:])
        if self._kept is not None:
            self._kept.schedule(request, start, end)
        return Scheduled(request, start, end)

    def _admit_next(self) -> Request | None:
        if not self.waiting or len(self.running) == self.batch_size:
            return None
        request = self.waiting[0]
        return request if not request.waits_for_parent and self._admit(request) else None

    def _admit(self, request: Request) -> bool:
        """A request gets blocks for all its tokens at once, or it would soon be preempted."""
        # A request with a pending token was preempted in this very step.
        if request.pending_row is not None or len(self.running) == self.batch_size:
            return False
        prefix = self._cached_prefix(request)
        if self._waits_for_state(request, prefix):
            return False
        if not self.blocks.can_allocate(request.length, prefix):
            return False
        self.blocks.allocate(request, prefix)
        request.admitted_length = request.length
        if self._kept is not None:
            self._kept.plan(request, prefix)
        if request.admitted_at is None:
            request.admitted_at, request.cached_tokens = time.monotonic(), request.num_computed
            if request.parent is None:
                self.stats.prompt_tokens += request.prompt_length
                self.stats.cached_tokens += request.cached_tokens
        elif not request.num_generated:
            # Blocks that it filled itself before a preemption do not count as prefix-cache hits.
            request.cached_tokens = min(request.cached_tokens, request.num_computed)
        self.waiting.remove(request)
        self.running.append(request)
        return True

    def _waits_for_state(self, request: Request, prefix: Prefix) -> bool:
        """Whether it can resume from further on if it waits for one step."""
        if self._kept is None or prefix.num_seen == prefix.num_tokens:
            return False
        keys = request.block_keys(prefix.num_seen)
        return self._kept.is_coming(keys[prefix.num_tokens // BLOCK_SIZE :])

    def _cached_prefix(self, request: Request) -> Prefix:
        """The prefix ends before the first token whose logits are wanted."""
        request.set_rope_regime(self.blocks.is_long(request))
        limit = request.num_scores if request.is_scoring else len(request.tokens) - 1
        return self.blocks.find_prefix(request.block_keys(limit))

    def _make_room(self, request: Request) -> bool:
        """Preempts the newest requests until there is room. False if this one had to go too."""
        while not self.blocks.extend(request):
            self._preempt(newest := self.running[-1])
            if newest is request:
                return False
        return True

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)
        self.stats.preemptions += 1

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        self.blocks.release(request)
        request.rule_table = None
