"""Fields of OpenAI's and vLLM's APIs that we do not implement.

Each is listed with the values that ask for nothing, and so can be ignored. Any other is refused.
"""

from collections.abc import Container, Mapping

IgnoredValues = Mapping[str, Container[object]]


class _Anything:
    def __contains__(self, _: object) -> bool:
        return True


def _any_value(*names: str) -> IgnoredValues:
    """Fields that cannot change an answer, whatever their value."""
    return dict.fromkeys(names, _Anything())


class _OnlyFalse:
    def __contains__(self, value: object) -> bool:
        return value is False


_GENERATION: IgnoredValues = {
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
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "store": [False],
    "suffix": [""],
    "truncation_side": ["left", "right"],  # with no `truncate_prompt_tokens`
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "vllm_xargs": [{}],
    **{"min_tokens": [0], "n": [1], "top_k": [0, -1], "top_logprobs": [0]},  # also as floats
    **_any_value(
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
COMPLETION: IgnoredValues = {
    **_GENERATION,
    "add_generation_prompt": [True],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "documents": [[]],
    "parallel_tool_calls": [False, True],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
CHAT: IgnoredValues = {**_GENERATION, "echo": [False]}
STREAM_OPTIONS: IgnoredValues = {"include_obfuscation": [False]}
# Clients send back the assistant's message as they got it, or as they put it together.
MESSAGE: IgnoredValues = {"annotations": [[]], "refusal": [""], **_any_value("parsed")}
TEXT_PART = _any_value("cache_control", "prompt_cache_breakpoint")
TOOL_CALL = _any_value("index", "parsed_arguments")
LOAD_ADAPTER: IgnoredValues = {"is_3d_lora_weight": [False]}
UNLOAD_ADAPTER = _any_value("lora_int_id")
