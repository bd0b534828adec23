"""The table of the adapters in an engine's batch, which is kept up to date a row at a time."""

from collections.abc import Sequence

from ctx2lora.adapters.pool import AdapterPool, Lease
from ctx2lora.adapters.residents import Resident
from ctx2lora.runner.runner import Runner, rows_lora
from ctx2lora_kernels.core import staged
from ctx2lora_kernels.lora import LoraArgs, empty_table
from ctx2lora_kernels.step import FixedPool


class AdapterTable:
    """An adapter keeps its slot from step to step, unless it moves down to close a gap.

    So the slots in use are always the first, and a request that starts or ends costs a row or two.
    """

    def __init__(self, runner: Runner, pool: AdapterPool, num_slots: int) -> None:
        self._runner, self._pool, empty = runner, pool, pool.view([])
        table = empty_table(num_slots, empty.table.shape[1]).to(runner.program.device)
        self.fixed = FixedPool(empty.factors[0], table)
        self.slots: list[int] = []  # of each lease, or -1
        self._leases: list[Lease] = []
        self._slot_of: dict[Resident, int] = {}
        self._lora: LoraArgs | None = None

    def assign(self, leases: list[Lease]) -> None:
        """Gives a slot to the adapter of each lease, which holds one or none."""
        if leases == self._leases:
            return
        by_row = [each.residents[0] if each.residents else None for each in leases]
        wanted = dict.fromkeys(filter(None, by_row))
        count = len(wanted)
        slot_of = {each: n for each, n in self._slot_of.items() if n < count and each in wanted}
        for lease in set(leases).difference(self._leases):
            for each in lease.residents:  # it may have moved in the pool since its last lease
                slot_of.pop(each, None)
        # These stay empty until the table is written, in case that fails.
        self._leases, self._slot_of, self._lora = [], {}, None
        if arriving := [each for each in wanted if each not in slot_of]:
            free = list(set(range(count)).difference(slot_of.values()))
            self._write(free, arriving)
            slot_of.update(zip(arriving, free, strict=True))
        self.slots = [-1 if each is None else slot_of[each] for each in by_row]
        self._slot_of, self._leases = slot_of, leases

    def lora(self) -> LoraArgs | None:
        """The assigned adapters, for a step that runs without a graph."""
        if self._lora is None and self._slot_of:
            table = self.fixed.table[: len(self._slot_of)]
            self._lora = rows_lora(self.fixed.factors, table, self._slot_of, self.slots)
        return self._lora

    def _write(self, slots: Sequence[int], residents: Sequence[Resident]) -> None:
        """Steps that are queued still see the adapters that had these slots before."""
        pinned, table = self._pool.view(residents), self.fixed.table
        self._runner.check_device(pinned)
        rows = staged(pinned.table, table.device)
        for row, slot in enumerate(slots):
            table[slot].copy_(rows[row], non_blocking=True)
        self.fixed.follow(pinned.factors[0])
