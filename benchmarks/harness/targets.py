"""A figure, with its spread, and with the goal that it should meet if it has one."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Target:
    name: str
    measured: float
    goal: float | None = None
    is_upper_limit: bool = False
    spread: float | None = None  # None if it was measured once
    better: str | None = None  # "lower" or "higher", of a figure that has no goal to say so
    met: bool | None = field(init=False)

    def __post_init__(self) -> None:
        met = None
        if self.goal is not None:
            met = self.measured <= self.goal if self.is_upper_limit else self.measured >= self.goal
        object.__setattr__(self, "met", met)

    @classmethod
    def median(
        cls,
        name: str,
        samples: Sequence[float],
        goal: float | None = None,
        is_upper_limit: bool = False,
        better: str | None = None,
    ) -> "Target":
        return cls(
            name, statistics.median(samples), goal, is_upper_limit, relative_spread(samples), better
        )


def relative_spread(samples: Sequence[float]) -> float | None:
    """The range of the middle half, over the median."""
    if len(samples) < 2:
        return None
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / median
