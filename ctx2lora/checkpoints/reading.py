"""Choosing the reader for a checkpoint's format, and packing its quantised layers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ctx2lora.checkpoints.accounting import ROUNDING_PARTS
from ctx2lora.checkpoints.checkpoint import FLOATS, Stored, StoredLayer
from ctx2lora.checkpoints.destinations import KeyMap
from ctx2lora.checkpoints.experts import find_stacks
from ctx2lora.checkpoints.formats.bitsandbytes import Bitsandbytes
from ctx2lora.checkpoints.formats.common import LeftToTransformers, QuantFormat, as_tensor
from ctx2lora.checkpoints.formats.compressed_tensors import CompressedTensors
from ctx2lora.checkpoints.formats.gptq import Awq, Gptq
from ctx2lora.checkpoints.formats.microscaled import BlockFp8, Mxfp4
from ctx2lora.checkpoints.formats.rounding import to_integers
from ctx2lora.errors import Ctx2LoraError

_FORMATS: dict[str, Callable[[Mapping[str, Any]], QuantFormat]] = {
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": BlockFp8,
    "mxfp4": Mxfp4,
}


def choose_format(settings: Mapping[str, Any]) -> QuantFormat:
    is_old = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = "bitsandbytes" if is_old else settings.get("quant_method")
    if method not in _FORMATS:
        raise LeftToTransformers(f"the quant_method {method!r}")
    return _FORMATS[method](settings)


def take_quantised(
    tensors: dict[str, Stored], format_: QuantFormat, key_map: KeyMap, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Packs the quantised layers, and removes their parts from `tensors`.

    What remains there is the float tensors, and any layer that the model lacks.
    """
    names, taken = sorted(tensors), {}
    prefixes = dict.fromkeys(filter(None, [format_.layer_prefix(n, tensors[n]) for n in names]))
    layers = [StoredLayer(prefix, tensors, names) for prefix in prefixes]
    stacks = find_stacks([layer.name for layer in layers], key_map)
    experts = {key for stack in stacks for expert in stack.keys for key in expert}
    for layer in layers:
        if (target := key_map.target(layer.name)) is not None:
            layer.is_transposed = isinstance(key_map.holder(target)[0], Conv1D)
            if layer.is_stack:
                shape = layer.shape("weight") if "weight" in layer.parts else ()
                layer.is_transposed = key_map.is_transposed(target, shape)
        elif layer.name not in experts:
            continue
        matrices = [as_tensor(each, dtype) for each in format_.read(layer)]
        layer.check_all_read(ROUNDING_PARTS)
        weight = torch.stack(matrices) if layer.is_stack else matrices[0]
        taken[layer.name] = weight.mT if layer.is_transposed else weight
        for name in layer.parts.values():
            del tensors[name]
    for name in list(tensors):  # so that transformers does not log a long table of them
        if name.rpartition(".")[2] in ROUNDING_PARTS and key_map.target(name) is None:
            del tensors[name]
    return taken


def check_dense(tensors: Mapping[str, Stored], key_map: KeyMap) -> None:
    """Refuses codes that no reader has taken, which transformers would cast and use as weights."""
    for name, stored in tensors.items():
        if stored.dtype not in (*FLOATS, torch.float64) and (target := key_map.target(name)):
            module, part = key_map.holder(target)
            if getattr(module, part).is_floating_point() and part in module._parameters:
                raise Ctx2LoraError(f"{name} is quantised, but its scales are missing or unknown")


def rounded(name: str, floats: Tensor, bits: int, key_map: KeyMap, dtype: torch.dtype) -> Tensor:
    """Packs a float tensor for `quantize`, or returns it as it is if it is not a large weight."""
    target = key_map.target(name)
    if target is None or floats.dim() not in (2, 3):
        return floats
    if (target_bits := key_map.bits(target, bits)) is None:
        return floats
    if key_map.is_transposed(target, floats.shape):
        return to_integers(floats.mT, target_bits, dtype).mT
    return to_integers(floats, target_bits, dtype)
