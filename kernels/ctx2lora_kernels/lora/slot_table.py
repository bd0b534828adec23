"""Which token of an engine's step uses which slot of the factors that the engine keeps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import choose_backend
from ctx2lora_kernels.core.checks import (
    as_pairs,
    check_device,
    checked_slots,
    describe,
    whole_number,
)
from ctx2lora_kernels.core.sorting import Segments, local_ids, sort_into_segments
from ctx2lora_kernels.core.tuning import is_tokenwise

ANY_RANK = 2**31 - 1


class SlotArgs(NamedTuple):
    """A batch's adapters in an engine's padded stacks, as the stacked ops take them.

    There is no pool, as there is in `LoraArgs`: the stacks are arguments of each call. A row is a
    token, or for experts a (token, choice) pair. Its id, `slot * num_experts + expert`, names its
    *group*: the rows that share a matrix. A row with the id -1, or past the ids, has no adapter.
    """

    rows: Segments  # by group
    ranks: Tensor | None  # by slot, as are the scales. None stands for the stacks' full rank
    scales: Tensor | None
    num_slots: int
    num_experts: int = 1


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
        ids = torch.full((max_tokens,), -1, dtype=torch.int32, device=device)
        rows = Segments(ids, ids.clone(), ids.new_zeros(num_slots + 1))
        ranks = ids.new_full((num_slots,), ANY_RANK)
        scales = ids.new_ones(num_slots, dtype=torch.float32)
        self.args = SlotArgs(rows, ranks, scales, num_slots)
        self.rows_per_token, self._planned_tokens, self._is_for_experts = 1, 0, False

    @property
    def ranks(self) -> Tensor:
        assert self.args.ranks is not None
        return self.args.ranks

    @property
    def scales(self) -> Tensor:
        assert self.args.scales is not None
        return self.args.scales

    def plan(self, slots: Tensor | Sequence[int]) -> None:
        """`slots[token]` is negative for no adapter. Later tokens, such as padding, have none.

        A slot past the last is an error. Slots that are already on a GPU are not read back, so
        there it fails an assertion on the device.
        """
        ids, num_slots = self.args.rows.ids, self.args.num_slots
        slots = checked_slots("slots", slots, num_slots)
        if slots.is_meta and not ids.is_meta:
            raise ValueError("slots on the meta device have no values")
        if self._is_for_experts:
            raise ValueError("a table for experts cannot be planned: call for_experts again")
        if len(slots) > len(ids):
            raise ValueError(f"{len(slots)} tokens are too many for a table of {len(ids)}")
        known = torch.where((slots >= 0) & (slots < num_slots), slots, -1)
        parts: Any = zip(self.args.rows, sort_into_segments(known, num_slots), strict=True)
        for buffer, values in parts:
            # A copy to the GPU need not block, but a copy from it must.
            buffer[: len(values)].copy_(values, non_blocking=slots.is_cpu)
        ids[len(slots) :].fill_(-1)
        self._planned_tokens = len(slots)

    def for_experts(
        self, ids: Tensor, num_experts: int, *, expert_map: Tensor | None = None
    ) -> "SlotTable":
        """A table whose rows are the pairs `token * k + choice` of `ids`, [..., k].

        It is for one layer's stacks of `num_experts` experts, and can be made inside a graph.
        """
        ids = as_pairs(ids)
        num_experts = whole_number("num_experts", num_experts)
        if self._is_for_experts:
            raise ValueError("this table is for experts already: use the one that was planned")
        if not 0 < num_experts * self.args.num_slots < 2**31 or ids.device != self.ranks.device:
            raise ValueError(f"ids ({describe(ids)}) of {num_experts} experts do not fit the table")
        self.check_planned(ids.shape[0])
        pairs = object.__new__(SlotTable)  # which skips the buffers that `__init__` allocates
        pairs.args = pair_args(self.args, local_ids(ids, expert_map), num_experts)
        pairs.rows_per_token, pairs._planned_tokens, pairs._is_for_experts = ids.shape[1], 0, True
        return pairs

    def check_planned(self, tokens: int) -> None:
        """Refuses fewer tokens than were planned, except in a trace, which serves every count."""
        if not torch.compiler.is_compiling() and tokens < self._planned_tokens:
            raise ValueError(
                f"the table was planned for {self._planned_tokens} tokens, not {tokens}"
            )


def pair_args(tokens: SlotArgs, ids: Tensor, num_experts: int) -> SlotArgs:
    """Gives each pair of `ids`, [tokens, k], its token's slot. `tokens` need not be sorted."""
    slots, num_groups = tokens.rows.ids, tokens.num_slots * num_experts
    if torch.compiler.is_compiling() or ids.shape[0] > slots.shape[0]:
        index = torch.arange(ids.shape[0], device=ids.device)
        clamped = slots[index.clamp(max=slots.shape[0] - 1)]
        slots = torch.where(index < slots.shape[0], clamped, -1)[:, None]
    else:
        slots = slots[: ids.shape[0], None]
    is_adapted = (slots >= 0) & (slots < tokens.num_slots) & (ids >= 0) & (ids < num_experts)
    groups = torch.where(is_adapted, slots * num_experts + ids, -1).int().flatten()
    # Only the GPU's tiled kernels read the order.
    needs_order = choose_backend(ids) != "cpp" and (
        torch.compiler.is_compiling() or not is_tokenwise(len(groups), num_groups, num_experts)
    )
    rows = sort_into_segments(groups, num_groups) if needs_order else Segments(groups)
    return tokens._replace(rows=rows, num_experts=num_experts)
