"""Which rows of a batch use which adapter of a pool, and the record that tells an op so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import KERNEL_DTYPES
from ctx2lora_kernels.core.checks import check_type, checked_slots, whole_number
from ctx2lora_kernels.core.sorting import Segments, sort_into_segments
from ctx2lora_kernels.lora.entries import Entry
from ctx2lora_kernels.lora.pool import LoraPool


@dataclass(frozen=True, eq=False)
class RowTable:
    """Each row's slot, and the rows grouped by slot. Make it once for all layers of a batch."""

    segments: Segments

    @classmethod
    def from_ids(cls, ids: Tensor | Sequence[int], pool: LoraPool) -> "RowTable":
        """`ids[row]` is a slot of `pool`, or negative for no adapter.

        An id past the last slot is an error. Ids on a GPU or in a compiled graph are not read
        back, so there it fails an assertion.
        """
        check_type("pool", pool, LoraPool)
        ids = checked_slots("ids", ids, pool.num_slots)
        if ids.is_meta and not pool.factors.is_meta:
            raise ValueError("ids on the meta device have no values")
        slots = torch.where((ids >= 0) & (ids < pool.num_slots), ids, -1)
        return cls(sort_rows(slots, pool.num_slots, pool.factors.device))


def sort_rows(slots: Tensor, num_slots: int, device: torch.device) -> Segments:
    """Groups rows by slot, in int32 tensors on `device`. A row with no adapter has the slot -1."""
    # The C++ sort is one call and the reference is ten, which a short forward pass would notice.
    in_cpp = slots.is_cpu and num_slots > 0 and not torch.compiler.is_compiling()
    _, *order_and_starts = sort_into_segments(
        slots.long(), num_slots, "cpp" if in_cpp else "reference"
    )
    parts: Any = slots.int(), *order_and_starts
    # A copy to the GPU need not block. A copy from it must, or the CPU would read it too early.
    return Segments(*(part.to(device, non_blocking=slots.is_cpu) for part in parts))


class LoraArgs(NamedTuple):
    """A batch's adapters in a pool, as the linear ops, the expert ops and the step take them.

    A row is a run of consecutive tokens that share an adapter. In a linear or an expert op all rows
    are equally long. In a step each sequence is a row, and the step sorts them itself.
    """

    factors: Tensor  # this and the table are laid out as in `LoraPool`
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
    if problem := pool.shapes.problem_with_call(site, shapes):
        raise ValueError(problem)
    return LoraArgs(pool.factors, pool.table, site, rows.segments, _rank_hint(pool))


def _rank_hint(pool: LoraPool) -> int:
    """A graph keeps the hint that it was traced with, so that a new rank compiles nothing."""
    if not torch.compiler.is_dynamo_compiling():
        return max(pool.max_rank, 1)
    from ctx2lora_kernels.core.traced import at_trace_time

    return max(at_trace_time(_highest_rank, pool.table), 1)


def _highest_rank(table: Tensor) -> int:
    return int(table[..., Entry._fields.index("rank")].max())
