"""The blocks of one group of the cache: who holds them, and which prefix each has."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain


class BlockPool:
    """A released block stays in the prefix cache until no other is free."""

    def __init__(self, size: int) -> None:
        self.size = size  # it may be raised, once the tensor has grown
        self.ref_counts: dict[int, int] = {}  # of the blocks that some sequence holds
        self.block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}
        self._num_touched = 0  # no block from this id on has ever been taken
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._expendable: OrderedDict[int, None] = OrderedDict()  # those of them that go before all

    @property
    def num_free(self) -> int:
        return self.size - len(self.ref_counts)

    def num_free_with(self, shared: Sequence[int], released: Sequence[Sequence[int]]) -> int:
        """How many blocks would be free after releasing those tables and sharing those blocks."""
        dropped = Counter(chain.from_iterable(released)).items() if released else ()
        freed = {block for block, count in dropped if count == self.ref_counts[block]}
        revived = sum(block in self._evictable or block in freed for block in shared)
        return self.num_free + len(freed) - revived

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._expendable.pop(block, None)
            self.ref_counts[block] = self.ref_counts.get(block, 0) + 1

    def take(self) -> int:
        """Empty blocks go before untouched ones, which on a CPU take no memory until written."""
        if self._empty:
            block = self._empty.pop()
        elif self._num_touched < self.size:
            block = self._num_touched
            self._num_touched += 1
        else:
            block = next(iter(self._expendable or self._evictable))
            del self._evictable[block]
            self._expendable.pop(block, None)
            del self.block_by_key[self._key_by_block.pop(block)]
        self.ref_counts[block] = 1
        return block

    def release(self, blocks: Sequence[int], is_expendable: bool = False) -> None:
        # The last block is evicted first, since it is of no use without those before it.
        for block in reversed(blocks):
            if (holders := self.ref_counts.pop(block)) > 1:
                self.ref_counts[block] = holders - 1
            elif block in self._key_by_block:
                self._evictable[block] = None
                if is_expendable:
                    self._expendable[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, key: bytes) -> None:
        if key not in self.block_by_key:
            self.block_by_key[key], self._key_by_block[block] = block, key

    def unpublish(self, key: bytes) -> None:
        if (block := self.block_by_key.pop(key, None)) is not None:
            del self._key_by_block[block]
            if block in self._evictable:
                del self._evictable[block]
                self._expendable.pop(block, None)
                self._empty.append(block)
