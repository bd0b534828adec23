"""Walking files, folders and archives of routing data, one record at a time."""

import gzip
import io
import os
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

import numpy as np

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.files import decode_lines, leading_bytes
from ctx2lora.io.tables import is_parquet, open_parquet
from ctx2lora.io.writing import is_half_written
from ctx2lora.placement.traces.reading import Entry, NotRouting, Reading, attempted
from ctx2lora.placement.traces.records import Request, parse_array, parse_record
from ctx2lora.placement.traces.responses import load_array
from ctx2lora.placement.traces.sglang_dumps import Dumps
from ctx2lora.placement.traces.tensorrt_statistics import (
    META_FILE,
    is_part_of_statistics,
    read_statistics,
)
from ctx2lora.placement.traces.texts import LINES_SUFFIXES, MAX_RECORD_BYTES, read_routing

RECORD_SUFFIXES = (".json", ".npy")
FILE_SUFFIXES = (*RECORD_SUFFIXES, ".pt", ".parquet", ".tar", ".tar.gz", ".tgz", ".json.gz")
# Beside a trace, these may as well hold its prompts or results.
_TABLE_SUFFIXES = (*LINES_SUFFIXES, ".csv", ".tsv", ".csv.gz")
_READ_BYTES = 1 << 20

_GZIP_ERRORS = (OSError, EOFError, zlib.error)


def entries(paths: Iterable[Path], reading: Reading) -> Iterator[Entry]:
    named, dumps, statistics = dict.fromkeys(paths), Dumps(reading), set()
    for path in _files(named, set()):
        if not is_part_of_statistics(path):
            found = _entries_of_file(path, reading, dumps)
        elif (folder := path.parent.resolve()) not in statistics:
            statistics.add(folder)
            found = read_statistics(path.parent, reading)
        else:
            continue
        yield from _guarded(str(path), found, reading, is_named=path in named)
    yield from dumps.steps()


def _guarded(
    name: str, found: Iterator[Entry], reading: Reading, is_named: bool = False
) -> Iterator[Entry]:
    """An error that ends a file becomes its last entry."""
    may_be_other = not is_named and name.lower().endswith(_TABLE_SUFFIXES)
    try:
        for entry in found:
            if may_be_other and isinstance(entry.record, NotRouting):
                raise entry.record
            yield entry
    except Ctx2LoraError as error:
        if may_be_other and isinstance(error, NotRouting):
            reading.left_out["tables that hold no routing; name one to see why"] += 1
        else:
            yield Entry(name, error)


def _files(paths: Iterable[Path], seen: set[str]) -> Iterator[Path]:
    """Each once, however many paths and links to folders lead to it."""
    for path in paths:
        # Not a file's own link: the hub's cache stores equal files once.
        real = path.resolve() if (is_folder := path.is_dir()) else path.parent.resolve() / path.name
        if str(real) not in seen:
            seen.add(str(real))
            yield from _files(_children(path), seen) if is_folder else [path]


def _children(folder: Path) -> Iterator[Path]:
    if is_half_written(folder):
        raise Ctx2LoraError(f"{folder} holds only a part of a recording; empty it and record again")
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise Ctx2LoraError(f"cannot read {folder}: {error.strerror}") from error
    for path in (folder / name for name in names if not name.startswith(".")):
        if path.name.lower().endswith(FILE_SUFFIXES + _TABLE_SUFFIXES) or path.is_dir():
            yield path


def _entries_of_file(path: Path, reading: Reading, dumps: Dumps) -> Iterator[Entry]:
    head, label = leading_bytes(path, 512), _label(Path(os.path.abspath(path)))
    if is_parquet(path):
        yield from _parquet_rows(path, reading)
    elif head.startswith((b"PK\x03\x04", b"\x80\x02")):
        yield from dumps.read(path)
    else:
        try:
            with gzip.open(path) if head.startswith(b"\x1f\x8b") else path.open("rb") as file:
                is_tar = file.read(512)[257:262] == b"ustar"
                file.seek(0)
                if is_tar:
                    yield from _members(path, file, reading)
                else:
                    yield from _entries_of_stream(str(path), file, label, reading)
        except (*_GZIP_ERRORS, tarfile.TarError) as error:
            raise Ctx2LoraError(f"{path}: cut short or damaged: {first_line(error)}") from error


