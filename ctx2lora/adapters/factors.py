"""An adapter as the kernels' `LoraWeights`, where that needs no model."""

from collections.abc import Mapping

import torch

from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.gguf_lora import GgufLoraConfig
from ctx2lora.adapters.in_memory import check_pair
from ctx2lora.adapters.keys import B_BIAS, EMBEDDING_A, EMBEDDING_B, MAGNITUDE, A, B, Parts
from ctx2lora.adapters.residents import check_finite
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora_kernels.lora import MAX_RANK, LoraWeights

_NEEDS_A_MODEL = {
    "use_dora": "DoRA's gains come from the base weights",
    "target_parameters": "only a model tells how the factors of target_parameters are arranged",
    "modules_to_save": "it replaces the modules in modules_to_save",
    "trainable_token_indices": "it replaces the embeddings in trainable_token_indices",
}
_OTHER_PARTS = {
    MAGNITUDE: _NEEDS_A_MODEL["use_dora"],
    **dict.fromkeys((EMBEDDING_A, EMBEDDING_B), "it adapts an embedding"),
}


def lora_factors(config: LoraConfig, modules: Mapping[str, Parts]) -> dict[str, LoraWeights]:
    """By module path. It raises unless these are all that the adapter does."""
    if isinstance(config, GgufLoraConfig) and config.paired_paths(modules):
        raise _more_than_factors(
            "its q and k are in llama.cpp's order, which only a model can undo"
        )
    for field, cause in _NEEDS_A_MODEL.items():
        if config.fields.get(field):
            raise _more_than_factors(cause)
    factors = {}
    for path, parts in modules.items():
        with prefixed(path):
            factors[path] = _module_factors(config, path, parts)
    return factors


def _module_factors(config: LoraConfig, path: str, parts: Parts) -> LoraWeights:
    expected = {A, B, B_BIAS} if config.fields.get("lora_bias") else {A, B}
    if others := parts.keys() - expected:
        raise _more_than_factors(_OTHER_PARTS.get(min(others), f"it holds a {min(others)}"))
    if config.targets(path) is False:
        raise Ctx2LoraError("the adapter has factors for it, but its config does not target it")
    check_pair(parts, A, B, rank := config.rank(path))
    if rank > MAX_RANK:
        raise Ctx2LoraError(f"rank {rank} is above the limit of {MAX_RANK}")
    if any(parts[name].shape[2:].numel() > 1 for name in (A, B)):
        raise _more_than_factors("it adapts a convolution that is larger than 1x1, or experts")
    for name, tensor in parts.items():
        check_finite(name, tensor, torch.float32)
    a, b, scale, bias = parts[A].flatten(1), parts[B].flatten(1), config.scale(path), None
    if B_BIAS in expected:
        if B_BIAS not in parts or parts[B_BIAS].numel() != len(b):
            raise Ctx2LoraError(f"lora_bias calls for a {B_BIAS} of {len(b)} numbers")
        bias = scale * parts[B_BIAS].float().flatten()
    return LoraWeights(a.clone(), b.clone(), scale, bias=bias)


def _more_than_factors(cause: str) -> Ctx2LoraError:
    return Ctx2LoraError(f"the adapter is more than factors: {cause}; use a MultiLoraModel")
