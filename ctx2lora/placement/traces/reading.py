"""What the readers of all formats share."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.placement.layouts import Ints
from ctx2lora.placement.traces.records import Counts, Request


@dataclass
class Reading:
    """What the user states that a file may not, and what the readers have to tell."""

    experts: int | None = None
    model_layers: int | None = None
    top_k: int | None = None
    slots: Mapping[int, Ints] | None = None  # the expert in each slot while recording, by layer
    left_out: Counter[str] = field(default_factory=Counter)  # how many, by what they are


class Entry(NamedTuple):
    """Damage comes as an entry too, so that a reader may go on past it."""

    name: str
    record: Request | Counts | Ctx2LoraError  # an error names its entry


class NotRouting(Ctx2LoraError):
    """The file is not damaged, but something else."""


def attempted(
    name: str, parse: Callable[..., Iterable[Request | Counts]], *arguments: Any
) -> list[Entry]:
    try:
        with prefixed(name):
            return [Entry(name, record) for record in parse(*arguments)]
    except Ctx2LoraError as error:
        return [Entry(name, error)]
