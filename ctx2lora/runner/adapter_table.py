"""The table of the adapters in an engine's batch, which is kept up to date a row at a time."""

from collections.abc import Sequence

import torch

from ctx2lora.adapters.pool import AdapterPool, Lease, Pinned
from ctx2lora.adapters.residents import Resident
from ctx2lora.runner.runner import Runner, rows_lora
from ctx2lora_kernels.core import uploaded
from ctx2lora_kernels.lora import LoraArgs, empty_table
from ctx2lora_kernels.step import FixedPool


class AdapterTable:
    """An adapter keeps its slot from step to step, unless it moves down to close a gap.

    So the slots in use are always the first, and a request that starts or ends costs a row or two.
    """

    def __init__(self, runner: Runner, pinned: Pinned, num_slots: int) -> None:
        """`pinned` is any view of the pool. It shows the sites and the dtype."""
        table = empty_table(num_slots, pinned.table.shape[1]).to(runner.program.device)
        self._runner, self.fixed = runner, FixedPool(pinned.factors[0], table)
        self.slots: list[int] = []  # of each lease, or -1
        self._leases: list[Lease] = []
        self._slot_of: dict[Resident, int] = {}
        self._lora: LoraArgs | None = None

    def assign(self, pool: AdapterPool, leases: list[Lease]) -> None:
        """Gives a slot to the adapter of each lease, which holds one or none."""
        if leases == self._leases:
            return
        # An adapter may have moved in the pool between one lease and the next.
        outdated = {each for new in set(leases).difference(self._leases) for each in new.residents}
        by_row = [each.residents[0] if each.residents else None for each in leases]
        wanted = dict.fromkeys(filter(None, by_row))
        count, slot_of = len(wanted), self._slot_of
        # These stay empty until the table is written, in case that fails.
        self.slots, self._leases, self._slot_of, self._lora = [], [], {}, None
        if count < len(slot_of):  # those in the last slots move into the gaps
            outdated.update(each for each, slot in slot_of.items() if slot >= count)
        for each in outdated | (slot_of.keys() - wanted):
            slot_of.pop(each, None)
        if len(slot_of) < count:
            arriving = [each for each in wanted if each not in slot_of]
            free = list(set(range(count)).difference(slot_of.values()))
            self.write(free, pool.view(arriving))
            slot_of.update(zip(arriving, free, strict=True))
        self.slots = [-1 if each is None else slot_of[each] for each in by_row]
        self._slot_of, self._leases = slot_of, leases

    def write(self, slots: Sequence[int], pinned: Pinned) -> None:
        """Puts the view's adapters into these slots. Steps that are queued see the old ones."""
        self._runner.check_device(pinned)
        table, index = self.fixed.table, torch.tensor(slots, device="cpu")
        table.index_copy_(0, uploaded(index, table.device), uploaded(pinned.table, table.device))
        self.fixed.follow(pinned.factors[0])

    def lora(self) -> LoraArgs | None:
        """The assigned adapters, for a step that runs without a graph."""
        if self._lora is None and self._slot_of:
            table = self.fixed.table[: len(self._slot_of)]
            self._lora = rows_lora(self.fixed.factors, table, self._slot_of, self.slots)
        return self._lora
