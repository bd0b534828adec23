"""Reading text as people save it, and writing files so that none is left half done."""

import codecs
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ctx2lora.errors import Ctx2LoraError


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded, which a shell does not do after `=` and Python does not do at all."""
    return Path(os.path.expanduser(path))


def leading_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with user_path(path).open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise Ctx2LoraError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    return decode_text(leading_bytes(path), path)


def decode_text(data: bytes, name: object) -> str:
    """UTF-8 with or without a byte-order mark, or UTF-16 with one. Lines end in a bare newline."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Ctx2LoraError(f"{name}, line {line}: not UTF-8; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    return _parse_object(read_text(path), path, 1)


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line number. Blank lines are skipped."""
    # Not splitlines(), which also splits at separators that JSON allows inside a string.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield number, _parse_object(line, path, number)


def parse_json(text: str, name: object, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise Ctx2LoraError(f"{name}, line {line}: not JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:  # the second is for a number of endless digits
        raise Ctx2LoraError(f"{name}, line {first_line}: JSON beyond Python's limits") from error


def _parse_object(text: str, path: Path, first_line: int) -> dict[str, Any]:
    value = parse_json(text, path, first_line)
    if not isinstance(value, dict):
        raise Ctx2LoraError(f"{path}, line {first_line}: expected a JSON object")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which becomes `path` if the block succeeds."""
    path = user_path(path)
    temporary = path.parent / f".{uuid.uuid4().hex}{path.suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise Ctx2LoraError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def file_name(text: str) -> str:
    """Text from a user's file, made safe as one part of a path."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:48] or "unnamed"


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A temporary folder to fill, which becomes `path` if the block succeeds."""
    path = Path(os.path.abspath(user_path(path)))
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise Ctx2LoraError(f"{path} exists already")
        temporary.mkdir(parents=True)
        yield temporary
        os.replace(temporary, path)
    except OSError as error:
        raise Ctx2LoraError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
