"""The tokenizer, chat template and generation config that an adapter may bring along."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary

from ctx2lora.io.files import leading_bytes
from ctx2lora.io.locations import Location

TEMPLATE_FILE, GENERATION_FILE = "chat_template.jinja", "generation_config.json"
TEMPLATES_FOLDER = "additional_chat_templates"
TOOL_TEMPLATE_FILE = f"{TEMPLATES_FOLDER}/tool_use.jinja"
TOKENIZER_CONFIG, WHOLE_TOKENIZER = "tokenizer_config.json", "tokenizer.json"
_OLDER_VOCABULARIES = (
    "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt",
)  # fmt: skip
VOCABULARY_FILES = (WHOLE_TOKENIZER, *_OLDER_VOCABULARIES)
_MAIN_FILES = (TEMPLATE_FILE, GENERATION_FILE, TOKENIZER_CONFIG, WHOLE_TOKENIZER)
_TOKENIZER_PARTS = ("merges.txt", "added_tokens.json", "special_tokens_map.json")
TEXT_FILES = (*_MAIN_FILES, *_OLDER_VOCABULARIES, *_TOKENIZER_PARTS, TOOL_TEMPLATE_FILE)


@dataclass(frozen=True, eq=False)
class Blob:
    """A file's contents. Equal files share one, as many adapters carry the same tokenizer."""

    data: bytes


TextFiles = Mapping[str, Blob]  # by name

_blobs: WeakValueDictionary[bytes, Blob] = WeakValueDictionary()


def max_file_bytes(name: str) -> int:
    """The server's limit for a file. The largest published vocabularies have about 33 MB."""
    if name.endswith(".jinja"):
        return 1 << 20
    return (64 if name in (*VOCABULARY_FILES, "merges.txt") else 16) << 20


def shared_blob(data: bytes) -> Blob:
    return _blobs.setdefault(hashlib.blake2b(data).digest(), Blob(data))


def read_text_files(location: Location) -> TextFiles:
    # On the hub each name costs a request, so we ask for the rarer files only where there is a
    # tokenizer.
    paths = location.present(_MAIN_FILES)
    if location.repository is None or TOKENIZER_CONFIG in paths:
        paths |= location.present(name for name in TEXT_FILES if name not in _MAIN_FILES)
    return {name: shared_blob(leading_bytes(path)) for name, path in paths.items()}
