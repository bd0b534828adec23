"""Checks of a state dict and a config that a program hands over, and that no file has vetted."""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.keys import EMBEDDING_A, EMBEDDING_B, LORA_PARTS, A, B, Parts
from ctx2lora.errors import Ctx2LoraError, brief, prefixed, reported_as

_LORA_NAME = re.compile(r"(^|\.)lora[._]|\.(alpha|lora)$", re.IGNORECASE)


def copied_tensors(state_dict: object) -> dict[str, Tensor]:
    """Copies in CPU memory, so that the trainer may go on changing its own."""
    if not isinstance(state_dict, Mapping):
        raise Ctx2LoraError(f"state_dict must map names to tensors, not be {brief(state_dict)}")
    for key, value in state_dict.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise Ctx2LoraError(f"state_dict has {brief(value)} under {brief(key)}, not a tensor")
        is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
        if not is_plain or value.is_meta or value.is_nested:
            raise Ctx2LoraError(
                f"the tensor {brief(key)} is sharded, quantised, sparse or on the meta device; "
                "gather it into a plain tensor"
            )
    options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
    with torch.inference_mode(False):
        return {key: value.detach().to("cpu", **options) for key, value in state_dict.items()}


def config_fields(config: Any) -> dict[str, Any]:
    """The fields as `adapter_config.json` would hold them, from a dict or from PEFT's class."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise Ctx2LoraError(f"config must be a dict or a peft.LoraConfig, not {brief(config)}")
    with reported_as("the config cannot be saved as JSON", TypeError, ValueError):
        return {"peft_type": "LORA"} | dict(json.loads(json.dumps(dict(fields), default=_plain)))


def _plain(value: Any) -> Any:
    """PEFT keeps its targets in a set, and a converter may give NumPy's or PyTorch's numbers."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds {brief(value)}")


def check_modules(config: LoraConfig, modules: Mapping[str, Parts]) -> None:
    """Refuses the keys and shapes that are wrong for any model. Loading finds the others."""
    # These options make the rank depend on the module's path in the model, or on its experts.
    has_one_rank = not (config.fields.get("rank_pattern") or config.fields.get("target_parameters"))
    for path, parts in modules.items():
        for key in (f"{path}.{part}" for part in parts if part not in LORA_PARTS):
            if _LORA_NAME.search(".".join(key.split(".")[-2:])):
                raise Ctx2LoraError(f"the key {brief(key)} is not PEFT's, such as q_proj.{A}")
        with prefixed(path):
            for pair in ((A, B), (EMBEDDING_A, EMBEDDING_B)):
                if not parts.keys().isdisjoint(pair):
                    check_pair(parts, *pair, config.rank(path) if has_one_rank else None)


def check_pair(parts: Parts, first: str, second: str, rank: int | None) -> None:
    if missing := {first, second} - parts.keys():
        raise Ctx2LoraError(f"{missing.pop()} is missing")
    a, b = list(parts[first].shape), list(parts[second].shape)
    if a[0] != b[1]:
        raise Ctx2LoraError(f"{first} {a} and {second} {b} are not [rank, in] and [out, rank]")
    if rank not in (None, a[0]):
        raise Ctx2LoraError(f"{first} is {a}, but the config's rank is {rank}")
