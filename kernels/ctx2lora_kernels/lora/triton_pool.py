"""How a Triton kernel gets a batch's adapters, and finds one's factors in the pool."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.lora import entries
from ctx2lora_kernels.lora.row_table import LoraArgs

MAX_RANK = tl.constexpr(entries.MAX_RANK)
ALIGNMENT = tl.constexpr(entries.ALIGNMENT)
ENTRY_FIELDS = tl.constexpr(len(entries.Entry._fields))


class LoraPointers(NamedTuple):
    """The argument `lora` of a kernel: the pool, from one site on, and each row's slot in it.

    Triton compiles a kernel again when an int inside a record becomes 1 or a multiple of 16,
    whatever `do_not_specialize` says. So `num_slots`, which varies, is an argument of its own.
    """

    factors_ptr: tl.tensor
    # The number of elements in the pool. Or a pointer to that number and to the pool's address,
    # which then replaces `factors_ptr`: so a captured graph follows a pool that has grown.
    size_or_location: tl.tensor
    table_ptr: tl.tensor  # to the first slot's entry at the site
    table_slot_stride: int
    slots_ptr: tl.tensor


def lora_pointers(lora: LoraArgs, location: Tensor | None, projection: int = 0) -> LoraPointers:
    size, table = lora.factors.numel() if location is None else location, lora.table
    at_site = table.select(1, lora.site + projection)
    return LoraPointers(lora.factors, size, at_site, table.stride(0), lora.rows.ids)


class LoadedEntry(NamedTuple):
    """One adapter at one site: an `Entry` that a kernel has read and checked."""

    rank: tl.tensor
    a_ptr: tl.tensor  # [rank, num_inputs], for each expert if there are any
    b_ptr: tl.tensor  # [rank, num_outputs], likewise
    scale: tl.tensor
    factors_ptr: tl.tensor
    gain_offset: tl.tensor  # from `factors_ptr`, or -1 if there is none
    bias_offset: tl.tensor


@triton.jit
def load_entry(
    lora: LoraPointers, slot: tl.tensor, num_slots: tl.tensor, num_inputs: tl.tensor,
    num_outputs: tl.tensor, num_experts: tl.tensor = 1, projection: tl.tensor = 0,
) -> LoadedEntry:  # fmt: skip
    """A slot that is out of range reads as empty, and so do factors that overrun the pool.

    `projection` counts the sites after that of `lora`.
    """
    if lora.size_or_location.dtype.is_ptr():
        size, address = tl.load(lora.size_or_location), tl.load(lora.size_or_location + 1)
        factors_ptr = tl.multiple_of(address.to(lora.factors_ptr.dtype), 16)
    else:
        factors_ptr, size = lora.factors_ptr, lora.size_or_location
    mask = (slot >= 0) & (slot < num_slots)
    entry_ptr = lora.table_ptr + slot.to(tl.int64) * lora.table_slot_stride
    entry_ptr += projection * ENTRY_FIELDS
    rank = tl.load(entry_ptr, mask=mask, other=0)
    # The rounding changes nothing; it shows the compiler that wide loads are safe.
    a = tl.load(entry_ptr + 1, mask=mask, other=0) // ALIGNMENT * ALIGNMENT
    b = tl.load(entry_ptr + 2, mask=mask, other=0) // ALIGNMENT * ALIGNMENT
    gain = tl.load(entry_ptr + 3, mask=mask, other=-1)
    bias = tl.load(entry_ptr + 4, mask=mask, other=-1)
    scale = tl.load(entry_ptr + 5, mask=mask, other=0).to(tl.float64, bitcast=True).to(tl.float32)
    fits = (rank >= 0) & (rank <= MAX_RANK) & (a >= 0) & (b >= 0)
    fits &= a <= size - rank * num_inputs * num_experts
    fits &= b <= size - rank * num_outputs * num_experts
    return LoadedEntry(
        rank=tl.where(fits, rank, 0).to(tl.int32),
        a_ptr=factors_ptr + a,
        b_ptr=factors_ptr + b,
        scale=scale,
        factors_ptr=factors_ptr,
        gain_offset=tl.where(gain <= size - num_outputs, gain, -1),
        bias_offset=tl.where(bias <= size - num_outputs, bias, -1),
    )


@triton.jit
def is_empty(entry: LoadedEntry) -> tl.tensor:
    return (entry.rank == 0) & (entry.gain_offset < 0) & (entry.bias_offset < 0)


@triton.jit
def apply_gain_and_bias(
    y: tl.tensor, entry: LoadedEntry, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """y * gain + bias. The pool holds a gain's distance from 1."""
    columns = tl.broadcast_to(columns, y.shape)  # in y's layout, a thread loads 16 bytes at once
    if entry.gain_offset >= 0:
        gain_ptr = entry.factors_ptr + entry.gain_offset // ALIGNMENT * ALIGNMENT
        y *= 1 + tl.load(gain_ptr + columns, mask=columns < width, other=0).to(tl.float32)
    if entry.bias_offset >= 0:
        bias_ptr = entry.factors_ptr + entry.bias_offset // ALIGNMENT * ALIGNMENT
        y += tl.load(bias_ptr + columns, mask=columns < width, other=0).to(tl.float32)
    return y
