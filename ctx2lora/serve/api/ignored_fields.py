"""Fields of OpenAI's and vLLM's APIs that we do not implement, and where they ask for nothing."""

from collections.abc import Container, Mapping

Neutral = Mapping[str, Container[object]]


class _Anything:
    def __contains__(self, _: object) -> bool:
        return True


def _never_in_the_text(*names: str) -> Neutral:
    return dict.fromkeys(names, _Anything())


class _OnlyFalse:
    def __contains__(self, value: object) -> bool:
        return value is False


_GENERATION: Neutral = {
    "bad_words": [[]],
    "best_of": [1],
    "function_call": ["none", "auto"],  # with no functions, auto is none
    "functions": [[]],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "logprob_token_ids": [[]],
    "logprobs": _OnlyFalse(),  # 0 asks for the chosen token's
    "mm_processor_kwargs": [{}],
    "modalities": [["text"]],
    "priority": [0],
    "response_format": [{"type": "text"}],
    "return_tokens_as_token_ids": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "store": [False],
    "suffix": [""],
    "truncation_side": ["left", "right"],  # with no `truncate_prompt_tokens`
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "vllm_xargs": [{}],
    **{"min_tokens": [0], "n": [1], "top_k": [0, -1], "top_logprobs": [0]},  # also as floats
    **_never_in_the_text(
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
    ),
}
COMPLETION: Neutral = {
    **_GENERATION,
    "add_generation_prompt": [True],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "documents": [[]],
    "parallel_tool_calls": [False, True],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
CHAT: Neutral = {**_GENERATION, "echo": [False]}
STREAM_OPTIONS: Neutral = {"include_obfuscation": [False]}
# Clients send back the assistant's message as they got it, or as they put it together.
MESSAGE: Neutral = {"annotations": [[]], "refusal": [""], **_never_in_the_text("parsed")}
TEXT_PART = _never_in_the_text("cache_control", "prompt_cache_breakpoint")
TOOL_CALL = _never_in_the_text("index", "parsed_arguments")
LOAD_ADAPTER: Neutral = {"is_3d_lora_weight": [False]}
UNLOAD_ADAPTER = _never_in_the_text("lora_int_id")
