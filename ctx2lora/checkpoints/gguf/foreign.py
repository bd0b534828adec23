"""Checks on a GGUF file whose architecture we leave to transformers' reader.

That reader silently skips the settings and tensors that it has no name for, so we look for them.
"""

import math
from collections.abc import Iterator
from typing import Any

from ctx2lora.checkpoints.gguf.config import layer_count
from ctx2lora.checkpoints.gguf.file import GgufFile
from ctx2lora.checkpoints.gguf.settings import GgufSettings
from ctx2lora.checkpoints.gguf.stored_forms import tensor_names
from ctx2lora.errors import Ctx2LoraError

# These settings need no check, because the tensors would not fit if they were read wrongly.
_SIZES = ("_length", "_length_swa", "head_count_kv", "_size", "shared_kv_layers")


def corrections(config: Any) -> dict[str, Any]:
    """Fields of the config that follow from the architecture, and that transformers gets wrong."""
    if config.model_type != "t5":
        return {}
    # It reads only T5 1.1 and Flan-T5, but gives them the first T5's ReLU and its scaled head.
    activation = {"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu_new"}
    return activation | {"scale_decoder_outputs": False}


def check_model(file: GgufFile, model: Any) -> None:
    _check_settings(GgufSettings(file.fields), model.config)
    _check_tensors(file, model)


def _check_settings(settings: GgufSettings, config: Any) -> None:
    """Looks for each setting's value in the whole config, since fields' names vary by family."""
    values = [*_values(config.to_dict()), *_rotary_widths(config)]
    layer_count(settings)
    for key, value in settings.unused().items():
        if key.endswith(_SIZES) or isinstance(value, list) or value == "none":
            continue
        if not any(_is_same(value, each) for each in values):
            raise Ctx2LoraError(f"it passes over {settings.name(key)}, which is {value!r:.40}")


def _rotary_widths(config: Any) -> list[int]:
    """The number of rotated dimensions, as the file states it. A config states a fraction."""
    fields = config.to_dict()
    if not (heads := fields.get("num_attention_heads")):
        return []
    width = fields.get("head_dim") or fields["hidden_size"] // heads
    share = (fields.get("rope_parameters") or {}).get("partial_rotary_factor", 1)
    return [int(width * share)]


def _values(field: Any) -> Iterator[Any]:
    if isinstance(field, dict):
        for each in field.values():
            yield from _values(each)
    else:
        yield field


def _is_same(stored: Any, field: Any) -> bool:
    if isinstance(stored, float) and type(field) in (int, float):
        return math.isclose(stored, field, rel_tol=1e-6)
    return bool(type(stored) is type(field) and stored == field)


def _check_tensors(file: GgufFile, model: Any) -> None:
    """Compares the total numbers of values, because transformers splits and joins tensors."""
    settings = GgufSettings(file.fields)
    layers = layer_count(settings)
    left_out = tuple(f"blk.{n}." for n in range(layers, settings.required("block_count")))
    stored = {name: each for name, each in file.tensors.items() if not name.startswith(left_out)}
    state = model.state_dict(keep_vars=True)
    held = state.values() if "output.weight" in stored else set(state.values())
    if sum(math.prod(each.shape) for each in stored.values()) > sum(t.numel() for t in held):
        names = tensor_names(settings.architecture, layers)
        used = {names.get_name(key, try_suffixes=(".weight", ".bias")) for key in state}
        unused = min(stored.keys() - used, key=lambda name: ("_exps" in name, name), default="some")
        raise Ctx2LoraError(f"it passes over tensors of the file, such as {unused}")
