"""A table of tokens as CSV or TSV, with its comments. The route CSV is such a table."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.delimited import DelimitedTable
from ctx2lora.placement.traces.formats.table_rows import (
    LAYER,
    Columns,
    find_columns,
    is_known,
    parse_row,
)
from ctx2lora.placement.traces.formats.token_tables import TokenTable
from ctx2lora.placement.traces.reading import NotRouting, Reading, TraceEntry

_STATED = re.compile(r"\b(n_layer|n_expert|n_expert_used)=([0-9]{1,9})\b")
# A header may start with a column that is called "#".
_COMMENT_ABOVE_THE_HEADER = re.compile(r'[ "]*#(?![ "#]*[,;|\t][^\n]*\w)')
_NUMBERS = re.compile(r"[\W_]*[0-9][\W0-9]*")


def read_table(name: str, lines: Iterable[str], reading: Reading) -> Iterator[TraceEntry]:
    tokens, has_header = TokenTable(name, reading), False

    def read_comment(text: str) -> None:
        tokens.stated |= {key: int(value) for key, value in _STATED.findall(text)}

    def without_leading_comments() -> Iterator[str]:
        for line in lines:
            if not has_header and _COMMENT_ABOVE_THE_HEADER.match(line):
                read_comment(line)
                line = "\n"
            yield line

    try:
        table = DelimitedTable(Path(name), without_leading_comments(), LAYER)
    except Ctx2LoraError as error:
        raise NotRouting(str(error)) from error
    has_header = True
    with prefixed(name):
        if (columns := find_columns(tuple(table.names))) is None:
            raise NotRouting("it has no column 'experts', 'expert', or 'expert_0' and so on")
    table.require_unique(filter(is_known, table.names))
    for line, cells in table.titles():
        if _is_a_row(dict(zip(table.names, cells, strict=False)), table.names):
            yield tokens.damage(line, "a row stands above the header")
    for line, cells in table.records():
        if _is_comment(cells, table.names, columns):
            read_comment(" ".join(cells))
            continue
        try:
            row = table.named(line, cells)
        except Ctx2LoraError as error:
            yield TraceEntry(f"{name}, line {line}", error)
        else:
            yield from tokens.add(line, row)
    yield from tokens.finish()


def _is_comment(cells: Sequence[str], names: Sequence[str], columns: Columns) -> bool:
    """A token such as #include starts like a comment, but its row has a layer and experts."""
    if not cells[0].lstrip().startswith("#") or any("\n" in cell for cell in cells):
        return False
    row = dict(zip(names, cells, strict=False))
    needed = [row.get(key, "") for key in (columns.layer, columns.experts[0])]
    return not (all(needed) and any(map(_NUMBERS.fullmatch, needed)))


def _is_a_row(cells: Mapping[str, str], names: Sequence[str]) -> bool:
    try:
        return bool(parse_row(dict.fromkeys(names) | dict(cells)).choices)
    except Ctx2LoraError:
        return False