def _entries_of_stream(name: str, file: Any, label: str, reading: Reading) -> Iterator[Entry]:
    if file.peek(8).startswith(np.lib.format.MAGIC_PREFIX):
        yield from attempted(name, _read_array, file)
    else:
        yield from read_routing(name, decode_lines(file, name, MAX_RECORD_BYTES), label, reading)


def _read_array(file: IO[bytes]) -> list[Request]:
    data = io.BytesIO()  # `read(limit)` would allocate the limit, however little there is
    while data.write(file.read(_READ_BYTES)):
        if data.tell() > MAX_RECORD_BYTES:
            raise Ctx2LoraError(f"one record of over {MAX_RECORD_BYTES >> 30} GiB")
    data.seek(0)
    return [parse_array(load_array(data))]


def _label(path: PurePath) -> str:
    """<benchmark>/<subject>"""
    return "/".join(filter(None, (path.parent.parent.name, path.parent.name)))


def _members(path: Path, file: IO[bytes] | gzip.GzipFile, reading: Reading) -> Iterator[Entry]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # it would grow with the archive
            inner, name = PurePosixPath(member.name), f"{path}: {member.name}"
            if inner.name.startswith(".") or member.isdir():
                continue
            is_plain = inner.suffix.lower() in RECORD_SUFFIXES + _TABLE_SUFFIXES
            if member.isfile() and is_plain and inner.name != META_FILE:
                content = archive.extractfile(member)
                found = _entries_of_stream(name, content, _label(inner), reading)
                yield from _guarded(name, found, reading)
            elif inner.name.lower().endswith(FILE_SUFFIXES):
                cause = "an archive must hold plain text or .npy files; unpack it"
                yield Entry(name, Ctx2LoraError(f"{name}: {cause}"))
    # tarfile takes a damaged header for the end. Reading on also checks gzip's checksum.
    padding = 0
    while block := file.read(_READ_BYTES):
        padding += len(block)
        if block.strip(b"\0"):
            raise tarfile.ReadError("a member's header is unreadable")
    if not padding:
        raise tarfile.ReadError("the archive has no end")


def _parquet_rows(path: Path, reading: Reading) -> Iterator[Entry]:
    with open_parquet(path) as file:
        names = file.schema_arrow.names
        if "json" not in names:
            raise Ctx2LoraError(f"{path}: there is no column 'json'")
        columns = [name for name in ("json", "__key__") if name in names]
        batches = file.iter_batches(8, columns=columns, use_threads=False)
        rows = ((batch, row) for batch in batches for row in range(len(batch)))
        for number, (batch, row) in enumerate(rows, 1):
            key = str(batch["__key__"][row]) if "__key__" in columns else ""
            name, label = f"{path}, row {number} {key}".rstrip(), _label(PurePosixPath(key))
            record = _from_arrow(batch["json"][row])
            if isinstance(record, str | bytes):
                data = io.BytesIO(record.encode() if isinstance(record, str) else record)
                found = _entries_of_stream(name, io.BufferedReader(data), label, reading)
                yield from _guarded(name, found, reading)
            else:
                yield from attempted(name, lambda *row: [parse_record(*row)], record, label)


def _from_arrow(value: Any) -> Any:
    """Like `as_py`, but a list of steps becomes one map of matrices, which is far quicker."""
    from pyarrow import compute, types

    def is_list(kind: Any) -> bool:
        return bool(types.is_list(kind) or types.is_large_list(kind))

    def matrix(rows: Any) -> Any:
        if rows.null_count or not is_list(rows.type) or not types.is_integer(rows.type.value_type):
            return None
        lengths, ids = compute.list_value_length(rows).to_numpy(), rows.flatten()
        if ids.null_count or lengths.min() != lengths.max():
            return None
        return ids.to_numpy().reshape(len(rows), -1)

    if value.is_valid and types.is_struct(value.type):
        return {key: _from_arrow(each) for key, each in value.items()}
    if value.is_valid and is_list(value.type) and len(value):
        if (whole := matrix(value.values)) is not None:
            return whole
        if types.is_struct(value.type.value_type) and not value.values.null_count:
            layers = zip(value.type.value_type, value.values.flatten(), strict=True)
            routed = {f.name: matrix(rows) for f, rows in layers if rows.null_count < len(rows)}
            if all(ids is not None for ids in routed.values()):
                return dict.fromkeys(field.name for field in value.type.value_type) | routed
    return value.as_py()
