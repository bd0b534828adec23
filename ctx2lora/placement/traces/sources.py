"""Walking files, folders and archives of routing data, one record at a time."""

import gzip
import io
import os
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

import numpy as np

from ctx2lora.errors import Ctx2LoraError, reported_as
from ctx2lora.io.files import decode_lines, leading_bytes
from ctx2lora.io.tables import is_parquet, open_parquet
from ctx2lora.io.writing import is_half_written
from ctx2lora.placement.traces.formats.counts_or_tokens import check_array
from ctx2lora.placement.traces.formats.responses import load_array
from ctx2lora.placement.traces.formats.sglang_dumps import Dumps
from ctx2lora.placement.traces.formats.tensorrt_statistics import (
    META_FILE,
    is_part_of_statistics,
    read_statistics,
)
from ctx2lora.placement.traces.formats.texts import LINES_SUFFIXES, MAX_RECORD_BYTES, read_routing
from ctx2lora.placement.traces.reading import MOST_NAMED, NotRouting, Reading, TraceEntry, attempted
from ctx2lora.placement.traces.records import RequestRouting, parse_array, parse_record

# Each of these may be followed by .gz.
_RECORD_SUFFIXES = (".json", ".npy")
# Beside a trace, these may as well hold its prompts or results.
_TABLE_SUFFIXES = (*LINES_SUFFIXES, ".csv", ".tsv", ".tab")
_STREAM_SUFFIXES = (*_RECORD_SUFFIXES, *_TABLE_SUFFIXES)
# These are read only from a disk, and not from inside an archive.
_DISK_SUFFIXES = (".pt", ".parquet", ".tar", ".tgz")
FILE_SUFFIXES = (*_RECORD_SUFFIXES, *_DISK_SUFFIXES, ".tar.gz", ".json.gz")
_DOCUMENT_SUFFIXES = (".md", ".html", ".pdf", ".png", ".svg")
# What log rotation, or a compressor that we do not read, adds to the name of a part of a trace.
_ADDED_SUFFIX = re.compile(r"(\.([0-9][0-9_-]*|bz2|xz|zst|zstd|lz4|zip))+$")
_GZIP_MAGIC = b"\x1f\x8b"
_READ_BYTES = 1 << 20

_GZIP_ERRORS = (OSError, EOFError, zlib.error)


def entries(paths: Iterable[Path], reading: Reading) -> Iterator[TraceEntry]:
    named, dumps, statistics = dict.fromkeys(paths), Dumps(reading), set()
    real_named = {_real(path) for path in named}
    for path in _files(named, set()):
        is_named = _real(path) in real_named
        if is_part_of_statistics(path):
            if (folder := path.parent.resolve()) not in statistics:
                statistics.add(folder)
                yield from _guarded(str(path), read_statistics(path.parent, reading))
        elif is_named:
            yield from _guarded(str(path), _entries_of_file(path, reading, dumps))
        elif _has_suffix(path.name, _STREAM_SUFFIXES + _DISK_SUFFIXES):
            yield from _unless_other(str(path), _entries_of_file(path, reading, dumps), reading)
        else:
            yield from _unread(str(path), reading)
    yield from dumps.steps()


def _has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().removesuffix(".gz").endswith(suffixes)


def _guarded(name: str, found: Iterator[TraceEntry]) -> Iterator[TraceEntry]:
    """An error that ends a file becomes its last entry."""
    try:
        yield from found
    except Ctx2LoraError as error:
        yield TraceEntry(name, error, ends_file=True)


def _unless_other(name: str, found: Iterator[TraceEntry], reading: Reading) -> Iterator[TraceEntry]:
    """Passes over a table that the user did not name, if it holds no routing at all."""
    found = _guarded(name, found)
    if (first := next(found, None)) is None:
        return
    if isinstance(first.record, NotRouting) and _has_suffix(name, _TABLE_SUFFIXES):
        # An odd first line must not cost the routing below it.
        damaged: list[TraceEntry] = []
        for entry in found:
            if not isinstance(entry.record, Ctx2LoraError):
                yield from (first, *damaged, entry)
                yield from found
                return
            if len(damaged) < MOST_NAMED:
                damaged.append(entry)
        reading.pass_over(name)
        return
    yield first
    yield from found


def _unread(name: str, reading: Reading) -> Iterator[TraceEntry]:
    """A file with an ending that we do not read is an error if its name shows it to be a trace."""
    before = _ADDED_SUFFIX.sub("", name.lower().removesuffix(".gz"))
    if _has_suffix(before, _STREAM_SUFFIXES + _DISK_SUFFIXES):
        cause = "it looks like a part of the trace, but has another ending; unpack or rename it"
        yield TraceEntry(name, Ctx2LoraError(f"{name}: {cause}"))
    elif not _has_suffix(name, _DOCUMENT_SUFFIXES):
        reading.pass_over(name)


