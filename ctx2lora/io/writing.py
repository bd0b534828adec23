"""Writing files and folders so that no failure leaves one half done."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.files import user_path

_STAGE = ".ctx2lora-partial"
# This folder exists in a stage while files are being moved, when the target is neither as it was
# nor complete.
_OLD = "old"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which becomes `path` if the block succeeds."""
    path = user_path(path)
    with _staging(_stage_beside(path), path) as stage:
        yield stage / path.name
        os.replace(stage / path.name, path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def adding_to(
    folder: Path, index: str | None = None, *, removing: Sequence[str] = (), merging: str = ""
) -> Iterator[Path]:
    """A temporary folder to fill. If the block succeeds, all of it goes into `folder`, or none.

    `index` is the file without which readers refuse the folder. It is the first to go and the last
    to come, so that a process which is killed in between leaves no mix of old and new. The files
    that `removing` names go in the same step. Only the subfolder `merging` may exist already.
    """
    folder = Path(os.path.abspath(user_path(folder)))
    # A folder that exists may be a mount point, or someone's working folder, so it stays.
    with _staging(folder / _STAGE if folder.is_dir() else _stage_beside(folder), folder) as stage:
        (new := stage / "new").mkdir()
        yield new
        if not folder.is_dir():
            os.replace(new, folder)
            return
        names = sorted(os.listdir(new), key=lambda name: name == index)
        if merging in names:
            names.remove(merging)
            names[:0] = [f"{merging}/{name}" for name in os.listdir(new / merging)]
        leaving = dict.fromkeys([*reversed(names), *removing])
        present = [name for name in leaving if os.path.lexists(folder / name)]
        if subfolders := [name for name in present if (folder / name).is_dir()]:
            raise Ctx2LoraError(f"{folder / subfolders[0]} exists already")
        moves = [(folder / name, stage / _OLD / name) for name in present]
        _move_all(moves + [(new / name, folder / name) for name in names], stage / _OLD)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """`adding_to`, for a folder that is missing or empty."""
    with adding_to(path) as temporary:
        require_unused(path)
        yield temporary


def require_unused(path: Path, *but: str) -> None:
    """Raises unless the folder is missing, or holds nothing except the files named in `but`."""
    folder = user_path(path)
    names = os.listdir(folder) if folder.is_dir() else []
    if folder.is_file() or any(n not in but and not n.startswith(_STAGE) for n in names):
        raise Ctx2LoraError(f"{path} exists already")


def is_half_written(folder: Path) -> bool:
    """Whether `adding_to` is moving files into the folder, or was killed while it did."""
    return (folder / _STAGE / _OLD).exists()


def file_name(text: str) -> str:
    """Text from a user's file, made safe as one part of a path."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:48] or "unnamed"


def _move_all(moves: list[tuple[Path, Path]], old: Path) -> None:
    """Makes all the moves, or undoes those that it has made."""
    started = 0
    try:
        old.mkdir()
        for source, target in moves:
            target.parent.mkdir(exist_ok=True)
            started += 1
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(moves[:started]):
            if not os.path.lexists(source):
                os.replace(target, source)
        shutil.rmtree(old, ignore_errors=True)
        raise
    shutil.rmtree(old)


def _stage_beside(path: Path) -> Path:
    return path.parent / f"{_STAGE}-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}"


@contextmanager
def _staging(stage: Path, target: Path) -> Iterator[Path]:
    """A locked temporary folder, or *stage*, in which to prepare `target`.

    A target always has the same stage, so the next writer clears what a killed one has left.
    """
    lock_file = stage.with_name(f"{stage.name}.lock")
    try:
        stage.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock_file):
            try:
                shutil.rmtree(stage, ignore_errors=True)
                stage.mkdir()
                yield stage
            finally:
                # A stage that holds old files which we could not put back must stay.
                if not (stage / _OLD).exists():
                    shutil.rmtree(stage, ignore_errors=True)
                lock_file.unlink(missing_ok=True)  # filelock then gives a waiting writer a new one
    except OSError as error:
        raise Ctx2LoraError(f"cannot write {target}: {error.strerror or error}") from error
