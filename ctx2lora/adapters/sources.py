"""Finding and reading an adapter's files, in a folder or on the hub."""

import os
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError, first_line

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def find_file(source: str | os.PathLike[str], *names: str) -> Path:
    """The first of `names` that the source has."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        found = (folder / name for name in names if (folder / name).is_file())
    elif folder.exists():
        raise Ctx2LoraError("this is a file; name the folder that holds it")
    elif isinstance(source, str) and _is_hub_id(source):
        found = (path for name in names if (path := _download(source, name)))
    else:
        raise Ctx2LoraError("no such folder")
    if (path := next(found, None)) is None:
        raise Ctx2LoraError(f"found no {' or '.join(names)}")
    return path


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.name.endswith(".bin"):
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        else:
            # Not mapped: the adapter must outlive its file being overwritten.
            tensors = safetensors.torch.load(path.read_bytes())
    except Exception as error:  # each format fails on a damaged file in several ways
        raise Ctx2LoraError(
            f"{path.name} is damaged or is not plain tensors: {first_line(error)}"
        ) from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in tensors.items()
    ):
        raise Ctx2LoraError(f"{path.name} is not a map from names to tensors")
    return tensors


def _is_hub_id(source: str) -> bool:
    try:
        validate_repo_id(source)
    except HFValidationError:
        return False
    return "/" in source


def _download(repository: str, name: str) -> Path | None:
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the hub client's errors share no base class
        # Being offline with nothing cached is an EntryNotFoundError too, and a FileNotFoundError.
        if isinstance(error, EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            return None
        raise Ctx2LoraError(
            f"no such folder, and the hub did not serve it: {first_line(error)}"
        ) from error
