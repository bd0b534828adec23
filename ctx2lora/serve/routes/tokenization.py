"""vLLM's routes for the tokenizer."""

from typing import Any

from ctx2lora.engine.inputs import InputProcessor
from ctx2lora.serve.api.protocol import ApiError, Detokenize, Tokenize
from ctx2lora.serve.chat.history import options_for, turns_for
from ctx2lora.serve.jobs import as_api_errors


def tokenize(body: Tokenize, processor: InputProcessor) -> dict[str, Any]:
    """The text may have any length, since clients ask in order to find out whether it fits."""
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "send either prompt or messages", "prompt")
    is_text = body.messages is None
    with as_api_errors("prompt" if is_text else "messages"):
        prompt = (
            body.prompt if is_text else turns_for(body.messages or [], processor, bool(body.tools))
        )
        text = processor.render(prompt, "the prompt", options_for(body, processor))
        adds = is_text if body.add_special_tokens is None else body.add_special_tokens
        ids = processor.encode(text, "the prompt", adds)
    names = processor.rules.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": processor.max_length,
        "tokens": ids,
        "token_strs": names,
    }


def detokenize(body: Detokenize, processor: InputProcessor) -> dict[str, Any]:
    with as_api_errors("tokens"):
        return {"prompt": processor.decode(body.tokens, "tokens")}


def tokenizer_info(processor: InputProcessor) -> dict[str, Any]:
    tokenizer = processor.rules.tokenizer
    special = ("bos_token", "eos_token", "pad_token", "unk_token")
    return {
        "tokenizer_class": type(tokenizer).__name__,
        **{name: getattr(tokenizer, name) for name in special},
        "chat_template": processor.rules.chat_template,
        "max_model_len": processor.max_length,
    }
