"""Llama, and the many models that name their parts as it does: Mistral, Qwen 2 and 3, SmolLM.

Other families are subclasses that replace a few methods.
"""

from typing import ClassVar

from ctx2lora.runner.reader import Part, Reader
from ctx2lora_kernels.step import Attention, PagedState, Rope, Rotary, Store, Unsupported, View


class Llama(Reader):
    narrow_sizes: ClassVar[dict[str, int]] = {
        "vocab_size": 7,
        "hidden_size": 12,
        "intermediate_size": 10,
        "moe_intermediate_size": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "sliding_window": 3,
    }

    def logits(self) -> View:
        self._refuse_other_designs()
        x = self.embedding()
        for index, layer in enumerate(list(self.body.layers)[: self.config.num_hidden_layers]):
            x = self.layer(x, layer, index)
        return self.head(self.final_norm(x))

    def embedding(self) -> View:
        return self.embed(self.body.embed_tokens)

    def final_norm(self, x: View) -> View:
        return self.norm(x, self.body.norm)

    def head(self, x: View) -> View:
        return self.project(x, self.lm_head)

    def layer(self, x: View, layer: Part, index: int) -> View:
        attended = self.attention(self.norm(x, layer.input_layernorm), layer, index)
        x = self.add_branch(x, attended, layer)
        mixed = self.feed_forward(self.norm(x, layer.post_attention_layernorm), layer)
        return self.add_branch(x, mixed, layer)

    def add_branch(self, x: View, branch: View, layer: Part) -> View:
        return self.add(x, branch)

    def attention(self, x: View, layer: Part, index: int) -> View:
        attention = layer.self_attn
        q, k, v = (each.by_head(attention.head_dim) for each in self.qkv(x, attention))
        return self.project(self.attend(q, k, v, attention, index), attention.o_proj)

    def qkv(self, x: View, attention: Part) -> list[View]:
        parts = attention.q_proj, attention.k_proj, attention.v_proj
        return [self.project(x, each) for each in parts]

    def attend(self, q: View, k: View, v: View, attention: Part, index: int) -> View:
        layer_type = self.layer_type(index)
        q, k = self.norm_qk(q, k, attention)
        if attention.get("use_rope", True) and self.rotary_module:
            q, k = self.rope(q, k, self.rotary(layer_type))
        state = PagedState(k.heads, k.width, self.window(layer_type))
        self.emit(Store(k, v, state))
        softcap = attention.get("attn_logit_softcapping", 0.0)
        return self.emit(Attention(q, state, attention.scaling, softcap, attention.get("sinks")))

    def rope(self, q: View, k: View, rotary: Rotary) -> tuple[View, View]:
        return self.emit(Rope(q, rotary)), self.emit(Rope(k, rotary))

    def norm_qk(self, q: View, k: View, attention: Part) -> tuple[View, View]:
        """Qwen 3 and Gemma 3 have a norm for each head."""
        return self.norm(q, attention.get("q_norm")), self.norm(k, attention.get("k_norm"))

    def layer_type(self, index: int) -> str:
        if types := self.config.get("layer_types"):
            return str(types[index])
        return "sliding_attention" if self.config.get("sliding_window") else "full_attention"

    def window(self, layer_type: str) -> int:
        if layer_type not in ("full_attention", "sliding_attention"):
            raise Unsupported(f"it has layers of the type {layer_type}")
        return self.config.get("sliding_window", 0) if layer_type == "sliding_attention" else 0

    def feed_forward(self, x: View, layer: Part) -> View:
        block = layer.get("block_sparse_moe") or layer.mlp
        return self.moe(x, block) if block.get("experts") else self.mlp(x, block)

    def mlp(self, x: View, mlp: Part) -> View:
        gate, up = self.project(x, mlp.gate_proj), self.project(x, mlp.up_proj)
        return self.project(self.multiply(self.activate(gate, mlp.act_fn), up), mlp.down_proj)

    def fused_mlp(self, x: View, gate_up: Part, activation: Part, down: Part) -> View:
        both = self.project(x, gate_up)
        gate, up = both.split(both.width // 2, both.width // 2)
        return self.project(self.multiply(self.activate(gate, activation), up), down)

    def moe(self, x: View, block: Part) -> View:
        """As in Mixtral and Qwen3-MoE."""
        return self.experts(x, self.route(x, block.get("router") or block.gate), block.experts)

    def _refuse_other_designs(self) -> None:
        """Reading these would stop at some missing part, which would tell a user less."""
        kinds = " ".join({type(each).__name__ for each in self.body.module.modules()})
        if "Mamba" in kinds:
            raise Unsupported("it has Mamba layers")
        if self.config.get("kv_lora_rank") or self.config.get("q_lora_rank"):
            raise Unsupported("it has latent attention")
        if self.config.get("attention_chunk_size"):
            raise Unsupported("it attends within fixed chunks")
