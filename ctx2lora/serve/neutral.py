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
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "best_of": [1],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "documents": [[]],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],  # as `tool_choice`
    "functions": [[]],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "logit_bias": [{}],
    "logprob_token_ids": [[]],
    "logprobs": _OnlyFalse(),  # 0 asks for the chosen token's
    "min_p": [0],
    "min_tokens": [0],
    "mm_processor_kwargs": [{}],
    "modalities": [["text"]],
    "n": [1],
    "parallel_tool_calls": [False, True],
    "presence_penalty": [0],
    "priority": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "return_tokens_as_token_ids": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "stop_token_ids": [[]],
    "store": [False],
    "structured_outputs": [{}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],  # with no tools, auto is none
    "tools": [[]],
    "top_k": [0, -1],
    "top_logprobs": [0],
    "truncation_side": ["left", "right"],  # with no `truncate_prompt_tokens`
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "vllm_xargs": [{}],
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
COMPLETION: Neutral = {**_GENERATION, "add_special_tokens": [True]}
CHAT: Neutral = {**_GENERATION, "add_special_tokens": [False]}
STREAM_OPTIONS: Neutral = {"continuous_usage_stats": [False], "include_obfuscation": [False]}
# Clients send back the assistant's message as they got it.
MESSAGE: Neutral = {
    "annotations": [[]],
    "name": [""],
    "reasoning": [""],
    "reasoning_content": [""],
    "refusal": [""],
    "tool_calls": [[]],
}
LOAD_ADAPTER: Neutral = {"is_3d_lora_weight": [False]}
UNLOAD_ADAPTER = _never_in_the_text("lora_int_id")
