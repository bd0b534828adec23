"""Compares an op with its peers: each is checked, and then all are timed in turns."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctx2lora.bench import NO_GRAPH, OURS
from ctx2lora.bench.harness.profiling import Profile
from ctx2lora.bench.harness.report import Parameters, Report, Result, dtype_name
from ctx2lora.bench.harness.samplers import (
    Call,
    Sampler,
    call_sampler,
    output_of_a_replay,
    waits_for_the_gpu,
)
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import Timing, compare
from ctx2lora.bench.harness.user_checks import (
    Arguments,
    Kernel,
    UserCall,
    UserChecks,
    output_on,
    overwritten,
    prepared_calls,
)
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora_kernels.testing.cases import relative_error

# One element may be off by this many times the limit, relative to the typical size in its row.
ONE_ELEMENT = 32
_ON_A_LATER_CALL = "right at first, but on a later call "


@dataclass(frozen=True)
class Settings:
    dtype: torch.dtype
    device: torch.device
    rounds: int
    progress: Callable[[Sequence[Any]], Iterable[Any]] = iter
    user_peers: Mapping[str, Kernel] = field(default_factory=dict)
    tolerance: float | None = None  # for the user's peers
    profile: Profile | None = None

    @property
    def peer_dtypes(self) -> list[torch.dtype]:
        return list(dict.fromkeys([torch.float32, self.dtype]))

    def report(self, title: str, path: str, figures: Iterable[Result | Target]) -> Report:
        with torch.no_grad():
            return Report.of(title, path, figures, self.dtype, self.device, self.user_peers)


def require_accuracy(workload: str, errors: dict[str, float], limit: float) -> None:
    """Raises if an error is over the limit, since a wrong answer is not worth timing."""
    for name, error in errors.items():
        if not error <= limit:
            raise Ctx2LoraError(f"{workload}: {name} is {_off_by(error, limit)}")


class _Wrong(Exception):
    pass


class _DroppedOut(Exception):
    pass


class Comparison:
    """The peers on one workload.

    A peer that raises or is wrong drops out, with the cause recorded. If a kernel of ours does, the
    run ends.
    """

    def __init__(
        self, workload: str, expected: Tensor, settings: Settings, ours: Sequence[str] = (OURS,)
    ) -> None:
        self._workload, self._expected, self._settings = workload, expected, settings
        self._ours = ours
        self._variants: dict[tuple[str, str], tuple[Sequence[Call], Sampler]] = {}
        self._errors: dict[str, float] = {}
        self._failures: dict[str, str] = {}
        self._user_limit = 0.0
        self._rechecks: dict[str, Callable[[], None]] = {}  # for each of the user's kernels

    def add_peer(
        self,
        peer: str,
        variant: str | torch.dtype,
        make: Callable[[], Sequence[Call]],
        limit: float | None,
        read: Callable[[Any], Any] = lambda output: output,
    ) -> None:
        """Checks one variant of a peer, and prepares to time it.

        `make` builds the calls, which do the same on different memory. `read` takes what is checked
        from the first call's output. With no `limit`, nothing is checked.
        """
        variant = variant if isinstance(variant, str) else dtype_name(variant)
        device = self._settings.device
        with suppress(_DroppedOut), self._guarding(peer, variant):
            calls = make()
            if limit is not None:
                error = _checked(read(calls[0]()), self._expected, limit)
                self._errors[f"{peer} {variant}"] = error
            as_graph = not waits_for_the_gpu(calls[0], device)
            if as_graph and device.type == "cuda" and peer in self._settings.user_peers:
                as_graph = self._replays_right(calls[0])
            sampler = call_sampler(calls, device, as_graph)
            self._variants[peer, variant + NO_GRAPH * (not as_graph)] = calls, sampler

    def add_user_peers(
        self,
        copies: Callable[[], Sequence[Arguments]],
        limit: float,
        make_checks: Callable[[], UserChecks],
    ) -> None:
        """Each kernel gets its own copies of the tensors, since it may overwrite them."""
        if not self._settings.user_peers:
            return
        self._user_limit = limit = self._settings.tolerance or limit
        checks = make_checks()

        def timed_calls(peer: str, kernel: Kernel) -> list[Call]:
            calls = prepared_calls(kernel, copies())
            self._rechecks[peer] = partial(self._recheck, kernel, calls, checks)
            return [partial(call.function, *call.arguments) for call in calls]

        for peer, kernel in self._settings.user_peers.items():
            self.add_peer(peer, self._settings.dtype, partial(timed_calls, peer, kernel), limit)

    def result(self, parameters: Parameters, bytes_moved: float, flops: float) -> Result:
        """Times the peers. If one fails meanwhile, the others are timed again without it."""
        while True:
            with suppress(_DroppedOut):
                timings, work = self._timings(), (bytes_moved, flops)
                return Result(
                    self._workload, timings, *work, self._errors, parameters, self._failures
                )

    def _timings(self) -> dict[str, Timing]:
        peers: dict[str, dict[str, Sampler]] = {}
        for (peer, variant), (_, sample) in self._variants.items():
            peers.setdefault(peer, {})[variant] = self._guarding(peer, variant)(sample)
        timings = compare(peers, self._settings.rounds)["call"]
        firsts = {}
        for peer, variant in ((peer, each.variant) for peer, each in timings.items()):
            calls, _ = self._variants[peer, variant]
            firsts[peer] = self._guarding(peer, variant)(calls[0])
            if peer in self._rechecks:
                with suppress(_DroppedOut), self._guarding(peer, variant, _ON_A_LATER_CALL):
                    self._rechecks[peer]()
                if peer in self._failures:
                    del firsts[peer]
        if self._settings.profile:
            self._settings.profile.add_calls(self._workload, firsts)
        return {peer: timings[peer] for peer in firsts}

    def _recheck(self, kernel: Kernel, calls: Sequence[UserCall], checks: UserChecks) -> None:
        """This comes after the timing, so that it also finds what a kernel has cached since."""

        def check(output: object, expected: Tensor, advice: str = "") -> None:
            try:
                _checked(output, expected, self._user_limit)
            except _Wrong as error:
                raise _Wrong(f"{error}{advice}") from None

        check(calls[0].run(), self._expected)
        check(calls[-1].run(), checks.last_expected)
        for step in checks.next_steps:
            with overwritten(call := calls[step.call], step.values):
                advice = f". It had new values in {step.names}, which each timed call must read"
                check(call.run(), step.expected, advice)
        if batch := checks.other_batch:
            check(output_on(kernel, batch), batch.expected, f". It had other {batch.names}")

    def _replays_right(self, call: Call) -> bool:
        try:
            output = output_of_a_replay(call, self._settings.device)
            _checked(output, self._expected, self._user_limit)
        except (RuntimeError, _Wrong):
            return False
        return True

    @contextmanager
    def _guarding(self, peer: str, variant: str, when: str = "") -> Iterator[None]:
        """Drops the peer if the block, or the function that this decorates, raises."""
        try:
            yield
        except (Exception, SystemExit) as error:
            cause = f"{variant} {error if isinstance(error, _Wrong) else _raised(error)}"
            if peer in self._ours:
                # A peer that faults a GPU takes all later calls with it.
                before = "".join(f"; before that, {p} {why}" for p, why in self._failures.items())
                raise Ctx2LoraError(f"{self._workload}: {peer} {cause}{before}") from error
            self._failures[peer] = when + cause
            self._variants.pop((peer, variant), None)
            self._rechecks.pop(peer, None)  # this frees its tensors
            raise _DroppedOut from error


def _checked(output: object, expected: Tensor, limit: float) -> float:
    """Returns the relative error, or raises `_Wrong`.

    Single elements are checked too, since the norm would hide one wrong column among thousands.
    """
    if not isinstance(output, Tensor):
        raise _Wrong(f"returned {type(output).__name__}, not a tensor")
    if output.shape != expected.shape:
        raise _Wrong(f"returned {list(output.shape)}, not {list(expected.shape)}")
    if not (error := relative_error(output, expected)) <= limit:
        raise _Wrong(f"is {_off_by(error, limit)}")
    squares = expected.double().square().mean(-1, keepdim=True)
    errors = (output.to(squares) - expected).abs() / squares.clamp(min=squares.mean()).sqrt()
    if (worst := float(errors.max())) > ONE_ELEMENT * limit:
        where = list(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
        raise _Wrong(f"is, at {where}, {_off_by(worst, ONE_ELEMENT * limit)}")
    return error


def _off_by(error: float, limit: float) -> str:
    if not math.isfinite(error):
        return "not finite"
    return f"off by {error:.2g}; the limit is {limit:.2g}"


def _raised(error: BaseException) -> str:
    """Describes the error, with the last line that ran in the peer's own file."""
    frames, here = traceback.extract_tb(error.__traceback__), Path(__file__).parent
    outside = [
        f for f in frames if Path(f.filename).parent != here and "contextlib" not in f.filename
    ]
    in_file = [each for each in outside if each.filename == outside[0].filename]
    where = f" in {Path(in_file[-1].filename).name}, line {in_file[-1].lineno}" if in_file else ""
    return f"raised {type(error).__name__}{where}: {first_line(error)}"
