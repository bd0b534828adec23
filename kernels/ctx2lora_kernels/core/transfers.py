"""Copies between the host and a GPU that wait for no other work."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

_STRUCT_CODES = {torch.int32: "i", torch.int64: "q", torch.float64: "d"}


def tensor_of(*parts: Sequence[float], dtype: torch.dtype) -> Tensor:
    """Joins them in a tensor on the CPU. `struct` converts several times faster than torch does."""
    packed = [struct.pack(f"{len(part)}{_STRUCT_CODES[dtype]}", *part) for part in parts]
    return torch.frombuffer(bytearray().join(packed), dtype=dtype)


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU goes on without the host only if it starts from pinned memory."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    return staged(tensor, device).to(device, non_blocking=True)


class Download:
    """Tensors of one device on their way to the host. They may be overwritten at once."""

    def __init__(self, *tensors: Tensor) -> None:
        is_cuda, device = tensors[0].is_cuda, tensors[0].device
        self._copies = [each.to("cpu", non_blocking=is_cuda, copy=True) for each in tensors]
        self._done = torch.cuda.current_stream(device).record_event() if is_cuda else None

    def wait(self) -> list[Tensor]:
        """Waits for the copies, and not for what was launched after them."""
        if self._done is not None:
            self._done.synchronize()
        return self._copies
