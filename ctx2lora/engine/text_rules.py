"""How text is read, and where an answer ends: the model's way, changed by an adapter's files."""

import json
import tempfile
import threading
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from ctx2lora.adapters.text_files import (
    GENERATION_FILE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    VOCABULARY_FILES,
    Blob,
    TextFiles,
)
from ctx2lora.engine.detokenizer import Spelling, spelling_of
from ctx2lora.engine.grammar import GrammarCompiler
from ctx2lora.errors import Ctx2LoraError, first_line, prefixed, require_whole
from ctx2lora.io.files import decode_text, parse_object
from ctx2lora.io.tables import checked_text
from ctx2lora.model.text import end_tokens

TOKENIZERS_KEPT = 16  # different ones. Each takes up to a few hundred MB, and a second to load


class TextRules(NamedTuple):
    tokenizer: Any  # None if there is none
    spelling: Spelling | None
    chat_template: Any
    end_tokens: frozenset[int]
    stops: tuple[str, ...]
    grammars: GrammarCompiler


class RuleBook:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        if tokenizer is not None:
            _settle(tokenizer)
        ends = frozenset(token for token in end_tokens(model, tokenizer) if token >= 0)
        self._base = TextRules(
            tokenizer,
            None if tokenizer is None else spelling_of(tokenizer),
            getattr(tokenizer, "chat_template", None),
            ends,
            (),
            GrammarCompiler(tokenizer, ends),
        )
        self._loading = threading.Lock()
        self._with_tokenizer = lru_cache(TOKENIZERS_KEPT)(
            partial(_with_tokenizer, self._base, model.config)
        )

    def rules_for(self, files: TextFiles) -> TextRules:
        """An adapter's end tokens count beside the model's."""
        others = tuple(f for f in files.items() if f[0] not in (TEMPLATE_FILE, GENERATION_FILE))
        rules = self._base
        if others:
            with self._loading:  # or each request of a burst would load it
                rules = self._with_tokenizer(others)
        if TEMPLATE_FILE in files and (template := _text(files, TEMPLATE_FILE)):
            rules = rules._replace(chat_template=template)
        if GENERATION_FILE in files:
            config = parse_object(_text(files, GENERATION_FILE), GENERATION_FILE)
            with prefixed(GENERATION_FILE):
                ends = (require_whole("eos_token_id", n, -1) for n in _all(config, "eos_token_id"))
                stops = (checked_text(s, "a stop string") for s in _all(config, "stop_strings"))
                rules = rules._replace(
                    end_tokens=rules.end_tokens.union(ends) - {-1}, stops=tuple(stops)
                )
        return rules


def _settle(tokenizer: Any) -> None:
    """The first call drops the saved truncation, which several threads could not do at once."""
    tokenizer.encode("")


def _text(files: TextFiles, name: str) -> str:
    return decode_text(files[name].data, name)


def _all(config: Mapping[str, Any], name: str) -> list[Any]:
    value = config.get(name)
    return value if isinstance(value, list) else [] if value is None else [value]


def _with_tokenizer(base: TextRules, config: Any, files: tuple[tuple[str, Blob], ...]) -> TextRules:
    if base.tokenizer is None and dict(files).keys().isdisjoint(VOCABULARY_FILES):
        return base
    with tempfile.TemporaryDirectory() as folder:
        try:
            _write_over(base.tokenizer, dict(files), Path(folder))
            # The config has a say in the tokenizer's class, as it had for the model's.
            tokenizer = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
            _settle(tokenizer)
        except Exception as error:  # damaged files and missing libraries each fail in their own way
            raise Ctx2LoraError(
                f"cannot load its tokenizer: {first_line(error).replace(folder, '.')}; to use the "
                f"model's, take {', '.join(dict(files))} out of its folder"
            ) from error
    ends = base.end_tokens | ({tokenizer.eos_token_id} - {None})
    return TextRules(
        tokenizer,
        spelling_of(tokenizer),
        tokenizer.chat_template or base.chat_template,
        ends,
        (),
        GrammarCompiler(tokenizer, ends),
    )


def _write_over(base: Any, files: TextFiles, folder: Path) -> None:
    """A folder may hold only part of a tokenizer, and then the rest is the model's."""
    has_vocabulary, config = not files.keys().isdisjoint(VOCABULARY_FILES), {}
    if base is not None and not (has_vocabulary and TOKENIZER_CONFIG in files):
        base.save_pretrained(folder)
        config = json.loads((folder / TOKENIZER_CONFIG).read_bytes())
        for name in (TEMPLATE_FILE, *(VOCABULARY_FILES if has_vocabulary else ())):
            (folder / name).unlink(missing_ok=True)
    for name, blob in files.items():
        (folder / name).write_bytes(blob.data)
    if TOKENIZER_CONFIG in files:
        config |= parse_object(_text(files, TOKENIZER_CONFIG), TOKENIZER_CONFIG)
    (folder / TOKENIZER_CONFIG).write_text(json.dumps(config), encoding="utf-8")
