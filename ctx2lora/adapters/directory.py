"""The server's folder of adapters, which other programs may change at any time."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ctx2lora.adapters.sources import CONFIG_FILE, WEIGHTS_FILES, adapter_files, is_visible_gguf
from ctx2lora.adapters.text_files import TEXT_FILES, max_file_bytes
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.files import FileStamp
from ctx2lora.io.writing import is_half_written

_READ = frozenset({CONFIG_FILE, *TEXT_FILES})


class FolderState(NamedTuple):
    """What one adapter's folder held at one moment."""

    folder: Path
    stamps: dict[str, FileStamp]  # of the files that we read
    last_change: float  # of any file, because a copy may arrive under a temporary name
    is_whole: bool  # whether it has all that an adapter needs

    def has_same_files(self, other: "FolderState | None") -> bool:
        return other is not None and (self.folder, self.stamps) == (other.folder, other.stamps)

    def require_sizes(self, max_weights_bytes: int | None) -> None:
        """Refuses a file that is too large before it is read, since files are read whole."""
        for name, stamp in self.stamps.items():
            limit = max_weights_bytes if _holds_weights(name) else max_file_bytes(name)
            if limit is not None and stamp.size > limit:
                raise Ctx2LoraError(f"{name} has {stamp.size:,} bytes, over the limit of {limit:,}")


class AdapterDirectory:
    def __init__(self, root: Path) -> None:
        self._given = root.absolute()

    @property
    def root(self) -> Path:
        """Where the path leads now. A deployment may point a symbolic link at a new release."""
        return Path(os.path.realpath(self._given))

    def below(self, path: str) -> FolderState | None:
        """The state of the folder at `path` below the root.

        Returns None if the folder is missing or outside the root, or if one of its files is a link
        that leads out of it.
        """
        try:
            root = self.root
            folder = Path(os.path.realpath(root / path))
            return _folder_state(folder) if folder.is_relative_to(root) else None
        except (OSError, ValueError):
            return None

    def look(self, name: str) -> FolderState | None:
        return self.below(name) if is_folder_name(name) else None

    def has(self, name: str) -> bool:
        state = self.look(name)
        return state is not None and state.is_whole

    def names(self) -> Iterator[str]:
        try:
            names = sorted(os.listdir(self.root))
        except OSError:
            names = []
        return filter(self.has, names)


def _folder_state(folder: Path) -> FolderState | None:
    stamps, last_change = {}, folder.stat().st_mtime
    names = os.listdir(folder)
    names += [name for name in _READ if "/" in name and name.partition("/")[0] in names]
    for name in names:
        path, is_read = f"{folder}/{name}", name in _READ or _holds_weights(name)
        if is_read and ("/" in name or os.path.islink(path)) and not _belongs_to(folder, path):
            return None
        try:
            found = os.stat(path)
        except OSError:  # a temporary file has been renamed meanwhile, or a link is broken
            continue
        if stat.S_ISREG(found.st_mode):
            last_change = max(last_change, found.st_ctime)
            if is_read:
                stamps[name] = FileStamp.of(found)
    is_whole = bool(adapter_files(stamps)) and not is_half_written(folder)
    return FolderState(folder, stamps, last_change, is_whole)


def _holds_weights(name: str) -> bool:
    return name in WEIGHTS_FILES or is_visible_gguf(name)


def _belongs_to(folder: Path, link: str) -> bool:
    """Whether a link stays in the folder, or leads to the `blobs` of the hub's cache."""
    target = Path(os.path.realpath(link))
    blobs = (each.with_name("blobs") for each in folder.parents if each.name == "snapshots")
    return target.is_relative_to(folder) or target.parent in blobs


def is_folder_name(name: str) -> bool:
    """Whether a name may be an adapter's. People prepare copies in hidden folders."""
    return name[:1] not in ("", ".") and "/" not in name and name.isprintable()
