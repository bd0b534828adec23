"""The checksums of many tensors in one launch, which finds the tensors in a table of addresses."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import checksum, tuning
from ctx2lora_kernels.core.triton_common import on_device_of


def checksums(tensors: list[Tensor], steps: list[int]) -> Tensor:
    device = tensors[0].device
    rows = [(each.data_ptr(), each.nbytes, step) for each, step in zip(tensors, steps, strict=True)]
    max_windows = max(triton.cdiv(size, step) for _, size, step in rows)
    splits = min(max_windows // tuning.CHECKSUM_BLOCK + 1, tuning.CHECKSUM_SPLITS)
    partial_sums = torch.empty(len(rows), splits, dtype=torch.int64, device=device)
    with on_device_of(partial_sums):
        checksum_kernel[len(rows), splits](
            table_ptr=torch.tensor(rows, dtype=torch.int64, device=device),
            multipliers_ptr=torch.tensor(checksum.MULTIPLIERS, dtype=torch.int32, device=device),
            partial_sums_ptr=partial_sums,
            BLOCK=tuning.CHECKSUM_BLOCK,
            WINDOW=checksum.WINDOW,
            num_warps=tuning.CHECKSUM_WARPS,
        )
    return partial_sums.sum(1)


@triton.jit
def checksum_kernel(
    table_ptr: tl.tensor,
    multipliers_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """partial_sums.sum(1) = the sum over windows w of (w + 1) * dot(window[w], multipliers)

    Window w of a tensor is its WINDOW bytes from w * step on.

    table: [num_tensors, 3], each tensor's address, size in bytes and step
    multipliers: [WINDOW]
    partial_sums: [num_tensors, num_splits]
    Grid: (tensors, splits)

    A split takes every num_splits-th block of windows.
    """
    tensor, split, num_splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    bytes_ptr = tl.load(table_ptr + 3 * tensor).to(tl.pointer_type(tl.uint8))
    size, step = tl.load(table_ptr + 3 * tensor + 1), tl.load(table_ptr + 3 * tensor + 2)
    byte = tl.arange(0, WINDOW)
    multipliers = tl.load(multipliers_ptr + byte)
    totals = tl.zeros((BLOCK,), tl.int64)
    for block in range(split, tl.cdiv(size, step * BLOCK).to(tl.int32), num_splits):
        window = tl.arange(0, BLOCK).to(tl.int64) + block * BLOCK
        offsets = window[:, None] * step + byte[None, :]
        values = tl.load(bytes_ptr + offsets, mask=offsets < size, other=0).to(tl.int32)
        totals += (window + 1) * tl.sum(values * multipliers[None, :], axis=1)
    tl.store(partial_sums_ptr + tensor * num_splits + split, tl.sum(totals))
