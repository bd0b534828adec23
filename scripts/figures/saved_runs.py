"""Reading what `ctx2lora bench --json` printed on one machine."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.changes import read_report


class Workload(NamedTuple):
    name: str
    parameters: dict[str, Any]
    milliseconds: float  # ours
    ratios: dict[str, float]  # each peer's time over ours
    share_of_roofline: float


class SavedRuns:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("*.json"))

    def report(self, run: str) -> dict[str, Any]:
        report: dict[str, Any] = read_report(self._folder / f"{run}.json")
        return report

    def workloads(self, run: str) -> list[Workload]:
        return [
            Workload(
                result["workload"],
                result["parameters"],
                result["timings"][OURS]["milliseconds"],
                {peer: t["times_ours"] for peer, t in result["timings"].items() if peer != OURS},
                result["share_of_roofline"],
            )
            for result in self.report(run)["results"]
        ]

    def figures(self, run: str, pattern: str) -> list[float]:
        """The figures whose names match a regular expression. There must be some."""
        targets = self.report(run)["targets"]
        if found := [each["measured"] for each in targets if re.search(pattern, each["name"])]:
            return found
        raise LookupError(f"{run}.json has no figure that matches {pattern!r}")

    def figure(self, run: str, pattern: str) -> float:
        [only] = self.figures(run, pattern)
        return only
