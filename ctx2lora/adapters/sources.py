"""Finding and reading files, in a folder or on the hub."""

import os
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError, first_line

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")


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
        if not isinstance(source, str) or not _is_hub_id(repository):
            raise Ctx2LoraError("no such folder")
        if tagged and revision not in (None, tagged):
            raise Ctx2LoraError(f"it names the revision {tagged!r}, but {revision!r} was given")
        return cls(Path(*path.split("/")[2:], subfolder or ""), repository, tagged or revision)

    def find(self, *names: str) -> Path:
        """The first of `names` that is there."""
        for name in names:
            path = self.folder / name if self.repository is None else self._download(name)
            if path is not None and os.path.isfile(path):
                return path
        raise Ctx2LoraError(f"found no {' or '.join(names)}")

    def _download(self, name: str) -> Path | None:
        assert self.repository is not None
        try:
            file = (self.folder / name).as_posix()
            return Path(hf_hub_download(self.repository, file, revision=self.revision))
        except Exception as error:  # the hub client's errors share no base class
            # Being offline with nothing cached is an EntryNotFoundError and a FileNotFoundError.
            if isinstance(error, EntryNotFoundError) and not isinstance(error, FileNotFoundError):
                return None
            raise Ctx2LoraError(
                f"no such folder, and the hub did not serve it: {first_line(error)}"
            ) from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.name.endswith(".bin"):
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        else:
            # Not mapped: the adapter must outlive its file being overwritten.
            tensors = safetensors.torch.load(path.read_bytes())
    except Exception as error:  # each format fails on a damaged file in several ways
        raise Ctx2LoraError(
            f"{path.name} is damaged or is not plain tensors; copy or download it again: "
            + first_line(error)
        ) from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in tensors.items()
    ):
        raise Ctx2LoraError(f"{path.name} is not a map from names to tensors")
    return dict(sorted(tensors.items()))  # safetensors' order varies, and with it the first error


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    packed, seen = {}, set()
    for key, tensor in tensors.items():
        # safetensors refuses tensors that share memory, as tied ones do.
        memory = tensor.untyped_storage().data_ptr()
        packed[key] = tensor.contiguous().clone() if memory in seen else tensor.contiguous()
        seen.add(memory)
    path.write_bytes(safetensors.torch.save(packed, metadata={"format": "pt"}))


def _is_hub_id(source: str) -> bool:
    try:
        validate_repo_id(source)
    except HFValidationError:
        return False
    return "/" in source
