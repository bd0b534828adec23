"""Printing. Results go to standard output and progress to standard error."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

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
    """Redrawn between items only: a drawing thread would disturb the timings."""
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
