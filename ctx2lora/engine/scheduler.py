"""Which tokens the next step computes: continuous batching."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from ctx2lora.engine.request import Request, Scheduled
from ctx2lora.runner.kv_cache import BlockManager, block_key
from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.step.batch import blocks_for

SCORED_TOKENS = 512  # in a step, since each has a row of logits


@dataclass
class Totals:
    prompt_tokens: int = 0  # that were looked for in the prefix cache
    cached_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    """Each request must fit the blocks alone. The oldest always goes on, so all finish.

    Requests start in the order of arrival. With `is_fair`, adapters get equal shares of a full
    batch, shorter prompts get half of a long one's steps, and requests that fit may pass one that
    does not, until it would fit without them.
    """

    def __init__(
        self, blocks: int, batch_size: int, batch_tokens: int, is_fair: bool = False
    ) -> None:
        self.blocks, self.totals, self._is_fair = BlockManager(blocks), Totals(), is_fair
        self.batch_size, self._batch_tokens = batch_size, max(batch_tokens, batch_size)
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self._passed: dict[Request, set[Request]] = {}  # by running request

    def schedule(self) -> list[Scheduled]:
        """The tokens count as computed from here on. If they are not, call `restart`."""
        if self._is_fair and self.waiting:
            self._make_way_for(self._in_turn()[0])
        step: list[Scheduled] = []
        for each in self.running:  # which growing shortens from its end
            is_done = each.pending is not None and each.generated == each.params.max_new_tokens
            if each.length - each.computed == 1 and not is_done and self._grow(each):
                self._take(each, 1, step)
        prompts = deque(each for each in self.running if each.length - each.computed > 1)
        room, is_first = self._batch_tokens - len(step), True
        while room > 0 and (request := prompts.popleft() if prompts else self._admit_next()):
            if self._is_fair and is_first and self._work(request, request.computed) > room:
                room -= self._overtake(request, list(prompts), room // 2, step)
            room, is_first = room - self._take(request, room, step), False
            if request.computed < request.length:
                break
        return step

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._pause(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def restart(self) -> None:
        """Forgets all that the blocks hold. Running requests are computed again."""
        self.blocks = BlockManager(self.blocks.count)
        for request in self.running:
            request.blocks, request.computed = [], 0
        self.waiting.extendleft(reversed(self.running))
        self.running, self._passed = [], {}

    def _take(self, request: Request, room: int, step: list[Scheduled]) -> int:
        """At least one token goes into the step. Returns the room that they use."""
        start, cost = request.computed, self._cost(request)
        request.computed = min(request.length, start + max(room // cost, 1))
        self._publish(request, start)
        step.append(Scheduled(request, start, request.computed))
        return (request.computed - start) * cost

    def _cost(self, request: Request) -> int:
        return -(-self._batch_tokens // SCORED_TOKENS) if request.is_scoring else 1

    def _work(self, request: Request, start: int) -> int:
        return (request.length - start) * self._cost(request)

    def _overtake(
        self, long: Request, started: list[Request], room: int, step: list[Scheduled]
    ) -> int:
        """The shortest first. One that is nearly as long may be waiting for the same prefix."""
        work = {each: self._work(each, each.computed) for each in started}
        for each in self.waiting if len(self.running) < self.batch_size else ():
            if not _awaits_its_original(each):
                work[each] = self._work(each, len(self._cached_blocks(each)) * BLOCK_SIZE)
        used, limit = 0, self._work(long, long.computed) // 2
        for request in sorted((each for each in work if work[each] <= limit), key=work.__getitem__):
            if used < room and (request in started or self._admit(request)):
                used += self._take(request, room - used, step)
        return min(used, room)

    def _in_turn(self) -> list[Request]:
        if not self._is_fair:
            return [self.waiting[0]]
        shares = Counter(each.load_id for each in self.running)
        return sorted(self.waiting, key=lambda each: shares[each.load_id])

    def _make_way_for(self, request: Request) -> None:
        """Nobody is preempted unless that lets it in."""
        shared, victims = self._cached_blocks(request), list[Request]()
        if request.pending is not None or _awaits_its_original(request):
            return
        candidates = self._victims_for(request)
        while not self._fits(request, shared, victims):
            if (victim := next(candidates, None)) is None:
                return
            victims.append(victim)
        for victim in victims:
            self._preempt(victim)
        if victims:
            self._admit(request)

    def _victims_for(self, request: Request) -> Iterator[Request]:
        """Those that passed it, and then the busiest adapter's newest while it keeps as many."""
        passers = [each for each in self.running if request in self._passed.get(each, ())]
        yield from reversed(passers)
        rest = [each for each in reversed(self.running) if each not in passers]
        shares = Counter(each.load_id for each in rest)
        while max(shares.values(), default=0) >= shares[request.load_id] + 2:
            rest.remove(newest := max(rest, key=lambda each: shares[each.load_id]))
            shares[newest.load_id] -= 1
            yield newest

    def _admit_next(self) -> Request | None:
        if not self.waiting or len(self.running) == self.batch_size:
            return None
        for place, request in enumerate(in_turn := self._in_turn()):
            if not _awaits_its_original(request) and self._admit(request):
                self._passed[request] = set(in_turn[:place])
                return request
        return None

    def _admit(self, request: Request) -> bool:
        """It gets blocks for all its tokens at once, or it would soon be preempted for them."""
        shared = self._cached_blocks(request)
        # With a pending token, it was paused in this very step.
        if request.pending is not None or not self._fits(request, shared):
            return False
        request.blocks = self.blocks.take(shared, blocks_for(request.length) - len(shared)) or []
        request.computed = len(shared) * BLOCK_SIZE
        if not request.generated:  # after a pause, it may find its own blocks
            request.cached_tokens = min(request.cached_tokens, request.computed)
        if request.admitted_at is None:
            request.admitted_at, request.cached_tokens = time.monotonic(), request.computed
            if request.original is None:
                self.totals.prompt_tokens += request.prompt_length
                self.totals.cached_tokens += request.cached_tokens
        self.waiting.remove(request)
        self.running.append(request)
        return True

    def _fits(self, request: Request, shared: list[int], without: Sequence[Request] = ()) -> bool:
        new, released = blocks_for(request.length) - len(shared), [r.blocks for r in without]
        has_row = len(self.running) - len(without) < self.batch_size
        return has_row and self.blocks.has_room(shared, new, released)

    def _cached_blocks(self, request: Request) -> list[int]:
        """Tokens whose logits are wanted must be computed."""
        known = len(request.prompt_logprobs) if request.is_scoring else len(request.tokens) - 1
        return self.blocks.find(self._keys(request, known))

    def _grow(self, request: Request) -> bool:
        """Preempts the newest requests, itself included, until its last token has a place."""
        while len(request.blocks) * BLOCK_SIZE < request.length:
            if block := self.blocks.take((), 1):
                request.blocks += block
                continue
            self._preempt(newest := self.running[-1])
            if newest is request:
                return False
        return True

    def _preempt(self, request: Request) -> None:
        self._pause(request)
        self.waiting.appendleft(request)
        self.totals.preemptions += 1

    def _pause(self, request: Request) -> None:
        self.running.remove(request)
        self._passed.pop(request, None)
        self.blocks.release(request.blocks)
        request.blocks, request.computed = [], 0

    def _publish(self, request: Request, start: int) -> None:
        """A step writes all keys before it reads any, so its later requests can share these."""
        # The token before `start` may have been pending, and so left its block without a key.
        first, known = max(start - 1, 0) // BLOCK_SIZE, min(request.computed, len(request.tokens))
        if first < known // BLOCK_SIZE:
            keys = self._keys(request, known)[first:]
            for block, key in zip(request.blocks[first:], keys, strict=False):
                self.blocks.publish(block, key)

    def _keys(self, request: Request, tokens: int) -> list[bytes]:
        """Of the full blocks among that many tokens. They descend from the adapter's load."""
        keys, count = request.block_keys, tokens // BLOCK_SIZE if request.shares_blocks else 0
        for start in range(len(keys) * BLOCK_SIZE, count * BLOCK_SIZE, BLOCK_SIZE):
            parent = keys[-1] if keys else _root_key(request)
            keys.append(block_key(parent, request.tokens[start : start + BLOCK_SIZE]))
        return keys[:count]


def _root_key(request: Request) -> bytes:
    """Longer than a block's, so that no salt can pass for a prefix."""
    salt = request.cache_salt.encode(errors="surrogatepass")
    return blake2b(
        request.load_id.to_bytes(8) + bytes([request.is_invariant]) + salt, digest_size=32
    ).digest()


def _awaits_its_original(request: Request) -> bool:
    first = request.original
    if first is None or first.generated or first.finish_reason:
        return False
    return first.computed < first.prompt_length
