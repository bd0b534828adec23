"""A temporary file for an adapter that must leave the pool and has no files of its own."""

import tempfile
from pathlib import Path

import safetensors.torch

from ctx2lora.adapters.residents import Extra, Fitted
from ctx2lora.adapters.text_files import TextFiles
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora_kernels.lora.pool import LoraWeights

_PARTS = ("a", "b", "gain", "bias")


class Spilled:
    """An origin for the pool. Its file is deleted with it."""

    def __init__(self, fitted: Fitted, text_files: TextFiles) -> None:
        tensors = {
            f"{site}/{part}": tensor
            for site, weights in enumerate(fitted.sites)
            for part in _PARTS
            if (tensor := getattr(weights, part, None)) is not None
        }
        for path, extra in fitted.extras.items():
            tensors |= {f"extras/{path}/{name}": tensor for name, tensor in extra.tensors.items()}
        self._scales = [None if weights is None else weights.scale for weights in fitted.sites]
        self._extras = {
            path: (each.device, [*each.tensors]) for path, each in fitted.extras.items()
        }
        self._devices = {key: tensor.device for key, tensor in tensors.items()}
        self._vocabulary, self._text_files = fitted.vocabulary, text_files
        # safetensors refuses tensors that share memory, as all those in the pool do.
        copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        try:
            self._folder = tempfile.TemporaryDirectory(prefix="ctx2lora-adapter-")
            self._file = Path(self._folder.name, "adapter.safetensors")
            self._file.write_bytes(safetensors.torch.save(copies))
        except OSError as error:
            message = f"cannot move an adapter from the pool to a temporary file: {error.strerror}"
            raise Ctx2LoraError(message) from error

    def read(self) -> Fitted:
        try:
            stored = safetensors.torch.load(self._file.read_bytes())
        except (OSError, safetensors.SafetensorError) as error:
            message = f"its temporary file is lost; load it again: {first_line(error)}"
            raise Ctx2LoraError(message) from error
        tensors = {key: tensor.to(self._devices[key]) for key, tensor in stored.items()}

        def weights(site: int, scale: float) -> LoraWeights:
            parts = {part: tensors[key] for part in _PARTS if (key := f"{site}/{part}") in tensors}
            return LoraWeights(scale=scale, **parts)

        sites = [None if s is None else weights(site, s) for site, s in enumerate(self._scales)]
        extras = {
            path: Extra(device, {name: tensors[f"extras/{path}/{name}"] for name in names})
            for path, (device, names) in self._extras.items()
        }
        return Fitted(sites, extras, self._vocabulary)

    def can_read_again(self) -> bool:
        return True

    def text_files(self) -> TextFiles:
        return self._text_files
