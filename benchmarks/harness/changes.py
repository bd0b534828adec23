"""What has changed between two saved runs, and whether that is more than noise."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from ctx2lora.bench import FORMAT, OURS, VERSION
from ctx2lora.errors import Ctx2LoraError, prefixed, require_version
from ctx2lora.io.files import parse_json, read_text

UNKNOWN_SPREAD = 0.05  # assumed for a single round, and for release 0.1.0, which kept no spread
MAX_DRIFT = 0.25  # a busy host moves all times by this much; a larger move is not noise
FAR_INSIDE = 10  # a figure that beats its goal so many times over, such as an error, may move

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Spread = Annotated[float, Field(ge=0, allow_inf_nan=False)] | None


class _Timing(BaseModel):
    milliseconds: _Positive
    spread: _Spread = None


class _Result(BaseModel):
    workload: str
    timings: dict[str, _Timing]
    failures: dict[str, str] = {}


class _Target(BaseModel):
    name: str
    measured: float
    goal: float | None
    is_upper_limit: bool
    better: str | None = None
    spread: _Spread = None


class _Machine(BaseModel):
    device: str
    backend: str
    versions: dict[str, str | None]
    gigabytes_per_second: _Positive
    gigaflops_per_second: _Positive


class Run(BaseModel):
    """The part of a report that is compared. Release 0.1.0 wrote none of the optional fields."""

    results: list[_Result]
    targets: list[_Target]
    title: str | None = None
    path: str | None = None
    machine: _Machine | None = None
    user_peers: list[str] = []


class Change(NamedTuple):
    name: str
    peer: str | None  # None for a target; a peer's figures are milliseconds
    old: float | None
    new: float | None
    verdict: str
    is_regression: bool = False
    change: float | None = None
    noise: float | None = None
    others_change: float | None = None  # of the peers that are neither ours nor the user's


def read_report(path: Path) -> dict[str, Any]:
    """A saved run's fields. Some commands print a list of targets, each with the run's facts."""
    fields = parse_json(read_text(path), path)
    if isinstance(fields, list) and fields and isinstance(fields[0], dict):
        fields = fields[0] | {"results": [], "targets": fields}
    with prefixed(str(path)):
        if not isinstance(fields, dict) or fields.get("format", FORMAT) != FORMAT:
            raise Ctx2LoraError("not the output of `ctx2lora bench --json`")
        require_version(fields.get("version", 1), VERSION)
    return fields


def read_run(path: Path) -> Run:
    fields = read_report(path)
    with prefixed(str(path)):
        try:
            return Run.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise Ctx2LoraError(f"not the output of `ctx2lora bench --json`: {cause}") from error


def differences(old: Run, new: Run) -> Iterator[str]:
    """Yields a warning for each way in which the runs differ, other than in our code."""
    for what, before, after in ("benchmarks", old.title, new.title), ("paths", old.path, new.path):
        if before and after and before != after:
            yield f"the {what} differ: {before!r} and {after!r}"
    yield from _disturbance(old, new)
    if old.machine is None or new.machine is None:
        yield "a file does not say which machine it is from"
        return
    first, second = old.machine, new.machine
    if (old.path is None) != (new.path is None) and not first.backend.startswith("cpp"):
        yield "release 0.1.0 timed a GPU by the clock, with its launches"
    facts = [
        {"device": each.device, "back end": each.backend} | each.versions
        for each in (first, second)
    ]
    for key in (key for key in facts[0] if key in facts[1] and key != OURS):
        if facts[0][key] != facts[1][key]:
            yield f"the machines differ in {key}: {facts[0][key]} and {facts[1][key]}"
    for unit, one, other in (
        ("GB/s", first.gigabytes_per_second, second.gigabytes_per_second),
        ("GFLOP/s", first.gigaflops_per_second, second.gigaflops_per_second),
    ):
        if max(one / other, other / one) > 1 + MAX_DRIFT:
            yield f"the machines differ, or one was busy: {one:,.0f} and {other:,.0f} {unit}"


def changes(old: Run, new: Run, threshold: float) -> list[Change]:
    """Compares the two runs. A relative change below `threshold` always counts as noise."""
    results = _paired(old.results, new.results, "workload")
    targets = _paired(old.targets, new.targets, "name")
    if not any(before and after for _, before, after in results or targets):
        raise Ctx2LoraError("the two files have no workload in common")
    users, found = {*old.user_peers, *new.user_peers}, list[Change]()
    for name, before, after in results:
        if before and after:
            found += _workload_changes(before, after, users, threshold)
        else:
            figures = _milliseconds(before, OURS), _milliseconds(after, OURS)
            found.append(_unpaired(name, OURS, *figures))
    for name, before, after in targets:
        if before and after:
            found.append(_target_change(before, after, threshold))
        else:
            figures = before and before.measured, after and after.measured
            found.append(_unpaired(name, None, *figures))
    return found


def _milliseconds(result: _Result | None, peer: str) -> float | None:
    return result.timings[peer].milliseconds if result and peer in result.timings else None


def _paired(old: list[Any], new: list[Any], key: str) -> list[tuple[str, Any, Any]]:
    before, after = ({getattr(each, key): each for each in run} for run in (old, new))
    return [(name, before.get(name), after.get(name)) for name in before | after]


def _unpaired(name: str, peer: str | None, old: Any, new: Any) -> Change:
    return Change(name, peer, old, new, "only in the new" if old is None else "only in the old")


def _noise(old: _Timing | _Target, new: _Timing | _Target, threshold: float) -> float:
    spreads = (UNKNOWN_SPREAD if each.spread is None else each.spread for each in (old, new))
    return max(threshold, sum(spreads))


def _ratios(old: _Result, new: _Result) -> dict[str, float]:
    both = (peer for peer in old.timings if peer in new.timings)
    return {peer: new.timings[peer].milliseconds / old.timings[peer].milliseconds for peer in both}


def _is_subject(peer: str, users: set[str]) -> bool:
    return peer in users or peer.startswith((OURS, "ours"))


def _disturbance(old: Run, new: Run) -> Iterator[str]:
    moves = [
        (max(ratio, 1 / ratio), peer, name)
        for name, before, after in _paired(old.results, new.results, "workload")
        for peer, ratio in (_ratios(before, after) if before and after else {}).items()
        if not _is_subject(peer, {*old.user_peers, *new.user_peers})
    ]
    if moves and (largest := max(moves))[0] > 1 + MAX_DRIFT:
        factor, peer, name = largest
        yield f"{peer} moved {factor:.1f}-fold on {name}; if a run was disturbed, repeat it"


def _workload_changes(
    old: _Result, new: _Result, users: set[str], threshold: float
) -> Iterator[Change]:
    """The other peers have not changed, so what their times show is the machine's drift."""
    subjects = [peer for peer in old.timings | new.timings if _is_subject(peer, users)]
    ratios = _ratios(old, new)
    others = [ratio for peer, ratio in ratios.items() if peer not in subjects]
    for peer in subjects:
        before, after = (each.timings.get(peer) for each in (old, new))
        times = _milliseconds(old, peer), _milliseconds(new, peer)
        if before is None or after is None:
            change = _unpaired(old.workload, peer, *times)
            has_failed = after is None and peer in new.failures
            yield change._replace(verdict="failed", is_regression=True) if has_failed else change
            continue
        is_slower = ratios[peer] > 1
        factor, *along = (each if is_slower else 1 / each for each in (ratios[peer], 1, *others))
        noise = _noise(before, after, threshold) + min(max(along) - 1, MAX_DRIFT)
        verdict = "noise" if factor <= 1 + noise else "slower" if is_slower else "faster"
        figures = ratios[peer] - 1, noise, statistics.median(others) - 1 if others else None
        yield Change(old.workload, peer, *times, verdict, verdict == "slower", *figures)


def _target_change(old: _Target, new: _Target, threshold: float) -> Change:
    before, after, noise = old.measured, new.measured, _noise(old, new, threshold)
    if not math.isfinite(before + after):
        has_failed = math.isfinite(before)
        first, second = (each if math.isfinite(each) else None for each in (before, after))
        verdict = "failed" if has_failed else "changed"
        return Change(new.name, None, first, second, verdict, has_failed)
    verdict, is_regression = "changed", False
    if abs(after - before) <= noise * min(abs(before), abs(after)):
        verdict = "noise"
    elif new.goal is not None or new.better:
        is_lower_better = new.is_upper_limit or new.better == "lower"
        verdict = "worse" if (after > before) == is_lower_better else "better"
        is_far_inside = new.is_upper_limit and FAR_INSIDE * after <= (new.goal or 0)
        is_regression = verdict == "worse" and not is_far_inside
    change = after / before - 1 if before else None
    return Change(new.name, None, before, after, verdict, is_regression, change, noise)
