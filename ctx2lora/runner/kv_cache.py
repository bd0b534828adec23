"""The block allocator of the paged KV cache, and its prefix cache.

A model's paged states form groups, such as Gemma 3's global layers and its sliding-window layers.
Each group has its own cache tensor and so its own block ids, and a sequence has a block table for
each group. This module only counts: whoever owns the manager owns the tensors.
"""

import struct
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, MutableSequence, Sequence
from hashlib import blake2b
from itertools import chain, takewhile

from ctx2lora_kernels.core import BLOCK_SIZE
from ctx2lora_kernels.step import blocks_for

# For each group, the ids of a sequence's blocks in order. The manager gives out arrays, which a
# step copies without looking at each id.
BlockTables = list[MutableSequence[int]]

_pack_block = struct.Struct(f"{BLOCK_SIZE}q").pack


def block_key(parent_key: bytes, tokens: Sequence[int]) -> bytes:
    """The hash is cryptographic, since a collision would serve one user's prefix to another."""
    return blake2b(parent_key + _pack_block(*tokens), digest_size=16).digest()


class BlockManager:
    """Gives sequences their blocks in all groups at once. Each group has `num_blocks` of them."""

    def __init__(self, num_blocks: int, num_groups: int) -> None:
        self.num_blocks = num_blocks  # it may be raised, once the tensors have grown
        self.num_groups = num_groups
        self._pools = [_BlockPool() for _ in range(num_groups)]

    @property
    def num_free(self) -> int:
        """The blocks that no sequence holds, in the fullest group."""
        return self.num_blocks - max(len(pool.ref_counts) for pool in self._pools)

    def find_prefix(self, keys: Sequence[bytes]) -> BlockTables:
        """Returns the cached blocks of as many leading keys as every group can resume from."""
        found = [pool.find(keys) for pool in self._pools]
        length = min(map(len, found))
        return [blocks[:length] for blocks in found]

    def can_allocate(
        self, num_tokens: int, prefix: BlockTables, released: Sequence[BlockTables] = ()
    ) -> bool:
        """Whether `allocate` would succeed, after `release` of each of the `released`."""
        for group, pool in enumerate(self._pools):
            held = pool.num_held_with(prefix[group], [tables[group] for tables in released])
            if held + blocks_for(num_tokens) - len(prefix[group]) > self.num_blocks:
                return False
        return True

    def allocate(self, num_tokens: int, prefix: BlockTables) -> BlockTables | None:
        """Returns tables for a new sequence that shares `prefix`, or None if a group lacks room."""
        if not self.can_allocate(num_tokens, prefix):
            return None
        self.extend(tables := self.share(prefix), num_tokens)
        return tables

    def share(self, prefix: BlockTables) -> BlockTables:
        """Returns tables for one more sequence that holds these full blocks."""
        return [pool.share(blocks) for pool, blocks in zip(self._pools, prefix, strict=True)]

    def extend(self, tables: BlockTables, num_tokens: int) -> bool:
        """Appends blocks until `num_tokens` fit. If a group lacks room, it changes no group."""
        needed, groups = blocks_for(num_tokens), list(zip(self._pools, tables, strict=True))
        for pool, table in groups:
            if len(pool.ref_counts) + needed - len(table) > self.num_blocks:
                return False
        for pool, table in groups:
            for _ in range(needed - len(table)):
                table.append(pool.take(self.num_blocks))
        return True

    def release(self, tables: BlockTables) -> None:
        for pool, table in zip(self._pools, tables, strict=True):
            pool.release(table)

    def publish(self, tables: BlockTables, first: int, keys: Sequence[bytes]) -> None:
        """Enters full blocks into the prefix cache: one for each key, from position `first` on."""
        for pool, table in zip(self._pools, tables, strict=True):
            for position, key in enumerate(keys, first):
                pool.publish(table[position], key)

    def unpublish(self, tables: BlockTables, first: int) -> None:
        """Takes a sequence's blocks out of the prefix cache, from position `first` on."""
        for pool, table in zip(self._pools, tables, strict=True):
            for block in table[first:]:
                pool.unpublish(block)


class _BlockPool:
    """One group's blocks. A released block stays in the prefix cache until no other is free."""

    def __init__(self) -> None:
        self.ref_counts: dict[int, int] = {}  # of the blocks that some sequence holds
        self._num_touched = 0  # no block from this id on has ever been taken
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    def find(self, keys: Iterable[bytes]) -> MutableSequence[int]:
        cached = self._block_by_key
        return array("i", [cached[key] for key in takewhile(cached.__contains__, keys)])

    def num_held_with(self, shared: Sequence[int], released: Sequence[Sequence[int]]) -> int:
        """How many blocks would be held after releasing those tables and sharing those blocks."""
        dropped = Counter(chain.from_iterable(released)).items() if released else ()
        freed = {block for block, count in dropped if count == self.ref_counts[block]}
        revived = sum(block in self._evictable or block in freed for block in shared)
        return len(self.ref_counts) - len(freed) + revived

    def share(self, blocks: Sequence[int]) -> MutableSequence[int]:
        for block in blocks:
            self._evictable.pop(block, None)
            self.ref_counts[block] = self.ref_counts.get(block, 0) + 1
        return array("i", blocks)

    def take(self, num_blocks: int) -> int:
        """Empty blocks go before untouched ones, which on a CPU take no memory until written."""
        if self._empty:
            block = self._empty.pop()
        elif self._num_touched < num_blocks:
            block = self._num_touched
            self._num_touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            self.unpublish(block)
        self.ref_counts[block] = 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        # The last block is evicted first, since it is of no use without those before it.
        for block in reversed(blocks):
            if (holders := self.ref_counts.pop(block)) > 1:
                self.ref_counts[block] = holders - 1
            elif block in self._key_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_by_key:
            self._block_by_key[key], self._key_by_block[block] = block, key

    def unpublish(self, block: int) -> None:
        if (key := self._key_by_block.pop(block, None)) is not None:
            del self._block_by_key[key]
