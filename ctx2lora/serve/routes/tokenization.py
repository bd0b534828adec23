"""vLLM's routes for the tokenizer."""

from typing import Any

from ctx2lora.engine.inputs import Inputs
from ctx2lora.serve.api.protocol import ApiError, Detokenize, Tokenize
from ctx2lora.serve.chat.history import options_for, turns_for
from ctx2lora.serve.jobs import about


def tokenize(body: Tokenize, inputs: Inputs) -> dict[str, Any]:
    """Of any length, since clients ask in order to find out whether a text fits."""
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "send either prompt or messages", "prompt")
    is_text = body.messages is None
    with about("prompt" if is_text else "messages"):
        prompt = (
            body.prompt if is_text else turns_for(body.messages or [], inputs, bool(body.tools))
        )
        text = inputs.text_of(prompt, "the prompt", options_for(body, inputs))
        adds = is_text if body.add_special_tokens is None else body.add_special_tokens
        ids = inputs.encode(text, "the prompt", adds)
    names = inputs.rules.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": inputs.max_length,
        "tokens": ids,
        "token_strs": names,
    }


def detokenize(body: Detokenize, inputs: Inputs) -> dict[str, Any]:
    with about("tokens"):
        return {"prompt": inputs.decode(body.tokens, "tokens")}


def tokenizer_info(inputs: Inputs) -> dict[str, Any]:
    tokenizer = inputs.rules.tokenizer
    special = ("bos_token", "eos_token", "pad_token", "unk_token")
    return {
        "tokenizer_class": type(tokenizer).__name__,
        **{name: getattr(tokenizer, name) for name in special},
        "chat_template": inputs.rules.chat_template,
        "max_model_len": inputs.max_length,
    }
