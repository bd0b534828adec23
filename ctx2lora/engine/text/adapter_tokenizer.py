"""Loading the tokenizer in an adapter's folder, from those files and no others."""

import codecs
import inspect
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TokenizersBackend

from ctx2lora.adapters.text_files import (
    TEMPLATE_FILE,
    TEMPLATES_FOLDER,
    TOKENIZER_CONFIG,
    VOCABULARY_FILES,
    WHOLE_TOKENIZER,
    TextFiles,
)
from ctx2lora.checkpoints.generation_config import CHATS_BEGIN_WITH_BOS
from ctx2lora.engine.text.tokenizer_steps import require_quick_patterns, require_quick_steps
from ctx2lora.errors import Ctx2LoraError, first_line, is_failure
from ctx2lora.io.files import decode_text, parse_object

MAX_TOKEN_ID = 1 << 22  # the libraries keep tables that reach up to the highest id
# transformers hands every field of these files to the tokenizer's class, which opens some as paths.
_SETTINGS_FILES = (TOKENIZER_CONFIG, "special_tokens_map.json")
_HOLDS_TEXT = re.compile(r".*_tokens?|added_tokens_decoder|auto_map|(chat|response)_template")
_MAY_NAME_A_FILE = re.compile(r"vocab$|merges|file|path|spm|dir$|init_inputs", re.IGNORECASE)
_WORD = re.compile(r"[\w-]*")


def load_adapter_tokenizer(files: TextFiles, base: Any, config: Any, is_shared: bool) -> Any:
    """A folder may hold only part of a tokenizer, and then the rest is `base`'s, the model's."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            objects = {
                name: parse_object(decode_text(blob.data, name), name)
                for name, blob in files.items()
                if name.endswith(".json")
            }
            _require_plain_vocabulary(objects)
            if is_shared:
                require_quick_steps(objects.get(WHOLE_TOKENIZER, {}), base)
            left_out = _write_over(base, files, objects, Path(folder))
            del objects
            tokenizer = _load(folder, files, base, config)
            _require_unused(left_out, type(tokenizer))
            if is_shared:
                require_quick_patterns(tokenizer, base)
            settle(tokenizer)
        except BaseException as error:  # damaged files and missing libraries fail in many ways
            if not is_failure(error):
                raise
            raise Ctx2LoraError(
                f"cannot load its tokenizer: {first_line(error).replace(folder, '.')}; to use the "
                f"model's, take {', '.join(files)} out of its folder"
            ) from error
    return tokenizer


def settle(tokenizer: Any) -> None:
    """Makes the first call, which drops any saved truncation and is not safe in several threads."""
    tokenizer.encode("")


def _load(folder: str, files: TextFiles, base: Any, config: Any) -> Any:
    is_from_gguf = base is not None and CHATS_BEGIN_WITH_BOS in base.init_kwargs
    if is_from_gguf and files.keys().isdisjoint(VOCABULARY_FILES):
        # A family's own class would replace llama.cpp's way of splitting text with its own.
        return TokenizersBackend.from_pretrained(folder)
    # The config has a say in the tokenizer's class, as it had for the model's.
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _write_over(base: Any, files: TextFiles, objects: dict[str, Any], folder: Path) -> set[str]:
    """Writes the adapter's files over those of the model's tokenizer, in `folder`.

    Returns the settings that were left out because they could name a file.
    """
    has_vocabulary, left_out = not files.keys().isdisjoint(VOCABULARY_FILES), set()
    settings: dict[str, dict[str, Any]] = {TOKENIZER_CONFIG: {}}
    if base is not None and not (has_vocabulary and TOKENIZER_CONFIG in files):
        base.save_pretrained(folder)
        settings[TOKENIZER_CONFIG] = json.loads((folder / TOKENIZER_CONFIG).read_bytes())
        shutil.rmtree(folder / TEMPLATES_FOLDER, ignore_errors=True)
        for name in (TEMPLATE_FILE, *(VOCABULARY_FILES if has_vocabulary else ())):
            (folder / name).unlink(missing_ok=True)
    for name, blob in files.items():
        if name not in _SETTINGS_FILES:
            (folder / name).write_bytes(blob.data.removeprefix(codecs.BOM_UTF8))
            continue
        kept = settings.setdefault(name, {})
        for field, value in objects[name].items():
            if _HOLDS_TEXT.fullmatch(field) or _is_plain({field: value}):
                kept[field] = value
            elif value:
                left_out.add(field)
    for name, fields in settings.items():
        (folder / name).write_text(json.dumps(fields), encoding="utf-8")
    return left_out


def _is_plain(value: Any) -> bool:
    """Whether it holds only switches, numbers and single words, and none under a file's name."""
    if isinstance(value, dict):
        return not any(map(_MAY_NAME_A_FILE.search, value)) and _is_plain(list(value.values()))
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not isinstance(value, str) or _WORD.fullmatch(value) is not None


def _require_unused(left_out: set[str], kind: Any) -> None:
    """Refuses to leave out a setting that the tokenizer's class would use.

    The others are harmless: old configs record where the trainer's files lay.
    """
    taken = inspect.signature(kind.__init__).parameters.keys() - kind.vocab_files_names.keys()
    if needed := left_out & (taken | {"init_inputs", "fast_tokenizer_files"}):
        raise Ctx2LoraError(f"its setting {min(needed)} could name a file outside the folder")


def _require_plain_vocabulary(objects: dict[str, Any]) -> None:
    """Refuses huge ids, and a text in the vocabulary's place, which would be opened as a path."""
    whole = objects.get(WHOLE_TOKENIZER, {})
    model = whole.get("model", {})
    if any(isinstance(model.get(part), str) for part in ("vocab", "merges")):
        raise Ctx2LoraError(f"{WHOLE_TOKENIZER} names a file in the place of its vocabulary")
    tables = (model.get("vocab"), objects.get("vocab.json"), objects.get("added_tokens.json"))
    ids = [n for table in tables if isinstance(table, dict) for n in table.values()]
    ids += [token["id"] for token in whole.get("added_tokens") or ()]
    ids += map(int, objects.get(TOKENIZER_CONFIG, {}).get("added_tokens_decoder") or ())
    if (highest := max((n for n in ids if isinstance(n, int)), default=0)) > MAX_TOKEN_ID:
        raise Ctx2LoraError(f"it has the token id {highest}, over the limit of {MAX_TOKEN_ID}")