def _real(path: Path) -> str:
    # A link to a file is not followed, since the hub's cache stores equal files only once.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def _files(paths: Iterable[Path], seen: set[str]) -> Iterator[Path]:
    """Yields each file once, however many paths and links to folders lead to it."""
    for path in paths:
        if (real := _real(path)) not in seen:
            seen.add(real)
            yield from _files(_children(path), seen) if path.is_dir() else [path]


def _children(folder: Path) -> Iterator[Path]:
    if is_half_written(folder):
        raise Ctx2LoraError(f"{folder} holds only a part of a recording; empty it and record again")
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise Ctx2LoraError(f"cannot read {folder}: {error.strerror}") from error
    return (folder / name for name in names if not name.startswith("."))


def _entries_of_file(path: Path, reading: Reading, dumps: Dumps) -> Iterator[TraceEntry]:
    head, label = leading_bytes(path, 512), _label(Path(os.path.abspath(path)))
    if is_parquet(path):
        yield from _parquet_rows(path, reading)
    elif head.startswith((b"PK\x03\x04", b"\x80\x02")):
        yield from dumps.read(path)
    else:
        damage = reported_as(f"{path}: cut short or damaged", *_GZIP_ERRORS, tarfile.TarError)
        with damage, gzip.open(path) if head.startswith(_GZIP_MAGIC) else path.open("rb") as file:
            is_tar = file.read(512)[257:262] == b"ustar"
            file.seek(0)
            if is_tar:
                yield from _members(path, file, reading)
            else:
                yield from _entries_of_stream(str(path), file, label, reading)


def _entries_of_stream(name: str, file: Any, label: str, reading: Reading) -> Iterator[TraceEntry]:
    if file.peek(8).startswith(np.lib.format.MAGIC_PREFIX):
        yield from attempted(name, _read_arrays, file, reading)
    else:
        yield from read_routing(name, decode_lines(file, name, MAX_RECORD_BYTES), label, reading)


def _read_arrays(file: IO[bytes], reading: Reading) -> Iterator[RequestRouting]:
    """A logger that calls `np.save` on one open file leaves many arrays in it."""
    data = io.BytesIO()  # `read(limit)` would allocate the limit, however little there is
    while data.write(file.read(_READ_BYTES)):
        if data.tell() > MAX_RECORD_BYTES:
            raise Ctx2LoraError(f"one record of over {MAX_RECORD_BYTES >> 30} GiB")
    size = data.tell()
    data.seek(0)
    while data.tell() < size:
        request = parse_array(load_array(data))
        check_array(request.phases["decode"], reading)
        yield request


def _label(path: PurePath) -> str:
    """Labels a file by its two nearest folders, as <benchmark>/<subject>."""
    return "/".join(filter(None, (path.parent.parent.name, path.parent.name)))


def _members(path: Path, file: IO[bytes] | gzip.GzipFile, reading: Reading) -> Iterator[TraceEntry]:
    packed: PurePosixPath | None = None  # the folder that was given to tar, which may be hidden
    with tarfile.open(fileobj=file, mode="r:") as archive:
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # it would grow with the archive
            inner, name = PurePosixPath(member.name), f"{path}: {member.name}"
            parts: tuple[str, ...] = (inner.name,)
            if packed is not None and inner.is_relative_to(packed):
                parts = inner.relative_to(packed).parts
            elif member.isdir():
                packed = inner
            if member.isdir() or any(part.startswith(".") for part in parts):
                continue
            is_stream = _has_suffix(name, _STREAM_SUFFIXES)
            if member.isfile() and is_stream and inner.name != META_FILE:
                found = _entries_of_member(
                    name, archive.extractfile(member), _label(inner), reading
                )
                yield from _unless_other(name, found, reading)
            elif is_stream or _has_suffix(name, _DISK_SUFFIXES):
                cause = "an archive must hold text or .npy files, and no links to them; unpack it"
                yield TraceEntry(name, Ctx2LoraError(f"{name}: {cause}"))
            else:
                yield from _unread(name, reading)
    # tarfile takes a damaged header for the end. Reading on also checks gzip's checksum.
    padding = 0
    while block := file.read(_READ_BYTES):
        padding += len(block)
        if block.strip(b"\0"):
            raise tarfile.ReadError("a member's header is unreadable")
    if not padding:
        raise tarfile.ReadError("the archive has no end")


def _entries_of_member(name: str, file: Any, label: str, reading: Reading) -> Iterator[TraceEntry]:
    if not file.peek(2).startswith(_GZIP_MAGIC):
        yield from _entries_of_stream(name, file, label, reading)
        return
    with reported_as(f"{name}: cut short or damaged", *_GZIP_ERRORS), gzip.open(file) as unpacked:
        yield from _entries_of_stream(name, unpacked, label, reading)


def _parquet_rows(path: Path, reading: Reading) -> Iterator[TraceEntry]:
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
                yield from _guarded(name, found)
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
