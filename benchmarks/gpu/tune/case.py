"""What the judge needs to know of a workload."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Case(Protocol):
    """A call on fixed buffers, which is captured as one graph. Its `str` names its size."""

    inputs: list[str]  # the names of what it is checked on. It starts with the first loaded
    is_timed: bool  # on the first of them

    def load(self, name: str) -> None:
        """Writes those inputs into the buffers."""

    def run(self) -> None: ...

    def outputs(self) -> Sequence[Tensor]:
        """What the last run or replay has written."""

    def difference(self) -> str | None:
        """How the outputs differ from the reference's for the loaded inputs, if they do."""


class Workload(NamedTuple):
    """Cases that ask for the same entries of the table. They are chosen and written together."""

    name: str
    tokens: int  # a power of two
    cases: Callable[[torch.device], Sequence[Case]]  # it is pickled, and called in the worker


class Effort(NamedTuple):
    # The most valuable come first.
    tokens: Sequence[int] = (32, 1, 1024, 8, 16, 64, 128, 2, 4, 256, 512, 2048, 4096, 8192)
    context: int = 1024  # the tokens that a timed request has behind it
    rounds: int = 12  # of timing
    replays: int = 48  # of each timed case, which must all give the same bits


REHEARSAL = Effort([4], 3, 1, 1)  # for Triton's interpreter, whose times mean nothing
