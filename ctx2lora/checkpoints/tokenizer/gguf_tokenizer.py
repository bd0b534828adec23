"""A transformers tokenizer from a GGUF file's metadata."""

from typing import Any

from tokenizers import Tokenizer, pre_tokenizers, processors
from transformers import TokenizersBackend

from ctx2lora.checkpoints.generation_config import CHATS_BEGIN_WITH_BOS
from ctx2lora.checkpoints.tokenizer.backends import Backend, build_backend
from ctx2lora.checkpoints.tokenizer.vocabulary import Vocabulary
from ctx2lora.errors import Ctx2LoraError

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class DecodingOnly(TokenizersBackend):  # type: ignore[misc]
    """For a file whose rule for splitting text we lack. Its model can still take token ids."""

    refusal: str

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise Ctx2LoraError(f"{self.refusal}, so the model takes token ids and no text")

    # Saved files would load as a tokenizer that splits text by no rule.
    tokenize = save_pretrained = __call__

    def encode(self, text: Any, *_: Any, **__: Any) -> Any:
        return self(text) if text else []


class _CutInPython(TokenizersBackend):  # type: ignore[misc]
    """A pre-tokenizer in Python cannot be serialised, so grammars get a backend without it."""

    def __init__(self, backend: Backend, **options: Any) -> None:
        self._serialisable = backend.tokenizer
        super().__init__(tokenizer_object=backend.tokenizer, **options)
        encoding = super().backend_tokenizer  # transformers' own copy
        encoding.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(backend.cutter)
        encoding.model.ignore_merges = True

    @property
    def backend_tokenizer(self) -> Tokenizer:
        return self._serialisable

    def save_pretrained(self, *_: Any, **__: Any) -> Any:
        raise Ctx2LoraError("the GGUF file's scores tie, which a tokenizer's files cannot express")


def gguf_tokenizer(vocabulary: Vocabulary, name: str) -> Any:
    backend = build_backend(vocabulary)
    backend.tokenizer.post_processor = _framing(vocabulary, backend)
    options = {
        "chat_template": _templates(vocabulary),
        "clean_up_tokenization_spaces": False,
        CHATS_BEGIN_WITH_BOS: backend.adds_bos,
    }
    if backend.refusal:
        tokenizer = DecodingOnly(tokenizer_object=backend.tokenizer, **options)
        tokenizer.refusal = f"in this GGUF file, {backend.refusal}"
    elif backend.cutter:
        tokenizer = _CutInPython(backend, **options)
    else:
        tokenizer = TokenizersBackend(tokenizer_object=backend.tokenizer, **options)
    # Given to the constructor, these would be found whole in a text whatever their kind.
    for attribute, role in _ROLES.items():
        if (number := vocabulary.special_id(role)) is not None:
            setattr(tokenizer, attribute, backend.tokenizer.id_to_token(number))
    tokenizer.name_or_path = name
    return tokenizer


def _framing(vocabulary: Vocabulary, backend: Backend) -> Any:
    """What `add_special_tokens` puts around a text."""
    added = []
    for role, is_added in ("bos", backend.adds_bos), ("eos", backend.adds_eos):
        if is_added:
            if (number := vocabulary.special_id(role)) is None:
                raise Ctx2LoraError(f"tokenizer.ggml.{role}_token_id is missing")
            added.append({"id": role, "ids": [number], "tokens": [vocabulary.tokens[number]]})
    single = ["bos"] * backend.adds_bos + ["$A"] + ["eos"] * backend.adds_eos
    return processors.TemplateProcessing(single=single, special_tokens=added)


def _templates(vocabulary: Vocabulary) -> str | dict[str, str] | None:
    """The chat templates. llama.cpp uses `tool_use` for tools, and where there is no default."""
    default = vocabulary.metadata.get("tokenizer.chat_template") or None
    with_tools = vocabulary.metadata.get("tokenizer.chat_template.tool_use") or None
    if default in (None, "chatml"):
        return with_tools or (default and _CHATML)
    return {"default": default, "tool_use": with_tools} if with_tools else default
