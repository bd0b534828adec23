"""Which rows of a batch use which adapter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core import sorting
from ctx2lora_kernels.core.backends import KERNEL_DTYPES
from ctx2lora_kernels.core.checks import check_type, checked_slots, whole_number
from ctx2lora_kernels.lora.pool import LoraPool


@dataclass(frozen=True, eq=False)
class RowTable:
    """Each row's slot, and the rows grouped by slot. Make it once for all layers of a batch."""

    _ids: Tensor
    _order: Tensor  # rows by slot, those with no adapter last
    _starts: Tensor  # where each slot's rows begin in the order, and where the last one's end

    @classmethod
    def from_ids(cls, ids: Tensor | Sequence[int], pool: LoraPool) -> "RowTable":
        """`ids[row]` is a slot of `pool`, or negative for no adapter.

        An id past the last slot is an error. Ids that are already on a GPU are not read back, so
        there it fails an assertion on the device.
        """
        check_type("pool", pool, LoraPool)
        ids = checked_slots("ids", ids, pool.num_slots)
        if ids.is_meta and not pool._factors.is_meta:
            raise ValueError("ids on the meta device have no values")
        return cls(*group_rows(ids, pool.num_slots, pool._factors.device))


def group_rows(ids: Tensor, num_slots: int, device: torch.device) -> tuple[Tensor, ...]:
    """The fields of a `RowTable`."""
    order, _, starts = sorting.reference(ids, num_slots)
    parts = (torch.where((ids >= 0) & (ids < num_slots), ids, -1), order, starts)
    # A copy to the GPU need not wait. One from it must, or the CPU would read it too early.
    return tuple(part.to(device, torch.int32, non_blocking=ids.is_cpu) for part in parts)


class LoraArgs(NamedTuple):
    """The adapters of one call, as the registered ops take them.

    A row is a run of consecutive tokens, and all rows are equally long. `rank_hint` only picks the
    GPU kernel and its grid: every choice is right for every rank, so a captured graph stays valid.
    """

    factors: Tensor
    table: Tensor
    site: int
    ids: Tensor
    order: Tensor
    starts: Tensor
    rank_hint: int


def checked_lora_args(
    x: Tensor, shapes: Sequence[Sequence[int]], pool: LoraPool, rows: RowTable, site: int
) -> LoraArgs:
    """Check that the pool's sites from `site` on adapt weights of `shapes`, and that rows fit."""
    check_type("pool", pool, LoraPool)
    check_type("rows", rows, RowTable)
    site = whole_number("site", site)
    if not 0 <= site <= len(pool._shapes) - len(shapes):
        raise ValueError(
            f"the pool has {len(pool._shapes)} sites, too few for {len(shapes)} from site {site}"
        )
    for index, shape in enumerate(shapes, site):
        if (packed := pool._shapes[index]) not in (None, tuple(shape)):
            raise ValueError(
                f"site {index} was packed for a weight of {packed}, not {tuple(shape)}"
            )
    if rows._starts.shape[0] != pool.num_slots + 1:
        raise ValueError("the row table was made for a pool with another number of slots")
    if x.dim() < 2 or x.shape[0] != rows._ids.shape[0]:
        raise ValueError(f"the row table has {rows._ids.shape[0]} rows, but x is {list(x.shape)}")
    if not x.device == pool._factors.device == rows._ids.device:
        raise ValueError(
            f"x is on {x.device}, the pool on {pool._factors.device} "
            f"and the rows on {rows._ids.device}"
        )
    if pool._factors.dtype not in (*KERNEL_DTYPES, x.dtype):
        raise ValueError(f"a pool of {pool._factors.dtype} cannot adapt an input of {x.dtype}")
    return LoraArgs(
        pool._factors, pool._table, site, rows._ids, rows._order, rows._starts, pool._max_rank
    )
