"""CSV and TSV, as spreadsheets and people write them."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from ctx2lora.errors import Ctx2LoraError

SUFFIXES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # that may stand above the header
_CELL_CHARACTERS = 1 << 30  # a cell may hold a whole document; the module's own limit is 128 KiB


def is_delimited(path: Path, first_line: str, columns: Collection[str]) -> bool:
    """Spreadsheets also save tables as .txt, with tabs."""
    names = _names(first_line, "\t")
    return path.suffix.lower() in SUFFIXES or (len(names) > 1 and any(n in columns for n in names))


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
    is_padded = f"{delimiter} " in text
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            cells = [cell.strip(" ") if is_padded or cell.isspace() else cell for cell in cells]
            if any(cells[len(names) :]):
                raise csv.Error(f"{len(cells)} cells under {len(names)} columns")
            if any(cells) and [cell.strip().lower() for cell in cells] != names:
                named = zip(names, chain(cells, [""] * len(names)), strict=False)
                yield line, {name: cell or None for name, cell in named if name in columns}
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise Ctx2LoraError(
            f"{path}, line {line}: {error}; put a text that holds {delimiter!r} or quotes "
            "between quotes, and double those inside it"
        ) from error


def _find_header(path: Path, lines: Iterator[str], wanted: Collection[str]) -> tuple[int, str, str]:
    usual = SUFFIXES.get(path.suffix.lower(), "\t")
    for number, text in enumerate(islice(lines, _TITLE_LINES + 1), 1):
        for delimiter in usual + _DELIMITERS:
            if any(name in wanted for name in _names(text, delimiter)):
                return number, text, delimiter
    raise Ctx2LoraError(f"{path}: found no header with a column {' or '.join(map(repr, wanted))}")


def _names(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip().lower() for cell in cells]
