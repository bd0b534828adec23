"""The harness of the ops' benchmarks: each peer is checked, and then all are timed in turns."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctx2lora.bench import OURS
from ctx2lora.bench.cases import relative_error
from ctx2lora.bench.profiling import Profile
from ctx2lora.bench.report import Parameters, Report, Result, dtype_name
from ctx2lora.bench.samplers import Call, Sampler, sampler_of, waits_for_the_gpu
from ctx2lora.bench.targets import Target
from ctx2lora.bench.timing import compare
from ctx2lora.errors import Ctx2LoraError, first_line

Kernel = Callable[..., Any]
Arguments = Sequence[Sequence[Any]]  # of the calls on one copy of the weights


@dataclass(frozen=True)
class Settings:
    dtype: torch.dtype
    device: torch.device
    rounds: int
    progress: Callable[[Sequence[Any]], Iterable[Any]] = iter
    user_peers: Mapping[str, Kernel] = field(default_factory=dict)
    tolerance: float | None = None  # for those
    profile: Profile | None = None

    @property
    def peer_dtypes(self) -> list[torch.dtype]:
        return list(dict.fromkeys([torch.float32, self.dtype]))

    def report(self, title: str, path: str, figures: Iterable[Result | Target]) -> Report:
        with torch.no_grad():
            return Report.of(title, path, figures, self.dtype, self.device, self.user_peers)


def require_accuracy(workload: str, errors: dict[str, float], limit: float) -> None:
    """A wrong answer is not worth timing."""
    for name, error in errors.items():
        if not error <= limit:
            raise Ctx2LoraError(f"{workload}: {name} is {_off_by(error, limit)}")


class _Wrong(Exception):
    pass


class _DroppedOut(Exception):
    pass


class Contest:
    """One workload. A peer that raises or is wrong drops out, and a kernel of ours ends the run."""

    def __init__(
        self, workload: str, expected: Tensor, settings: Settings, ours: Sequence[str] = (OURS,)
    ) -> None:
        self._workload, self._expected, self._settings = workload, expected, settings
        self._ours = ours
        self._entrants: dict[tuple[str, str], tuple[Call, Sampler]] = {}
        self._errors: dict[str, float] = {}
        self._failures: dict[str, str] = {}
        self._user_limit = 0.0

    def enter(
        self,
        peer: str,
        variant: str | torch.dtype,
        make: Callable[[], Sequence[Call]],
        limit: float | None,
        read: Callable[[Any], Any] = lambda output: output,
    ) -> None:
        """`read` gives what is checked, from the first call's output. No `limit`, no check."""
        variant = variant if isinstance(variant, str) else dtype_name(variant)
        device = self._settings.device
        with suppress(_DroppedOut), self._blaming(peer, variant):
            calls = make()
            if limit is not None:
                self._errors[f"{peer} {variant}"] = self._checked(read(calls[0]()), limit)
            waits = waits_for_the_gpu(calls[0], device)
            sampler = sampler_of(calls, device, as_graph=not waits)
            self._entrants[peer, variant + ", no graph" * waits] = calls[0], sampler

    def enter_users(self, copies: Callable[[], Sequence[Arguments]], limit: float) -> None:
        """Each gets tensors of its own, so that it can spoil no other's."""
        self._user_limit = limit = self._settings.tolerance or limit
        for peer, kernel in self._settings.user_peers.items():
            self.enter(peer, self._settings.dtype, partial(_calls_of, kernel, copies), limit)

    def result(self, parameters: Parameters, bytes_moved: float, flops: float) -> Result:
        timings = None
        while timings is None:
            peers: dict[str, dict[str, Sampler]] = {}
            for peer, variant in self._entrants:
                peers.setdefault(peer, {})[variant] = partial(self._sample, peer, variant)
            with suppress(_DroppedOut):
                timed = compare(peers, self._settings.rounds)["call"]
                self._check_users_again()
                timings = timed
        if profile := self._settings.profile:
            calls = {peer: self._entrants[peer, each.variant][0] for peer, each in timings.items()}
            profile.add_calls(self._workload, calls)
        work = (bytes_moved, flops, self._errors, parameters, self._failures)
        return Result(self._workload, timings, *work)

    def _sample(self, peer: str, variant: str) -> Mapping[str, float]:
        with self._blaming(peer, variant):
            return self._entrants[peer, variant][1]()

    def _check_users_again(self) -> None:
        for (peer, variant), (call, _) in self._entrants.items():
            if peer in self._settings.user_peers:
                with self._blaming(peer, variant, "right at first, but after many calls "):
                    self._checked(call(), self._user_limit)

    def _checked(self, output: object, limit: float) -> float:
        if not isinstance(output, Tensor):
            raise _Wrong(f"returned {type(output).__name__}, not a tensor")
        if output.shape != self._expected.shape:
            raise _Wrong(f"returned {list(output.shape)}, not {list(self._expected.shape)}")
        if not (error := relative_error(output, self._expected)) <= limit:
            raise _Wrong(f"is {_off_by(error, limit)}")
        return error

    @contextmanager
    def _blaming(self, peer: str, variant: str, when: str = "") -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            cause = f"{variant} {error if isinstance(error, _Wrong) else _raised(error)}"
            if peer in self._ours:
                raise Ctx2LoraError(f"{self._workload}: {peer} {cause}") from error
            self._failures[peer] = when + cause
            self._entrants.pop((peer, variant), None)
            raise _DroppedOut from error


def _calls_of(kernel: Kernel, make_copies: Callable[[], Sequence[Arguments]]) -> list[Call]:
    """A kernel that returns a function has only prepared, as it then does for each copy."""
    copies = make_copies()
    kernels = [kernel] * len(copies)
    if callable(first := kernel(*copies[0][0])):
        kernels = [first, *(kernel(*each[0]) for each in copies[1:])]
    by_copy = (
        [partial(run, *arguments) for arguments in each]
        for run, each in zip(kernels, copies, strict=True)
    )
    return list(filter(None, chain.from_iterable(zip_longest(*by_copy))))


def _off_by(error: float, limit: float) -> str:
    if not math.isfinite(error):
        return "not finite"
    return f"off by {error:.2g}; the limit is {limit:.2g}"


def _raised(error: BaseException) -> str:
    """With the last line that ran in the peer's own file."""
    frames, here = traceback.extract_tb(error.__traceback__), Path(__file__).parent
    others = [
        f for f in frames if Path(f.filename).parent != here and "contextlib" not in f.filename
    ]
    own = [each for each in others if each.filename == others[0].filename]
    place = f" in {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    return f"raised {type(error).__name__}{place}: {first_line(error)}"
