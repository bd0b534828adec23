"""OLMoE, and OLMo 2 and 3. They norm the queries of all heads together, and so the keys."""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import View


class Olmoe(Llama):
    narrow_sizes = Llama.narrow_sizes | {"num_attention_heads": 2, "intermediate_size": 4}
    heads_span_hidden = True

    def norm_qk(self, q: View, k: View, attention: Part) -> tuple[View, View]:
        q_normed, k_normed = super().norm_qk(q.flat(), k.flat(), attention)
        return q_normed.by_head(q.width), k_normed.by_head(k.width)


class Olmo2(Olmoe):
    """It norms what a branch gives, and not what it takes."""

    narrow_sizes, heads_span_hidden = Llama.narrow_sizes, False

    def layer(self, x: View, layer: Part, index: int) -> View:
        x = self.add(x, self.norm(self.attention(x, layer, index), layer.post_attention_layernorm))
        return self.add(x, self.norm(self.feed_forward(x, layer), layer.post_feedforward_layernorm))
