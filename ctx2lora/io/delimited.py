"""CSV and TSV, as spreadsheets and people write them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path

from ctx2lora.errors import Ctx2LoraError

SUFFIXES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # how many lines may stand above the header
_CELL_CHARACTERS = 1 << 30  # a cell may hold a whole document; the module's own limit is 128 KiB


def is_delimited(path: Path, first_line: str, columns: Collection[str]) -> bool:
    """Whether a file is a table, by its suffix or else by its first line.

    Tables also come as .txt files and through pipes. Unlike a sentence, a header with commas has no
    spaces.
    """
    headers = (_names(first_line, d) for d in ("\t" if " " in first_line.strip() else _DELIMITERS))
    has_header = any(len(names) > 1 and not set(names).isdisjoint(columns) for names in headers)
    return has_header or path.suffix.lower() in SUFFIXES


class DelimitedTable:
    """Reads up to the header, which is the first line that has one of the columns `required`."""

    def __init__(self, path: Path, lines: Iterator[str], required: Collection[str]) -> None:
        self._path, self._lines = path, lines
        read, self._delimiter = _find_header(path, lines, required)
        *self._titles, (self._header_line, text) = read
        self.names = _names(text, self._delimiter)
        csv.field_size_limit(max(csv.field_size_limit(), _CELL_CHARACTERS))
        self._is_padded = f"{self._delimiter} " in re.sub('"[^"]*"', "", text)
        reader = csv.reader([text], delimiter=self._delimiter, skipinitialspace=self._is_padded)
        self._header = next(reader)

    def require_unique(self, columns: Iterable[str]) -> None:
        counts = Counter(self.names)
        if repeated := [name for name in columns if counts[name] > 1]:
            raise Ctx2LoraError(
                f"{self._path}, line {self._header_line}: there are two columns {repeated[0]!r}"
            )

    def titles(self) -> list[tuple[int, list[str]]]:
        """The cells of each line above the header."""
        return [(line, _cells(text, self._delimiter)) for line, text in self._titles]

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """The cells of each row below the header that is not blank, with its line."""
        start, is_padded = self._header_line + 1, self._is_padded
        for line, cells in _records(self._path, self._lines, start, self._delimiter, is_padded):
            is_repeated_header = cells == self._header  # as in files that were joined
            cells = [cell.strip(" ") if is_padded or cell.isspace() else cell for cell in cells]
            if any(cells) and not is_repeated_header:
                yield line, cells

    def rows(self, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str | None]]]:
        """The cells of each row that are in `columns`, with the row's line."""
        self.require_unique(columns)
        for line, cells in self.records():
            yield line, {name: c for name, c in self.named(line, cells).items() if name in columns}

    def named(self, line: int, cells: list[str]) -> dict[str, str | None]:
        """The row by column. An empty cell is None."""
        if any(cells[len(self.names) :]):
            cause = f"{len(cells)} cells under {len(self.names)} columns"
            raise _misquoted(self._path, line, cause, self._delimiter)
        padded = chain(cells, repeat(""))
        return {name: cell or None for name, cell in zip(self.names, padded, strict=False)}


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
            cells = first.rstrip("\n").split("\t")  # in TSV, people type quotes as plain text
        yield line, cells
        line += reader.line_num


def _misquoted(path: Path, line: int, cause: str, delimiter: str) -> Ctx2LoraError:
    return Ctx2LoraError(
        f"{path}, line {line}: {cause}; put a text that holds {delimiter!r} or quotes "
        "between quotes, and double those inside it"
    )


def _find_header(
    path: Path, lines: Iterator[str], wanted: Collection[str]
) -> tuple[list[tuple[int, str]], str]:
    """The numbered lines up to the header, without blank ones, and the header's delimiter."""
    usual, above = SUFFIXES.get(path.suffix.lower(), "\t"), ""
    read: list[tuple[int, str]] = []
    for number, text in enumerate(lines, 1):
        if text.strip():
            read.append((number, text))
        if len(read) > _TITLE_LINES + 1:
            break
        for delimiter in usual + _DELIMITERS:
            names, title = (list(filter(None, _names(each, delimiter))) for each in (text, above))
            # If the line above has as many cells, this line is more likely a row of a table with no
            # header.
            if any(name in wanted for name in names) and not 1 < len(names) == len(title):
                return read, delimiter
        above = text
    raise Ctx2LoraError(f"{path}: found no header with a column {' or '.join(map(repr, wanted))}")


def _names(line: str, delimiter: str) -> list[str]:
    return list(map(column_name, _cells(line, delimiter)))


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
