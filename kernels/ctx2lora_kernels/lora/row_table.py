"""Which rows of a batch use which adapter of a pool, and the record that tells an op so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import KERNEL_DTYPES
from ctx2lora_kernels.core.checks import check_type, checked_slots, whole_number
from ctx2lora_kernels.core.sorting import Segments, sort_into_segments
from ctx2lora_kernels.lora.pool import LoraPool


@dataclass(frozen=True, eq=False)
class RowTable:
    """Each row's slot, and the rows grouped by slot. Make it once for all layers of a batch."""

    segments: Segments

    @classmethod
    def from_ids(cls, ids: Tensor | Sequence[int], pool: LoraPool) -> "RowTable":
        """`ids[row]` is a slot of `pool`, or negative for no adapter.

        An id past the last slot is an error. Ids that are already on a GPU are not read back, so
        there it fails an assertion on the device.
        """
        check_type("pool", pool, LoraPool)
        ids = checked_slots("ids", ids, pool.num_slots)
        if ids.is_meta and not pool.factors.is_meta:
            raise ValueError("ids on the meta device have no values")
        return cls(sort_rows(ids, pool.num_slots, pool.factors.device))


def sort_rows(slots: Tensor, num_slots: int, device: torch.device) -> Segments:
    """Groups rows by slot, in int32 tensors on `device`. A row with no adapter gets the id -1."""
    ids = torch.where((slots >= 0) & (slots < num_slots), slots, -1).int()
    parts: Any = sort_into_segments(ids, num_slots)
    # A copy to the GPU need not block. A copy from it must, or the CPU would read it too early.
    return Segments(*(part.to(device, non_blocking=slots.is_cpu) for part in parts))


class LoraArgs(NamedTuple):
    """A batch's adapters in a pool, as the linear ops, the expert ops and the step take them.

    A row is a run of consecutive tokens that share an adapter. In a linear or an expert op all rows
    are equally long. In a step each sequence is a row, and the step sorts them itself.
    """

    factors: Tensor  # this and the table are `LoraPool`'s
    table: Tensor
    site: int  # of the op's first projection; the others follow it
    rows: Segments  # by slot
    # This only picks the GPU kernel and its grid. Every choice is right for every rank, so a
    # captured graph stays valid when adapters of a higher rank come.
    rank_hint: int


def checked_lora_args(
    x: Tensor, shapes: Sequence[Sequence[int]], pool: LoraPool, rows: RowTable, site: int
) -> LoraArgs:
    """Check that the pool's sites from `site` on adapt weights of `shapes`, and that rows fit."""
    check_type("pool", pool, LoraPool)
    check_type("rows", rows, RowTable)
    site, (ids, _, starts) = whole_number("site", site), rows.segments
    if not 0 <= site <= len(pool.shapes) - len(shapes):
        raise ValueError(
            f"the pool has {len(pool.shapes)} sites, too few for {len(shapes)} from site {site}"
        )
    for index, shape in enumerate(shapes, site):
        if (packed := pool.shapes[index]) not in (None, tuple(shape)):
            raise ValueError(
                f"site {index} was packed for a weight of {packed}, not {tuple(shape)}"
            )
    if starts is None or starts.shape[0] != pool.num_slots + 1:
        raise ValueError("the row table was made for a pool with another number of slots")
    if x.dim() < 2 or x.shape[0] != ids.shape[0]:
        raise ValueError(f"the row table has {ids.shape[0]} rows, but x is {list(x.shape)}")
    if not x.device == pool.factors.device == ids.device:
        raise ValueError(
            f"x is on {x.device}, the pool on {pool.factors.device} and the rows on {ids.device}"
        )
    if pool.factors.dtype not in (*KERNEL_DTYPES, x.dtype):
        raise ValueError(f"a pool of {pool.factors.dtype} cannot adapt an input of {x.dtype}")
    return LoraArgs(pool.factors, pool.table, site, rows.segments, pool.max_rank)
