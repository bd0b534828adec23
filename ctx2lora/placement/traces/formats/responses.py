"""Responses of vLLM and SGLang that carry their routed experts."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ctx2lora.errors import Ctx2LoraError, prefixed, reported_as, require_whole
from ctx2lora.placement.layouts import Ints
from ctx2lora.placement.traces.reading import Reading
from ctx2lora.placement.traces.records import RequestRouting, parse_array

_KEYS = ("meta_info", "sglext", "routed_experts", "custom_id", "error")
_UNROUTED = (
    "responses with no routed experts (failed, aborted, streamed, or served without "
    "--enable-return-routed-experts)"
)


def is_response(value: Mapping[str, Any]) -> bool:
    choices = value.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        return True
    return any(key in value for key in _KEYS) or value.get("object") == "error"


def parse_response(response: Mapping[str, Any], reading: Reading) -> Iterator[RequestRouting]:
    """Yields a request for each choice of the response."""
    arrays: list[Any]
    with reported_as("not a response of vLLM or SGLang", AttributeError, LookupError, TypeError):
        if "custom_id" in response:  # from `vllm run-batch`
            response = (response.get("response") or {}).get("body") or {}
        usage = response.get("meta_info") or response.get("usage") or {}
        holder = response.get("meta_info") or response.get("sglext") or {}
        choices = response.get("choices") or [response]
        if holder.get("routed_experts"):
            made = [_count(usage, "completion_tokens")] if len(choices) == 1 else [None]
            arrays = [_bare_array(holder["routed_experts"], usage, made[0], reading)]
        else:
            arrays = [_array(each.get("routed_experts")) for each in choices]
            made = [len(each["token_ids"]) if each.get("token_ids") else None for each in choices]
            if len(choices) == 1:
                made = [_count(usage, "completion_tokens") or made[0]]
            elif None in made:
                _check_one_prompt(arrays, usage)
        prompt = _count(usage, "prompt_tokens")
    for ids, tokens in zip(arrays, made, strict=True):
        if ids is None or not ids.size:
            reading.left_out[_UNROUTED] += 1
        elif tokens is None:
            yield parse_array(ids, prompt)
        else:  # from the end, since a request may ask to drop leading rows
            yield parse_array(ids, max(len(ids) - max(tokens - 1, 0), 0))


def load_array(file: Path | IO[bytes]) -> Any:
    # The header is Python source. When damaged it fails in many ways, and Python's parser warns.
    unreadable = reported_as("not readable as a NumPy array", Exception)
    with unreadable, warnings.catch_warnings(action="ignore"):
        return np.load(file, mmap_mode="r" if isinstance(file, Path) else None)


def _count(usage: Mapping[str, Any], key: str) -> int | None:
    return None if usage.get(key) is None else require_whole(key, usage[key], 0)


def _decoded(text: str) -> bytes:
    with reported_as("routed_experts is not base64", ValueError):
        return base64.b64decode(text, validate=True)


def _array(value: Any) -> Ints | None:
    """Decodes vLLM's form: a .npy file in base64, or offline a nested list."""
    if not value:
        return None
    try:
        ids = load_array(io.BytesIO(_decoded(value))) if isinstance(value, str) else np.array(value)
    except ValueError:
        ids = None
    if not isinstance(ids, np.ndarray) or ids.ndim != 3:
        raise Ctx2LoraError("routed_experts is not an array of [tokens, layers, k]")
    return ids


def _check_one_prompt(arrays: list[Ints | None], usage: Mapping[str, Any]) -> None:
    """The usage is a sum over the choices, which tells their phases only if they share a prompt."""
    prompt, made = _count(usage, "prompt_tokens"), _count(usage, "completion_tokens")
    if prompt is None or made is None or any(ids is None for ids in arrays):
        return
    if sum(len(ids) - prompt + 1 for ids in arrays if ids is not None) != made:
        raise Ctx2LoraError(
            "its choices have different prompts, or rows were dropped, so their prompts cannot be "
            'told from their outputs; send "return_token_ids": true'
        )


def _bare_array(text: str, usage: Mapping[str, Any], made: int | None, reading: Reading) -> Ints:
    """Decodes SGLang's form: int32 values in base64, with no shape."""
    if (layers := reading.model_layers) is None:
        raise Ctx2LoraError(
            "SGLang's routed_experts do not state their shape; give --model, or --model-layers"
        )
    data, prompt = _decoded(text), _count(usage, "prompt_tokens")
    rows = None if prompt is None or made is None else prompt + made - 1
    k = reading.top_k or (len(data) // (4 * layers * rows) if rows and rows > 0 else 0)
    found, rest = divmod(len(data), 4 * layers * k) if k else (0, 1)
    if reading.top_k is None and (rest or found != rows):
        raise Ctx2LoraError(
            f"{len(data) // 4} routed experts do not fill the rows of its tokens in {layers} "
            "layers; check --model-layers, and give --top-k if the request set "
            "routed_experts_start_len or has several choices"
        )
    if rest or (rows is not None and found > rows):
        raise Ctx2LoraError(
            f"{len(data) // 4} routed experts do not fit its tokens in {layers} layers of {k}; "
            "check --model-layers and --top-k"
        )
    ids = np.frombuffer(data, "<i4").reshape(-1, layers, k)
    with prefixed(f"read as {layers} layers (--model-layers) of {k} (--top-k)"):
        parse_array(ids[:64])  # a wrong shape shows as an expert that a token has twice
    return ids
