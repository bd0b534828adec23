"""What the judge needs to know of a workload."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Any other size has the tiles of a neighbour, and tries only what has won at another size.
SEARCHED_TOKENS = (1, 32, 64, 128, 256, 1024, 4096)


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


def input_names(is_adapted: bool, is_timed: bool) -> list[str]:
    """A case that is not timed is there for its size, and gets only the hardest input."""
    adapted = ["usual adapters", "unusual adapters", "one adapter", "no adapter"]
    names = adapted if is_adapted else ["usual tokens", "other tokens"]
    return names if is_timed else names[1:2]


class Workload(NamedTuple):
    """Cases that ask for the same entries of the table. They are chosen and written together."""

    name: str
    tokens: int  # a power of two
    cases: Callable[[torch.device], Sequence[Case]]  # it is pickled, and called in the worker
    is_searched: bool = True  # see SEARCHED_TOKENS


class Effort(NamedTuple):
    # The most valuable come first, and a size that is not searched comes after its neighbours.
    tokens: Sequence[int] = (32, 1, 16, 8, 4, 2, 1024, 64, 128, 256, 512, 4096, 2048, 8192)
    context: int = 1024  # the tokens that a timed request has behind it
    rounds: int = 12  # of timing
    replays: int = 48  # of each timed case, which must all give the same bits


REHEARSAL = Effort([4], 3, 1, 1)  # for Triton's interpreter, whose times mean nothing
