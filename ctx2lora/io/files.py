"""Reading text and JSON in the encodings that people use, with errors that name the line."""

import codecs
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ctx2lora.errors import Ctx2LoraError


class FileStamp(NamedTuple):
    """What changes when a file is written to or replaced."""

    size: int
    identity: tuple[int, int, int]

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~`, which a shell does not do after `=`."""
    return Path(os.path.expanduser(path))


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with user_path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise Ctx2LoraError(f"cannot read {path}: {error.strerror}") from error


def leading_bytes(path: Path, count: int = -1) -> bytes:
    with opened(path) as file:
        return file.read(count)


def read_lines(path: Path) -> Iterator[str]:
    with opened(path) as file:
        yield from decode_lines(file, path)


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def decode_text(data: bytes, name: object) -> str:
    return "".join(decode_lines(io.BufferedReader(io.BytesIO(data)), name))


def decode_lines(file: io.BufferedReader, name: object, longest: int = -1) -> Iterator[str]:
    """Decodes UTF-8, or UTF-16 with a byte-order mark. Every line ending becomes a newline."""
    is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bad bytes are escaped and found line by line. The decoder's error would not tell the line.
    text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")
    number = 1
    try:
        while line := text.readline(longest):
            if len(line) == longest:
                raise Ctx2LoraError(f"{name}, line {number}: {longest:,} characters or more")
            line.encode()
            yield line
            number += 1
    except UnicodeError as error:
        raise Ctx2LoraError(f"{name}, line {number}: not UTF-8; save the file as UTF-8") from error


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), path)


def parse_json_lines(lines: Iterable[str], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line number. Blank lines are skipped."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, parse_object(line.rstrip("\n"), path, number)


def parse_json(text: str, name: object, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise Ctx2LoraError(f"{name}, line {line}: not JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:  # ValueError is for a number with too many digits
        raise Ctx2LoraError(f"{name}, line {first_line}: JSON beyond Python's limits") from error


def parse_object(text: str, name: object, first_line: int = 1) -> dict[str, Any]:
    value = parse_json(text, name, first_line)
    if not isinstance(value, dict):
        raise Ctx2LoraError(f"{name}, line {first_line}: expected a JSON object")
    return value
