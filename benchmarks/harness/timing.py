"""Timing peers against each other on a noisy machine."""

import resource
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.samplers import Sampler
from ctx2lora.bench.harness.targets import Target, relative_spread
from ctx2lora.errors import Ctx2LoraError

# A peer has variants, such as dtypes, and is judged by its fastest.
Peers = Mapping[str, Mapping[str, Sampler]]

# A variant that is this much slower than its peer's best, cold and then warm, is dropped.
SCREENING_MARGINS = (3.0, 1.5)
# Waits for the disk in one sample. Library code that runs for the first time causes fewer.
MAX_MAJOR_FAULTS = 500


@dataclass(frozen=True)
class Timing:
    variant: str
    milliseconds: float  # the median
    times_ours: float  # the median, over rounds, of this time over ours in the same round
    spread: float | None = None  # of the milliseconds
    ratio_spread: float | None = None
    samples: Sequence[float] = ()  # the milliseconds of each round

    def time(self, name: str) -> Target:
        return Target(name, self.milliseconds, spread=self.spread, better="lower")

    def over_ours(
        self, name: str, goal: float | None = None, is_upper_limit: bool = False
    ) -> Target:
        return Target(name, self.times_ours, goal, is_upper_limit, self.ratio_spread)

    def ours_over_this(
        self, name: str, goal: float | None = None, is_upper_limit: bool = False
    ) -> Target:
        return Target(name, 1 / self.times_ours, goal, is_upper_limit, self.ratio_spread)


def compare(peers: Peers, rounds: int, screen: bool = True) -> dict[str, dict[str, Timing]]:
    """Timings by phase and peer. All peers run in every round, so drift hits them alike.

    Without `screen` there is no warming up, for samples so long that it would not show.
    """
    runs = [(p, v) for p in peers for v in (_screened(peers[p]) if screen else peers[p])]
    samples: dict[tuple[str, str], list[Mapping[str, float]]] = {each: [] for each in runs}
    faults: dict[str, list[int]] = {peer: [] for peer in peers}
    for number in range(rounds):
        for peer, variant in runs[:: -1 if number % 2 else 1]:
            before = _major_faults()
            samples[peer, variant].append(peers[peer][variant]())
            faults[peer].append(_major_faults() - before)
    for peer, counts in faults.items():
        if rounds > 1 and statistics.median_low(counts) > MAX_MAJOR_FAULTS:
            raise Ctx2LoraError(
                f"{peer} kept waiting for the disk, because the peers do not fit in memory "
                "together; choose a smaller model, or close other programs"
            )

    def best(peer: str, phase: str) -> tuple[str, list[float]]:
        series = {v: [s[phase] for s in samples[p, v]] for p, v in runs if p == peer}
        return min(series.items(), key=lambda item: statistics.median(item[1]))

    def timing(peer: str, phase: str) -> Timing:
        (variant, seconds), (_, ours) = best(peer, phase), best(OURS, phase)
        ratios = [each / base for each, base in zip(seconds, ours, strict=True)]
        times = [1e3 * each for each in seconds]
        medians = statistics.median(times), statistics.median(ratios)
        return Timing(variant, *medians, relative_spread(times), relative_spread(ratios), times)

    phases = samples[runs[0]][0]
    return {phase: {peer: timing(peer, phase) for peer in peers} for phase in phases}


def _major_faults() -> int:
    """When memory is short, weights that are mapped from a file are evicted and read again."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def _screened(variants: Mapping[str, Sampler]) -> list[str]:
    """Warms every variant up, and keeps those that may be the fastest in some phase."""
    names = list(variants)
    for margin in SCREENING_MARGINS:
        trials = {name: variants[name]() for name in names}
        best = {phase: min(trial[phase] for trial in trials.values()) for phase in trials[names[0]]}
        names = [
            n for n in names if any(trials[n][phase] <= margin * best[phase] for phase in best)
        ]
    return names
