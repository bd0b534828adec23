"""Timing peers against each other on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch

OURS = "ctx2lora"

# Runs once, and gives the seconds that each of its phases took.
Sampler = Callable[[], Mapping[str, float]]
# A peer has variants, such as dtypes, and is judged by its fastest.
Peers = Mapping[str, Mapping[str, Sampler]]

SAMPLE_SECONDS = 0.02
# A variant that is this much slower than its peer's best, cold and then warm, is dropped.
SCREENING_MARGINS = (3.0, 1.5)


@dataclass(frozen=True)
class Timing:
    variant: str
    milliseconds: float  # the median
    times_ours: float  # the median, over rounds, of this time over ours in the same round


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def rotating(calls: Sequence[Callable[[], object]], device: torch.device) -> Sampler:
    """Takes turns among calls that do the same on different memory, so none finds it cached."""
    turns, count = cycle(calls), 1

    def sample() -> dict[str, float]:
        nonlocal count
        start = clock(device)
        for call in islice(turns, count):
            call()
        seconds = (clock(device) - start) / count
        count = max(1, round(SAMPLE_SECONDS / seconds))
        return {"call": seconds}

    return sample


def compare(peers: Peers, rounds: int, screen: bool = True) -> dict[str, dict[str, Timing]]:
    """Timings by phase and peer. All peers run in every round, so drift hits them alike.

    Without `screen` there is no warming up, for samples so long that it would not show.
    """
    entrants = [
        (p, variant) for p in peers for variant in (_contenders(peers[p]) if screen else peers[p])
    ]
    samples: dict[tuple[str, str], list[Mapping[str, float]]] = {each: [] for each in entrants}
    for turn in range(rounds):
        for peer, variant in entrants[:: -1 if turn % 2 else 1]:
            samples[peer, variant].append(peers[peer][variant]())

    def best(peer: str, phase: str) -> tuple[str, list[float]]:
        series = {v: [s[phase] for s in samples[p, v]] for p, v in entrants if p == peer}
        return min(series.items(), key=lambda item: statistics.median(item[1]))

    def timing(peer: str, phase: str) -> Timing:
        (variant, seconds), (_, ours) = best(peer, phase), best(OURS, phase)
        ratio = statistics.median(theirs / our for theirs, our in zip(seconds, ours, strict=True))
        return Timing(variant, 1e3 * statistics.median(seconds), ratio)

    phases = samples[entrants[0]][0]
    return {phase: {peer: timing(peer, phase) for peer in peers} for phase in phases}


def _contenders(variants: Mapping[str, Sampler]) -> list[str]:
    """Warms every variant up, and keeps those that may be the fastest in some phase."""
    names = list(variants)
    for margin in SCREENING_MARGINS:
        trials = {name: variants[name]() for name in names}
        best = {phase: min(trial[phase] for trial in trials.values()) for phase in trials[names[0]]}
        names = [
            n for n in names if any(trials[n][phase] <= margin * best[phase] for phase in best)
        ]
    return names
