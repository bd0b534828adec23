"""What a PEFT `adapter_config.json` means: ranks, scales, targets, and what we must refuse."""

import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ctx2lora.adapters.patterns import Patterns
from ctx2lora.errors import Ctx2LoraError

# Fields that do not change what a trained adapter computes in evaluation mode. The tensors that
# `task_type` and `ensure_weight_tying` bring along are judged by their keys.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config",
    "fan_in_fan_out", "inference_mode", "lora_dropout", "megatron_core", "merge_weights",
    "monteclora_config", "peft_type", "peft_version", "qalora_group_size", "revision",
    "runtime_config", "task_type", "transformers_version", "velora_config",
    # These configure an initialisation, and `init_lora_weights` says whether it was used.
    "astra_config", "corda_config", "loftq_config", "lora_ga_config",
}  # fmt: skip
_NOTES = "unsloth_"  # the prefix of the fields in which Unsloth records how it trained

_UNSUPPORTED = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "megatron_config": "Megatron's parallel layers",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
}

# Every other initialisation also changes the base weights.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _one_or_list(kind: type) -> Callable[[Any], bool]:
    return lambda value: all(type(item) is kind for item in _as_list(value))


def _is_list(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is not kind and _one_or_list(kind)(value)


def _map_to(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or (type(value) is dict and all(map(check, value.values())))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


_FIELD_TYPES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "r": (_is_rank, "a positive integer"),
    "lora_alpha": (_is_number, "a number"),
    **dict.fromkeys(
        ("use_rslora", "use_dora", "lora_bias"),
        (lambda value: value in (None, True, False), "true or false"),
    ),
    "bias": (lambda v: v in (None, "none", "all", "lora_only"), "none, all or lora_only"),
    "modules_to_save": (_is_list(str), "a list of strings"),
    "trainable_token_indices": (
        lambda value: _is_list(int)(value) or _map_to(_is_list(int))(value),
        "a list of integers, or a map to such lists",
    ),
    "rank_pattern": (_map_to(_is_rank), "a map to positive integers"),
    "alpha_pattern": (_map_to(_is_number), "a map to numbers"),
    "target_modules": (_one_or_list(str), "a string or a list of strings"),
    "target_parameters": (_is_list(str), "a list of strings"),
    "exclude_modules": (_one_or_list(str), "a string or a list of strings"),
    "layers_pattern": (_one_or_list(str), "a string or a list of strings"),
    "layers_to_transform": (_one_or_list(int), "an integer or a list of integers"),
}


class LoraConfig:
    """A config that we can honour in full. Module paths have no `base_model.model.` prefix."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        if "peft_type" not in fields and fields.keys() & {"lora_parameters", "fine_tune_type"}:
            raise Ctx2LoraError("this is mlx-lm's format; convert it to PEFT's")
        if fields.get("peft_type") != "LORA":
            raise Ctx2LoraError(
                f"peft_type is {fields.get('peft_type')!r}; only 'LORA' is supported"
            )
        for name, value in fields.items():
            _check_field(name, value)
        self.fields = dict(fields)
        self._ranks = self._overrides("rank_pattern")
        self._alphas = self._overrides("alpha_pattern")
        self._targets = self._matcher("target_modules")
        self.targets_parameter = self._matcher("target_parameters")
        self._excluded = self._matcher("exclude_modules")
        if containers := _as_list(fields.get("layers_pattern") or None):
            numbered = containers, r"(?:^|.*?\.){}\.(?P<number>\d+)\."
        else:
            numbered = [""], r".*?\.[^.]*\.(?P<number>\d+)\."
        self._layer_numbers = Patterns("layers_pattern", *numbered)

    def rank(self, path: str) -> int:
        return int(_overridden(*self._ranks, path, self.fields.get("r", 8)))

    def scale(self, path: str) -> float:
        alpha = _overridden(*self._alphas, path, self.fields.get("lora_alpha", 8))
        rank = self.rank(path)
        return alpha / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)

    def targets(self, path: str) -> bool | None:
        """Whether PEFT adapts this module. None where the config leaves that to PEFT's defaults."""
        targets = self.fields.get("target_modules")
        if self._excluded(path) or self.saves(path):
            return False
        if targets is None and self.fields.get("target_parameters"):
            return False
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return None
        layers = _as_list(self.fields.get("layers_to_transform"))
        if isinstance(targets, str) or path in targets or not layers:
            return self._targets(path)
        found = self._layer_numbers.first_match(path)
        return self._targets(path) and found is not None and int(found[1]["number"]) in layers

    def saves(self, path: str) -> bool:
        """Whether the module is, or lies in, one of `modules_to_save`."""
        return any(f".{name}." in f".{path}." for name in self.fields.get("modules_to_save") or ())

    def token_indices(self, path: str) -> list[int] | None:
        listed = self.fields.get("trainable_token_indices")
        if isinstance(listed, dict):
            fitting = (v for name, v in listed.items() if f".{path}".endswith(f".{name}"))
            listed = next(fitting, None)
        return listed or None

    @property
    def trained_tokens(self) -> int:
        """The highest of `trainable_token_indices` plus one, or 0 if there are none."""
        listed = self.fields.get("trainable_token_indices") or []
        lists = listed.values() if isinstance(listed, dict) else [listed]
        return max((index + 1 for indices in lists for index in indices or ()), default=0)

    def _overrides(self, field: str) -> tuple[Patterns, list[float]]:
        values = self.fields.get(field) or {}
        return Patterns(field, values, r"(.*\.)?({})$"), list(values.values())

    def _matcher(self, field: str) -> Callable[[str], bool]:
        value = self.fields.get(field)
        if isinstance(value, str):
            return partial(_matches_whole, Patterns(field, [value]))
        return partial(_ends_with, tuple(f".{name}" for name in value or []))


def _matches_whole(pattern: Patterns, path: str) -> bool:
    return pattern.first_match(path, whole=True) is not None


def _ends_with(suffixes: tuple[str, ...], path: str) -> bool:
    return f".{path}".endswith(suffixes)


def _check_field(name: str, value: Any) -> None:
    if name in _FIELD_TYPES:
        is_valid, expected = _FIELD_TYPES[name]
        if not is_valid(value):
            raise Ctx2LoraError(f"{name} must be {expected}, not {value!r:.60}")
    elif name == "init_lora_weights":
        if (value.lower() if isinstance(value, str) else value) not in _PLAIN_INITIALISATIONS:
            raise Ctx2LoraError(
                f"init_lora_weights={value!r} needs altered base weights; convert it to plain LoRA "
                "with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)"
            )
    elif value and name in _UNSUPPORTED:
        raise Ctx2LoraError(f"{name} ({_UNSUPPORTED[name]}) is not supported; run it with PEFT")
    elif value and name not in _HARMLESS and not name.startswith(_NOTES):
        raise Ctx2LoraError(
            f"the unknown field {name!r} is switched on, and may change the result; "
            "if it does not, remove it from the config"
        )


def _overridden(patterns: Patterns, values: list[float], path: str, default: float) -> float:
    found = patterns.first_match(path)
    return default if found is None else values[found[0]]
