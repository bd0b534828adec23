"""Finding files, in a folder or on the hub."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, errors as hub_errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import validate_repo_id

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.files import leading_bytes

_LFS_POINTER = b"version https://git-lfs"
_GGUF_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.(?i:gguf))")
_OTHER_FORMATS = {
    "config.json": "so it is a whole model",
    "*/adapter_config.json": "so name that subfolder",
    "*adapters.safetensors": "which is mlx-lm's format and not PEFT's",
}
# The first match counts, because GatedRepoError is also a RepositoryNotFoundError.
_HUB_CAUSES: dict[type[Exception], str] = {
    hub_errors.GatedRepoError: "the hub's repository is gated; ask for access, and `hf auth login`",
    hub_errors.RevisionNotFoundError: "the hub's repository has no such revision",
    hub_errors.RepositoryNotFoundError: "the hub has no such repository, or it is private; check "
    "the name, or `hf auth login`",
    hub_errors.LocalEntryNotFoundError: "it is not in the cache, and the hub is out of reach or "
    "HF_HUB_OFFLINE is set",
}

logger = logging.getLogger("ctx2lora")


class Location(NamedTuple):
    """A folder on disk, or a folder in a repository of the hub."""

    folder: Path
    repository: str | None = None
    revision: str | None = None

    @classmethod
    def of(
        cls,
        source: str | os.PathLike[str],
        subfolder: str | None = None,
        revision: str | None = None,
    ) -> "Location":
        """A source that is not on disk is read as `owner/name[/subfolder][@revision]`."""
        if not isinstance(source, str | os.PathLike):
            raise Ctx2LoraError(f"expected a folder or a hub id, not {type(source).__name__}")
        if os.path.isdir(folder := os.path.expanduser(source)):
            if revision is not None:
                raise Ctx2LoraError("a folder has no revisions")
            return cls(Path(os.path.abspath(folder), subfolder or ""))
        if os.path.exists(folder):
            raise Ctx2LoraError("this is a file; name the folder that holds it")
        path, _, tagged = os.fspath(source).partition("@")
        repository = "/".join(path.split("/")[:2])
        if not isinstance(source, str) or "/" not in repository or not is_hub_id(repository):
            raise Ctx2LoraError("no such folder")
        if tagged and revision not in (None, tagged):
            raise Ctx2LoraError(f"it names the revision {tagged!r}, but {revision!r} was given")
        return cls(Path(*path.split("/")[2:], subfolder or ""), repository, tagged or revision)

    def find(self, *names: str, hub_hint: str = "") -> Path:
        """The first of `names` that exists. If a repository has none, `hub_hint` ends the error."""
        unreachable = None
        for name in names:
            try:
                if path := self._get(name):
                    return path
            except _NotCached as error:
                unreachable = error
        hint = self._hint() if self.repository is None else hub_hint
        raise unreachable or Ctx2LoraError(f"found no {' or '.join(names)}{hint}")

    def names(self) -> list[str]:
        """The names of the files in a folder on disk. It is empty for a folder on the hub."""
        if self.repository is not None or not self.folder.is_dir():
            return []
        return [name for name in os.listdir(self.folder) if os.path.isfile(self.folder / name)]

    def optional(self, name: str) -> Path | None:
        return self.present([name]).get(name)

    def present(self, names: Iterable[str]) -> dict[str, Path]:
        """The paths of those files that exist.

        The hub's cache remembers which files a repository lacks, but knows nothing of a file that
        nobody has asked for. In offline mode such a file counts as absent, with a warning.
        """
        paths, unknown = {}, []
        for name in names:
            try:
                if path := self._get(name):
                    paths[name] = path
            except _NotCached:
                file = (self.folder / name).as_posix()
                if try_to_load_from_cache(str(self.repository), file, None, self.revision) is None:
                    unknown.append(name)
        if unknown and not constants.HF_HUB_OFFLINE:
            raise Ctx2LoraError(
                f"the hub is out of reach, and the cache cannot tell if it has {unknown[0]}; "
                "set HF_HUB_OFFLINE=1 to go on without that file"
            )
        if unknown:
            logger.warning(
                "HF_HUB_OFFLINE is set, so we assume that %s has no %s, which is not in the cache",
                self.repository,
                " or ".join(unknown),
            )
        return paths

    def _get(self, name: str) -> Path | None:
        path = self.folder / name
        try:
            if self.repository is not None:
                file = path.as_posix()
                path = Path(hf_hub_download(self.repository, file, revision=self.revision))
        except hub_errors.LocalEntryNotFoundError as error:
            # The client raises this too when the hub was reached, and answered with an error.
            if isinstance(answer := error.__cause__, hub_errors.HfHubHTTPError):
                # A mirror's 404 lacks the header by which the hub says that a file is absent.
                if answer.response.status_code == 404 and hub_cause(answer) is None:
                    return None
                raise _not_served(answer) from error
            raise _NotCached(hub_cause(error)) from error
        except hub_errors.EntryNotFoundError:
            return None
        except Exception as error:  # the hub client's errors share no base class
            raise _not_served(error) from error
        return path if os.path.isfile(path) else None

    def _hint(self) -> str:
        """Says what a folder holds instead of an adapter."""
        for pattern, kind in _OTHER_FORMATS.items():
            if found := next(self.folder.glob(pattern), None):
                return f"; it holds {found.relative_to(self.folder)}, {kind}"
        return ""


class _NotCached(Ctx2LoraError):
    pass


def hub_cause(error: BaseException | None) -> str | None:
    """Why the hub served no file, if that is what lies behind the error."""
    while error is not None:
        for kind, cause in _HUB_CAUSES.items():
            if isinstance(error, kind):
                return f"no such folder, and {cause}"
        error = error.__cause__
    return None


def _not_served(error: BaseException) -> Ctx2LoraError:
    return Ctx2LoraError(
        hub_cause(error) or f"no such folder, and the hub did not serve it: {first_line(error)}"
    )


def check_not_lfs_pointer(path: Path) -> None:
    """Explains an unreadable file, if it is the stub that a clone without Git LFS leaves."""
    if leading_bytes(path, len(_LFS_POINTER)) == _LFS_POINTER:
        raise Ctx2LoraError(f"{path.name} is a Git LFS pointer; run `git lfs pull`")


def lasting_name(name: str) -> str:
    """A model's name in a form that can be stored: it means the same from any working folder."""
    return os.path.abspath(name) if os.path.exists(name) else name


def is_gguf(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def gguf_part_names(name: str) -> list[str]:
    """All the parts of a split GGUF file, from the name of any one."""
    if (part := _GGUF_PART.fullmatch(name)) is None:
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]


def is_hub_id(source: str) -> bool:
    try:
        validate_repo_id(source)
    except hub_errors.HFValidationError:
        return False
    return True
