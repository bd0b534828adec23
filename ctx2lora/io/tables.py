"""Rows of a data set, from JSON lines, CSV, TSV or parquet."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.delimited import DelimitedTable, is_delimited
from ctx2lora.io.files import leading_bytes, parse_json_lines, read_lines, user_path

PARQUET_MAGIC = b"PAR1"
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")


def is_parquet(path: Path) -> bool:
    if path.suffix.lower() == ".parquet":
        return True
    # We must not look into a pipe, since it can be read only once.
    return user_path(path).is_file() and leading_bytes(path, 4) == PARQUET_MAGIC


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """A `ParquetFile` that reads a page at a time, however large its row groups are."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(
            user_path(path), buffer_size=1 << 16, pre_buffer=False
        ) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Ctx2LoraError(f"{path}: not readable as parquet: {first_line(error)}") from error


def read_rows(
    path: Path, texts: Sequence[str], others: Sequence[str], *, may_be_plain: bool = False
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row's position, for messages, and the row.

    A row has the columns `texts` and `others` where the file does, and perhaps no more. A table's
    header must have one of `texts`. With `may_be_plain`, each line of a plain text file is a row
    with the column `texts[0]`.
    """
    columns = [*texts, *others]
    if is_parquet(path):
        yield from _parquet_rows(path, columns)
        return
    lines = read_lines(path)
    head = list(islice(lines, 1))
    lines = chain(head, lines)
    rows: Iterator[tuple[int, dict[str, Any]]]
    if is_delimited(path, "".join(head), texts):
        rows = DelimitedTable(path, lines, texts).rows(columns)
    elif may_be_plain and path.suffix.lower() not in _JSON_SUFFIXES:
        rows = ((n, {texts[0]: line.strip()}) for n, line in enumerate(lines, 1) if line.strip())
    else:
        rows = parse_json_lines(lines, path)
    yield from ((f"{path}, line {line}", row) for line, row in rows)


def _parquet_rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    with open_parquet(path) as file:
        present = [name for name in columns if name in file.schema_arrow.names]
        batches = file.iter_batches(64, columns=present or None)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def checked_text(value: object, what: str) -> str:
    if not isinstance(value, str) or not value:
        raise Ctx2LoraError(f"{what} must be text and not empty, but is {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise Ctx2LoraError(f"{what} is not valid Unicode") from None
    return value
