"""`Adapter`, which holds one adapter as PEFT's format describes it, and its files on disk."""

import copy
import json
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.factors import lora_factors
from ctx2lora.adapters.gguf_lora import GgufLoraConfig, read_gguf_lora, read_lora_header
from ctx2lora.adapters.image_formats import refuse_image_keys
from ctx2lora.adapters.in_memory import check_modules, config_fields, copied_tensors
from ctx2lora.adapters.keys import EMBEDDING_A, KEY_PREFIX, A, B, Parts, by_module
from ctx2lora.adapters.sources import (
    CONFIG_FILE,
    WEIGHTS_FILES,
    AdapterSource,
    read_tensors,
    write_tensors,
)
from ctx2lora.adapters.text_files import TEMPLATES_FOLDER, TEXT_FILES, TextFiles, read_text_files
from ctx2lora.errors import Ctx2LoraError, brief, prefixed
from ctx2lora.io.files import FileStamp, leading_bytes, read_json, user_path
from ctx2lora.io.locations import is_gguf
from ctx2lora.io.writing import adding_to
from ctx2lora_kernels.lora import LoraWeights

Result = TypeVar("Result")


class Adapter:
    """A LoRA adapter in CPU memory, in its file's dtype and tied to no model."""

    config: LoraConfig
    modules: dict[str, Parts]  # by module path
    text_files: TextFiles

    def __init__(self) -> None:
        raise TypeError("use Adapter.load(source) or Adapter.from_state_dict(state_dict, config)")

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        subfolder: str | None = None,
        revision: str | None = None,
    ) -> "Adapter":
        """Read a PEFT folder or hub id, or a LoRA file in llama.cpp's format."""
        return StoredAdapter(source, subfolder, revision).read()

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor], config: Any) -> "Adapter":
        """Copy tensors that have PEFT's keys. `config` is a `peft.LoraConfig` or a dict.

        Without `target_modules`, the targets are the modules that have factors.
        """
        fields = config_fields(config)
        adapter = adapter_from_peft(LoraConfig(fields), copied_tensors(state_dict))
        check_modules(adapter.config, adapter.modules)
        if not (fields.get("target_modules") or fields.get("target_parameters")):
            paths = [p for p, parts in adapter.modules.items() if parts.keys() & {A, EMBEDDING_A}]
            adapter.config = LoraConfig(fields | {"target_modules": paths})
        return adapter

    def factors(self) -> dict[str, LoraWeights]:
        """Copies of the factors and their scale by module path, for `LoraPool`.

        An adapter that does more than these can express is refused.
        """
        return lora_factors(self.config, self.modules)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that PEFT loads. If that fails, the folder is as it was.

        The tokenizer and template of an adapter that was there move into a subfolder.
        """
        if isinstance(self.config, GgufLoraConfig) and self.config.paired_paths(self.modules):
            raise Ctx2LoraError(
                "this adapter has q and k in llama.cpp's order, which only a model can undo; keep "
                "its GGUF file"
            )
        tensors = {
            f"{KEY_PREFIX}{path}.{part}": tensor
            for path, parts in self.modules.items()
            for part, tensor in parts.items()
        }
        config = json.dumps(self.config.fields, indent=2) + "\n"
        folder = user_path(folder)
        superseded = _superseded(folder, self.text_files)
        names = (f"superseded-{number}" for number in count(1))
        backup = next(name for name in names if not os.path.lexists(folder / name))
        with adding_to(folder, CONFIG_FILE, removing=superseded, merging=TEMPLATES_FOLDER) as new:
            for name in superseded:  # someone may have edited it, so it is kept
                (new / backup / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / name, new / backup / name)
            (new / CONFIG_FILE).write_text(config, encoding="utf-8")
            write_tensors(new / WEIGHTS_FILES[0], tensors)
            for name, blob in self.text_files.items():
                (new / name).parent.mkdir(exist_ok=True)
                (new / name).write_bytes(blob.data)
        if superseded:
            warnings.warn(
                f"the earlier {', '.join(superseded)} moved to {folder / backup}", stacklevel=2
            )

    def with_tensors(self, convert: Callable[[str, Tensor], Tensor]) -> "Adapter":
        """The same adapter, with `convert(part, tensor)` in the place of each tensor."""
        twin = copy.copy(self)
        twin.modules = {
            path: {part: convert(part, tensor) for part, tensor in parts.items()}
            for path, parts in self.modules.items()
        }
        return twin

    def __repr__(self) -> str:
        base = self.config.fields.get("base_model_name_or_path")
        return f"<Adapter on {len(self.modules)} modules of {base}>"


def _superseded(folder: Path, text_files: TextFiles) -> list[str]:
    """The text files that saving would overwrite, or that would be taken for the new adapter's."""
    # Files that were there before any adapter, or that a whole model needs, must stay.
    holds_adapter = (folder / CONFIG_FILE).exists() and not (folder / "config.json").exists()

    def is_superseded(name: str) -> bool:
        if name in text_files:
            return leading_bytes(folder / name) != text_files[name].data
        return holds_adapter

    return [name for name in TEXT_FILES if (folder / name).is_file() and is_superseded(name)]


