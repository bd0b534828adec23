"""Where a model's layers find the rows of a batch, as a probe has seen it.

A size proves nothing: DeBERTa's table of 512 relative positions is as long as 4 rows of 128 tokens.
So `rows/probe.py` watches where the data of a row goes, and sizes only confirm that a later call
is arranged as the probe was.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ctx2lora.errors import Ctx2LoraError

# A value in `shares`: the input's first axis holds every token, row after row.
TOKENS = -1
# A tensor among a model's outputs: the names that lead to it, and its number of axes.
OutputKey = tuple[tuple[str, ...], int]


class RowsLost(Ctx2LoraError):
    """Some layer or output cannot tell apart the rows of a batch with several adapters."""


@dataclass(frozen=True, eq=False)
class RowLayout:
    """What a probe found for one kind of call. In `UNKNOWN`, no layer's rows are known."""

    # By module path: how many consecutive entries of the input's first axis each row has.
    shares: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    lost: frozenset[str] = frozenset()  # modules whose input does not have the rows in order
    bypassed: frozenset[str] = frozenset()  # modules whose weight was used without a call
    # The axis of an output that holds the rows, or None if it has no single such axis.
    output_axes: Mapping[OutputKey, int | None] = field(default_factory=dict)
    failure: str | None = None  # why the probe could not run


UNKNOWN = RowLayout()
