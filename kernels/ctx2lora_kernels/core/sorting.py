"""The stable sort that groups a batch's rows by adapter, and its pairs by expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import Backend, choose_backend
from ctx2lora_kernels.core.checks import as_pairs, check_ids, describe, whole_number
from ctx2lora_kernels.core.dispatch import CudaKernel, RegisteredOp
from ctx2lora_kernels.core.tuning import CUDA_SORT_PAIRS, MAX_EXPERTS


class Segments(NamedTuple):
    """Items grouped by their ids. Segment `s` holds the items `order[starts[s]:starts[s + 1]]`.

    An item whose id is out of range is in no segment, and comes last. With 3 segments:

        ids [2, -1, 0, 2]    order [2, 0, 3, 1]    starts [0, 1, 1, 3]

    `order` and `starts` are int32. They are None for items that have not been sorted.
    """

    ids: Tensor
    order: Tensor | None = None
    starts: Tensor | None = None


def sort_into_segments(ids: Tensor, count: int, backend: Backend = "reference") -> Segments:
    """Groups the elements of `ids` into `count` segments. The reference runs on any device."""
    order, _, starts = (
        reference(ids, count) if backend == "reference" else sort_op(backend, ids, count)
    )
    return Segments(ids, order, starts)


def sort_by_expert(
    ids: Tensor, num_experts: int, *, backend: Backend | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """A stable sort of `ids`, [..., k], as int32 `order`, `counts` and `offsets`.

    `order[offsets[e]:offsets[e + 1]]` lists expert e's `counts[e]` pairs, as `token * k + choice`.
    An id outside [0, num_experts) is a placeholder: no expert counts it, and it comes last.
    """
    ids = as_pairs(ids)
    num_experts = whole_number("num_experts", num_experts)
    if num_experts < 1:
        raise ValueError(f"num_experts must be positive, not {num_experts}")
    order, counts, offsets = sort_op(
        choose_backend(ids, backend), ids.long().contiguous(), num_experts
    )
    return order, counts, offsets


def local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Maps global expert ids to this rank's: `expert_map[id]`, or -1 for an id outside the map."""
    if expert_map is None:
        return ids
    check_ids(expert_map, 1, "expert_map")
    if expert_map.device != ids.device or expert_map.shape[0] == 0:
        raise ValueError(f"expert_map ({describe(expert_map)}) cannot map ids on {ids.device}")
    clamped = ids.clamp(0, expert_map.shape[0] - 1)
    return torch.where(ids == clamped, expert_map[clamped], -1)


def reference(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    keys = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts)
    keys, order = keys.flatten().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(num_experts + 1, device=ids.device)).int()
    return order.int(), offsets.diff(), offsets


def _fake(ids: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    sizes = (ids.numel(), num_experts, num_experts + 1)
    return tuple(ids.new_empty(size, dtype=torch.int32) for size in sizes)


def _cuda_is_faster(ids: Tensor, num_experts: int) -> bool | None:
    return ids.numel() <= CUDA_SORT_PAIRS if num_experts <= MAX_EXPERTS else None


sort_op = RegisteredOp(
    "sort_by_expert",
    reference,
    _fake,
    "core.triton_sorting.sort_by_expert",
    CudaKernel(_cuda_is_faster),
)
