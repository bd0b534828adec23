"""The tuning table: the choices that `ctx2lora tune` has measured to be fastest on a card."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

FORMAT, VERSION = "ctx2lora-tuning", 1
SHIPPED = Path(__file__).parents[1] / "tuned"
_REACH = 2  # an entry serves token counts that are within this factor of its own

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
def table_for(card: str) -> Table:
    path = path_in_use(card)
    if not path.exists() and not os.environ.get("CTX2LORA_TUNING"):
        return Table({}, "the reasoned defaults; `ctx2lora tune` measures this card")
    try:
        entries = read_table(path, card)
    except ValueError as error:
        warnings.warn(f"the tuning table {path} is ignored: {error}", stacklevel=1)
        return Table({}, f"the reasoned defaults, since {path} is ignored: {error}")
    return Table(entries, f"{len(entries)} measured choices from {path}")


def read_table(path: Path, card: str) -> dict[Key, tuple[Any, ...]]:
    """Raises ValueError with the cause, unless the file holds an intact table for this card."""
    try:
        table = json.loads(path.read_bytes())
        is_known = (table["format"], table["version"]) == (FORMAT, VERSION)
        rows = table["entries"] if is_known else []
        entries = {Key(*map(row.get, Key._fields)): tuple(row["choice"]) for row in rows}
    except OSError as error:
        raise ValueError(error.strerror) from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("it is damaged") from error
    if not is_known:
        raise ValueError("it is of another format, or of a newer ctx2lora")
    if table.get("card") != card:
        raise ValueError(f"it was measured on another card, {table.get('card')!r:.60}")
    if not all(tuple(map(type, key)) == (str, str, int) and key.tokens > 0 for key in entries):
        raise ValueError("it is damaged")
    return entries


def table_text(card: str, entries: Entries) -> str:
    rows = [json.dumps(key._asdict() | {"choice": entries[key]}) for key in sorted(entries)]
    head = json.dumps({"format": FORMAT, "version": VERSION, "card": card})[:-1]
    return f'{head}, "entries": [\n' + ",\n".join(rows) + "\n]}\n"


def forget_tables() -> None:
    table_for.cache_clear()
    _measured.cache_clear()


def choose(key: Key, candidates: tuple[Choice, ...]) -> Choice:
    """The first candidate, unless another was measured to be faster."""
    if not _trials:
        return candidates[_measured(current_card().name, key, candidates)]
    _trials[-1].asked[key] = candidates
    return next((each for each in candidates if each == _trials[-1].forced.get(key)), candidates[0])


@lru_cache(4096)
def _measured(card: str, key: Key, candidates: tuple[tuple[Any, ...], ...]) -> int:
    """The index of the candidate that was measured at the nearest number of tokens, or 0."""
    entries = table_for(card).entries
    distances = {
        k: abs(math.log(k.tokens / (key.tokens or 1))) for k in entries if k[:2] == key[:2]
    }
    nearest = min(distances, key=distances.__getitem__, default=None)
    if nearest is None or distances[nearest] > math.log(_REACH):
        return 0
    if entries[nearest] not in candidates:
        warnings.warn(f"the tuning table's choice for {nearest} is ignored: unknown", stacklevel=1)
        return 0
    return candidates.index(entries[nearest])


@contextmanager
def trying(forced: Entries) -> Iterator[Trial]:
    _trials.append(Trial(forced, {}))
    try:
        yield _trials[-1]
    finally:
        _trials.pop()
