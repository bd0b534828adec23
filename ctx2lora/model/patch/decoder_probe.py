"""Whether a decoder layer computes exactly what our op does."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora.model.patch.overrides import with_stand_ins
from ctx2lora_kernels.decoder import Layers, reference
from ctx2lora_kernels.rowwise import rms_norm_reference, swiglu_reference

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
LAYER_NORMS, HEAD_NORMS = ("input_layernorm", "post_attention_layernorm"), ("q_norm", "k_norm")

_ROWS, _TOKENS, _PAST, _WIDTH, _EPSILON = 2, 3, 4, 6, 0.1


@torch.no_grad()
def joins_its_parts_as_usual(layer: Any, cache_keyword: str) -> bool:
    """Runs the classes' own forwards, with small random stand-ins for their parts."""
    generator = torch.Generator().manual_seed(0)
    random = partial(torch.randn, generator=generator, device="cpu", dtype=torch.float64)
    attention = layer.self_attn
    try:
        depth = attention.head_dim
        queries, keys = attention.q_proj.out_features, attention.k_proj.out_features
        shapes = [(queries, _WIDTH), (keys, _WIDTH), (keys, _WIDTH), (_WIDTH, queries)]
        weights = [random(shape) / shape[1] ** 0.5 for shape in shapes + 3 * [(_WIDTH, _WIDTH)]]
        weights[2] *= 1e6  # shows a clamp, which the output projection then hides from the rest
        weights[3] /= 1e6
        norms: list[Tensor | None] = [random(_WIDTH), random(_WIDTH)]
        norms += [random(depth) if name in attention._modules else None for name in HEAD_NORMS]
        ours = Layers(weights, [None] * len(weights), norms, _EPSILON, attention.scaling)

        x, cos_sin = random(_ROWS, _TOKENS, _WIDTH), tuple(random(2, _ROWS, _TOKENS, depth))
        cache = list(random(2, _ROWS, keys // depth, _PAST, depth))
        mask = random(_ROWS, 1, _TOKENS, _PAST + _TOKENS) > -0.7
        expected, grown = reference(x, ours, cos_sin, None, cache, mask)

        def update(key: Tensor, value: Tensor, index: int, *_: Any, **__: Any) -> list[Tensor]:
            if index == attention.layer_idx:
                cache[:] = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
            return cache

        # A layer that scales by position, or asks the cache for its length, fails on these.
        options = {"position_ids": object(), cache_keyword: SimpleNamespace(update=update)}
        theirs = _twin_of_layer(layer, ours)(
            x, attention_mask=mask, position_embeddings=cos_sin, use_cache=True, **options
        )
        pairs = zip([theirs, *cache], [expected, *grown], strict=True)
        return all(a.shape == b.shape and torch.allclose(a, b, 1e-7, 1e-7) for a, b in pairs)
    except Exception:  # it takes other arguments or shapes
        return False


def _twin_of_layer(layer: Any, ours: Layers) -> Callable[..., Any]:
    *projections, gate, up, down = (partial(F.linear, weight=each) for each in ours.weights)
    norms = {
        name: partial(rms_norm_reference, weight=weight, offset=0.0, epsilon=ours.epsilon)
        for name, weight in zip(LAYER_NORMS + HEAD_NORMS, ours.norms, strict=True)
        if weight is not None
    }
    parts: dict[str, Any] = norms | dict(zip(ATTENTION_PROJECTIONS, projections, strict=True))
    parts["mlp"] = lambda x: down(swiglu_reference(gate(x), up(x)))
    parts["self_attn"] = with_stand_ins(layer.self_attn, parts)
    return with_stand_ins(layer, parts)
