"""The dtype of a checkpoint's routed experts, which may differ from that of its other layers."""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

WEIGHT_BYTES = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "fp8": 1,
    "int8": 1,
    "fp4": 0.5,
    "int4": 0.5,
}

# The first that fits counts: W4A8_NVFP4_FP8 and w4afp8 name the activations' dtype too.
_ALGORITHMS = {"fp4": "fp4", "int4": "w4|int4", "fp8": "fp8", "int8": "w8|int8"}
_EXCLUSIONS = ("ignore", "exclude", "exclude_modules", "ignored_layers", "modules_to_not_convert")
# A config names modules by paths, globs or regular expressions. We read these as words and never
# run them, since the modules' real paths are not in the config.
_ROUTED = re.compile(r"(?<!shared_)(?<!shared\\_)experts")
_NOT_ROUTED = re.compile(r"mtp|shared|attn|attention|vision|visual|lm_head|embed|router|gate\W*$")
_NEGATION = re.compile(r"\(\?<?![^)]{0,200}\)")
_LAYER = re.compile(r"layers\\?\.([0-9]{1,9})\b")


def expert_dtype(
    config: Mapping[str, Any], hf_quant_config: Mapping[str, Any], moe_layers: Sequence[int]
) -> str | None:
    """A key of WEIGHT_BYTES, or None for a quantisation that we cannot size.

    `hf_quant_config` is the content of the JSON file of that name. Where the MoE layers differ,
    the dtype that most of them have counts.
    """
    if stated := _algorithm_dtype(config.get("expert_dtype")):
        return stated
    floats = str(config.get("dtype") or config.get("torch_dtype"))
    floats = floats if floats in WEIGHT_BYTES else "bfloat16"
    in_config = config.get("quantization_config") or config.get("compression_config") or {}
    packing = {**(hf_quant_config.get("quantization") or hf_quant_config)}
    packing |= {key: value for key, value in in_config.items() if value}
    default = _by_default(packing, floats)
    by_layer: dict[int, str | None] = dict.fromkeys(moe_layers, default)
    for target, dtype in _by_module(packing, floats):
        if not _ROUTED.search(_NEGATION.sub("", target)) or "mtp" in target:
            continue
        if (layer := _LAYER.search(target)) is None:
            by_layer.update((number, dtype) for number in moe_layers)
        elif int(layer[1]) in by_layer:
            by_layer[int(layer[1])] = dtype
    return statistics.mode(by_layer.values())


def _by_default(packing: Mapping[str, Any], floats: str) -> str | None:
    """The dtype of experts that nothing in the config names."""
    if groups := packing.get("config_groups"):
        # As in compressed-tensors, a pattern comes before a class such as Linear.
        found = [
            (target.isidentifier(), _group_dtype(group, floats))
            for group in groups.values()
            for target in _targets(group)
            if _may_cover_experts(target)
        ]
        return min(found, key=lambda pair: pair[0])[1] if found else floats
    if dtype := _algorithm_dtype(packing.get("quant_algo") or packing.get("quant_method")):
        return dtype
    if quark := packing.get("global_quant_config"):
        return _algorithm_dtype(quark["weight"]["dtype"])
    if packing.get("load_in_4bit") or packing.get("load_in_8bit"):
        return "int4" if packing.get("load_in_4bit") else "int8"
    if bits := packing.get("bits") or packing.get("w_bit"):
        return _bits_dtype(bits, "fp" in str(packing.get("data_type")), floats)
    is_quantised = packing.get("quant_algo") or packing.get("quant_method")
    return None if is_quantised and not packing.get("quantized_layers") else floats


def _by_module(packing: Mapping[str, Any], floats: str) -> Iterator[tuple[str, str | None]]:
    """Each name or pattern in the config with its dtype. A later one overrules an earlier one."""
    for group in (packing.get("config_groups") or {}).values():
        yield from ((target, _group_dtype(group, floats)) for target in _targets(group))
    for target, scheme in (packing.get("quantized_layers") or {}).items():
        yield target, _algorithm_dtype(scheme.get("quant_algo"))
    for key in _EXCLUSIONS:
        yield from ((target, floats) for target in packing.get(key) or ())


def _targets(group: Mapping[str, Any]) -> Sequence[str]:
    return list(group.get("targets") or ["Linear"])


def _may_cover_experts(target: str) -> bool:
    """Whether it is a class or a pattern that is not plainly for another part of the model."""
    target = _NEGATION.sub("", target)
    is_general = target.isidentifier() or target.startswith("re:") or "*" in target
    return is_general and "experts" not in target and not _NOT_ROUTED.search(target.lower())


def _group_dtype(group: Mapping[str, Any], floats: str) -> str | None:
    weights = group.get("weights") or {}
    return _bits_dtype(weights.get("num_bits") or 16, weights.get("type") == "float", floats)


def _bits_dtype(bits: object, is_float: bool, floats: str) -> str | None:
    if bits in (4, 8):
        return f"{'fp' if is_float else 'int'}{bits}"
    return floats if bits == 16 else None


def _algorithm_dtype(name: object) -> str | None:
    text = str(name).lower()
    return next((dtype for dtype, words in _ALGORITHMS.items() if re.search(words, text)), None)
