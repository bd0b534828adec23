"""The models whose shapes a card is timed and tuned on. Their weights are random."""

from functools import cache
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from ctx2lora_kernels.quant import as_weight
from ctx2lora_kernels.testing.packed_cases import SAMPLE_ROWS, random_packed, tiled

_LLAMA = {"intermediate_size": 14_336, "num_key_value_heads": 8, "vocab_size": 128_256}
_QWEN = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN |= {"hidden_size": 2048, "num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True}
_TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TINY |= {"intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}

DENSE, MOE = "Llama-8B", "Qwen3-30B-A3B, 4 layers"
INT4, FP8 = "Q4_0", "block FP8"
# `quantize="int4"` gives the head and the embedding 8 bits. FP8 checkpoints leave them in floats.
_TABLE_SCHEMES = {INT4: "Q8_0"}


def model_config(name: str, is_tiny: bool = False) -> Any:
    """A tiny one is for rehearsing in Triton's interpreter."""
    if name == DENSE:
        sizes = _TINY if is_tiny else _LLAMA
        return transformers.LlamaConfig(**sizes, max_position_embeddings=8192)
    few_experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    sizes = _TINY | few_experts if is_tiny else _QWEN | {"num_hidden_layers": 4}
    return transformers.Qwen3MoeConfig(**sizes)


def random_model(
    name: str,
    scheme: str | None,
    device: torch.device,
    dtype: torch.dtype,
    layers: int | None = None,
    is_tiny: bool = False,
) -> Any:
    """With a `scheme`, the dense model is packed, and its floats never take memory."""
    config = model_config(name, is_tiny)
    config.num_hidden_layers = min(config.num_hidden_layers, layers or config.num_hidden_layers)
    with init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    packed = cache(random_packed)

    def weight(shape: torch.Size, scheme: str | None) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=dtype, device=device)
        if scheme:
            sample = packed(scheme, (SAMPLE_ROWS, shape[1]), dtype, device)
            return tiled(as_weight(sample), shape, dtype, device)
        return torch.empty(shape, dtype=dtype, device=device).normal_(std=config.initializer_range)

    for module in model.modules():
        own_scheme = _TABLE_SCHEMES.get(scheme or "") if module in tables else scheme
        for key, empty in list(module.named_parameters(recurse=False)):
            setattr(module, key, nn.Parameter(weight(empty.shape, own_scheme), False))
    return model.to(device).eval()
