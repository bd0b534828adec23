"""The allocator of the paged KV cache, and its prefix cache.

A model's paged states form groups, such as Gemma 3's global layers and its sliding-window layers.
Each group has its own cache tensor and so its own block ids, and a sequence has a block table for
each group. A group with a window holds only the blocks that the next chunk can see or write:

    global    | held | held | held | held | held | held | held | held |
    window    | given back  | held | held | held | held |   to come   |
                               [ window ][ next chunk ]

A block that was given back stays in the prefix cache. Those from the middle of a prompt are evicted
first, since a later prompt needs only the one window before the point where it resumes.

Recurrent states have *places*, which are counted like blocks. A sequence has one of its own, and
the others keep states for the prefix cache.

This module only counts: whoever owns the manager owns the tensors.
"""

import struct
from collections.abc import Sequence
from hashlib import blake2b
from itertools import takewhile
from typing import NamedTuple

from ctx2lora.runner.block_pool import BlockPool
from ctx2lora.runner.sequence import BlockTable, PagedSequence
from ctx2lora_kernels.core import BLOCK_SIZE
from ctx2lora_kernels.step import SequenceInfo, blocks_for

_pack_block = struct.Struct(f"{BLOCK_SIZE}q").pack


def block_key(parent_key: bytes, tokens: Sequence[int]) -> bytes:
    """The hash is cryptographic, since a collision would serve one user's prefix to another."""
    return blake2b(parent_key + _pack_block(*tokens), digest_size=16).digest()


class PagedGroup(NamedTuple):
    num_blocks: int
    window: int = 0  # in tokens; 0 if it keeps all of a sequence's blocks


class CacheLayout(NamedTuple):
    groups: Sequence[PagedGroup]
    num_places: int = 0  # of recurrent states
    max_chunk: int = 0  # a group with a window has room for so many of a sequence's next tokens
    rope_limit: int | None = None  # a longer sequence has other keys, in all of its positions


class Prefix(NamedTuple):
    """What a new sequence shares with others."""

    num_tokens: int
    tables: list[BlockTable]
    state: int | None = None  # the place of the recurrent states after those tokens
    num_seen: int = 0  # the cached tokens, of which the last may lack a state to resume from


