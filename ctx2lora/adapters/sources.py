"""Finding an adapter's files from what a user has named, and reading and writing tensors."""

import os
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ctx2lora.adapters.image_formats import CONVERT, refuse_image_files
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.locations import Location, check_not_lfs_pointer, is_gguf, is_hub_id

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# How many times its own size a pickle may unpack to. Tied tensors are stored once.
_MAX_GROWTH = 8


class AdapterSource(NamedTuple):
    """PEFT's config and weights, or one file in llama.cpp's format."""

    location: Location
    gguf_name: str | None = None  # if the source names such a file, and not its folder

    @classmethod
    def of(
        cls,
        source: str | os.PathLike[str],
        subfolder: str | None = None,
        revision: str | None = None,
    ) -> "AdapterSource":
        name = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
        if os.path.isdir(name) or subfolder:
            return cls(Location.of(source, subfolder, revision))
        if os.path.isfile(name) and is_gguf(name):
            folder, file = os.path.split(os.path.abspath(name))
            return cls(Location.of(folder, revision=revision), file)
        if os.path.isfile(name):
            refuse_image_files([Path(name)])
        path, at, tag = name.partition("@")
        parts = path.split("/")
        is_on_hub = isinstance(source, str) and len(parts) > 1 and is_hub_id("/".join(parts[:2]))
        if is_gguf(path) and not is_on_hub:
            raise Ctx2LoraError("no such file")
        if not is_gguf(path) or len(parts) < 3:
            return cls(Location.of(source, revision=revision))
        return cls(Location.of("/".join(parts[:-1]) + at + tag, revision=revision), parts[-1])

    def first_file(self) -> Path:
        """PEFT's config, or the GGUF file."""
        if self.gguf_name is not None:
            return self.location.find(self.gguf_name)
        names = self.location.names()
        if files := adapter_files(names):
            return self.location.find(files[0])
        if len(several := sorted(filter(is_visible_gguf, names))) > 1 and CONFIG_FILE not in names:
            raise Ctx2LoraError(
                f"it holds {len(several)} GGUF files; name one, such as {several[0]}"
            )
        if CONFIG_FILE not in names:
            refuse_image_files(self.location.folder / name for name in names)
        hint = (
            "; for llama.cpp's format name the file, as in OWNER/REPO/FILE.gguf; if it is in "
            f"diffusers' or kohya's format, {CONVERT}"
        )
        return self.location.find(CONFIG_FILE, hub_hint=hint)


def adapter_files(names: Collection[str]) -> tuple[str, ...]:
    """The files that hold a folder's adapter, if it is complete. PEFT's win over a GGUF file."""
    weights = [name for name in WEIGHTS_FILES if name in names]
    if CONFIG_FILE in names and weights:
        return CONFIG_FILE, weights[0]
    gguf_files = tuple(filter(is_visible_gguf, names))
    return gguf_files if len(gguf_files) == 1 else ()


def is_visible_gguf(name: str) -> bool:
    """For a folder's files. macOS leaves a hidden `._NAME` beside each file that it copies."""
    return is_gguf(name) and not name.startswith(".")


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.name.endswith(".bin"):
            tensors = _unpickled(path)
        else:
            # The file is not mapped, because the adapter must survive its being overwritten.
            tensors = safetensors.torch.load(path.read_bytes())
    except Ctx2LoraError:
        raise
    except Exception as error:  # each format fails on a damaged file in several ways
        check_not_lfs_pointer(path)
        raise Ctx2LoraError(
            f"{path.name} is damaged or is not plain tensors; copy or download it again: "
            + first_line(error)
        ) from error
    return dict(sorted(tensors.items()))  # safetensors' order varies, and with it the first error


def _unpickled(path: Path) -> dict[str, Tensor]:
    """Limits the size, since compression or zero strides let a small file unpack to any size."""
    limit = _MAX_GROWTH * path.stat().st_size
    too_large = Ctx2LoraError(f"{path.name} unpacks to over {_MAX_GROWTH} times its size")
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > limit:
                raise too_large
    tensors = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in tensors.items()
    ):
        raise Ctx2LoraError(f"{path.name} is not a map from names to tensors")
    if sum(each.numel() * each.element_size() for each in tensors.values()) > limit:
        raise too_large
    return tensors


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    packed, seen = {}, set()
    for key, tensor in tensors.items():
        # safetensors refuses tensors that share memory, as tied ones do.
        memory = tensor.untyped_storage().data_ptr()
        packed[key] = tensor.contiguous().clone() if memory in seen else tensor.contiguous()
        seen.add(memory)
    path.write_bytes(safetensors.torch.save(packed, metadata={"format": "pt"}))
