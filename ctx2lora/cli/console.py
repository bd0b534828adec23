"""Printing. Results go to standard output and progress to standard error."""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

Item = TypeVar("Item")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_text(text: str) -> str:
    """Spells out what a terminal would take for a command."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 200  # a file has no edge to wrap a table at
    return made


def progress(items: Sequence[Item], description: str = "Measuring") -> Iterable[Item]:
    """A bar that is redrawn only between items, since a drawing thread would disturb timings."""
    errors = console(stderr=True)
    return track(
        items,
        description,
        auto_refresh=False,
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    )


def announce(activity: str) -> None:
    errors = console(stderr=True)
    if errors.is_terminal:
        errors.print(f"{activity} ...", style="dim")


@contextmanager
def activity(log_every: float = math.inf) -> Iterator[Callable[[str], None]]:
    """A spinner for work of unknown length, and a function that sets its text.

    Without a terminal, the text is printed every `log_every` seconds.
    """
    errors = console(stderr=True)
    if not errors.is_terminal:
        logged = time.monotonic()

        def log(text: str) -> None:
            nonlocal logged
            if time.monotonic() - logged >= log_every:
                logged = time.monotonic()
                notice(text)

        yield log
        return
    with errors.status("") as status:
        yield lambda text: status.update(Text(as_text(text), no_wrap=True, overflow="ellipsis"))


def notice(text: str) -> None:
    console(stderr=True).print(as_text(text), style="dim", soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column names the row; the others hold figures."""
    figures = (Column(as_text(name), justify="right", overflow="fold") for name in header[1:])
    table = Table(Column(as_text(header[0]), overflow="fold"), *figures, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(as_text(str(cell)) for cell in row))
    console().print(table)
