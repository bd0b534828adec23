"""A decoder layer that our op can compute, and its tensors."""

import inspect
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import nn

from ctx2lora.model.patch.decoder_probe import (
    ATTENTION_PROJECTIONS,
    HEAD_NORMS,
    LAYER_NORMS,
    joins_its_parts_as_usual,
)
from ctx2lora.model.patch.linear import LinearForward
from ctx2lora.model.patch.mlp import MLP_PROJECTIONS, FusedMlp
from ctx2lora.model.patch.norm import FusedNorm
from ctx2lora.model.patch.overrides import installed_on
from ctx2lora.model.patch.rotary import has_our_rotation
from ctx2lora.model.sites import Site
from ctx2lora_kernels.decoder import NORMS, PROJECTIONS, Layers

_SETTINGS = ("config", "head_dim", "is_causal", "layer_idx", "scaling")
_kind_of = attrgetter("__class__", "dtype")
_weight_of, _bias_of = itemgetter("weight"), itemgetter("bias")
_parameters_of = attrgetter("_parameters")


class DecoderParts:
    def __init__(
        self,
        attention: Any,
        sites: list[Site],
        norms: list[nn.Module],
        epsilon: float,
        keyword: str,
    ) -> None:
        self.config, self.index = attention.config, attention.layer_idx
        self.head_width, self.scale = attention.head_dim, attention.scaling
        self.sites, self.epsilon, self.cache_keyword = sites, epsilon, keyword
        self._linears, self._norms = [site.module for site in sites], norms
        self._file = type(attention).__module__

    def can_follow(self, other: "DecoderParts") -> bool:
        """Whether one call of the op can take both."""
        alike = attrgetter("epsilon", "scale", "head_width", "cache_keyword")
        return (
            alike(self) == alike(other)
            and self.config is other.config
            and (self.index, self.sites[0].index) == (other.index + 1, other.sites[-1].index + 1)
        )

    def tensors(self, dtype: torch.dtype) -> Layers | None:
        """None unless all are plain and of `dtype`, and the rotation is the probed one."""
        linears = list(map(_parameters_of, self._linears))
        try:
            weights, biases = list(map(_weight_of, linears)), list(map(_bias_of, linears))
            norms = list(map(_weight_of, map(_parameters_of, self._norms)))
            kinds = set(map(_kind_of, weights + norms + [b for b in biases if b is not None]))
        except (KeyError, AttributeError):  # pruned, say
            return None
        if kinds != {(nn.Parameter, dtype)} or not has_our_rotation(self._file):
            return None
        norms += [None] * (NORMS - len(norms))
        return Layers(weights, biases, norms, self.epsilon, self.scale)


def recognise(layer: Any) -> DecoderParts | None:
    """For a layer whose projections, norms and MLP have been patched."""
    if not _has_usual_parts(layer):
        return None
    attention = layer.self_attn
    linears = [installed_on(getattr(attention, name)) for name in ATTENTION_PROJECTIONS]
    linears += [installed_on(getattr(layer.mlp, name)) for name in MLP_PROJECTIONS]
    norms = [getattr(layer, name) for name in LAYER_NORMS]
    norms += [getattr(attention, name) for name in HEAD_NORMS if name in attention._modules]
    fused_norms = [installed_on(norm) for norm in norms]
    keyword = (
        "cache" if "cache" in inspect.signature(layer.forward).parameters else "past_key_values"
    )
    is_usual = (
        all(isinstance(each, LinearForward) and each.is_plain for each in linears)
        and not any(each.is_conv1d for each in linears)
        and [each.site.index - linears[0].site.index for each in linears] == [*range(PROJECTIONS)]
        and all(isinstance(each, FusedNorm) and each.offset == 0 for each in fused_norms)
        and len({each.epsilon for each in fused_norms}) == 1
        and all(norm.weight.shape == (attention.head_dim,) for norm in norms[len(LAYER_NORMS) :])
        and joins_its_parts_as_usual(layer, keyword)
    )
    if not is_usual:
        return None
    sites = [each.site for each in linears]
    return DecoderParts(attention, sites, norms, fused_norms[0].epsilon, keyword)


def _has_usual_parts(layer: Any) -> bool:
    if layer._modules.keys() != {"self_attn", "mlp", *LAYER_NORMS} or not all(
        isinstance(child, nn.Module) for child in layer._modules.values()
    ):
        return False
    attention = layer.self_attn
    return (
        attention._modules.keys() ^ {*ATTENTION_PROJECTIONS} in (set(), {*HEAD_NORMS})
        and all(hasattr(attention, name) for name in _SETTINGS)
        and attention.is_causal is True
        and isinstance(attention.layer_idx, int)
        and isinstance(installed_on(layer.mlp), FusedMlp)
        and all(map(_is_stock, (layer, attention)))
    )


def _is_stock(module: nn.Module) -> bool:
    """A probe sees one call. A user's own code may keep state, or treat decoding differently."""
    sources = (type(module), type(module).forward)
    is_theirs = all(
        getattr(each, "__module__", "").startswith("transformers.models.") for each in sources
    )
    return is_theirs and not (module._parameters or module._buffers or "forward" in vars(module))
