"""Walking files, folders and archives of routing data, one record at a time."""

import gzip
import io
import json
import os
import tarfile
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError, first_line, prefixed
from ctx2lora.io.files import decode_text, leading_bytes, parse_json
from ctx2lora.io.tables import is_parquet, open_parquet
from ctx2lora.io.writing import is_half_written
from ctx2lora.placement.traces.records import Counts, Request, parse_array, parse_record

try:
    from orjson import loads
except ImportError:  # `make gpu-check` runs on whatever is installed
    loads = json.loads  # type: ignore[assignment]

RECORD_SUFFIXES = (".json", ".npy")
FILE_SUFFIXES = (*RECORD_SUFFIXES, ".pt", ".parquet", ".tar", ".tar.gz", ".tgz", ".json.gz")
# Parsed JSON takes about ten times its size.
MAX_RECORD_BYTES = 1 << 30
_READ_BYTES = 1 << 20

_GZIP_ERRORS = (OSError, EOFError, zlib.error)


class Entry(NamedTuple):
    name: str
    read: Callable[[], Request | Counts]  # its errors name the entry


def entries(paths: Iterable[Path]) -> Iterator[Entry]:
    """Damage comes as an entry that cannot be read, so that a reader may go on past it."""
    for file in _files(paths, set()):
        try:
            yield from _entries_of_file(file)
        except Ctx2LoraError as error:
            yield Entry(str(file), partial(_raise, error))


def _raise(error: Ctx2LoraError) -> Request:
    raise error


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
        if path.name.lower().endswith(FILE_SUFFIXES) or path.is_dir():
            yield path


def _entries_of_file(path: Path) -> Iterator[Entry]:
    head, label = leading_bytes(path, 512), _label(Path(os.path.abspath(path)))
    if is_parquet(path):
        yield from _parquet_rows(path)
    elif head.startswith((b"PK\x03\x04", b"\x80\x02")):
        yield Entry(str(path), partial(_read_torch, path))
    else:
        try:
            with gzip.open(path) if head.startswith(b"\x1f\x8b") else path.open("rb") as file:
                is_tar = file.read(512)[257:262] == b"ustar"
                file.seek(0)
                if is_tar:
                    yield from _members(path, file)
                else:
                    yield _entry(str(path), _read_up_to(file, MAX_RECORD_BYTES + 1), label)
        except (*_GZIP_ERRORS, tarfile.TarError) as error:
            raise Ctx2LoraError(f"{path}: cut short or damaged: {first_line(error)}") from error


def _read_up_to(file: IO[bytes] | gzip.GzipFile, limit: int) -> bytes:
    """`read(limit)` would allocate the limit, however little there is."""
    data = io.BytesIO()
    while data.write(file.read(min(limit - data.tell(), _READ_BYTES))):
        pass
    return data.getvalue()


def _label(path: PurePath) -> str:
    """<benchmark>/<subject>"""
    return "/".join(filter(None, (path.parent.parent.name, path.parent.name)))


def _members(path: Path, file: IO[bytes] | gzip.GzipFile) -> Iterator[Entry]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # it would grow with the archive
            inner = PurePosixPath(member.name)
            is_record = inner.name.lower().endswith(FILE_SUFFIXES) and inner.name[0] != "."
            if is_record and not member.isdir():
                name = f"{path}: {member.name}"
                if member.isfile() and inner.suffix.lower() in RECORD_SUFFIXES:
                    data = _read_up_to(file, min(member.size, MAX_RECORD_BYTES + 1))
                    yield _entry(name, data, _label(inner))
                else:
                    error = Ctx2LoraError(f"{name}: an archive must hold plain .json or .npy files")
                    yield Entry(name, partial(_raise, error))
    # tarfile takes a damaged header for the end. Reading on also checks gzip's checksum.
    padding = 0
    while block := file.read(_READ_BYTES):
        padding += len(block)
        if block.strip(b"\0"):
            raise tarfile.ReadError("a member's header is unreadable")
    if not padding:
        raise tarfile.ReadError("the archive has no end")


def _entry(name: str, data: bytes, label: str) -> Entry:
    return Entry(name, partial(_read_bytes, name, data, label))


def _read_bytes(name: str, data: bytes, label: str) -> Request | Counts:
    if len(data) > MAX_RECORD_BYTES:
        raise Ctx2LoraError(f"{name}: one record of over {MAX_RECORD_BYTES >> 30} GiB")
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        with prefixed(name):
            return parse_array(load_array(io.BytesIO(data)))
    try:
        record = loads(data)
    except (ValueError, RecursionError):  # another encoding, or an error to be given its line
        record = parse_json(decode_text(data, name), name)
    return _read_parsed(name, record, label)


def load_array(file: Path | IO[bytes]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of Python's parser, on a damaged header
            return np.load(file, mmap_mode="r" if isinstance(file, Path) else None)
    except Exception as error:  # the header is Python source, which fails in many ways
        raise Ctx2LoraError(f"not readable as a NumPy array: {first_line(error)}") from error


def _read_parsed(name: str, record: object, label: str) -> Request | Counts:
    with prefixed(name):
        return parse_record(record, label)


def _read_torch(path: Path) -> Request | Counts:
    import torch

    try:
        record = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle fails in many ways
        raise Ctx2LoraError(f"{path}: not a file of plain tensors: {first_line(error)}") from error
    if isinstance(record, dict) and isinstance(counts := record.get("logical_count"), torch.Tensor):
        counts = counts.detach().double() if counts.is_floating_point() else counts
        record = {"logical_count": counts.numpy()}
    return _read_parsed(str(path), record, "")


def _parquet_rows(path: Path) -> Iterator[Entry]:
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
                yield _entry(name, record.encode() if isinstance(record, str) else record, label)
            else:
                yield Entry(name, partial(_read_parsed, name, record, label))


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
