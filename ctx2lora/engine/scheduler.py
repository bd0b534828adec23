"""Continuous batching: which tokens of which requests the next step computes."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from ctx2lora.engine.request import Request, Scheduled
from ctx2lora.runner.kv_cache import BlockManager, BlockTables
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
        self.blocks = BlockManager(num_blocks, num_groups=1)  # until `restart` says otherwise
        self.stats = SchedulerStats()
        self.batch_size, self.batch_tokens = batch_size, max(batch_tokens, batch_size)
        self.running: list[Request] = []  # the oldest first
        self.waiting: deque[Request] = deque()

    def schedule(self) -> list[Scheduled]:
        """The step's tokens count as computed from here on. If it then fails, call `restart`."""
        step = self._schedule_decodes()
        return step + self._schedule_prefills(self.batch_tokens - len(step))

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def restart(self, num_groups: int | None = None) -> None:
        """Forgets all that the cache holds. Running requests wait to be computed again."""
        self.blocks = BlockManager(self.blocks.num_blocks, num_groups or self.blocks.num_groups)
        for request in self.running:
            request.block_tables, request.num_computed = [], 0
        self.waiting.extendleft(reversed(self.running))
        self.running = []

    def _schedule_decodes(self) -> list[Scheduled]:
        step = []
        for request in self.running:  # preemption shortens this list, but only from its end
            # This runs for every row of every step, so it does without `Request`'s properties.
            start, is_pending = request.num_computed, request.pending_row is not None
            if len(request.tokens) + is_pending != (end := start + 1):
                continue
            if is_pending and end - request.prompt_length >= request.params.max_new_tokens:
                continue  # the GPU is sampling its last token
            if start % BLOCK_SIZE and end % BLOCK_SIZE:  # it neither needs a block nor fills one
                request.num_computed = end
                step.append(Scheduled(request, start, end))
            elif start % BLOCK_SIZE or self._append_block(request):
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
        if (tables := self.blocks.allocate(request.length, prefix)) is None:
            return False
        request.block_tables, request.num_computed = tables, len(prefix[0]) * BLOCK_SIZE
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

    def _cached_prefix(self, request: Request) -> BlockTables:
        """The prefix ends before the first token whose logits are wanted."""
        limit = request.num_scores if request.is_scoring else len(request.tokens) - 1
        return self.blocks.find_prefix(request.block_keys(limit))

    def _append_block(self, request: Request) -> bool:
        """Preempts the newest requests until there is room. False if this one had to go too."""
        while not self.blocks.extend(request.block_tables, request.length):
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
        self.blocks.release(request.block_tables)
        request.block_tables, request.num_computed, request.rule_table = [], 0, None
