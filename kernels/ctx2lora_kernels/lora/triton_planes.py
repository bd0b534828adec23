"""A projection's output as *planes*, which the kernel that reads it adds up:

    y = gain * (split 0 + split 1 + ... + delta) + bias

So the splits of k and the adapters can run side by side, with no launch to join them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_chain import await_input, chaining
from ctx2lora_kernels.core.triton_common import constant
from ctx2lora_kernels.lora.triton_pool import LoraPointers, apply_gain_and_bias, load_entry

SUM_BLOCK = tl.constexpr(tuning.SUM_BLOCK)


class PlanePointers(NamedTuple):
    """`Planes` as an argument of a kernel, which reads them from `first_column` on."""

    sums_ptr: tl.tensor
    deltas_ptr: tl.tensor
    lora: Any  # `LoraPointers`, or None along with the deltas
    num_inputs: int
    width: int
    first_column: int
    SPLITS: tl.constexpr


class Planes(NamedTuple):
    """A finished output is one split with no deltas. The tensors are contiguous."""

    sums: Tensor  # [tokens, splits, width]
    # [tokens, width]. A token's row is written only if its adapter has a rank at this site.
    deltas: Tensor | None = None
    lora: LoraPointers | None = None
    num_slots: int = 0
    tokens_per_row: int = 1
    num_inputs: int = 0

    @property
    def is_finished(self) -> bool:
        return self.sums.shape[1] == 1 and self.deltas is None

    def pointers(self, first_column: int = 0) -> PlanePointers:
        _, splits, width = self.sums.shape
        return PlanePointers(
            self.sums, self.deltas, self.lora, self.num_inputs, width, first_column,
            constant(splits),
        )  # fmt: skip


def finish(group: Sequence[Planes], like: Tensor, is_chained: bool = False) -> list[Tensor]:
    """The outputs of a group of projections, in the dtype of `like`."""
    if all(each.is_finished for each in group):
        return [each.sums[:, 0] for each in group]
    tokens, widths = len(group[0].sums), [each.sums.shape[2] for each in group]
    outs = [like.new_empty(tokens, width) for width in widths]
    finish_kernel[tokens, tuning.cdiv(max(widths), tuning.SUM_BLOCK), len(group)](
        planes=tuple(each.pointers() for each in group), out_ptrs=tuple(outs),
        num_slots=group[0].num_slots, tokens_per_row=group[0].tokens_per_row,
        NUM_PLANES=len(group), num_warps=tuning.SUM_WARPS, **chaining(is_chained),
    )  # fmt: skip
    return outs


@triton.jit
def load_planes(
    planes: PlanePointers, token: tl.tensor, columns: tl.tensor, mask: tl.tensor,
    num_slots: tl.tensor, tokens_per_row: tl.tensor = 1,
) -> tl.tensor:  # fmt: skip
    """y[token, first_column + columns] in fp32, summed in a fixed order, and 0 where masked."""
    columns += planes.first_column
    y = tl.zeros(columns.shape, tl.float32)
    for split in tl.static_range(planes.SPLITS):
        row_ptr = planes.sums_ptr + (token * planes.SPLITS + split) * planes.width
        y += tl.load(row_ptr + columns, mask=mask, other=0).to(tl.float32)
    if planes.deltas_ptr is not None:
        slot = tl.load(planes.lora.slots_ptr + token // tokens_per_row)
        entry = load_entry(planes.lora, slot, num_slots, planes.num_inputs, planes.width)
        delta_ptrs = planes.deltas_ptr + token * planes.width + columns
        y += tl.load(delta_ptrs, mask=mask & (entry.rank > 0), other=0).to(tl.float32)
        y = tl.where(mask, apply_gain_and_bias(y, entry, columns, planes.width), 0)
    return y


@triton.jit(do_not_specialize=["num_slots", "tokens_per_row"])
def finish_kernel(
    planes: tl.tuple, out_ptrs: tl.tuple, num_slots: tl.tensor, tokens_per_row: tl.tensor,
    NUM_PLANES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """out[p] = planes[p], added up

    out[p]: [num_tokens, planes[p].width]

    Grid: (token, block of columns, projection p).
    """
    await_input(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    for p in tl.static_range(NUM_PLANES):
        if tl.program_id(2) == p:
            mask = columns < planes[p].width
            y = load_planes(planes[p], token, columns, mask, num_slots, tokens_per_row)
            tl.store(out_ptrs[p] + token * planes[p].width + columns, y, mask=mask)
