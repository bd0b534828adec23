"""Gemma 4: heads of two widths, layers that reuse earlier keys, per-layer inputs, and a MoE."""

from functools import cached_property
from typing import Any

from ctx2lora.runner.families.gemma import Gemma2
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.moe import checked_rule
from ctx2lora_kernels.step import Attention, PagedState, Placeholders, Rope, Route, Store, View


class Gemma4(Gemma2):
    narrow_sizes = Gemma2.narrow_sizes | {
        "vocab_size_per_layer_input": Gemma2.narrow_sizes["vocab_size"],
        "hidden_size_per_layer_input": 2,
    }

    def narrow(self, config: Any) -> None:
        """The full-attention layers keep their wider heads, but not their own number of keys."""
        widths = [each.head_dim for each in config.per_layer_config]
        super().narrow(config)
        config.per_layer_config = {i: {"head_dim": width} for i, width in enumerate(widths)}

    @cached_property
    def latest_states(self) -> dict[str, PagedState]:
        """By the type of layer. The last layers store no keys, and attend to these."""
        return {}

    def embedding(self) -> View:
        body, names = self.body, (f"{kind}_token_id" for kind in ("image", "video", "audio"))
        ids = [token for name in names if (token := getattr(self.outer_config, name, None))]
        placeholders = Placeholders(ids, self.config.pad_token_id) if ids else None
        x = self.embed(body.embed_tokens, placeholders=placeholders)
        if width := body.get("hidden_size_per_layer_input"):
            mixed = self.project(x, body.per_layer_model_projection)
            mixed = self.multiply(mixed, body.per_layer_model_projection_scale)
            mixed = self.norm(mixed.by_head(width), body.per_layer_projection_norm).flat()
            embedded = self.embed(body.embed_tokens_per_layer, placeholders=placeholders)
            inputs = self.multiply(self.add(mixed, embedded), body.per_layer_input_scale)
            self.layer_inputs = inputs.split(*[width] * (inputs.width // width))
        return x

    def layer(self, x: View, layer: Part, index: int) -> View:
        x = super().layer(x, layer, index)
        if layer.get("hidden_size_per_layer_input"):
            gate = self.activate(self.project(x, layer.per_layer_input_gate), layer.act_fn)
            own_input = self.multiply(gate, self.layer_inputs[index])
            branch = self.project(own_input, layer.per_layer_projection)
            x = self.add(x, self.norm(branch, layer.post_per_layer_input_norm))
        return self.multiply(x, layer.layer_scalar)

    def attention(self, x: View, layer: Part, index: int) -> View:
        attention, layer_type = layer.self_attn, self.layer_type(index)
        parts = [attention.q_proj, attention.get("k_proj"), attention.get("v_proj")]
        q, *kv = (self.project(x, each).by_head(attention.head_dim) for each in parts if each)
        rotary = self.rotary(layer_type)
        q = self.emit(Rope(self.norm(q, attention.q_norm), rotary))
        if kv:  # without a v_proj, the values come from the keys' projection
            k = self.emit(Rope(self.norm(kv[0], attention.k_norm), rotary))
            v = self.norm(kv[-1], attention.v_norm)
            self.latest_states[layer_type] = PagedState(k.heads, k.width, self.window(layer_type))
            self.emit(Store(k, v, self.latest_states[layer_type]))
        attended = self.emit(Attention(q, self.latest_states[layer_type], attention.scaling))
        return self.project(attended, attention.o_proj)

    def feed_forward_branch(self, x: View, layer: Part) -> View:
        dense = super().feed_forward_branch(x, layer)
        if not layer.get("experts"):
            return dense
        dense = self.norm(dense, layer.post_feedforward_layernorm_1)
        routing = self.route(x, layer.router)
        routed = self.experts(
            self.norm(x, layer.pre_feedforward_layernorm_2), routing, layer.experts
        )
        return self.add(dense, self.norm(routed, layer.post_feedforward_layernorm_2))

    def route(self, x: View, router: Part) -> View:
        x = self.multiply(self.norm(x, router.norm), router.scale)
        logits = self.project(self.multiply(x, router.scalar_root_size), router.proj)
        k = self.config.top_k_experts
        rule = checked_rule(logits.width, k, "softmax", 1, 1, "max", renormalize=True, scale=1.0)
        return self.emit(Route(logits, rule, expert_scale=router.per_expert_scale))
