"""Decode attention on the CPU, for layers that use transformers' "sdpa".

We wrap that entry of its attention table, and act only for the layers of patched models. An entry
under a new name would not do: model code compares the name with "sdpa".
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ctx2lora.model.patch.overrides import kernels_can_replace
from ctx2lora_kernels.attention import decode_op, span_attention
from ctx2lora_kernels.backends import choose_backend

_MARK, _PACKING = "_ctx2lora_attention", "_ctx2lora_packing"
_stock: Callable[..., Any] = sdpa_attention_forward

# With any other option set, the stock function runs.
_HARMLESS_OPTIONS = frozenset(
    [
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
    ]
)


class Pages(NamedTuple):
    """A paged cache, as `paged_decoder_layers_` takes it."""

    by_layer: Mapping[int, list[Tensor]]
    writes: Tensor
    reads: Tensor


class Packing(NamedTuple):
    spans: Tensor
    options: Collection[str]  # those that only serve the cache
    pages: Pages | None


def fuse_attention(modules: Iterable[nn.Module]) -> list[nn.Module]:
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is _stock:  # and not someone else's replacement
        ALL_ATTENTION_FUNCTIONS["sdpa"] = _attention
    layers = [module for module in modules if hasattr(module, "is_causal")]
    for layer in layers:
        setattr(layer, _MARK, True)
    return layers


def unfuse_attention(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        vars(layer).pop(_MARK, None)


def can_use_spans(model: Any) -> bool:
    return bool(model.device.type == "cpu") and choose_backend(next(model.parameters())) == "cpp"


def mark_packed(mask: Tensor | None, options: Collection[str], pages: Pages | None) -> None:
    """For the additive mask of a packed batch, in which each token sees one run of keys.

    Attention then skips the other requests' keys. Where the mark is lost, the mask does the same.
    """
    if mask is not None and mask.is_cpu:
        is_visible = mask[0, 0] == 0
        starts = is_visible.max(1).indices
        spans = torch.stack([starts, starts + is_visible.sum(1)], 1).int()
        setattr(mask, _PACKING, Packing(spans, options, pages))


def packing_of(mask: Tensor | None) -> Packing | None:
    return getattr(mask, _PACKING, None)


def is_plain_sdpa(config: Any, mask: Tensor | None, options: Mapping[str, Any]) -> bool:
    """Whether a layer would come to our entry, and these options would not turn it away."""
    is_ours = ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation) is _attention
    return is_ours and _are_harmless(options, packing_of(mask))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **options: Any,
) -> Any:
    packing = packing_of(attention_mask)
    if (
        hasattr(module, _MARK)
        and query.is_cpu
        and not args
        and _are_harmless(options, packing)
        and (packing is not None or _is_decode_step(query, key, value, attention_mask))
        and kernels_can_replace(query, key, value)
        and choose_backend(query) == "cpp"
    ):
        scale = options.get("scaling")
        scale = query.shape[3] ** -0.5 if scale is None else scale
        if packing is not None:
            return span_attention(query, key, value, packing.spans, scale), None
        return decode_op("cpp", query, key, value, attention_mask, scale), None
    return _stock(module, query, key, value, attention_mask, *args, **options)


def _are_harmless(options: Mapping[str, Any], packing: Packing | None) -> bool:
    for_cache = packing.options if packing else ()
    # torch 2.11 cannot compile a difference of sets.
    return all(
        name in _HARMLESS_OPTIONS or name in for_cache or _is_off(option)
        for name, option in options.items()
    )


def _is_off(option: Any) -> bool:
    return option is None or (isinstance(option, (int, float)) and not option)


def _is_decode_step(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if query.dim() != 4 or query.shape[2] != 1 or key.shape[:3] != value.shape[:3]:
        return False
    if key.shape[0] != query.shape[0] or query.shape[1] % key.shape[1]:
        return False
    return mask is None or (mask.dtype == torch.bool and mask.shape[1:] == (1, 1, key.shape[2]))
