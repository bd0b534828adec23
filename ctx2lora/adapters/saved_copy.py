"""A copy of an adapter that must leave the pool and has no files to be read from again."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ctx2lora.adapters.residents import Extra, Fitted, check_finite
from ctx2lora.adapters.text_files import TextFiles
from ctx2lora.errors import Ctx2LoraError, first_line


class SavedCopy:
    """Takes the place of the adapter's `origin`. The copy is in host memory until `spill`."""

    def __init__(self, fitted: Fitted, origin: Any, dtype: torch.dtype) -> None:
        self.dtype = dtype  # the pool's, which the pool keeps up to date
        # The copy cannot be fitted again, so it is refused if these base weights change.
        self.basis = getattr(origin, "basis", None)
        self._text_files: TextFiles = origin.text_files()
        self._tensors: dict[str, Tensor] = {}
        self._file: Path | None = None

        def set_aside(key: str, tensor: Tensor) -> Tensor:
            self._tensors[key] = tensor.to("cpu", copy=True).contiguous()
            return tensor.to("meta")

        self._outline = _map_tensors(fitted, set_aside)

    def spill(self) -> "SavedCopy":
        """Moves the tensors to a temporary file, which is deleted with this object."""
        try:
            self._folder = tempfile.TemporaryDirectory(prefix="ctx2lora-adapter-")
            self._file = Path(self._folder.name, "adapter.safetensors")
            self._file.write_bytes(safetensors.torch.save(self._tensors))
        except OSError as error:
            message = f"cannot move an adapter from the pool to a temporary file: {error.strerror}"
            raise Ctx2LoraError(message) from error
        self._tensors = {}
        return self

    def read(self) -> Fitted:
        try:
            saved = safetensors.torch.load(self._file.read_bytes()) if self._file else self._tensors
        except (OSError, safetensors.SafetensorError) as error:
            message = f"its temporary file is lost; load it again: {first_line(error)}"
            raise Ctx2LoraError(message) from error
        for key, tensor in saved.items():
            if key.startswith("sites/"):  # extras keep their own dtypes
                check_finite(f"its factor {key.rpartition('/')[2]}", tensor, self.dtype)
        return _map_tensors(self._outline, lambda key, _: saved[key])

    def can_read_again(self) -> bool:
        return True

    def text_files(self) -> TextFiles:
        return self._text_files


def _map_tensors(fitted: Fitted, convert: Callable[[str, Tensor], Tensor]) -> Fitted:
    """`convert` gets each tensor with a key that is unique within the adapter."""

    def converted(prefix: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {n: convert(f"{prefix}/{n}", t) for n, t in fields.items() if isinstance(t, Tensor)}

    sites = [
        weights and replace(weights, **converted(f"sites/{site}", vars(weights)))
        for site, weights in enumerate(fitted.sites)
    ]
    extras = {
        path: Extra(device, converted(f"extras/{path}", tensors))
        for path, (device, tensors) in fitted.extras.items()
    }
    return fitted._replace(sites=sites, extras=extras)
