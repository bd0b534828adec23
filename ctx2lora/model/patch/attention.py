"""Attention on the CPU, for layers that use transformers' "sdpa".

We wrap that entry of its attention table, and act only for the layers of patched models. An entry
under a new name would not do: model code compares the name with "sdpa".
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.patch.overrides import kernels_can_replace, trains_on_cpu_kernels
from ctx2lora_kernels.attention import (
    AttentionWithGradients,
    beats_sdpa_on_cpu,
    causal_attention,
    decode_op,
)
from ctx2lora_kernels.core import choose_backend

_MARK = "_ctx2lora_attention"
_stock: Callable[..., Any] = sdpa_attention_forward

# With any other option set, the stock function runs.
_HARMLESS_OPTIONS = {
    "cache_position",
    "is_causal",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "scaling",
    "sliding_window",
    "use_cache",
}


def fuse_attention(modules: Iterable[nn.Module], current: CurrentBatch) -> list[nn.Module]:
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is _stock:  # we leave someone else's replacement alone
        ALL_ATTENTION_FUNCTIONS["sdpa"] = _attention
    layers = [module for module in modules if hasattr(module, "is_causal")]
    for layer in layers:
        setattr(layer, _MARK, current)
    return layers


def restore_attention_table() -> None:
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is _attention:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = _stock


def unfuse_attention(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        vars(layer).pop(_MARK, None)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **options: Any,
) -> Any:
    if (
        hasattr(module, _MARK)
        and query.is_cpu
        and not args
        and _are_harmless(options)
        and _have_plain_shapes(query, key, value)
    ):
        scale = options.get("scaling")
        scale = query.shape[3] ** -0.5 if scale is None else scale
        is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
        is_causal = bool(is_causal) and attention_mask is None
        if kernels_can_replace(query, key, value) and choose_backend(query) == "cpp":
            if _is_decode_step(query, key, attention_mask):
                return decode_op("cpp", query, key, value, attention_mask, scale), None
            if is_causal and _is_long_prompt(query, key, value):
                return causal_attention("cpp", query, key, value, scale), None
        elif trains_on_cpu_kernels(getattr(module, _MARK), query) and _are_whole_rows(
            query, key, attention_mask
        ):
            rule = attention_mask, is_causal, scale
            return AttentionWithGradients.apply(query, key, value, *rule), None
    return _stock(module, query, key, value, attention_mask, *args, **options)


def _are_harmless(options: Mapping[str, Any]) -> bool:
    # torch 2.11 cannot compile a difference of sets.
    return all(name in _HARMLESS_OPTIONS or _is_off(option) for name, option in options.items())


def _is_off(option: Any) -> bool:
    return option is None or (isinstance(option, (int, float)) and not option)


def _have_plain_shapes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.dim() != 4 or key.shape[:3] != value.shape[:3]:
        return False
    return key.shape[0] == query.shape[0] and query.shape[1] % key.shape[1] == 0


def _is_decode_step(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    if query.shape[2] != 1:
        return False
    return mask is None or (mask.dtype == torch.bool and mask.shape[1:] == (1, 1, key.shape[2]))


def _is_long_prompt(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the queries are those of all the keys, and enough for our kernel to be faster."""
    if not query.numel() or not query.dtype == key.dtype == value.dtype:
        return False
    is_whole = query.shape[2:] == key.shape[2:] == value.shape[2:]
    return is_whole and beats_sdpa_on_cpu(query.shape[2], query.dtype)


def _are_whole_rows(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    tokens = query.shape[2]
    has_plain_mask = mask is None or (
        mask.dtype == torch.bool and mask.shape[1:] == (1, tokens, tokens)
    )
    return key.shape[2] == tokens and has_plain_mask
