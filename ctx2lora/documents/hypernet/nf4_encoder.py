"""The encoder as the Doc-to-LoRA authors run it: linear layers in bitsandbytes' NF4."""

import warnings

import torch
from torch import nn

from ctx2lora.checkpoints.formats.rounding import to_nf4
from ctx2lora.documents.stacks import Stack
from ctx2lora.model.bind.base_tensors import is_plain
from ctx2lora_kernels.quant import Form, PackedTensor


@torch.no_grad()
def in_nf4(encoder: Stack, depth: int) -> Stack:
    """A copy with the first blocks quantised. It shares every other tensor."""
    blocks = nn.ModuleList(encoder.blocks[:depth])
    weights = [each.weight for each in blocks.modules() if isinstance(each, nn.Linear)]
    packed = [each.weight.form for each in weights if isinstance(each, PackedTensor)]
    if packed or not all(map(is_plain, weights)):
        if set(packed) != {Form.TABLE4}:
            warnings.warn(
                "the encoder should run in NF4, but the model is offloaded or quantised already; "
                "it runs as it is, so adapters may differ somewhat from the authors'",
                stacklevel=4,
            )
        return encoder
    return encoder.copy(
        {id(each): nn.Parameter(to_nf4(each, each.dtype), False) for each in weights}
    )
