"""What the readers of all formats share."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.placement.layouts import Ints
from ctx2lora.placement.traces.records import Counts, RequestRouting

MOST_NAMED = 20  # of the files or records that are left out; the others are counted


@dataclass
class Reading:
    """The sizes that the user states, and the notes that the readers leave for the user."""

    experts: int | None = None
    model_layers: int | None = None
    top_k: int | None = None
    phy2log: Mapping[int, Ints] | None = None  # each layer's layout while it was recorded
    left_out: Counter[str] = field(default_factory=Counter)  # how many, by what they are
    unread_files: int = 0
    unread_names: list[str] = field(default_factory=list)  # of the first of those

    def pass_over(self, name: str) -> None:
        self.unread_files += 1
        if self.unread_files <= MOST_NAMED:
            self.unread_names.append(name.encode(errors="replace").decode())

    def notes(self) -> list[str]:
        notes = [f"Left out {what}: {count:,}." for what, count in (+self.left_out).items()]
        if self.unread_files:
            more = self.unread_files - len(self.unread_names)
            names = ", ".join(self.unread_names) + (f" and {more:,} more" if more else "")
            notes.append(
                f"Left out files that have an unknown ending or show no routing: {names}. "
                "Name one to read it, or to see why it cannot be read."
            )
        return notes


class TraceEntry(NamedTuple):
    """A record or an error. Errors are entries too, so that reading can go on past damage."""

    name: str
    record: RequestRouting | Counts | Ctx2LoraError  # an error names its entry
    ends_file: bool = False  # the error has cost more than one record


class NotRouting(Ctx2LoraError):
    """The file is not damaged: it holds something other than routing."""


def attempted(
    name: str, parse: Callable[..., Iterable[RequestRouting | Counts]], *arguments: Any
) -> list[TraceEntry]:
    """Makes entries of what `parse` yields, or one entry of its error."""
    try:
        with prefixed(name):
            return [TraceEntry(name, record) for record in parse(*arguments)]
    except Ctx2LoraError as error:
        return [TraceEntry(name, error)]
