"""The tuning table: the choices that `ctx2lora tune` has checked, and found fastest, on a card.

Block sizes follow the next power of two of a step's tokens. So an entry is for a power of two, and
serves the counts that round up to it, which run the kernels that were checked.
"""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ctx2lora_kernels.core.backends import HAS_TRITON

FORMAT, VERSION = "ctx2lora-tuning", 1
SHIPPED = Path(__file__).parents[1] / "tuned"
DEFAULT = ()  # as an entry's choice, it says that no other has won
WORKLOAD = "workload"  # as an entry's kernel, it says that `tune` has finished that workload

Choice = TypeVar("Choice", bound=tuple[Any, ...])


class Card(NamedTuple):
    name: str
    processors: int
    shared_memory: int  # the most bytes for one thread block
    architecture: int  # 90 for sm_90. It is 0 for what runs no PTX: AMD, and Triton's interpreter


class Key(NamedTuple):
    kernel: str
    shape: str  # the sizes and the dtype, as text
    tokens: int


Entries = Mapping[Key, tuple[Any, ...]]


class Table(NamedTuple):
    entries: Entries
    origin: str  # says to a user where the entries come from


class Trial(NamedTuple):
    """During a trial, `forced` replaces the table, and `asked` collects each key's candidates."""

    forced: Entries
    asked: dict[Key, Sequence[tuple[Any, ...]]]


_trials: list[Trial] = []


def current_card() -> Card:
    if not torch.cuda.is_initialized():
        return Card("no card", 132, 99 << 10, 0)  # for Triton's interpreter
    return _card(torch.cuda.current_device())


@cache
def _card(index: int) -> Card:
    found = torch.cuda.get_device_properties(index)
    shared_memory = getattr(found, "shared_memory_per_block_optin", found.shared_memory_per_block)
    architecture = 0 if torch.version.hip else 10 * found.major + found.minor
    return Card(found.name, found.multi_processor_count, shared_memory, architecture)


def table_path(card: str) -> Path:
    """The file to which `ctx2lora tune` writes this card's table."""
    if named := os.environ.get("CTX2LORA_TUNING"):
        return Path(named).expanduser()
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return home / "ctx2lora" / "tuning" / _file_name(card)


def _file_name(card: str) -> str:
    return re.sub(r"\W+", "-", card) + ".json"


def path_in_use(card: str) -> Path:
    """The table that the kernels read: the user's, or else one that ships with the package."""
    users, shipped = table_path(card), SHIPPED / _file_name(card)
    return shipped if shipped.exists() and not users.exists() else users


@cache
def software() -> str:
    """What a check vouches for. A digest stands for our kernels, since a clone's version stays."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    triton = import_module("triton").__version__ if HAS_TRITON else "absent"
    return f"kernels {digest[:12]}, torch {torch.__version__}, triton {triton}"


@cache
def table_for(card: str) -> Table:
    path = path_in_use(card)
    if not path.exists() and not os.environ.get("CTX2LORA_TUNING"):
        return Table({}, "the reasoned defaults; `ctx2lora tune` measures this card")
    try:
        stored = read_by_software(path, card)
    except ValueError as error:
        warnings.warn(f"the tuning table {path} is ignored: {error}", stacklevel=1)
        return Table({}, f"the reasoned defaults, since {path} is ignored: {error}")
    entries = _in_use(stored)
    if stored and not entries:
        cause = f"{path} is for other versions of ctx2lora, torch or triton"
        return Table({}, f"the reasoned defaults, since {cause}; run `ctx2lora tune` again")
    count = sum(key.kernel != WORKLOAD for key in entries)
    return Table(entries, f"{count} measured choices from {path}")


def read_table(path: Path, card: str) -> Entries:
    """The entries that hold for this software."""
    return _in_use(read_by_software(path, card))


def _in_use(stored: Mapping[str, Entries]) -> Entries:
    """Entries that name no software are from before there were candidates, and only size tiles."""
    return {**stored.get("", {}), **stored.get(software(), {})}


def read_by_software(path: Path, card: str) -> dict[str, Entries]:
    """Raises ValueError with the cause, unless the file holds an intact table for this card."""
    stored: dict[str, dict[Key, tuple[Any, ...]]] = {}
    try:
        table = json.loads(path.read_bytes())
        is_known = (table["format"], table["version"]) == (FORMAT, VERSION)
        for row in table["entries"] if is_known else []:
            key, checked_with = Key(*map(row.get, Key._fields)), row.get("checked_with", "")
            kinds = tuple(map(type, (*key, row["choice"], checked_with)))
            if kinds != (str, str, int, list, str) or key.tokens < 1:
                raise ValueError(row)
            stored.setdefault(checked_with, {})[key] = tuple(row["choice"])
    except OSError as error:
        raise ValueError(error.strerror) from error
    except json.JSONDecodeError as error:
        raise ValueError(f"it is damaged at line {error.lineno}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("it is damaged") from error
    if not is_known:
        raise ValueError("it is of another format, or of a newer ctx2lora")
    if table.get("card") != card:
        raise ValueError(f"it was measured on another card, {table.get('card')!r:.60}")
    return dict(stored)


def table_text(card: str, by_software: Mapping[str, Entries]) -> str:
    rows = [
        json.dumps(key._asdict() | {"choice": entries[key], "checked_with": checked_with})
        for checked_with, entries in by_software.items()
        for key in sorted(entries)
    ]
    head = json.dumps({"format": FORMAT, "version": VERSION, "card": card})[:-1]
    return f'{head}, "entries": [\n' + ",\n".join(rows) + "\n]}\n"


def forget_tables() -> None:
    table_for.cache_clear()


def choose(key: Key, candidates: tuple[Choice, ...]) -> Choice:
    """The first candidate, unless another was checked and was faster."""
    entry = Key(key.kernel, key.shape, 1 << max(key.tokens - 1, 0).bit_length())
    if _trials:
        _trials[-1].asked[entry] = candidates
    entries = _trials[-1].forced if _trials else table_for(current_card().name).entries
    chosen = entries.get(entry, DEFAULT)
    if chosen in candidates:
        return candidates[candidates.index(chosen)]
    # A choice may well decline fewer tokens than its entry's.
    if chosen != DEFAULT and entry == key and not _trials:
        warnings.warn(f"the tuning table's choice for {key} is ignored: unknown", stacklevel=1)
    return candidates[0]


@contextmanager
def trying(forced: Entries) -> Iterator[Trial]:
    _trials.append(Trial(forced, {}))
    try:
        yield _trials[-1]
    finally:
        _trials.pop()
