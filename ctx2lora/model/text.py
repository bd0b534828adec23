"""What a text model's config and tokenizer say about generating."""

import inspect
from collections.abc import Mapping
from typing import Any

from ctx2lora.errors import Ctx2LoraError

_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents", "tools"}
# For `generate`, which would take these from the model's generation config even when greedy.
PLAIN_DECODING: Mapping[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "min_length": 0,
    "min_new_tokens": None,
    "min_p": None,
    "typical_p": None,
    "epsilon_cutoff": None,
    "eta_cutoff": None,
}


def chat_text(tokenizer: Any, text: str) -> str:
    return templated(tokenizer, [{"role": "user", "content": text}])


def templated(
    tokenizer: Any, turns: Any, template: Any = None, options: Mapping[str, Any] | None = None
) -> str:
    """`options` are the template's variables, and those of `_TEMPLATE_OPTIONS`."""
    options = dict(options or {})
    own = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
    for name in sorted(options.keys() & own - _TEMPLATE_OPTIONS):
        raise Ctx2LoraError(f"{name} is not one of its options")
    if isinstance(template, dict):
        template = (options.get("tools") and template.get("tool_use")) or template.get("default")
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return str(
        tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False, **options)
    )


def context_window(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The generation config's, and then the tokenizer's."""
    ends = model.generation_config.eos_token_id
    listed = [
        *(ends if isinstance(ends, list | tuple) else [ends]),
        getattr(tokenizer, "eos_token_id", None),
    ]
    return [end for end in listed if end is not None]


def continues_text(model: Any) -> bool:
    return (
        hasattr(model, "generate") and model.can_generate() and model.main_input_name == "input_ids"
    )
