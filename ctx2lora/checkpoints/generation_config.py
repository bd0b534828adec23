"""What a text model's config and tokenizer say about generating."""

import inspect
from collections.abc import Mapping
from typing import Any

from ctx2lora.errors import Ctx2LoraError

_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents", "tools"}
# Llama 3's factor is not a ratio of lengths: 3.2 has 32 times 8,192, and a window of half that.
_STRETCHING_RULES = ("dynamic", "linear", "longrope", "yarn")
# We set this option on a GGUF file's tokenizer, because llama.cpp adds BOS to a chat whose template
# does not.
CHATS_BEGIN_WITH_BOS = "chats_begin_with_bos"
# Options that turn off what `generate` would take from the model's generation config, even when
# greedy.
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
    tokenizer: Any, messages: Any, template: Any = None, options: Mapping[str, Any] | None = None
) -> str:
    """A chat as text. `options` are the template's variables, and those in `_TEMPLATE_OPTIONS`."""
    options = dict(options or {})
    reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
    if taken := options.keys() & reserved - _TEMPLATE_OPTIONS:
        raise Ctx2LoraError(f"{min(taken)} is not one of its options")
    template = template_for(template, bool(options.get("tools")))
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    if template and any(isinstance(t, dict) and t.get("content", "") is None for t in messages):
        text = _with_null_content(tokenizer, messages, template, options)
    else:
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, **options
        )
    if tokenizer.init_kwargs.get(CHATS_BEGIN_WITH_BOS):
        text = tokenizer.bos_token + text.removeprefix(tokenizer.bos_token)
    return str(text)


def template_for(templates: Any, has_tools: bool) -> str | None:
    """Chooses a chat template, since a tokenizer may have several by name."""
    if isinstance(templates, dict):
        templates = (has_tools and templates.get("tool_use")) or templates.get("default")
    return templates or None


def _with_null_content(
    tokenizer: Any, messages: Any, template: str, options: dict[str, Any]
) -> str:
    """`apply_chat_template` drops a null content, by which some templates know a tool call."""
    from transformers.utils.chat_template_utils import render_jinja_template

    variables = tokenizer.special_tokens_map | options
    return str(render_jinja_template([messages], chat_template=template, **variables)[0][0])


def context_window(config: Any) -> int | None:
    """The most tokens that a prompt and its answer may have together.

    People add RoPE scaling to a config and leave `max_position_embeddings` as it was, so the
    window is the longer of that and what the scaling reaches.
    """
    text = config.get_text_config()
    stated: int | None = getattr(text, "max_position_embeddings", None)
    rope = getattr(text, "rope_parameters", None) or {}
    is_by_layer = isinstance(rope.get("full_attention"), dict)
    rope = rope["full_attention"] if is_by_layer else rope
    rule = rope.get("rope_type")
    # Gemma 3 scales only its full layers, linearly, and states the length that results.
    if not stated or rule not in _STRETCHING_RULES or (rule == "linear" and is_by_layer):
        return stated
    # Dynamic NTK begins to scale at the stated length, whatever else the config says.
    trained = None if rule == "dynamic" else rope.get("original_max_position_embeddings")
    return max(stated, int((trained or stated) * (rope.get("factor") or 1)))


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The ids that end an answer: the generation config's, and then the tokenizer's."""
    ends = model.generation_config.eos_token_id
    listed = list(ends) if isinstance(ends, list | tuple) else [ends]
    listed.append(getattr(tokenizer, "eos_token_id", None))
    return [end for end in listed if end is not None]


def continues_text(model: Any) -> bool:
    return (
        hasattr(model, "generate") and model.can_generate() and model.main_input_name == "input_ids"
    )
