"""The record that every benchmark gives, and its JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ctx2lora.bench import FORMAT, OURS, VERSION
from ctx2lora.bench.harness.machine import Machine, measure_machine
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import Timing

Parameters = dict[str, int | str]


@dataclass(frozen=True)
class Result:
    workload: str
    timings: dict[str, Timing]
    bytes_moved: float  # the least that the work needs
    flops: float
    errors: dict[str, float]  # relative, by peer and variant
    parameters: Parameters = field(default_factory=dict)  # what sets it apart from the others
    failures: dict[str, str] = field(default_factory=dict)  # causes, by peer
    breakdown: dict[str, float] = field(default_factory=dict)  # our milliseconds, by op


@dataclass(frozen=True)
class Report:
    title: str
    path: str  # which of our code ran
    machine: Machine
    results: list[Result]
    targets: list[Target]
    user_peers: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        title: str,
        path: str,
        figures: Iterable[Result | Target],
        dtype: torch.dtype,
        device: torch.device,
        user_peers: Iterable[str] = (),
    ) -> "Report":
        """`figures` may be lazy: the machine is measured before and after they are produced."""
        before, drawn = measure_machine(device, dtype), list(figures)
        results = [each for each in drawn if isinstance(each, Result)]
        targets = [each for each in drawn if isinstance(each, Target)]
        machine = measure_machine(device, dtype, before)
        return cls(f"{title}, {dtype_name(dtype)}", path, machine, results, targets, [*user_peers])

    @property
    def peers(self) -> list[str]:
        named = (peer for each in self.results for peer in [*each.timings, *each.failures])
        return list(dict.fromkeys(named))

    def floor_milliseconds(self, result: Result) -> float:
        return self.machine.floor_milliseconds(result.bytes_moved, result.flops)

    def share_of_roofline(self, result: Result) -> float:
        return self.floor_milliseconds(result) / result.timings[OURS].milliseconds

    def as_dict(self) -> dict[str, Any]:
        results = [
            asdict(r) | {"share_of_roofline": self.share_of_roofline(r)} for r in self.results
        ]
        return {"format": FORMAT, "version": VERSION} | asdict(self) | {"results": results}

    def as_list(self) -> list[dict[str, Any]]:
        """The JSON of the commands that print a list of targets. Each repeats the run's facts."""
        whole = self.as_dict()
        run = {key: whole[key] for key in ("format", "version", "title", "path", "machine")}
        return [target | run for target in whole["targets"]]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
