"""Documents on disk, and the folder of adapters that are distilled from them."""

import hashlib
import json
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctx2lora.errors import Ctx2LoraError, prefixed, require_version
from ctx2lora.hypernet.recipe import MAX_DOCUMENT_BYTES, MAX_DOCUMENT_TOKENS
from ctx2lora.io.files import read_json, read_text, user_path
from ctx2lora.io.writing import new_folder

if TYPE_CHECKING:
    from ctx2lora.adapters.adapter import Adapter

ORIGIN_FILE, VERSION = "distillation.json", 1


def folders_for(files: Sequence[Path], output: Path) -> dict[Path, Path]:
    """By file. Names that differ only in case are one on some disks."""
    seen: dict[str, Path] = {}
    if user_path(output).is_file():
        raise Ctx2LoraError(f"{output} is a file; name a folder")
    for file in files:
        if not file.stem.strip("."):
            raise Ctx2LoraError(f"{file} has no name that its adapter could take")
        if (name := file.stem.casefold()) in seen:
            raise Ctx2LoraError(f"{seen[name]} and {file} have one name, and would share a folder")
        seen[name] = file
    return {file: user_path(output) / file.stem for file in files}


def read_document(file: Path) -> str:
    path = user_path(file)
    if path.exists() and not path.is_file():
        raise Ctx2LoraError(f"{file} is not a file; for those in a folder, write FOLDER/*")
    if path.exists() and path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise Ctx2LoraError(f"{file} is over the limit of {MAX_DOCUMENT_TOKENS:,} tokens and 1 MB")
    if not (text := read_text(file)).strip():
        raise Ctx2LoraError(f"{file} is empty")
    if "\0" in text or text.startswith("%PDF-"):
        raise Ctx2LoraError(f"{file} is binary; save its text as UTF-8")
    return text


def digest_of(text: str) -> str:
    """The same however its lines end or wrap."""
    words = unicodedata.normalize("NFC", text).split()
    return hashlib.sha256(" ".join(words).encode()).hexdigest()


def is_done(folder: Path, text: str, settings: Mapping[str, Any]) -> bool:
    """Raises if the folder holds anything but this text's adapter."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return False
    if not (folder / ORIGIN_FILE).is_file():
        raise Ctx2LoraError(f"{folder} exists already")
    origin = read_origin(folder)
    for name, value in {"document": digest_of(text), **settings}.items():
        if origin.get(name, value) != value:
            raise Ctx2LoraError(
                f"{folder} was made with another {name.replace('_', ' ')}; delete it, or name "
                "another output"
            )
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if not (folder / name).is_file():
            raise Ctx2LoraError(f"{folder} has lost its {name}; delete the folder")
    return True


def write_distilled(folder: Path, adapter: "Adapter", origin: Mapping[str, Any]) -> None:
    with new_folder(folder) as new:
        adapter.save(new)
        (new / ORIGIN_FILE).write_text(json.dumps({"version": VERSION, **origin}, indent=2) + "\n")


def read_origin(folder: Path) -> dict[str, Any]:
    origin = read_json(path := folder / ORIGIN_FILE)
    with prefixed(str(path)):
        require_version(origin.get("version"), VERSION)
        for name, kind in {"document": str, "model": str, "sections": int}.items():
            if not isinstance(origin.get(name), kind):
                raise Ctx2LoraError(f"it has lost its {name}")
    return origin


def distilled_in(folder: Path) -> dict[Path, dict[str, Any]]:
    """The origin of each adapter. Empty for any other folder."""
    paths = sorted(user_path(folder).glob(f"*/{ORIGIN_FILE}"))
    return {path.parent: read_origin(path.parent) for path in paths}
