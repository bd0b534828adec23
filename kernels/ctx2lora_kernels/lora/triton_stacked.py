"""The stacked ops in Triton. They run the same kernels as the pool's, on an engine's factors."""

import torch
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.triton_common import as_matrix, on_device_of
from ctx2lora_kernels.lora import triton_launch
from ctx2lora_kernels.lora.slot_table import SlotArgs
from ctx2lora_kernels.lora.triton_adapters import StackPointers, Stacks
from ctx2lora_kernels.lora.triton_launch import Adapters


@torch.inference_mode()  # which may write to any tensor, as the kernels do
def shrink(shrunk: Tensor, x: Tensor, a: list[Tensor], slots: SlotArgs) -> None:
    if shrunk.numel() == 0:
        return
    adapters = _stack_adapters(shrunk.shape[1], shrunk.shape[2], a, None, slots)
    with on_device_of(x):
        blocks = _plain_blocks(adapters, x.dtype)
        splits = adapters.count_splits(blocks)
        by_split = shrunk.zero_()[None] if splits == 1 else shrunk.new_zeros(splits, *shrunk.shape)
        triton_launch.shrink(adapters, as_matrix(x), by_split, blocks, is_chained=False)
    if splits > 1:
        torch.sum(by_split, 0, out=shrunk)


def expand(out: Tensor, shrunk: Tensor, b: list[Tensor], offset: int, slots: SlotArgs) -> None:
    if shrunk.numel() == 0:
        return
    adapters = _stack_adapters(len(out), shrunk.shape[2], None, b, slots)
    outs = _slices(out, offset, adapters.widths)
    with on_device_of(out):
        blocks = _plain_blocks(adapters, out.dtype)
        triton_launch.expand(adapters, shrunk.contiguous()[None], outs, blocks, is_chained=False)


def shrink_and_expand(
    out: Tensor, x: Tensor, a: list[Tensor], b: list[Tensor], offset: int, slots: SlotArgs
) -> None:
    rows, rank = out.shape[0], a[0].shape[-2]
    if 0 in (rows, rank):
        return
    adapters = _stack_adapters(rows, rank, a, b, slots)
    sizes = rows, adapters.num_groups, adapters.num_inputs, sum(adapters.widths)
    with on_device_of(out):
        kernel = tuning.lora_kernel(*sizes, rank, x.dtype, adapters.dtype, "stacks")
        outs = _slices(out, offset, adapters.widths)
        triton_launch.adapt_in_place(adapters, as_matrix(x), outs, kernel)


def _stack_adapters(
    rows: int, rank: int, a: list[Tensor] | None, b: list[Tensor] | None, slots: SlotArgs
) -> Adapters:
    """An op that has only one of the factors passes it as both, since the other is never read."""
    a, b = a or b or [], b or a or []
    num_groups, segments = slots.num_slots * slots.num_experts, slots.rows
    if tuning.is_tokenwise(rows, num_groups, slots.num_experts):
        segments = Segments(segments.ids)
    return Adapters(
        StackPointers(_stacks(a), _stacks(b), slots.ranks, slots.scales, slots.num_experts),
        segments, num_groups, num_rows=segments.ids.shape[0], tokens_per_row=1, num_tokens=rows,
        num_inputs=a[0].shape[-1], widths=tuple(each.shape[-2] for each in b),
        rank_hint=rank, dtype=a[0].dtype,
    )  # fmt: skip


def _stacks(stacks: list[Tensor]) -> Stacks:
    by_expert = (each.stride(1) if each.dim() == 4 and each.shape[1] > 1 else 0 for each in stacks)
    return Stacks(tuple(stacks), tuple(each.stride(0) for each in stacks), tuple(by_expert))


def _plain_blocks(adapters: Adapters, dtype: torch.dtype) -> tuning.AdapterBlocks:
    block_m = tuning.lora_rows(adapters.num_tokens, adapters.num_groups)[0]
    return tuning.adapter_blocks(block_m, adapters.rank_hint, dtype, adapters.dtype)


def _slices(out: Tensor, offset: int, widths: tuple[int, ...]) -> tuple[Tensor, ...]:
    return out.narrow(1, offset, sum(widths)).split_with_sizes(widths, dim=1)
