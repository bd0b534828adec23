"""LoRA on factors that an engine such as vLLM keeps: in stacks of slots, padded to one rank."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import Backend, choose_backend, needs_grad
from ctx2lora_kernels.core.checks import (
    as_tensors,
    check_floats,
    check_type,
    describe,
    whole_number,
)
from ctx2lora_kernels.core.dispatch import RegisteredOp
from ctx2lora_kernels.core.overlap import overlaps, overlaps_in_trace
from ctx2lora_kernels.lora.batched import has_separate_rows
from ctx2lora_kernels.lora.slot_table import SlotArgs, SlotTable

Stacks = Tensor | Sequence[Tensor]


def stacked_lora_(
    out: Tensor,
    x: Tensor,
    a: Stacks,
    b: Stacks,
    table: SlotTable,
    *,
    offset: int = 0,
    backend: Backend | None = None,
) -> None:
    """`out[token] += scale * b[slot] @ a[slot] @ x[token]`, with the slots of `table`.

    `a` is [slots, rank, in] and `b` is [slots, out, rank]. Lists of them adapt slices that lie side
    by side in `out`, from column `offset` on. With `table.for_experts`, an axis of experts follows
    the slots, `out` has a row for each pair, and `x` one for each pair or each token.
    """
    a, b = _checked_stacks(a, "a", -2, table), _checked_stacks(b, "b", -1, table)
    if len(a) != len(b) or a[0].shape[-2] != b[0].shape[-1] or a[0].dtype != b[0].dtype:
        raise ValueError(f"a ({_describe_all(a)}) does not match b ({_describe_all(b)})")
    offset = whole_number("offset", offset)
    _check_output(out, b, offset, table)
    _check_input(x, a, out.shape[0], table)
    fused_op(_checked_backend(backend, table, out, x, *a, *b), out, x, a, b, offset, table.args)


def lora_shrink_(
    shrunk: Tensor, x: Tensor, a: Stacks, table: SlotTable, *, backend: Backend | None = None
) -> None:
    """The first half of `stacked_lora_`: `shrunk[slice, token] = a[slice][slot] @ x[token]`.

    `shrunk` is float32 and contiguous. It gets zeros past a slot's rank, and where there is none.
    """
    a = _checked_stacks(a, "a", -2, table)
    _check_shrunk(shrunk, a, -2)
    _check_input(x, a, shrunk.shape[1], table)
    if shrunk.dtype != torch.promote_types(x.dtype, torch.float32) or not shrunk.is_contiguous():
        raise ValueError(f"shrunk ({describe(shrunk)}) must be contiguous, and hold float32")
    table.check_planned(shrunk.shape[1])
    shrink_op(_checked_backend(backend, table, shrunk, x, *a), shrunk, x, a, table.args)


def lora_expand_(
    out: Tensor,
    shrunk: Tensor,
    b: Stacks,
    table: SlotTable,
    *,
    offset: int = 0,
    backend: Backend | None = None,
) -> None:
    """The second half of `stacked_lora_`, which applies the scales. `shrunk` holds any floats."""
    b = _checked_stacks(b, "b", -1, table)
    _check_shrunk(shrunk, b, -1)
    offset = whole_number("offset", offset)
    _check_output(out, b, offset, table)
    if shrunk.shape[1] != out.shape[0]:
        raise ValueError(f"shrunk ({describe(shrunk)}) does not match out ({describe(out)})")
    expand_op(_checked_backend(backend, table, out, shrunk, *b), out, shrunk, b, offset, table.args)


def _checked_stacks(stacks: Stacks, name: str, rank_axis: int, table: SlotTable) -> list[Tensor]:
    check_type("table", table, SlotTable)
    listed, slots = as_tensors(name, stacks), table.args
    if not listed:
        raise ValueError(f"{name} has no stack")
    for each in listed:
        if each.shape[:-2] not in ((n := slots.num_slots,), (n, 1), (n, slots.num_experts)):
            experts = f" of {slots.num_experts} experts" if slots.num_experts > 1 else ""
            raise ValueError(f"{name} ({describe(each)}) is not a stack of {n} slots{experts}")
        if (each.shape[rank_axis], each.dtype) != (listed[0].shape[rank_axis], listed[0].dtype):
            raise ValueError(
                f"the slices of {name} ({_describe_all(listed)}) differ in rank or dtype"
            )
        if each.device != table.ranks.device:
            raise ValueError(f"{name} is on {each.device}, and the table on {table.ranks.device}")
        rows, columns = each.shape[-2:]
        if (columns > 1 and each.stride(-1) != 1) or (rows > 1 and each.stride(-2) != columns):
            raise ValueError(f"each matrix of {name} must be contiguous")
    return listed


def _check_input(x: Tensor, a: list[Tensor], rows: int, table: SlotTable) -> None:
    check_floats("x", x)
    if (
        x.dim() != 2
        or x.shape[1] == 0
        or x.device != a[0].device
        or any(s.shape[-1] != x.shape[1] for s in a)
    ):
        raise ValueError(f"x ({describe(x)}) does not match a ({_describe_all(a)})")
    if not torch.compiler.is_compiling() and rows not in (len(x), len(x) * table.rows_per_token):
        raise ValueError(f"x has {len(x)} rows, and the output {rows}")


def _check_output(out: Tensor, b: list[Tensor], offset: int, table: SlotTable) -> None:
    check_floats("out", out)
    width = sum(each.shape[-2] for each in b)
    if out.dim() != 2 or out.device != b[0].device or not 0 <= offset <= out.shape[1] - width:
        raise ValueError(f"out ({describe(out)}) has no {width} columns from {offset} on")
    if not has_separate_rows(out):
        raise ValueError("the rows of out must be contiguous")
    table.check_planned(out.shape[0])


def _check_shrunk(shrunk: Tensor, stacks: list[Tensor], rank_axis: int) -> None:
    check_floats("shrunk", shrunk)
    slices, rank = len(stacks), stacks[0].shape[rank_axis]
    if (
        shrunk.dim() != 3
        or shrunk.shape[::2] != (slices, rank)
        or shrunk.device != stacks[0].device
    ):
        raise ValueError(f"shrunk ({describe(shrunk)}) is not [{slices}, tokens, {rank}]")


def _checked_backend(
    requested: Backend | None, table: SlotTable, out: Tensor, x: Tensor, *stacks: Tensor
) -> Backend:
    """Chooses the back end, after refusing a call that cannot be done in place."""
    if needs_grad([out, x, *stacks]):
        raise ValueError("the in-place ops have no gradient: use torch.no_grad()")
    if not torch.compiler.is_compiling():
        _check_apart(out, [x, *stacks, table.ranks, table.scales], overlaps)
    # Only the reference takes float64, whichever tensor has it.
    doubles = [each for each in (x, stacks[0]) if each.dtype == torch.float64]
    return choose_backend(doubles[0] if doubles else out, requested)


def _check_apart(
    out: Tensor, inputs: list[Tensor], overlap: Callable[[Tensor, list[Tensor]], bool]
) -> None:
    if overlap(out, inputs):
        raise ValueError("the output must not share memory with the input, a stack or the table")


def _fake(out: Tensor, x: Tensor, *rest: object) -> None:
    stacks = [stack for each in rest if isinstance(each, list) for stack in each]
    _check_apart(out, [x, *stacks], overlaps_in_trace)


def _describe_all(stacks: list[Tensor]) -> str:
    return "; ".join(map(describe, stacks))


def _group_matrices(
    stack: Tensor, rows: int, slots: SlotArgs, rank_axis: int
) -> Iterator[tuple[Tensor, Tensor, float]]:
    """For each group that has rows, yields them, its matrix cut to its true rank, and its scale."""
    groups = slots.rows.ids[:rows]
    for group in groups.unique().tolist():
        slot, expert = divmod(group, slots.num_experts)
        if 0 <= slot < slots.num_slots:
            matrix = stack[slot] if stack.dim() == 3 else stack[slot, expert % stack.shape[1]]
            rank = None if slots.ranks is None else max(int(slots.ranks[slot]), 0)
            matrix = matrix[:rank] if rank_axis == -2 else matrix[:, :rank]
            scale = 1.0 if slots.scales is None else float(slots.scales[slot])
            yield (groups == group).nonzero()[:, 0], matrix, scale


def reference_shrink(shrunk: Tensor, x: Tensor, a: list[Tensor], slots: SlotArgs) -> None:
    shrunk.zero_()
    for by_row, stack in zip(shrunk, a, strict=True):
        for rows, matrix, _ in _group_matrices(stack, len(by_row), slots, -2):
            by_row[rows, : len(matrix)] = (
                x[rows // (len(by_row) // len(x))].to(by_row) @ matrix.to(by_row).T
            )


def reference_expand(
    out: Tensor, shrunk: Tensor, b: list[Tensor], offset: int, slots: SlotArgs
) -> None:
    dtype = torch.promote_types(out.dtype, torch.float32)
    for by_row, stack in zip(shrunk.to(dtype), b, strict=True):
        columns = out[:, offset : (offset := offset + stack.shape[-2])]
        for rows, matrix, scale in _group_matrices(stack, len(out), slots, -1):
            delta = scale * by_row[rows, : matrix.shape[1]] @ matrix.to(dtype).T
            columns[rows] = (columns[rows] + delta).to(out.dtype)


def reference(
    out: Tensor, x: Tensor, a: list[Tensor], b: list[Tensor], offset: int, slots: SlotArgs
) -> None:
    dtype = torch.promote_types(x.dtype, torch.float32)
    shrunk = x.new_empty(len(a), len(out), a[0].shape[-2], dtype=dtype)
    reference_shrink(shrunk, x, a, slots)
    reference_expand(out, shrunk, b, offset, slots)


# These are for callers that have checked their arguments.
shrink_op = RegisteredOp("lora_shrink_", reference_shrink, _fake, "lora.triton_stacked.shrink")
expand_op = RegisteredOp("lora_expand_", reference_expand, _fake, "lora.triton_stacked.expand")
fused_op = RegisteredOp("stacked_lora_", reference, _fake, "lora.triton_stacked.shrink_and_expand")
