"""Finds out whether tensors share memory.

The in-place ops refuse an output that overlaps another argument, since the result would depend on
the order in which a kernel reads and writes.
"""

from collections.abc import Callable, Iterable

from torch import Tensor


def overlaps(out: Tensor, others: Iterable[Tensor]) -> bool:
    """Whether writing `out` may change one of the others."""
    return not out.is_meta and _overlaps(out, others, Tensor.data_ptr)


def overlaps_in_trace(out: Tensor, others: Iterable[Tensor]) -> bool:
    """The same for the fake tensors of `torch.compile`, which have storages but no addresses."""
    views = [other for other in others if other.untyped_storage() is out.untyped_storage()]
    return bool(views) and _overlaps(out, views, lambda t: int(t.storage_offset()) * t.itemsize)


def _overlaps(out: Tensor, others: Iterable[Tensor], address: Callable[[Tensor], int]) -> bool:
    start, size = address(out), _extent(out)
    for other in others:
        distance = address(other) - start
        if size and distance < size and max(-distance, 0) < _extent(other):
            pitches = [step for each in (out, other) for _, step in _axes(each)]
            if not any(_interleave(out, other, distance, pitch) for pitch in pitches):
                return True
    return False


def _interleave(first: Tensor, second: Tensor, distance: int, pitch: int) -> bool:
    """Whether the two lie in different columns, with memory cut into rows of `pitch` bytes.

    Slices of one buffer do, such as the q, k and v of a fused projection.
    """

    def width(tensor: Tensor) -> int:
        return tensor.itemsize + sum((n - 1) * step for n, step in _axes(tensor) if step % pitch)

    return width(first) <= distance % pitch <= pitch - width(second)


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """The length and the stride in bytes of each axis along which the address changes."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [(n, stride * tensor.itemsize) for n, stride in axes if n > 1 and stride]


def _extent(tensor: Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.numel() * tensor.itemsize
    return tensor.itemsize + sum((n - 1) * step for n, step in _axes(tensor))
