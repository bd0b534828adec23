"""Loading the tokenizer from where the model came from."""

import warnings
from contextlib import suppress
from typing import Any

import transformers

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.locations import Location
from ctx2lora.model.origin import gguf_path, loading_errors, with_gguf_file


def load_tokenizer(name: str) -> Any:
    """A tokenizer that can pad a batch."""
    with loading_errors("the tokenizer of", name, {}):
        folder, options = with_gguf_file(name, {"trust_remote_code": False})
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        except ValueError:
            if "gguf_file" not in options:
                raise
            # It stops at an architecture that it does not know, though the tokenizer needs none.
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **options)
    if tokenizer.pad_token is None:  # any will do, since it is masked out
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def own_tokenizer(model: Any) -> Any:
    """The one that is stored with the model, or None."""
    for name in filter(None, (model.name_or_path, gguf_path(model))):
        try:
            tokenizer = load_tokenizer(str(name))
        except Ctx2LoraError as error:
            with suppress(Ctx2LoraError):  # having no files is no fault
                Location.of(name).find("tokenizer_config.json", "tokenizer.json")
                warnings.warn(str(error), stacklevel=3)
            continue
        # Where there are no files, transformers may make one that knows only special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
    return None
