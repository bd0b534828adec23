"""Checksums that detect writes which do not bump a tensor's `_version`, such as through `.data`.

Reading all of a model's weights would take as long as a decode step. So a large matrix gives one
window of 64 bytes from each row. Each window lies one window to the left of the one above it, and
wraps around, so that every column is read too:

    ####............
    ............####
    ........####....
    ....####........
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from operator import mul

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.core.backends import choose_backend
from ctx2lora_kernels.core.dispatch import RegisteredOp
from ctx2lora_kernels.core.tuning import CHECKSUM_CODE_ROW, CHECKSUM_WHOLE_BYTES

# These two are as in csrc/cpu/bindings/checksum.cpp. A window's sum fits 32 bits.
WINDOW = 64
MULTIPLIERS = [pow(7919, byte + 1, 32749) for byte in range(WINDOW)]


def checksums(tensors: Sequence[Tensor], *, sampled: bool = True) -> list[int]:
    """A checksum for each tensor. They may lie on several devices, and each GPU is awaited once."""
    by_device: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(tensors):
        by_device.setdefault(tensor.device, []).append(index)
    found: dict[int, int] = {}
    for indices in by_device.values():
        stored = [_as_stored(tensors[index]) for index in indices]
        steps = [step_for(each.shape, each.itemsize) if sampled else WINDOW for each in stored]
        # A model may still be on the CPU when CTX2LORA_BACKEND already names a GPU's kernels.
        first = stored[0]
        backend = "cpp" if first.is_cpu else choose_backend(first.new_empty(0, dtype=torch.uint8))
        found.update(zip(indices, checksums_op(backend, stored, steps).tolist(), strict=True))
    return [found[index] for index in range(len(tensors))]


@lru_cache(1024)
def step_for(shape: torch.Size, itemsize: int) -> int:
    """The bytes from the start of one window to the next. A step of `WINDOW` reads everything."""
    size = shape.numel() * itemsize
    lengths = accumulate(reversed(shape), mul, initial=itemsize)
    row = next((length for length in lengths if length >= 2 * WINDOW), size)
    if itemsize == 1 and row == size:  # quantised codes that a library keeps flattened
        row = CHECKSUM_CODE_ROW
    meets_every_column = size * WINDOW >= row * (row + WINDOW)
    return row - WINDOW if size > CHECKSUM_WHOLE_BYTES and meets_every_column else WINDOW


def _as_stored(tensor: Tensor) -> Tensor:
    """The tensor with its axes in memory order. Only a tensor with gaps has to be copied."""
    if tensor.is_contiguous():
        return tensor
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.detach().permute(axes).contiguous()


def reference(tensors: list[Tensor], steps: list[int]) -> Tensor:
    """The sum over windows w of (w + 1) * dot(window[w], MULTIPLIERS), which wraps in int64.

    The weights differ by position, so that values which only move change the sum too. The tensors
    are contiguous.
    """
    multipliers = torch.tensor(MULTIPLIERS, dtype=torch.int32, device=tensors[0].device)
    totals = []
    for tensor, step in zip(tensors, steps, strict=True):
        data = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
        whole = max(len(data) - WINDOW + step, 0) // step
        last = data[whole * step :]  # a window that the end cuts short, or nothing
        windows = [
            data.as_strided((whole, WINDOW), (step, 1)),
            F.pad(last, (0, WINDOW - len(last)))[None],
        ]
        sums = (torch.cat(windows) * multipliers).sum(1)
        totals.append((sums * torch.arange(1, whole + 2, device=data.device)).sum())
    return torch.stack(totals)


def _fake(tensors: list[Tensor], steps: list[int]) -> Tensor:
    return tensors[0].new_empty(len(tensors), dtype=torch.int64)


checksums_op = RegisteredOp("checksums", reference, _fake, "core.triton_checksum.checksums")
