"""A figure, with the goal that it should meet if it has one."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Target:
    name: str
    measured: float
    goal: float | None = None
    is_upper_limit: bool = False
    met: bool | None = field(init=False)

    def __post_init__(self) -> None:
        met = None
        if self.goal is not None:
            met = self.measured <= self.goal if self.is_upper_limit else self.measured >= self.goal
        object.__setattr__(self, "met", met)
