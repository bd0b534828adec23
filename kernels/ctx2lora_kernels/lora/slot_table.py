"""Which token of an engine's step uses which slot of its stacked factors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core import sorting
from ctx2lora_kernels.core.backends import choose_backend
from ctx2lora_kernels.core.checks import (
    check_device,
    check_ids,
    check_type,
    checked_slots,
    describe,
    whole_number,
)
from ctx2lora_kernels.core.tuning import is_tokenwise

ANY_RANK = 2**31 - 1


class SlotArgs(NamedTuple):
    """A table as the registered ops take it. Rows past the end of `groups` have no adapter."""

    groups: Tensor  # of each row: slot * experts + expert, or -1
    order: Tensor | None  # the rows by group, and where each group begins
    starts: Tensor | None
    ranks: Tensor | None
    scales: Tensor | None
    num_slots: int
    experts: int


class SlotTable:
    """Each token's slot, in buffers whose addresses never change. Plan it once for each step.

    `ranks` (int32) and `scales` (float32) have an element for each slot, to be written in place.
    The ops read no more of a slot than its rank, which at first is the stacks' own. Scales start
    at 1.
    """

    def __init__(
        self, max_tokens: int, num_slots: int, *, device: torch.device | str | None = None
    ) -> None:
        max_tokens = whole_number("max_tokens", max_tokens)
        num_slots = whole_number("num_slots", num_slots)
        if min(max_tokens, num_slots) < 1:
            raise ValueError(f"a table needs tokens and slots, not {max_tokens} and {num_slots}")
        check_device(device)
        groups = torch.full((max_tokens,), -1, dtype=torch.int32, device=device)
        order, starts = groups.clone(), groups.new_zeros(num_slots + 1)
        ranks = groups.new_full((num_slots,), ANY_RANK)
        scales = groups.new_ones(num_slots, dtype=torch.float32)
        self._args = SlotArgs(groups, order, starts, ranks, scales, num_slots, 1)
        self._planned, self._choices, self._is_for_experts = 0, 1, False

    @property
    def ranks(self) -> Tensor:
        assert self._args.ranks is not None
        return self._args.ranks

    @property
    def scales(self) -> Tensor:
        assert self._args.scales is not None
        return self._args.scales

    def plan(self, slots: Tensor | Sequence[int]) -> None:
        """`slots[token]` is negative for no adapter. Later tokens, such as padding, have none.

        A slot past the last is an error. Slots that are already on a GPU are not read back, so
        there it fails an assertion on the device.
        """
        groups, order, starts, _, _, num_slots, _ = self._args
        slots = checked_slots("slots", slots, num_slots)
        if slots.is_meta and not groups.is_meta:
            raise ValueError("slots on the meta device have no values")
        if self._is_for_experts or order is None or starts is None:
            raise ValueError("a table for experts cannot be planned: call for_experts again")
        if len(slots) > len(groups):
            raise ValueError(f"{len(slots)} tokens are too many for a table of {len(groups)}")
        by_slot, _, offsets = sorting.reference(slots, num_slots)
        known = torch.where((slots >= 0) & (slots < num_slots), slots, -1)
        for buffer, values in ((groups, known), (order, by_slot), (starts, offsets)):
            # A copy to the GPU need not wait. One from it must.
            buffer[: len(values)].copy_(values, non_blocking=slots.is_cpu)
        groups[len(slots) :].fill_(-1)
        self._planned = len(slots)

    def for_experts(
        self, ids: Tensor, num_experts: int, *, expert_map: Tensor | None = None
    ) -> "SlotTable":
        """A table whose rows are the pairs `token * k + choice` of `ids`, [tokens, k].

        It is for one layer's stacks of `num_experts` experts, and can be made inside a graph.
        """
        check_ids(ids, 2)
        num_experts = whole_number("num_experts", num_experts)
        if self._is_for_experts:
            raise ValueError("this table is for experts already: use the one that was planned")
        if (
            not 0 < num_experts * self._args.num_slots < 2**31
            or ids.device != self._args.groups.device
        ):
            raise ValueError(f"ids ({describe(ids)}) of {num_experts} experts do not fit the table")
        check_planned(self, ids.shape[0])
        pairs = object.__new__(SlotTable)  # with no buffers of its own
        pairs._args = pair_args(self._args, sorting.local_ids(ids, expert_map), num_experts)
        pairs._planned, pairs._choices, pairs._is_for_experts = 0, ids.shape[1], True
        return pairs


def args_of(table: SlotTable) -> SlotArgs:
    """For ctx2lora. An attribute would be public for good."""
    check_type("table", table, SlotTable)
    return table._args


def choices_of(table: SlotTable) -> int:
    return table._choices


def check_planned(table: SlotTable, tokens: int) -> None:
    """A trace must not depend on the count."""
    if not torch.compiler.is_compiling() and tokens < table._planned:
        raise ValueError(f"the table was planned for {table._planned} tokens, not {tokens}")


def pair_args(tokens: SlotArgs, ids: Tensor, experts: int) -> SlotArgs:
    """`tokens` needs no order."""
    slots, count = tokens.groups, tokens.num_slots
    places = torch.arange(ids.shape[0], device=ids.device)
    if torch.compiler.is_compiling() or ids.shape[0] > slots.shape[0]:
        known = slots[places.clamp(max=slots.shape[0] - 1)]
        slots = torch.where(places < slots.shape[0], known, -1)[:, None]
    else:
        slots = slots[: ids.shape[0], None]
    is_adapted = (slots >= 0) & (slots < count) & (ids >= 0) & (ids < experts)
    groups = torch.where(is_adapted, slots * experts + ids, -1).int().flatten()
    order = starts = None
    if choose_backend(ids) != "cpp" and (
        torch.compiler.is_compiling() or not is_tokenwise(len(groups), count * experts)
    ):
        order, _, starts = sorting.reference(groups, count * experts)
    return tokens._replace(groups=groups, order=order, starts=starts, experts=experts)
