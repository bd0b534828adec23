"""One adapter, as PEFT's format describes it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.keys import EMBEDDING_A, KEY_PREFIX, A, Parts, by_module
from ctx2lora.adapters.sources import (
    CONFIG_FILE,
    WEIGHTS_FILES,
    Location,
    read_tensors,
    write_tensors,
)
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.files import read_json, replacing


class Contents(NamedTuple):
    config: LoraConfig
    modules: dict[str, Parts]  # by module path


class Adapter:
    """A LoRA adapter in CPU memory, in its file's dtype and tied to no model. Made by `load`."""

    _contents: Contents

    def __init__(self) -> None:
        raise TypeError("use Adapter.load(source)")

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        subfolder: str | None = None,
        revision: str | None = None,
    ) -> "Adapter":
        """Read a PEFT folder or hub id."""
        return StoredAdapter(source, subfolder, revision).read()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that PEFT loads."""
        tensors = {
            f"{KEY_PREFIX}{path}.{part}": tensor
            for path, parts in self._contents.modules.items()
            for part, tensor in parts.items()
        }
        folder = Path(folder)
        with (
            replacing(folder / CONFIG_FILE) as config,
            replacing(folder / WEIGHTS_FILES[0]) as weights,
        ):
            config.write_text(
                json.dumps(self._contents.config.fields, indent=2) + "\n", encoding="utf-8"
            )
            write_tensors(weights, tensors)

    def __repr__(self) -> str:
        fields: dict[str, Any] = self._contents.config.fields
        base = fields.get("base_model_name_or_path")
        return f"<Adapter on {len(self._contents.modules)} modules of {base}>"


def adapter_from_peft(config: LoraConfig, tensors: Mapping[str, Tensor]) -> Adapter:
    modules = by_module(tensors)
    if not any(A in parts or EMBEDDING_A in parts for parts in modules.values()):
        raise Ctx2LoraError("it holds no LoRA factors")
    adapter = Adapter.__new__(Adapter)
    adapter._contents = Contents(config, modules)
    return adapter


def contents_of(adapter: Adapter) -> Contents:
    """For our other packages. An attribute would be public for good."""
    return adapter._contents


class StoredAdapter:
    """An adapter's files. Every read gives what the first gave, or fails."""

    __slots__ = ("_files", "_location", "_name", "_stamps")

    def __init__(
        self, source: str | os.PathLike[str], subfolder: str | None, revision: str | None
    ) -> None:
        self._name = str(source)
        with prefixed(self._name):
            self._location = Location.of(source, subfolder, revision)
        self._files: tuple[Path, ...] = ()
        self._stamps: object = None

    def check(self) -> None:
        """What can be refused without reading or downloading the weights."""
        with prefixed(self._name):
            LoraConfig(read_json(self._location.find(CONFIG_FILE)))
            if self._location.repository is None:
                self._location.find(*WEIGHTS_FILES)

    def read(self) -> Adapter:
        with prefixed(self._name):
            if self._files and not self.is_unchanged():
                raise Ctx2LoraError("its files have changed since they were read; load it again")
            files = self._files or (self._location.find(CONFIG_FILE),)
            stamps = _stamps(files[:1])
            config = LoraConfig(read_json(files[0]))
            files = self._files or (*files, self._location.find(*WEIGHTS_FILES))
            stamps += _stamps(files[1:])
            adapter = adapter_from_peft(config, read_tensors(files[1]))
            if stamps != _stamps(files):
                raise Ctx2LoraError("its files changed while they were being read")
        self._files, self._stamps = files, stamps
        return adapter

    def is_unchanged(self) -> bool:
        return self._stamps == _stamps(self._files)


def _stamps(files: tuple[Path, ...]) -> list[tuple[int, ...]]:
    try:
        return [(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(os.stat, files)]
    except OSError:
        return []
