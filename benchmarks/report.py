"""A benchmark's results, as JSON and as a plot."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ctx2lora.bench.machine import Machine
from ctx2lora.bench.targets import Target
from ctx2lora.bench.timing import OURS, Timing
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.writing import replacing

Progress = Callable[[Sequence[Any]], Iterable[Any]]


@dataclass(frozen=True)
class Result:
    workload: str
    timings: dict[str, Timing]
    bytes_moved: float  # the least that the work needs
    flops: float
    errors: dict[str, float]  # relative, by peer and variant


@dataclass(frozen=True)
class Report:
    title: str
    machine: Machine
    results: list[Result]
    targets: list[Target]

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(peer for result in self.results for peer in result.timings))

    def share_of_roofline(self, result: Result) -> float:
        floor = self.machine.floor_milliseconds(result.bytes_moved, result.flops)
        return floor / result.timings[OURS].milliseconds

    def as_dict(self) -> dict[str, Any]:
        results = [
            asdict(r) | {"share_of_roofline": self.share_of_roofline(r)} for r in self.results
        ]
        return asdict(self) | {"results": results}

    def plot(self, path: Path) -> None:
        """Each peer's time over ours, a group of bars for each workload."""
        from matplotlib.figure import Figure

        peers, count = self.peers, len(self.results)
        figure = Figure(figsize=(9, 1.5 + 0.2 * count * (len(peers) + 0.5)), layout="constrained")
        axes, height = figure.subplots(), 1 / (len(peers) + 1)
        for index, peer in enumerate(peers):
            timed = {
                row: r.timings[peer] for row, r in enumerate(self.results) if peer in r.timings
            }
            places = [row + (index - (len(peers) - 1) / 2) * height for row in timed]
            bars = axes.barh(places, [t.times_ours for t in timed.values()], height, label=peer)
            axes.bar_label(
                bars, [f"{t.milliseconds:,.4g} ms" for t in timed.values()], padding=3, size=8
            )
        floors = [self.share_of_roofline(result) for result in self.results]
        rows = range(count)
        axes.vlines(
            floors, [r - 0.45 for r in rows], [r + 0.45 for r in rows], "black", label="roofline"
        )
        axes.set_yticks(rows, [result.workload for result in self.results])
        axes.set_ylim(count - 0.5, -0.5)
        axes.margins(x=0.1)
        axes.set_xlabel(f"time relative to {OURS} (lower is better)")
        axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(f"{self.title}\n{self.machine.device}", size=10, parse_math=False)
        figure.legend(loc="outside lower center", ncols=len(peers) + 1, frameon=False)
        with replacing(path) as temporary:
            figure.savefig(temporary, dpi=110)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def chosen_shapes(asked: Sequence[str], known: Collection[str]) -> list[str]:
    if unknown := set(asked) - set(known):
        raise Ctx2LoraError(f"unknown shape {min(unknown)!r}: choose from {', '.join(known)}")
    return list(asked or known)


def require_accuracy(workload: str, errors: dict[str, float], limit: float) -> None:
    """A wrong answer is not worth timing."""
    for name, error in errors.items():
        if not error <= limit:
            raise Ctx2LoraError(
                f"{workload}: {name} is off by {error:.2g}; the limit is {limit:.2g}"
            )