def adapter_from_peft(
    config: LoraConfig, tensors: Mapping[str, Tensor], text_files: TextFiles | None = None
) -> Adapter:
    refuse_image_keys(tensors)
    modules = by_module(tensors)
    if not any(A in parts or EMBEDDING_A in parts for parts in modules.values()):
        raise Ctx2LoraError(f"it holds no LoRA factors, whose keys end in {A} and {B}")
    adapter = Adapter.__new__(Adapter)
    adapter.config, adapter.modules, adapter.text_files = config, modules, text_files or {}
    return adapter


def adapter_from_factors(
    factors: Mapping[str, tuple[Tensor, Tensor]],
    base_model: object,
    fields: Mapping[str, Any],
    text_files: TextFiles | None = None,
) -> Adapter:
    """From A and B by module path. `fields` are the rest of PEFT's config."""
    config = {"peft_type": "LORA", "base_model_name_or_path": base_model, **fields}
    tensors = {f"{KEY_PREFIX}{path}.{A}": a for path, (a, _) in factors.items()}
    tensors |= {f"{KEY_PREFIX}{path}.{B}": b for path, (_, b) in factors.items()}
    return adapter_from_peft(
        LoraConfig(config | {"target_modules": [*factors]}), tensors, text_files
    )


class StoredAdapter:
    """An adapter on disk or on the hub. Every read gives what the first read gave, or fails."""

    __slots__ = (
        "_by_stamps",
        "_checksum",
        "_files",
        "_last_seen",
        "_name",
        "_source",
        "_text_files",
    )

    def __init__(
        self,
        source: str | os.PathLike[str],
        subfolder: str | None,
        revision: str | None,
        *,
        by_stamps: bool = False,
    ) -> None:
        """With `by_stamps`, new stamps count as a change, which saves the checksum."""
        for name, value in (("subfolder", subfolder), ("revision", revision)):
            if not isinstance(value, str | os.PathLike | None):
                raise Ctx2LoraError(f"{name} must be a text, not {brief(value)}")
        # Another kind of source is refused below. It may be a state dict, so we do not print it.
        self._name = str(source) if isinstance(source, str | os.PathLike) else "the source"
        with prefixed(self._name):
            self._source = AdapterSource.of(source, subfolder, revision)
        self._files: tuple[Path, ...] = ()
        self._text_files: TextFiles | None = None
        self._checksum: int | None = None  # of the first read
        self._last_seen: tuple[object, int | None] = None, None  # the files' stamps and checksum
        self._by_stamps = by_stamps

    def check(self) -> None:
        """Raises for the faults that show without reading or downloading the weights."""
        with prefixed(self._name):
            location = self._source.location
            if location.repository is not None and self._source.gguf_name is not None:
                return
            if is_gguf(first := self._source.first_file()):
                read_lora_header(first)
                return
            LoraConfig(read_json(first))
            if location.repository is None:
                location.find(*WEIGHTS_FILES)

    def read(self) -> Adapter:
        return self.read_with(lambda *_: None)

    def read_with(self, shortcut: Callable[[LoraConfig, Path], Result | None]) -> Adapter | Result:
        """`shortcut` gets PEFT's config and the file of weights. With None, they are read here."""
        adapter: Adapter | Result
        with prefixed(self._name):
            files = self._files or (self._source.first_file(),)
            stamps = _stamps(files)
            if self._files and not self.is_unchanged():
                raise Ctx2LoraError("its files have changed since they were read; load it again")
            if is_gguf(files[0]):
                adapter = adapter_from_peft(*read_gguf_lora(files[0]), self.text_files())
            else:
                config = LoraConfig(read_json(files[0]))
                if not self._files:
                    files = (*files, self._source.location.find(*WEIGHTS_FILES))
                    stamps += _stamps(files[1:])
                text_files = self.text_files()
                adapter = shortcut(config, files[1]) or adapter_from_peft(
                    config, read_tensors(files[1]), text_files
                )
            checksum = self._current_checksum(files)
            if checksum is None or stamps != _stamps(files):
                raise Ctx2LoraError("its files changed while they were being read")
        self._files, self._checksum = files, checksum
        return adapter

    def text_files(self) -> TextFiles:
        """They are read once and kept. A source that names one GGUF file has none.

        The files beside a GGUF file may belong to any other adapter or model.
        """
        if self._text_files is None:
            is_folder = self._source.gguf_name is None
            self._text_files = read_text_files(self._source.location) if is_folder else {}
        return self._text_files

    def is_unchanged(self) -> bool:
        return self._checksum == self._current_checksum(self._files)

    def _current_checksum(self, files: tuple[Path, ...]) -> int | None:
        """Reads the files only if a date or a size has changed since the last call."""
        seen, checksum = self._last_seen
        if (stamps := _stamps(files)) != seen:
            checksum = hash(tuple(stamps)) if self._by_stamps else _checksum(files)
            self._last_seen = stamps, checksum
        return checksum


def _stamps(files: tuple[Path, ...]) -> list[FileStamp]:
    try:
        return [FileStamp.of(file.stat()) for file in files]
    except OSError:
        return []


def _checksum(files: tuple[Path, ...]) -> int | None:
    """A CRC, which catches accidents. A cryptographic hash would take longer than the load."""
    checksum = 0
    try:
        for path in files:
            with path.open("rb") as file:
                while block := file.read(1 << 18):
                    checksum = zlib.crc32(block, checksum)
    except OSError:
        return None
    return checksum
