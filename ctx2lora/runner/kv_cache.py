"""Who holds which block of the cache, and which prefixes the blocks hold."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import chain, takewhile


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Cryptographic, since a collision would serve one user's prefix to another."""
    return blake2b(parent + array("q", tokens).tobytes(), digest_size=16).digest()


class BlockManager:
    """A block that nobody holds keeps its prefix until no other is free."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders: Counter[int] = Counter()
        # Blocks are reused before new ones are touched, so memory grows only as far as it must.
        self._empty: list[int] = []
        self._touched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a prefix, least recent first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of as many of the first keys as are there."""
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def has_room(
        self, shared: Sequence[int], new: int, released: Iterable[Sequence[int]] = ()
    ) -> bool:
        """As it would be once those lists had been released."""
        holds = Counter(chain.from_iterable(released))
        freed = {block for block, count in holds.items() if count == self._holders[block]}
        taken = sum(block in self._idle or block in freed for block in shared)
        return new + taken <= self.free + len(freed)

    def take(self, shared: Sequence[int], new: int) -> list[int] | None:
        """The shared blocks and that many others, or None if there is no room."""
        if not self.has_room(shared, new):
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._unused() for _ in range(new))]
        self._holders.update(blocks)
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def withdraw(self, blocks: Sequence[int]) -> None:
        """Of blocks that are held: nobody else will find them."""
        for block in blocks:
            if (key := self._key_of.pop(block, None)) is not None:
                del self._block_of[key]

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix is worth more than what follows it
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def _unused(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._touched < self.count:
            self._touched += 1
            return self._touched - 1
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block