class BlockManager:
    """Gives sequences their blocks in all groups at once, and their places."""

    def __init__(self, layout: CacheLayout) -> None:
        self.layout, self.places = layout, BlockPool(layout.num_places)
        self.pools = [BlockPool(group.num_blocks) for group in layout.groups]
        self._windows = [group.window for group in layout.groups]

    @property
    def usage(self) -> float:
        """The share of the blocks that sequences hold, in the fullest group."""
        return max(len(pool.ref_counts) / pool.size for pool in self.pools)

    def find_prefix(self, keys: Sequence[bytes]) -> Prefix:
        """The cached blocks of as many leading keys as every group can resume from."""
        count = len(keys)
        for pool, window in zip(self.pools, self._windows, strict=True):
            if not window:
                count = len(list(takewhile(pool.block_by_key.__contains__, keys[:count])))
        num_seen = count * BLOCK_SIZE
        while count and (shorter := self._resumable(keys, count)) < count:
            count = shorter
        tables = []
        for pool, window in zip(self.pools, self._windows, strict=True):
            first = _first_visible(count * BLOCK_SIZE, window)
            tables.append(BlockTable.of([pool.block_by_key[k] for k in keys[first:count]], first))
        state = self.places.block_by_key.get(keys[count - 1]) if count else None
        return Prefix(count * BLOCK_SIZE, tables, state, num_seen)

    def _resumable(self, keys: Sequence[bytes], count: int) -> int:
        """`count` if the states and windows there are cached, or else the next count to try."""
        if self.places.size and keys[count - 1] not in self.places.block_by_key:
            return count - 1
        for pool, window in zip(self.pools, self._windows, strict=True):
            first = _first_visible(count * BLOCK_SIZE, window) if window else count
            for position in reversed(range(first, count)):
                if keys[position] not in pool.block_by_key:
                    return position
        return count

    def can_allocate(
        self, length: int, prefix: Prefix, released: Sequence[PagedSequence] = ()
    ) -> bool:
        """Whether `allocate` would succeed, after `release` of each of the `released`."""
        needed = self._blocks_needed(length, prefix.num_tokens)
        for group, (pool, table) in enumerate(zip(self.pools, prefix.tables, strict=True)):
            freed = [each.block_tables[group].held for each in released]
            if needed[group] - len(table) > pool.num_free_with(table.held, freed):
                return False
        if not self.places.size:
            return True
        shared = [] if prefix.state is None else [prefix.state]
        return self.places.num_free_with(shared, list(map(_places, released))) > 0

    def allocate(self, sequence: PagedSequence, prefix: Prefix) -> None:
        """Starts a sequence after `prefix`. The caller has asked `can_allocate`."""
        for pool, table in zip(self.pools, prefix.tables, strict=True):
            pool.share(table.held)
        sequence.block_tables, sequence.num_computed = prefix.tables, prefix.num_tokens
        sequence.forks = prefix.num_tokens, prefix.num_seen, sequence.length
        place = source = 0
        if self.places.size:
            self.places.share([] if prefix.state is None else [prefix.state])
            place = self.places.take()
            source = place if prefix.state is None else prefix.state
        if self.places.size or self.layout.rope_limit is not None:
            sequence.info = SequenceInfo(place, source, is_long=self.is_long(sequence))
        self.extend(sequence)

    def is_long(self, sequence: PagedSequence) -> bool:
        return self.layout.rope_limit is not None and sequence.length > self.layout.rope_limit

    def extend(self, sequence: PagedSequence) -> bool:
        """Gives back the blocks behind each window, and then makes room for the next tokens.

        If a group lacks room, no group gets a block.
        """
        needed = self._blocks_needed(sequence.length, sequence.num_computed)
        groups = list(zip(self.pools, sequence.block_tables, needed, strict=True))
        for (pool, table, _), window in zip(groups, self._windows, strict=True):
            if window and (first := _first_visible(sequence.num_computed, window)) > table.first:
                for position in range(table.first, first):
                    is_wanted = _is_seen_from(sequence.forks, position, window)
                    pool.release([table[position]], is_expendable=not is_wanted)
                table.first = first
        if any(count - len(table) > pool.num_free for pool, table, count in groups):
            return False
        for pool, table, count in groups:
            table.extend([pool.take() for _ in range(count - len(table))])
        return True

    def _blocks_needed(self, length: int, num_computed: int) -> list[int]:
        soon = min(length, num_computed + self.layout.max_chunk)
        return [blocks_for(soon if window else length) for window in self._windows]

    def release(self, sequence: PagedSequence) -> None:
        for pool, table in zip(self.pools, sequence.block_tables, strict=True):
            pool.release(table.held)
        if self.places.size:
            self.places.release(_places(sequence))
        sequence.forget_cache()

    def publish(self, tables: Sequence[BlockTable], first: int, keys: Sequence[bytes]) -> None:
        """Enters full blocks into the prefix cache: one for each key, from position `first` on."""
        for pool, table in zip(self.pools, tables, strict=True):
            for position in range(max(first, table.first), first + len(keys)):
                pool.publish(table[position], keys[position - first])

    def unpublish(self, keys: Sequence[bytes]) -> None:
        for pool in (*self.pools, self.places):
            for key in keys:
                pool.unpublish(key)

    def unpublish_all(self) -> None:
        """Empties the prefix cache. Running sequences keep their blocks."""
        self.unpublish([key for pool in (*self.pools, self.places) for key in pool.block_by_key])


def _first_visible(num_computed: int, window: int) -> int:
    """The first block that a sequence's next token attends to."""
    return max(num_computed + 1 - window, 0) // BLOCK_SIZE if window else 0


def _is_seen_from(forks: Sequence[int], position: int, window: int) -> bool:
    """Whether a prompt needs this block to resume at one of the forks, or a little before it."""
    return any(
        _first_visible(fork - 2 * BLOCK_SIZE, window) <= position < blocks_for(fork)
        for fork in forks
    )


def _places(sequence: PagedSequence) -> list[int]:
    """Its own, and that of the prefix from which it has yet to resume."""
    assert sequence.info is not None
    return list({sequence.info.place, sequence.info.source})
