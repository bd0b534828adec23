"""CSV and TSV, as spreadsheets and people write them."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from ctx2lora.errors import Ctx2LoraError

SUFFIXES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # that may stand above the header
_CELL_CHARACTERS = 1 << 30  # a cell may hold a whole document; the module's own limit is 128 KiB


def is_delimited(path: Path, first_line: str, columns: Collection[str]) -> bool:
    """Tables also come as .txt, or through a pipe. Unlike a sentence, a header has no spaces."""
    headers = (_names(first_line, d) for d in ("\t" if " " in first_line.strip() else _DELIMITERS))
    has_header = any(len(names) > 1 and not set(names).isdisjoint(columns) for names in headers)
    return has_header or path.suffix.lower() in SUFFIXES


def read_delimited(
    path: Path, lines: Iterator[str], columns: Collection[str], required: Collection[str]
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row with its line. The header is the first line that has one of `required`.

    An empty cell is None.
    """
    header_line, text, delimiter = _find_header(path, lines, required)
    names = _names(text, delimiter)
    for name in (name for name in columns if names.count(name) > 1):
        raise Ctx2LoraError(f"{path}, line {header_line}: there are two columns {name!r}")
    csv.field_size_limit(max(csv.field_size_limit(), _CELL_CHARACTERS))
    is_padded = f"{delimiter} " in re.sub('"[^"]*"', "", text)
    header = next(csv.reader([text], delimiter=delimiter, skipinitialspace=is_padded))

    def rows() -> Iterator[tuple[int, dict[str, str | None]]]:
        for line, cells in _records(path, lines, header_line + 1, delimiter, is_padded):
            is_repeated_header = cells == header  # as in files that were joined
            cells = [cell.strip(" ") if is_padded or cell.isspace() else cell for cell in cells]
            if any(cells[len(names) :]):
                raise _misquoted(
                    path, line, f"{len(cells)} cells under {len(names)} columns", delimiter
                )
            if any(cells) and not is_repeated_header:
                named = zip(names, chain(cells, [""] * len(names)), strict=False)
                yield line, {name: cell or None for name, cell in named if name in columns}

    return rows()


def column_name(text: str) -> str:
    return text.strip().lower().replace(" ", "_")


def _records(
    path: Path, lines: Iterator[str], line: int, delimiter: str, is_padded: bool
) -> Iterator[tuple[int, list[str]]]:
    for first in lines:
        source = chain([first], lines)
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            if delimiter != "\t" or reader.line_num > 1:
                raise _misquoted(path, line, str(error), delimiter) from error
            cells = first.rstrip("\n").split("\t")  # between tabs, people type quotes as text
        yield line, cells
        line += reader.line_num


def _misquoted(path: Path, line: int, cause: str, delimiter: str) -> Ctx2LoraError:
    return Ctx2LoraError(
        f"{path}, line {line}: {cause}; put a text that holds {delimiter!r} or quotes "
        "between quotes, and double those inside it"
    )


def _find_header(path: Path, lines: Iterator[str], wanted: Collection[str]) -> tuple[int, str, str]:
    usual, above = SUFFIXES.get(path.suffix.lower(), "\t"), ""
    titles = 0
    for number, text in enumerate(lines, 1):
        if (titles := titles + bool(text.strip())) > _TITLE_LINES + 1:
            break
        for delimiter in usual + _DELIMITERS:
            names, title = (list(filter(None, _names(each, delimiter))) for each in (text, above))
            # Right below a full row, such a word is more likely a cell of a table with no header.
            if any(name in wanted for name in names) and not 1 < len(names) == len(title):
                return number, text, delimiter
        above = text
    raise Ctx2LoraError(f"{path}: found no header with a column {' or '.join(map(repr, wanted))}")


def _names(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return list(map(column_name, cells))
