"""Telling whether a model's name still means the model that an adapter was made for."""

import hashlib
from pathlib import Path

from ctx2lora.checkpoints.checkpoint import checkpoint_files
from ctx2lora.checkpoints.loading import load_config
from ctx2lora.checkpoints.origin import find_file, loading_errors, with_gguf_file
from ctx2lora.io.locations import gguf_part_names


def digest_of_weights(name: str) -> str:
    """Hashes every byte, because more training keeps the sizes, and a copy changes the dates."""
    config, digest = load_config(name), hashlib.sha256()
    with loading_errors("the model", name, {}):
        for path in _weights_files(name, config):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _weights_files(name: str, config: object) -> list[Path]:
    folder, options = with_gguf_file(name, {})
    if not options:
        return checkpoint_files(name, config, {})
    return [find_file(folder, {}, part) for part in gguf_part_names(options["gguf_file"])]
