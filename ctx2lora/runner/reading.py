"""Reading a patched decoder into records, by the names that transformers gives its parts.

What is read is a guess until `probe.py` has confirmed it.
"""

from typing import Any

import torch
from torch import Tensor

from ctx2lora.model.patch.experts import is_patched_experts, stacked_weights, weight_names
from ctx2lora.model.patch.norm import FusedNorm
from ctx2lora.model.patch.overrides import installed_on
from ctx2lora.model.patch.registry import Patch
from ctx2lora.model.patch.router import RouterForward
from ctx2lora_kernels.step.decoder import ACTIVATIONS
from ctx2lora_kernels.step.decoder_records import (
    Activation,
    Attention,
    Decoder,
    Layer,
    Linear,
    Mlp,
    Moe,
    Norm,
    Rotary,
)

# The frequencies of the others change with the length of the batch's longest row.
_FIXED_ROTARY_RULES = ("default", "linear", "llama3", "yarn")


class Unsupported(Exception):
    """Why the runner cannot run a model."""


def read_decoder(model: Any, patch: Patch) -> Decoder:
    try:
        return _Reader(model, patch).decoder()
    except (AttributeError, KeyError, TypeError) as error:
        raise Unsupported(f"{type(model).__name__} has other parts than it knows") from error


class _Reader:
    def __init__(self, model: Any, patch: Patch) -> None:
        self._body, self._head = model.get_decoder(), model.get_output_embeddings()
        self._config = model.config.get_text_config()
        self._sites = {(site.module, site.parameter): site.index for site in patch.sites}

    def decoder(self) -> Decoder:
        body, config = self._body, self._config
        embedding = body.embed_tokens
        scale = torch.as_tensor(getattr(embedding, "embed_scale", 1)).to(embedding.weight.dtype)
        layers = body.layers[: config.num_hidden_layers]
        return Decoder(
            embedding.weight,
            float(scale) * getattr(body, "embedding_multiplier", 1.0),
            [self._layer(layer, index) for index, layer in enumerate(layers)],
            _norm(body.norm),
            self._linear(self._head),
            1 / getattr(config, "logits_scaling", 1.0),
            getattr(config, "final_logit_softcapping", None) or 0.0,
        )

    def _layer(self, layer: Any, index: int) -> Layer:
        # Gemma has a norm on each side of a branch, and gives the usual name to another one.
        has_four_norms = hasattr(layer, "pre_feedforward_layernorm")
        after_attention = _norm(layer.post_attention_layernorm)
        block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        has_experts = hasattr(block, "experts")
        dense = getattr(block, "shared_expert", None) if has_experts else block
        return Layer(
            _norm(layer.input_layernorm),
            self._attention(layer.self_attn, index),
            after_attention if has_four_norms else None,
            _norm(layer.pre_feedforward_layernorm) if has_four_norms else after_attention,
            dense and self._mlp(dense, getattr(block, "shared_expert_gate", None)),
            self._moe(block) if has_experts else None,
            _norm(layer.post_feedforward_layernorm) if has_four_norms else None,
            getattr(layer, "residual_multiplier", 1.0),
        )

    def _attention(self, attention: Any, index: int) -> Attention:
        window = getattr(self._config, "sliding_window", None) or 0
        kinds = getattr(self._config, "layer_types", None)
        kind = kinds[index] if kinds else "sliding_attention" if window else "full_attention"
        if kind not in ("full_attention", "sliding_attention"):
            raise Unsupported(f"layer {index} has {kind.replace('_', ' ')}")
        q, k, v, o = (self._linear(getattr(attention, f"{name}_proj")) for name in "qkvo")
        q_norm, k_norm = (getattr(attention, f"{name}_norm", None) for name in "qk")
        return Attention(
            q,
            k,
            v,
            o,
            q_norm and _norm(q_norm),
            k_norm and _norm(k_norm),
            self._rotary(kind) if getattr(attention, "use_rope", True) else None,
            attention.scaling,
            getattr(attention, "attn_logit_softcapping", None) or 0.0,
            window if kind == "sliding_attention" else 0,
        )

    def _rotary(self, kind: str) -> Rotary:
        rotary = self._body.rotary_emb
        is_by_kind = isinstance(rotary.rope_type, dict)
        rule, prefix = (
            (rotary.rope_type[kind], f"{kind}_") if is_by_kind else (rotary.rope_type, "")
        )
        if rule not in _FIXED_ROTARY_RULES:
            raise Unsupported(f"its rotary embedding follows the rule {rule!r}")
        return Rotary(
            *(getattr(rotary, prefix + name) for name in ("inv_freq", "attention_scaling"))
        )

    def _mlp(self, mlp: Any, output_gate: Any) -> Mlp:
        gate, up, down = map(self._linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        return Mlp(
            gate, up, down, _activation(mlp.act_fn), output_gate and self._linear(output_gate)
        )

    def _moe(self, block: Any) -> Moe:
        router, experts = block.gate if hasattr(block, "gate") else block.router, block.experts
        forward = installed_on(router)
        routing = forward.router() if isinstance(forward, RouterForward) else None
        if routing is None or not is_patched_experts(experts) or experts.is_transposed:
            raise Unsupported(f"it does not know the experts of {type(block).__name__}")
        stacks = stacked_weights(experts)
        up_site, down_site = (self._sites[experts, name] for name in weight_names(experts))
        return Moe(
            self._linear(router),
            routing.rule,
            Linear(stacks.up, stacks.up_bias, up_site),
            Linear(stacks.down, stacks.down_bias, down_site),
            _activation(experts.act_fn),
        )

    def _linear(self, module: Any) -> Linear:
        return Linear(module.weight, getattr(module, "bias", None), self._sites[module, "weight"])


def _norm(module: Any) -> Norm:
    if not isinstance(fused := installed_on(module), FusedNorm):
        raise Unsupported(f"it does not know {type(module).__name__}")
    epsilon = getattr(module, "variance_epsilon", None) or module.eps
    return Norm(module.weight, fused.offset, epsilon)


def _activation(module: Any) -> Activation:
    x = torch.linspace(-4, 4, 9, dtype=torch.float64, device="cpu")
    theirs: Tensor = module.forward(x.clone())
    for activation, function in ACTIVATIONS.items():
        if torch.allclose(theirs, function(x)):
            return activation
    raise Unsupported(f"it does not know {type(module).__name__}")
