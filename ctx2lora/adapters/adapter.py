"""One adapter, as PEFT's format describes it."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.sources import CONFIG_FILE, WEIGHTS_FILES, find_file, read_tensors
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.files import read_json, replacing

KEY_PREFIX = "base_model.model."
A, B, BASE_WEIGHT, BASE_BIAS = (
    "lora_A.weight",
    "lora_B.weight",
    "base_layer.weight",
    "base_layer.bias",
)
_KEY = re.compile(
    rf"{re.escape(KEY_PREFIX)}(.+)\.({'|'.join(map(re.escape, (A, B, BASE_WEIGHT, BASE_BIAS)))})"
)


class Adapter:
    """A LoRA adapter in CPU memory, in its file's dtype and tied to no model. Made by `load`."""

    _config: LoraConfig
    _modules: dict[str, dict[str, Tensor]]  # module path -> rest of the key -> tensor

    def __init__(self) -> None:
        raise TypeError("use Adapter.load(source)")

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> "Adapter":
        """Read a PEFT folder or hub id."""
        with prefixed(os.fspath(source)):
            config = LoraConfig(read_json(find_file(source, CONFIG_FILE)))
            return cls._from_peft(config, read_tensors(find_file(source, *WEIGHTS_FILES)))

    @classmethod
    def _from_peft(cls, config: LoraConfig, tensors: Mapping[str, Tensor]) -> "Adapter":
        adapter = cls.__new__(cls)
        adapter._config, adapter._modules = config, {}
        for key, tensor in tensors.items():
            if (match := _KEY.fullmatch(key)) is None:
                raise Ctx2LoraError(f"the tensor {key!r} is not a LoRA factor of a linear layer")
            if not tensor.is_floating_point():
                raise Ctx2LoraError(f"the tensor {key!r} holds {tensor.dtype}, not floats")
            adapter._modules.setdefault(match[1], {})[match[2]] = tensor.detach()
        if not any(A in parts for parts in adapter._modules.values()):
            raise Ctx2LoraError("it holds no LoRA factors")
        return adapter

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that PEFT loads."""
        # Copies, because safetensors refuses tensors that share memory, as tied ones do.
        tensors = {
            f"{KEY_PREFIX}{path}.{part}": tensor.contiguous().clone()
            for path, parts in self._modules.items()
            for part, tensor in parts.items()
        }
        folder = Path(folder).expanduser()
        with (
            replacing(folder / CONFIG_FILE) as config,
            replacing(folder / WEIGHTS_FILES[0]) as weights,
        ):
            config.write_text(json.dumps(self._config.fields, indent=2) + "\n", encoding="utf-8")
            weights.write_bytes(safetensors.torch.save(tensors, metadata={"format": "pt"}))

    def __repr__(self) -> str:
        fields: dict[str, Any] = self._config.fields
        return (
            f"<Adapter on {len(self._modules)} modules of {fields.get('base_model_name_or_path')}>"
        )
