"""Which tokens the next step computes: continuous batching, in the order of arrival."""

from collections import deque

from ctx2lora.engine.blocks import BlockManager, block_key
from ctx2lora.engine.request import Request, Scheduled
from ctx2lora.model.runner.steps import blocks_for
from ctx2lora_kernels.tuning import BLOCK_SIZE


class Scheduler:
    """Each request must fit the blocks alone. The oldest is never preempted, so all finish."""

    def __init__(self, blocks: int, batch_size: int, batch_tokens: int) -> None:
        self.blocks = BlockManager(blocks)
        self.batch_size, self._batch_tokens = batch_size, max(batch_tokens, batch_size)
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()

    def schedule(self) -> list[Scheduled]:
        """The tokens count as computed from here on. If they are not, call `restart`."""
        step: list[Scheduled] = []
        room, seen = self._batch_tokens, 0
        while room and (seen < len(self.running) or self._admit()):
            request, seen = self.running[seen], seen + 1
            if request.pending is not None and request.awaits_its_last_token:
                continue
            if not self._grow(request):
                break
            start = request.computed
            request.computed = min(request.length, start + room)
            self._publish(request, start)
            step.append(Scheduled(request, start, request.computed))
            room -= request.computed - start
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
        self.running = []

    def _admit(self) -> bool:
        """It gets blocks for all its tokens at once, or it would soon be preempted for them."""
        if not self.waiting or len(self.running) == self.batch_size:
            return False
        request = self.waiting[0]
        if request.pending is not None:  # it was paused in this very step
            return False
        length = len(request.tokens)
        shared = self.blocks.find(self._keys(request, length - 1))  # the last token gives logits
        if (blocks := self.blocks.take(shared, blocks_for(length) - len(shared))) is None:
            return False
        request.blocks, request.computed = blocks, len(shared) * BLOCK_SIZE
        if length == request.prompt_length:
            request.cached_tokens = request.computed
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, request: Request) -> bool:
        """Preempts the newest requests, itself included, until its last token has a place."""
        while len(request.blocks) * BLOCK_SIZE < request.length:
            if block := self.blocks.take((), 1):
                request.blocks += block
                continue
            self.waiting.appendleft(newest := self.running[-1])
            self._pause(newest)
            if newest is request:
                return False
        return True

    def _pause(self, request: Request) -> None:
        self.running.remove(request)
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
            load = request.adapter.load_id if request.adapter else 0
            parent = keys[-1] if keys else load.to_bytes(8)
            keys.append(block_key(parent, request.tokens[start : start + BLOCK_SIZE]))
        return keys[:count]
