"""Loading the tokenizer from where the model came from."""

import logging
import os
import warnings
from typing import Any

import transformers
from transformers.utils import cached_file

from ctx2lora.checkpoints.origin import (
    ModelOrigin,
    hub_options,
    loading_errors,
    model_origin,
    with_gguf_file,
)
from ctx2lora.checkpoints.tokenizer.gguf_tokenizer import DecodingOnly, gguf_tokenizer
from ctx2lora.checkpoints.tokenizer.vocabulary import Vocabulary
from ctx2lora.errors import Ctx2LoraError

_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")

logger = logging.getLogger("ctx2lora")


def load_tokenizer(source: Any) -> Any:
    """The tokenizer of a loaded model, or of a name. It can pad a batch."""
    is_name = isinstance(source, str | os.PathLike)
    name, options = (source, {}) if is_name else (source.name_or_path, model_origin(source).options)
    with loading_errors("the tokenizer of", name, options):
        origin = ModelOrigin.of(source, {}) if is_name else model_origin(source)
        tokenizer = _from_gguf(origin) if origin.gguf_path else _from_files(origin)
    if tokenizer.pad_token is None:  # any will do, since it is masked out
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def stored_tokenizer(model: Any) -> Any:
    """The tokenizer that is stored with the model, or None if it has none."""
    if not (origin := model_origin(model)).name:
        return None
    try:
        tokenizer = load_tokenizer(model)
    except Ctx2LoraError as error:
        has_one = origin.gguf_path and not isinstance(error.__cause__, _NoVocabulary)
        if has_one or _options_with_files(origin) is not None:  # having none is no fault
            warnings.warn(str(error), stacklevel=3)
        return None
    # Where there are no files, transformers may make one that knows only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


class _NoVocabulary(Ctx2LoraError):
    pass


def _from_gguf(origin: ModelOrigin) -> Any:
    """Falls back on the tokenizer files of a named folder, if the GGUF's cannot encode text."""
    assert origin.gguf_path is not None
    try:
        vocabulary = Vocabulary(origin.gguf_path)
        if not vocabulary.tokens:
            raise _NoVocabulary("the file has no vocabulary")
        tokenizer = gguf_tokenizer(vocabulary, origin.name)
    except Ctx2LoraError:
        if _options_with_files(origin) is None:
            raise
        return _from_files(origin)
    if isinstance(tokenizer, DecodingOnly):
        if _options_with_files(origin) is not None:
            return _from_files(origin)
        logger.warning("%s takes token ids and no text: %s", origin.name, tokenizer.refusal)
    return tokenizer


def _from_files(origin: ModelOrigin) -> Any:
    options = origin.options
    if options.get("subfolder"):
        options = _options_with_files(origin) or options
    # Left unset, transformers would ask on the terminal whether to run remote code.
    is_trusted = options.get("trust_remote_code") or False
    return transformers.AutoTokenizer.from_pretrained(
        origin.name, **options | {"trust_remote_code": is_trusted}
    )


def _options_with_files(origin: ModelOrigin) -> dict[str, Any] | None:
    """The options under which a tokenizer's files are found, or None.

    They may be beside the model, or at the top of its repository, where checkpoints in subfolders
    often share one tokenizer.
    """
    if "gguf_file" in with_gguf_file(origin.name, {})[1]:
        return None  # what lies beside a file may belong to any other model
    for subfolder in dict.fromkeys([origin.options.get("subfolder") or "", ""]):
        options = origin.options | {"subfolder": subfolder}
        for file in _FILES:
            try:
                if cached_file(origin.name, file, **hub_options(options)):
                    return options
            except OSError:
                continue
    return None
