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

from ctx2lora.model.patch.overrides import kernels_can_replace
from ctx2lora_kernels.attention import beats_sdpa_on_cpu, causal_attention, decode_op
from ctx2lora_kernels.core import choose_backend, needs_grad

_MARK = "_ctx2lora_attention"
_SHORT_ROW = 192  # tokens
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


def fuse_attention(modules: Iterable[nn.Module]) -> list[nn.Module]:
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is _stock:  # we leave someone else's replacement alone
        ALL_ATTENTION_FUNCTIONS["sdpa"] = _attention
    layers = [module for module in modules if hasattr(module, "is_causal")]
    for layer in layers:
        setattr(layer, _MARK, True)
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
        and kernels_can_replace(query, key, value)
        and choose_backend(query) == "cpp"
    ):
        scale = options.get("scaling")
        scale = query.shape[3] ** -0.5 if scale is None else scale
        if _is_decode_step(query, key, attention_mask):
            return decode_op("cpp", query, key, value, attention_mask, scale), None
        is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
        if is_causal and attention_mask is None and _is_long_prompt(query, key, value):
            return causal_attention("cpp", query, key, value, scale), None
    is_plain = hasattr(module, _MARK) and not args and _are_harmless(options)
    if is_plain and _trains_faster_in_fp32(query, key, value, attention_mask):
        widened = (each.contiguous().float() for each in (query, key, value))
        out, weights = _stock(module, *widened, attention_mask, **options)
        return out.to(query.dtype), weights
    return _stock(module, query, key, value, attention_mask, *args, **options)


def _trains_faster_in_fp32(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """On a CPU, SDPA's backward pass is slow in fp16, and in bf16 on short rows."""
    if not query.is_cpu or not needs_grad((query, key, value)) or torch.is_autocast_enabled("cpu"):
        return False
    is_short = query.dtype == torch.bfloat16 and key.shape[-2] <= _SHORT_ROW
    return (is_short or query.dtype == torch.float16) and (mask is None or mask.dtype == torch.bool)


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
