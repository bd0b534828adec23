"""A folder of adapters, which others may change at any time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ctx2lora.adapters.sources import CONFIG_FILE, WEIGHTS_FILES
from ctx2lora.adapters.text_files import TEXT_FILES
from ctx2lora.io.writing import is_half_written

_READ = frozenset({CONFIG_FILE, *WEIGHTS_FILES, *TEXT_FILES})


class Look(NamedTuple):
    """At one adapter's folder."""

    folder: Path
    stamps: dict[str, tuple[int, int, int, int]]  # of the files that we read
    last_change: float  # of any file, since a copy may arrive under a temporary name


class AdapterDirectory:
    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.realpath(root))

    def below(self, path: str) -> Path | None:
        """The folder, unless it is missing, or it or a file that we read leads outside."""
        try:
            folder = Path(os.path.realpath(self.root / path))
            if not folder.is_relative_to(self.root):
                return None
            with os.scandir(folder) as entries:
                links = [each for each in entries if each.name in _READ and each.is_symlink()]
            targets = (Path(os.path.realpath(link)) for link in links)
            return folder if all(each.is_relative_to(self.root) for each in targets) else None
        except (OSError, ValueError):
            return None

    def look(self, name: str) -> Look | None:
        """None unless a folder of that name has a config and weights."""
        if not is_folder_name(name) or (folder := self.below(name)) is None:
            return None
        try:
            with os.scandir(folder) as entries:
                found = {each.name: each.stat() for each in entries if each.is_file()}
        except OSError:
            return None
        has_weights = not found.keys().isdisjoint(WEIGHTS_FILES)
        if CONFIG_FILE not in found or not has_weights or is_half_written(folder):
            return None
        stamps = {
            name: (each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns)
            for name, each in found.items()
            if name in _READ
        }
        return Look(folder, stamps, max(each.st_ctime for each in found.values()))

    def names(self) -> Iterator[str]:
        try:
            names = sorted(os.listdir(self.root))
        except OSError:
            names = []
        return filter(self.look, names)


def is_folder_name(name: str) -> bool:
    """Hidden folders are where copies are prepared."""
    return name[:1] not in ("", ".") and "/" not in name and name.isprintable()
