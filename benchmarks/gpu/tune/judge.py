"""Timing and checking one workload under given choices. This runs in the worker."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import cycle, islice

import torch
from torch import Tensor
from triton.errors import TritonError

from ctx2lora.bench.gpu.tune import compiling
from ctx2lora.bench.gpu.tune.case import Case, Effort, Workload
from ctx2lora.bench.gpu.tune.search import Barred, Choice, Choices, Gain
from ctx2lora.bench.gpu.tune.worker import Failure
from ctx2lora.bench.harness import samplers
from ctx2lora.errors import first_line
from ctx2lora.runner.capture import CudaCapture, Replay
from ctx2lora_kernels.core.tuning_table import Key, trying

FIRST_ROUNDS = 4  # after these, a candidate that can no longer win is timed no further
FRUITLESS_DRAWS = 5  # of choices, after which a workload is taken to have no further kernels
COLLECTING_SECONDS = 20  # the kernels that are not found by then are compiled when they are needed


class Judge:
    """Its methods raise `Failure` with the cause."""

    def __init__(self, device: torch.device, effort: Effort) -> None:
        self._device, self._effort = device, effort
        self._cases: Sequence[Case] = []
        # Each holds its graphs' memory. With only two, a challenger would evict the best so far.
        self._replays = lru_cache(3)(self._capture_timed)
        if device.type == "cuda":
            torch.cuda.set_device(device)

    def open(self, workload: Workload) -> None:
        self._replays.cache_clear()
        self._cases = []
        with _classifying_errors():
            self._cases = workload.cases(self._device)

    def compile_ahead(self, workloads: Sequence[Workload], barred: Barred) -> None:
        """Starts compiling their kernels, in their order, and does not wait."""
        deadline = time.monotonic() + COLLECTING_SECONDS
        for index, workload in enumerate(workloads):
            with suppress(Failure):  # the search will meet it again
                self.open(workload)
                self._draw_choices(barred)
            if index == 0:  # so that the cores do not idle while the rest are collected
                compiling.start_pending()
            if time.monotonic() > deadline:
                break
        compiling.start_pending()

    def asked(self, choices: Choices) -> dict[Key, Sequence[Choice]]:
        """The keys that the timed cases ask for, with their candidates."""
        return self._dry_run([case for case in self._cases if case.is_timed], choices)

    def run(self, choices: Choices) -> None:
        with _classifying_errors():
            self._replays(frozenset(choices.items()))

    def gain(self, before: Choices, after: Choices) -> Gain:
        """The two take turns, so that a drifting clock affects both alike."""
        with _classifying_errors():
            old, new = (self._replays(frozenset(each.items())) for each in (before, after))
            first = min(self._effort.rounds, FIRST_ROUNDS)
            gain = Gain([self._ratio(old, new, number) for number in range(first)])
            rest = range(first, self._effort.rounds) if gain.losses <= 1 else []
            return Gain([*gain.rounds, *(self._ratio(old, new, number) for number in rest)])

    def check(self, choices: Choices) -> None:
        self._replays.cache_clear()
        self._dry_run(self._cases, choices)
        with _classifying_errors(), trying(choices):
            for case in self._cases:
                self._check(case, self._capture(case, choices))

    def _check(self, case: Case, replay: Replay) -> None:
        first_bits, mismatch = {}, None
        for name in case.inputs:
            case.load(name)
            replay()
            first_bits[name] = _bits(case.outputs())
            if difference := case.difference():
                mismatch = mismatch or f"it is wrong for {case} with {name}: {difference}"
        # The inputs take turns, or a kernel that read too early would find the right values.
        for name in islice(cycle(case.inputs), self._effort.replays if case.is_timed else 1):
            case.load(name)
            replay()
            if not all(map(torch.equal, _bits(case.outputs()), first_bits[name])):
                raise Failure(f"it is unstable: two replays of {case} with {name} gave other bits")
        if mismatch:
            raise Failure(mismatch)

    def _ratio(self, old: list[Replay], new: list[Replay], number: int) -> float:
        order = -1 if number % 2 else 1
        seconds = samplers.cold_seconds([*old, *new][::order], self._device)[::order]
        return sum(seconds[: len(old)]) / sum(seconds[len(old) :])

    def _capture_timed(self, choices: frozenset[tuple[Key, Choice]]) -> list[Replay]:
        replays = [self._capture(case, dict(choices)) for case in self._cases if case.is_timed]
        samplers.cold_seconds(replays, self._device)  # the first replay also uploads a graph
        return replays

    def _capture(self, case: Case, choices: Choices) -> Replay:
        compiling.finish_pending()
        case.load(case.inputs[0])
        run: Callable[[], object] = trying(choices)(case.run)
        return CudaCapture(self._device)(run) if self._device.type == "cuda" else run

    def _dry_run(self, cases: Sequence[Case], choices: Choices) -> dict[Key, Sequence[Choice]]:
        with _classifying_errors(), trying(choices) as trial, compiling.dry_launches():
            for case in cases:
                case.run()
        return trial.asked

    def _draw_choices(self, barred: Barred) -> None:
        """A kernel may depend on several choices, so this runs them dry in random combinations."""
        known, fruitless, draws = self._dry_run(self._cases, {}), 0, random.Random(0)
        while fruitless < FRUITLESS_DRAWS:
            before = len(known), len(compiling.pending)
            drawn = {key: draws.choice(candidates) for key, candidates in known.items()}
            allowed = {key: each for key, each in drawn.items() if (key.kernel, each) not in barred}
            known |= self._dry_run(self._cases, allowed)
            fruitless = fruitless + 1 if before == (len(known), len(compiling.pending)) else 0


@contextmanager
def _classifying_errors() -> Iterator[None]:
    """These arise before a launch and spoil nothing. Any other may have left the card unusable."""
    try:
        yield
    except (TritonError, torch.OutOfMemoryError) as error:
        cause = f"it does not run ({type(error).__name__}): {first_line(error)}"
        raise Failure(cause, is_fault=False) from error


def _bits(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.clone(memory_format=torch.contiguous_format).view(torch.uint8) for each in tensors]
