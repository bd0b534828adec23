"""Documents on disk, and the folder of adapters that are distilled from them."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from ctx2lora.documents.recipe import MAX_DOCUMENT_BYTES, MAX_DOCUMENT_TOKENS
from ctx2lora.errors import Ctx2LoraError, prefixed, require_version
from ctx2lora.io.files import read_json, read_text, user_path
from ctx2lora.io.writing import adding_to, require_unused, write_text

if TYPE_CHECKING:
    from ctx2lora.adapters.adapter import Adapter

ORIGIN_FILE, VERSION = "distillation.json", 1
_CONFIG_FILE, _WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


def folders_for(files: Sequence[Path], output: Path) -> dict[Path, Path]:
    """Each file's adapter folder. Names may not differ only in case, which some disks ignore."""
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


def text_digest(text: str) -> str:
    """A digest that does not depend on how the text's lines end or wrap."""
    words = unicodedata.normalize("NFC", text).split()
    return hashlib.sha256(" ".join(words).encode()).hexdigest()


def is_done(folder: Path, text: str, settings: Mapping[str, Any]) -> bool:
    """Whether the folder holds this text's adapter. It raises if it holds anything else.

    What a killed run has left of that adapter counts as not done.
    """
    if not (folder / ORIGIN_FILE).is_file():
        require_unused(folder)
        return False
    origin = read_origin(folder)
    for name, value in {"document": text_digest(text), **settings}.items():
        if origin.get(name, value) != value:
            what = "other weights" if name == "weights" else f"another {name.replace('_', ' ')}"
            if name in ("questions", "steps"):
                what = f"--{name} {origin[name]}"
            raise Ctx2LoraError(f"{folder} was made with {what}; delete it, or name another output")
    files = origin.get("files", {})
    present = [name for name in os.listdir(folder) if name in files]
    if changed := [name for name in present if _file_digest(folder / name) != files[name]]:
        raise Ctx2LoraError(f"{folder / changed[0]} is damaged or was changed; delete the folder")
    if files and not (folder / _CONFIG_FILE).exists():  # a run was killed while it saved
        require_unused(folder, ORIGIN_FILE, *files)
        return False
    needed = (_CONFIG_FILE, _WEIGHTS_FILE, *files)
    if lost := [name for name in needed if not (folder / name).is_file()]:
        raise Ctx2LoraError(f"{folder} has lost its {lost[0]}; delete the folder")
    read_json(folder / _CONFIG_FILE)
    try:
        safe_open(folder / _WEIGHTS_FILE, "numpy")  # an older distillation.json has no digest
    except SafetensorError as error:
        raise Ctx2LoraError(f"{folder / _WEIGHTS_FILE} is damaged; delete the folder") from error
    return True


def write_distilled(folder: Path, adapter: "Adapter", origin: Mapping[str, Any]) -> None:
    with adding_to(folder, _CONFIG_FILE) as new:
        adapter.save(new)
        # The config has no digest, since people edit it when the base model moves.
        names = sorted(set(os.listdir(new)) - {_CONFIG_FILE})
        files = {name: _file_digest(new / name) for name in names}
        text = json.dumps({"version": VERSION, **origin, "files": files}, indent=2) + "\n"
        require_unused(folder, *([ORIGIN_FILE, *names] if (folder / ORIGIN_FILE).exists() else []))
        # A folder that exists gets its files one by one. distillation.json goes first, so that
        # after a kill the next run knows that the others are ours.
        write_text((folder if folder.is_dir() else new) / ORIGIN_FILE, text)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_origin(folder: Path) -> dict[str, Any]:
    origin = read_json(path := folder / ORIGIN_FILE)
    with prefixed(str(path)):
        require_version(origin.get("version"), VERSION)
        for name, kind in {"document": str, "model": str, "sections": int}.items():
            if not isinstance(origin.get(name), kind):
                raise Ctx2LoraError(f"it has lost its {name}")
        if not isinstance(origin.get("files", {}), dict):
            raise Ctx2LoraError("its list of files is damaged")
    return origin


def distilled_in(folder: Path) -> dict[Path, dict[str, Any]]:
    """The distillation.json of each adapter in the folder, by the adapter's path."""
    paths = sorted(user_path(folder).glob(f"*/{ORIGIN_FILE}"))
    return {path.parent: read_origin(path.parent) for path in paths}
