"""Gemma 2 and 3: a norm on each side of a branch, and capped logits."""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import View


class Gemma2(Llama):
    def layer(self, x: View, layer: Part, index: int) -> View:
        attended = self.attention(self.norm(x, layer.input_layernorm), layer, index)
        x = self.add(x, self.norm(attended, layer.post_attention_layernorm))
        return self.add(
            x, self.norm(self.feed_forward_branch(x, layer), layer.post_feedforward_layernorm)
        )

    def feed_forward_branch(self, x: View, layer: Part) -> View:
        return self.feed_forward(self.norm(x, layer.pre_feedforward_layernorm), layer)

    def head(self, x: View) -> View:
        logits, cap = super().head(x), self.config.get("final_logit_softcapping")
        return self.activate(logits, "softcap", cap) if cap else logits
