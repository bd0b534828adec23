"""Putting rows of transformers' caches side by side, as if they had been padded on the left."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import DynamicCache

_ATTENTION = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_RECURRENT = {
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


class CacheRow(NamedTuple):
    """One request's row in a cache that a batch shares."""

    cache: Any
    row: int
    rows: int  # in that cache
    length: int  # of its tokens, which come after any padding


def can_merge(cache: Any) -> bool:
    kinds = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
    return type(cache) is DynamicCache and kinds <= _ATTENTION | _RECURRENT


def has_keys(cache: Any) -> bool:
    return any(hasattr(layer, "keys") for layer in cache.layers)


def is_recurrent(cache: Any) -> bool:
    return any(type(layer).__name__ in _RECURRENT for layer in cache.layers)


def merged(rows: Sequence[CacheRow]) -> Any:
    """A cache with these rows. It is a new one unless they are all of one cache, in order."""
    first = rows[0].cache
    if all(r.cache is first and (r.row, r.rows) == (i, len(rows)) for i, r in enumerate(rows)):
        return first
    cache = copy.copy(first)
    cache.layers = [_merged_layer(rows, index) for index in range(len(first.layers))]
    return cache


def copy_row(row: CacheRow) -> CacheRow:
    """A copy of the row in a cache that shares nothing with the original."""
    cache = copy.deepcopy(row.cache) if row.rows == 1 else merged([row])
    return CacheRow(cache, 0, 1, row.length)


def _merged_layer(rows: Sequence[CacheRow], index: int) -> Any:
    layers = [row.cache.layers[index] for row in rows]
    layer, longest = copy.copy(layers[0]), max(row.length for row in rows)
    for name, value in vars(layer).items():
        sources = [(getattr(each, name), row) for each, row in zip(layers, rows, strict=True)]
        if name in ("keys", "values") and value is not None and value.numel():
            parts = [whole[row.row, :, -row.length :] for whole, row in sources]
            width = max(part.shape[1] for part in parts)
            value = torch.stack([F.pad(part, (0, 0, width - part.shape[1], 0)) for part in parts])
        elif name in ("conv_states", "recurrent_states"):
            value = {
                key: None if state is None else torch.stack([s[key][row.row] for s, row in sources])
                for key, state in value.items()
            }
        elif name.startswith("cumulative_length"):
            value = value * 0 + longest  # a number or a tensor
        elif isinstance(value, dict):
            value = dict(value)
        vars(layer)[name] = value
    return layer
