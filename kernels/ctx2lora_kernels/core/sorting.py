"""Grouping (token, choice) pairs by expert."""

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import Backend, choose_backend
from ctx2lora_kernels.core.checks import check_ids, describe, whole_number
from ctx2lora_kernels.core.dispatch import CudaKernel, Op
from ctx2lora_kernels.core.tuning import CUDA_SORT_PAIRS
from ctx2lora_kernels.moe.routing import MAX_EXPERTS


def sort_by_expert(
    ids: Tensor, num_experts: int, *, backend: Backend | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """A stable sort of `ids`, [tokens, k], as int32 `order`, `counts` and `offsets`.

    `order[offsets[e]:offsets[e + 1]]` lists expert e's `counts[e]` pairs, as `token * k + choice`.
    An id outside [0, num_experts) is a placeholder: no expert counts it, and it comes last.
    """
    check_ids(ids, 2)
    num_experts = whole_number("num_experts", num_experts)
    if num_experts < 1:
        raise ValueError(f"num_experts must be positive, not {num_experts}")
    order, counts, offsets = sort_op(
        choose_backend(ids, backend), ids.long().contiguous(), num_experts
    )
    return order, counts, offsets


def local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """`expert_map[id]`, and -1 for an id that it does not have."""
    if expert_map is None:
        return ids
    check_ids(expert_map, 1, "expert_map")
    if expert_map.device != ids.device or expert_map.shape[0] == 0:
        raise ValueError(f"expert_map ({describe(expert_map)}) cannot map ids on {ids.device}")
    known = ids.clamp(0, expert_map.shape[0] - 1)
    return torch.where(ids == known, expert_map[known], -1)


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


sort_op = Op(
    "sort_by_expert",
    reference,
    _fake,
    "core.triton_sorting.sort_by_expert",
    CudaKernel(_cuda_is_faster),
)
