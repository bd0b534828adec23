"""One device's share of the pool: a flat tensor, and the blocks that lie in it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ctx2lora.errors import Ctx2LoraError

# malloc would keep a smaller tensor's memory once it is outgrown. Untouched pages cost nothing.
MIN_GROWN_BYTES = 40 << 20


@dataclass(eq=False)
class Block:
    start: int
    size: int
    leases: Collection[object]  # its adapter's. While there is one, it can neither move nor go


class Arena:
    """With a budget, the tensor is allocated once. Without, a larger one replaces it when full,
    with the same offsets; a call that is running keeps the one that it started with.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, budget_bytes: int | None) -> None:
        self._can_grow = budget_bytes is None
        size = (budget_bytes or 0) // dtype.itemsize
        self.factors = torch.empty(size, dtype=dtype, device=device)
        self._blocks: list[Block] = []  # by address
        self._readers: set[torch.cuda.Stream] = set()

    @property
    def factors(self) -> torch.Tensor:
        return self._factors

    @factors.setter
    def factors(self, tensor: torch.Tensor) -> None:
        # Otherwise a CUDA graph would copy the whole pool into a buffer of its own at each replay.
        torch._dynamo.mark_static_address(tensor, guard=False)
        self._factors = tensor

    def add_reader(self) -> None:
        """The calling thread's stream may still read a block when the host has let go of it."""
        if self.factors.is_cuda:
            self._readers.add(torch.cuda.current_stream(self.factors.device))

    @contextmanager
    def filling(self, block: Block) -> Iterator[torch.Tensor]:
        """Memory for the block's contents. For a GPU it is the host's, and is copied after."""
        own = self.factors[block.start :][: block.size]
        if not own.is_cuda:
            yield own
            return
        yield (staged := torch.empty_like(own, device="cpu", pin_memory=True))
        with self._writing():
            own.copy_(staged, non_blocking=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """On a stream of its own, after the queued reads. Only this thread waits for it."""
        if not self.factors.is_cuda:
            yield
            return
        self.add_reader()
        # Streams are handed out in turn, and one of the usual priority may be in a capture.
        stream = torch.cuda.Stream(self.factors.device, priority=-1)
        for reader in self._readers.copy():
            stream.wait_stream(reader)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()

    def has_room(self, size: int, without: Collection[Block] = ()) -> bool:
        blocks = [block for block in self._blocks if block not in without]
        return self._can_grow or _best_run(blocks, len(self.factors), size) is not None

    def allocate(self, size: int, leases: Collection[object]) -> Block:
        """Slides blocks together if no hole is large enough. There must be room."""
        blocks = self._blocks
        run = _best_run(blocks, len(self.factors), size)
        if run is None:
            assert self._can_grow
            self._grow(size)
            run = range(len(blocks), len(blocks))
        if run:
            with self._writing():
                for index in run:
                    block, start = blocks[index], _end_of(blocks, index)
                    moved = self.factors[block.start :][: block.size].clone()  # they may overlap
                    self.factors[start : start + block.size], block.start = moved, start
        blocks.insert(run.stop, Block(_end_of(blocks, run.stop), size, leases))
        return blocks[run.stop]

    def _grow(self, size: int) -> None:
        old, end = self.factors, _end_of(self._blocks, len(self._blocks))
        least = MIN_GROWN_BYTES // old.itemsize if old.is_cpu else 0
        try:
            larger = old.new_empty(max(end + size, len(old) * 3 // 2, least))
        except torch.OutOfMemoryError as error:
            raise Ctx2LoraError(
                f"the pool cannot grow past {old.nbytes:,} bytes on {old.device}; set pool_bytes, "
                "so that adapters are evicted, or lower the engine's cache_tokens"
            ) from error
        with self._writing():
            larger[:end] = old[:end]
        self.factors = larger

    def keep_only(self, blocks: Collection[Block]) -> None:
        """And those that are leased."""
        self._blocks = [block for block in self._blocks if block in blocks or block.leases]


def _end_of(blocks: list[Block], count: int) -> int:
    return blocks[count - 1].start + blocks[count - 1].size if count else 0


def _best_run(blocks: list[Block], capacity: int, size: int) -> range | None:
    """The fewest adjacent blocks, none in use, whose sliding down opens a hole of `size`."""
    starts = [block.start for block in blocks] + [capacity]
    holes = [start - _end_of(blocks, index) for index, start in enumerate(starts)]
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
