"""Rows of a data set, from JSON lines or parquet."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.files import leading_bytes, read_json_lines, user_path

PARQUET_MAGIC = b"PAR1"


def is_parquet(path: Path) -> bool:
    return leading_bytes(path, 4) == PARQUET_MAGIC or path.suffix.lower() == ".parquet"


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


def read_rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place in the file. Of a parquet file, only `columns` are read."""
    if not is_parquet(path):
        yield from ((f"{path}, line {line}", row) for line, row in read_json_lines(path))
        return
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
