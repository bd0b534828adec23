"""The memory of a pool: a flat tensor, and an allocator of blocks within it."""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

import torch

# The least size of a growing arena on a CPU. malloc would not return a smaller tensor's memory to
# the system when the arena outgrows it, and untouched pages cost nothing.
MIN_GROWN_BYTES = 40 << 20


@dataclass(eq=False)
class Block:
    size: int
    leases: Collection[object] = ()  # calls that are using it; while there is one, it stays put
    start: int = 0  # set by `Arena.place`


_by_start = attrgetter("start")


class _Holes:
    """The gaps between the blocks, sorted by size, so that placing a block needs no scan."""

    def __init__(self, holes: Iterable[range]) -> None:
        self._by_size = sorted((len(hole), hole.start) for hole in holes if hole)
        self.total = sum(size for size, _ in self._by_size)

    def best_fit(self, size: int) -> range | None:
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        length, start = self._by_size[index]
        return range(start, start + length)

    def add(self, hole: range) -> None:
        if hole:
            insort(self._by_size, (len(hole), hole.start))
            self.total += len(hole)

    def remove(self, hole: range) -> None:
        if hole:
            del self._by_size[bisect_left(self._by_size, (len(hole), hole.start))]
            self.total -= len(hole)


class Arena:
    """Places blocks by best fit, and slides idle blocks together when no hole is large enough.

    If it `can_grow`, a larger tensor with the same offsets replaces a full one, and a running call
    keeps the tensor that it started with. `blocks` are those that `factors` holds already.
    """

    def __init__(
        self, factors: torch.Tensor, blocks: Iterable[Block] = (), *, can_grow: bool = False
    ) -> None:
        self._factors, self._can_grow = factors, can_grow
        self._blocks = sorted(blocks, key=_by_start)
        # This is None while the blocks change, so that an interrupt cannot leave it wrong.
        self._known_holes: _Holes | None = None
        self._readers: set[torch.cuda.Stream] = set()

    @classmethod
    def empty(
        cls, nbytes: int | None, dtype: torch.dtype, device: torch.device | str | None
    ) -> "Arena":
        """Without `nbytes`, it grows as needed."""
        size = (nbytes or 0) // dtype.itemsize
        factors = at_a_fixed_address(torch.empty(size, dtype=dtype, device=device))
        return cls(factors, can_grow=nbytes is None)

    @property
    def free_bytes(self) -> int:
        return self._holes().total * self.factors.itemsize

    @property
    def factors(self) -> torch.Tensor:
        return self._factors

    @factors.setter
    def factors(self, tensor: torch.Tensor) -> None:
        self._factors = at_a_fixed_address(tensor)

    def add_reader(self) -> None:
        """Notes this thread's stream, which may still read a block after its lease has ended."""
        if self.factors.is_cuda:
            self._readers.add(torch.cuda.current_stream(self.factors.device))

    @contextmanager
    def filling(self, block: Block) -> Iterator[torch.Tensor]:
        """Yields memory to write the block into. For a GPU it is pinned, and copied afterwards."""
        memory = self.factors[block.start :][: block.size]
        if not memory.is_cuda:
            yield memory
            return
        yield (staged := torch.empty_like(memory, device="cpu", pin_memory=True))
        with self._writing():
            memory.copy_(staged, non_blocking=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Runs writes on a new stream, after the queued reads. Only this thread waits for it."""
        if not self.factors.is_cuda:
            yield
            return
        self.add_reader()
        # PyTorch takes streams from a shared pool, so one of the usual priority may be in a graph
        # capture.
        stream = torch.cuda.Stream(self.factors.device, priority=-1)
        for reader in self._readers.copy():
            stream.wait_stream(reader)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()

    def has_room(self, size: int, without: Collection[Block] = ()) -> bool:
        """Whether a block of `size` would fit, once the blocks in `without` were freed.

        The cheap tests come first, because a full pool asks at every load.
        """
        holes = self._holes()
        if self._can_grow or holes.best_fit(size):
            return True
        if holes.total + sum(block.size for block in without) < size:
            return False
        if any(block.size >= size for block in without):
            return True
        blocks = [block for block in self._blocks if block not in without]
        return _best_run(blocks, len(self.factors), size) is not None

    def place(self, block: Block) -> list[Block]:
        """Sets the block's start, and returns the blocks that slid. Check `has_room` first."""
        moved = [] if self._holes().best_fit(block.size) else self._open_a_hole(block.size)
        holes, self._known_holes = self._holes(), None
        hole = holes.best_fit(block.size)
        assert hole is not None
        block.start = hole.start
        insort(self._blocks, block, key=_by_start)
        holes.remove(hole)
        holes.add(hole[block.size :])
        self._known_holes = holes
        return moved

    def free(self, block: Block) -> None:
        """A block that was never placed, or is free already, is ignored."""
        index = bisect_left(self._blocks, block.start, key=_by_start)
        if self._blocks[index : index + 1] != [block]:
            return
        holes, self._known_holes = self._holes(), None
        holes.remove(self._hole_before(index))
        holes.remove(self._hole_before(index + 1))
        del self._blocks[index]
        holes.add(self._hole_before(index))
        self._known_holes = holes

    def _holes(self) -> _Holes:
        if self._known_holes is None:
            self._known_holes = _Holes(map(self._hole_before, range(len(self._blocks) + 1)))
        return self._known_holes

    def _hole_before(self, index: int) -> range:
        """The last hole ends where the tensor does."""
        end = self._blocks[index].start if index < len(self._blocks) else len(self.factors)
        return range(_end_after(self._blocks, index), end)

    def _open_a_hole(self, size: int) -> list[Block]:
        """Slides blocks together and returns them, or grows if that would not be enough."""
        blocks, self._known_holes = self._blocks, None
        run = _best_run(blocks, len(self.factors), size)
        if run is None:
            assert self._can_grow
            self._grow(size)
            return []
        with self._writing():
            for index in run:
                block, start = blocks[index], _end_after(blocks, index)
                moved = self.factors[block.start :][: block.size].clone()  # they may overlap
                self.factors[start : start + block.size], block.start = moved, start
        return blocks[run.start : run.stop]

    def _grow(self, size: int) -> None:
        old, end = self.factors, _end_after(self._blocks, len(self._blocks))
        least = MIN_GROWN_BYTES // old.itemsize if old.is_cpu else 0
        larger = old.new_empty(max(end + size, len(old) * 3 // 2, least))
        with self._writing():
            larger[:end] = old[:end]
        self.factors = larger


def at_a_fixed_address(tensor: torch.Tensor) -> torch.Tensor:
    """Without this mark, a compiled CUDA graph would copy the tensor at each replay."""
    torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


def _end_after(blocks: list[Block], count: int) -> int:
    """Where the first `count` blocks end."""
    return blocks[count - 1].start + blocks[count - 1].size if count else 0


def _best_run(blocks: list[Block], capacity: int, size: int) -> range | None:
    """The fewest adjacent blocks, none in use, whose sliding down opens a hole of `size`."""
    starts = [block.start for block in blocks] + [capacity]
    holes = [start - _end_after(blocks, index) for index, start in enumerate(starts)]
    best, first, free = None, 0, 0
    for last, hole in enumerate(holes):
        if last and blocks[last - 1].leases:
            first, free = last, 0
        free += hole
        while first < last and free - holes[first] >= size:
            first, free = first + 1, free - holes[first]
        if free >= size and (best is None or last - first < len(best)):
            best = range(first, last)
    return best
