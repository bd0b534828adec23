"""The folders in which the server keeps documents' adapters. It changes or deletes no others."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ctx2lora.adapters.adapter import Adapter
from ctx2lora.adapters.sources import CONFIG_FILE
from ctx2lora.io.writing import adding_to

# It holds the folder's name and its files' digests, so a copy or an edit does not pass as ours.
_RECEIPT = ".ctx2lora-document"


def may_write(folder: Path) -> bool:
    return not os.path.lexists(folder) or _files_we_wrote(folder) is not None


def write(adapter: Adapter, folder: Path) -> None:
    with adding_to(folder, CONFIG_FILE) as new:
        adapter.save(new)
        receipt = {"name": folder.name, "files": _digests(new, os.listdir(new))}
        (new / _RECEIPT).write_text(json.dumps(receipt), encoding="utf-8")


def delete(folder: Path) -> bool:
    """Returns False, and deletes nothing, if the folder is not exactly as we wrote it."""
    if (names := _files_we_wrote(folder)) is None:
        return False
    for name in (*names, _RECEIPT):
        (folder / name).unlink()
    folder.rmdir()
    return True


def _files_we_wrote(folder: Path) -> list[str] | None:
    try:
        paths = list(folder.iterdir())
        if folder.is_symlink() or any(path.is_symlink() or not path.is_file() for path in paths):
            return None
        with (folder / _RECEIPT).open("rb") as file:
            receipt: Any = json.loads(file.read(1 << 16))
        names = [path.name for path in paths if path.name != _RECEIPT]
        is_ours = receipt == {"name": folder.name, "files": _digests(folder, names)}
    except (OSError, ValueError, RecursionError):
        return None
    return names if is_ours else None


def _digests(folder: Path, names: list[str]) -> dict[str, str]:
    digests = {}
    for name in names:
        with (folder / name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
