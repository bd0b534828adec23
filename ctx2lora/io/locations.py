"""Finding files, in a folder or on the hub."""

import os
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import validate_repo_id

from ctx2lora.errors import Ctx2LoraError, first_line

_OTHER_FORMATS = {
    "config.json": "so it is a whole model",
    "*/adapter_config.json": "so name that subfolder",
    "*adapters.safetensors": "which is mlx-lm's format and not PEFT's",
    "*.gguf": "which is llama.cpp's format and not PEFT's",
}
# The first that fits counts, since a gated repository is also one that was not found.
_HUB_CAUSES: dict[type[Exception], str] = {
    hub_errors.GatedRepoError: "the hub's repository is gated; ask for access, and `hf auth login`",
    hub_errors.RevisionNotFoundError: "the hub's repository has no such revision",
    hub_errors.RepositoryNotFoundError: "the hub has no such repository, or it is private; check "
    "the name, or `hf auth login`",
    hub_errors.LocalEntryNotFoundError: "it is not in the cache, and the hub is out of reach or "
    "HF_HUB_OFFLINE is set",
}


class Location(NamedTuple):
    """A folder, or one in a repository of the hub."""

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
        """What is not on disk is read as `owner/name[/subfolder][@revision]`."""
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

    def find(self, *names: str) -> Path:
        """The first of `names` that is there."""
        unreachable = None
        for name in names:
            try:
                if path := self._get(name):
                    return path
            except _NotCached as error:
                unreachable = error
        raise unreachable or Ctx2LoraError(f"found no {' or '.join(names)}{self._hint()}")

    def optional(self, name: str) -> Path | None:
        """Offline, what is not in the cache counts as absent."""
        try:
            return self._get(name)
        except _NotCached:
            return None

    def _get(self, name: str) -> Path | None:
        path = self.folder / name
        try:
            if self.repository is not None:
                file = path.as_posix()
                path = Path(hf_hub_download(self.repository, file, revision=self.revision))
        except hub_errors.LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, hub_errors.HfHubHTTPError):  # it is there, and failing
                raise _not_served(error.__cause__) from error
            raise _NotCached(hub_cause(error)) from error
        except hub_errors.EntryNotFoundError:
            return None
        except Exception as error:  # the hub client's errors share no base class
            raise _not_served(error) from error
        return path if os.path.isfile(path) else None

    def _hint(self) -> str:
        """What a folder holds in the place of an adapter."""
        for pattern, kind in _OTHER_FORMATS.items() if self.repository is None else ():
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


def lasting_name(name: str) -> str:
    """Of a model, to be stored: it means the same from any working folder."""
    return os.path.abspath(name) if os.path.exists(name) else name


def is_hub_id(source: str) -> bool:
    try:
        validate_repo_id(source)
    except hub_errors.HFValidationError:
        return False
    return True
