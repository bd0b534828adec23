"""Tuning workload after workload, and keeping what is chosen in the card's table."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ctx2lora.bench.gpu.tune.case import REHEARSAL, Effort, Workload
from ctx2lora.bench.gpu.tune.search import Barred, Outcome, Search, revocations
from ctx2lora.bench.gpu.tune.worker import Failure, Worker
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.files import user_path
from ctx2lora.io.writing import replacing
from ctx2lora_kernels.core import tuning_table
from ctx2lora_kernels.core.backends import HAS_TRITON, choose_backend
from ctx2lora_kernels.core.tuning_table import DEFAULT, WORKLOAD, Entries, Key, software


def select_card(device: torch.device) -> str:
    """Makes the device's card the current one, and returns its name."""
    if not HAS_TRITON or choose_backend(torch.empty(0, device=device)) in ("cpp", "reference"):
        raise Ctx2LoraError("tuning needs a GPU and triton; the CPU kernels have nothing to tune")
    if device.type == "cuda":
        torch.cuda.set_device(torch.empty(0, device=device).device)
    return tuning_table.current_card().name


class _OutOfTime(Exception):
    pass


class Tuner:
    """Each workload's choices are written at once, and a later run skips that workload."""

    def __init__(self, device: torch.device, seconds: float, output: Path | None = None) -> None:
        self._deadline = time.monotonic() + seconds
        self.card, self._device = select_card(device), torch.empty(0, device=device).device
        self.path = user_path(output or tuning_table.table_path(self.card))
        self._settled = dict(self._stored().get(software(), {}))  # this refuses before any work
        self._barred: Barred = {}
        self.effort = Effort() if device.type == "cuda" else REHEARSAL

    def unfinished(self, workloads: Sequence[Workload]) -> list[Workload]:
        by_entry = {_entry_of(each): each for each in workloads}
        return [each for entry, each in by_entry.items() if entry not in self._settled]

    def tune(self, workloads: Sequence[Workload]) -> Iterator[Outcome]:
        """A key comes a second time if its choice is revoked."""
        from ctx2lora.bench.gpu.tune.judge import Judge  # which needs triton

        workloads, faults = self.unfinished(workloads), -1
        with closing(Worker(partial(Judge, self._device, self.effort))) as worker:
            for index, workload in enumerate(workloads):
                if time.monotonic() >= self._deadline:
                    return
                if faults != len(self._barred):  # a fault has ended the worker and its compilers
                    faults = len(self._barred)
                    with suppress(Failure):
                        worker.call("compile_ahead", workloads[index:], self._barred)
                yield from self._tune(workload, worker)

    def _tune(self, workload: Workload, worker: Worker) -> list[Outcome]:
        is_open = False

        def ask(method: str, *arguments: object) -> Any:
            nonlocal is_open
            if time.monotonic() >= self._deadline:
                raise _OutOfTime
            if not is_open or not worker.is_running:
                worker.call("open", workload)
                is_open = True
            return worker.call(method, *arguments)

        outcomes, entries = [], {}
        try:
            outcomes = Search(ask, workload, self._settled, self._barred).outcomes()
            entries[_entry_of(workload)] = DEFAULT
        except Failure as failure:
            what = f"{workload.name} at {workload.tokens} tokens"
            warnings.warn(f"{what} is not tuned. With the default kernels, {failure}", stacklevel=1)
        except _OutOfTime:
            pass  # a half-tried choice must not pass for a measured one
        outcomes += revocations(self._settled, self._barred)
        self._write(entries | {o.key: DEFAULT if o.is_default else o.choice for o in outcomes})
        return outcomes

    def _write(self, entries: Entries) -> None:
        if not entries:
            return
        self._settled |= entries
        # It is read again under the writer's lock, since a run on a second card may share the file.
        with replacing(self.path) as temporary:
            stored = self._stored()
            stored[software()] = {**stored.get(software(), {}), **entries}
            temporary.write_text(tuning_table.table_text(self.card, stored), encoding="utf-8")
        tuning_table.forget_tables()

    def _stored(self) -> dict[str, Entries]:
        """Raises for a file that we cannot add to, because rewriting it would lose its content."""
        path = self.path
        if path == tuning_table.table_path(self.card):
            path = tuning_table.path_in_use(self.card)  # a new table hides the one that we ship
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return {}
        try:
            return tuning_table.read_by_software(path, self.card)
        except ValueError as error:
            raise Ctx2LoraError(
                f"cannot add to {path}: {error}; move it away, or name another file with --output"
            ) from error


def _entry_of(workload: Workload) -> Key:
    return Key(WORKLOAD, workload.name, workload.tokens)
