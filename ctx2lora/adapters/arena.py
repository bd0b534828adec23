"""One device's share of the pool: a flat tensor and its free space."""

import bisect

import torch

from ctx2lora.errors import Ctx2LoraError


class Arena:
    """With a budget, the tensor is allocated once. Without, a larger one replaces it when full,
    with the same offsets; a call that is running keeps the one that it started with.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, budget_bytes: int | None) -> None:
        self._budget_bytes = budget_bytes
        size = (budget_bytes or 0) // dtype.itemsize
        self.factors = torch.empty(size, dtype=dtype, device=device)
        self._end = 0  # nothing is allocated from here on
        self._holes: list[tuple[int, int]] = []  # (start, stop) below the end, in order

    @property
    def factors(self) -> torch.Tensor:
        return self._factors

    @factors.setter
    def factors(self, tensor: torch.Tensor) -> None:
        # Otherwise a CUDA graph would copy the whole pool into a buffer of its own at each replay.
        torch._dynamo.mark_static_address(tensor, guard=True)
        self._factors = tensor

    def wait_for_device(self) -> None:
        """Calls on other streams may still read freed space, and must see what is written next."""
        if self.factors.is_cuda:
            torch.cuda.synchronize(self.factors.device)

    def allocate(self, size: int) -> range:
        for index, (start, stop) in enumerate(self._holes):
            if stop - start >= size:
                self._holes[index : index + 1] = (
                    [(start + size, stop)] if stop - start > size else []
                )
                return range(start, start + size)
        if self._end + size > len(self.factors):
            self._grow(size)
        self._end += size
        return range(self._end - size, self._end)

    def free(self, extent: range) -> None:
        start, stop = extent.start, extent.stop
        index = bisect.bisect(self._holes, (start, stop))
        if index < len(self._holes) and self._holes[index][0] == stop:
            stop = self._holes.pop(index)[1]
        if index > 0 and self._holes[index - 1][1] == start:
            index -= 1
            start = self._holes.pop(index)[0]
        if stop == self._end:
            self._end = start
        else:
            self._holes.insert(index, (start, stop))

    def _grow(self, size: int) -> None:
        if self._budget_bytes is not None:
            raise Ctx2LoraError(
                f"its {size * self.factors.itemsize:,} bytes do not fit what is free of "
                f"pool_bytes={self._budget_bytes:,}; delete an adapter or raise pool_bytes"
            )
        larger = self.factors.new_empty(max(self._end + size, len(self.factors) * 3 // 2))
        larger[: self._end] = self.factors[: self._end]
        self.factors = larger
