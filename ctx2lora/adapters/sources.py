"""The files of an adapter, and reading and writing tensors."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.files import leading_bytes

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_LFS_POINTER = b"version https://git-lfs"


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.name.endswith(".bin"):
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        else:
            # Not mapped: the adapter must outlive its file being overwritten.
            tensors = safetensors.torch.load(path.read_bytes())
    except Exception as error:  # each format fails on a damaged file in several ways
        if leading_bytes(path, len(_LFS_POINTER)) == _LFS_POINTER:
            raise Ctx2LoraError(f"{path.name} is a Git LFS pointer; run `git lfs pull`") from error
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
