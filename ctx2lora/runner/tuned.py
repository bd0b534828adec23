"""Whether `ctx2lora tune` has been run for a model on this card."""

import hashlib
import shlex
from typing import Any

import torch
from torch import Tensor

from ctx2lora_kernels.core import HAS_TRITON, WORKLOAD, current_card, table_for
from ctx2lora_kernels.quant import PackedTensor


def weight_kind(weight: Tensor) -> str:
    """All that a kernel's choice may depend on: the shape, and how it is packed."""
    if not isinstance(weight, PackedTensor):
        return str(list(weight.shape))
    parts = (each.dtype if isinstance(each, Tensor) else each for each in weight.weight[:-1])
    return str([*weight.shape, *parts])


def model_kind(model: Any) -> str:
    """A name for models that run the same kernels, whatever their values and their depth."""
    kinds = sorted({weight_kind(each) for each in model.parameters() if each.dim() > 1})
    digest = hashlib.sha256(str(kinds).encode()).hexdigest()[:8]
    return f"{model.config.model_type} {str(model.dtype).removeprefix('torch.')} {digest}"


def tuning_advice(model: Any) -> str:
    """Words to be appended to the engine's path, if the card's table has nothing for the model."""
    if model.device.type != "cuda" or not HAS_TRITON:
        return ""
    with torch.cuda.device(model.device):
        entries, kind = table_for(current_card().name).entries, model_kind(model)
    if any(key.kernel == WORKLOAD and key.shape.startswith(kind) for key in entries):
        return ""
    command = f"ctx2lora tune {shlex.quote(model.name_or_path or 'MODEL')}"
    return f"; not tuned on this card: run `{command}`, with the same --dtype and --quantize"
