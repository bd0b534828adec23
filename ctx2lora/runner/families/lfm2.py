"""LFM2 and its MoE: most layers have a gated short convolution in place of attention."""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import View


class Lfm2(Llama):
    def final_norm(self, x: View) -> View:
        return self.norm(x, self.body.embedding_norm)

    def layer(self, x: View, layer: Part, index: int) -> View:
        x = self.add(x, self.attention(self.norm(x, layer.operator_norm), layer, index))
        normed, block = self.norm(x, layer.ffn_norm), layer.feed_forward
        return self.add(x, (self.moe if block.get("experts") else self.mlp)(normed, block))

    def attention(self, x: View, layer: Part, index: int) -> View:
        if block := layer.get("conv"):
            before, after, x = self.project(x, block.in_proj).split(*[x.width] * 3)
            convolved = self.convolve([self.multiply(before, x)], block.conv)
            return self.project(self.multiply(after, convolved), block.out_proj)
        attention = layer.self_attn
        q, k, v = (each.by_head(attention.head_dim) for each in self.qkv(x, attention))
        return self.project(self.attend(q, k, v, attention, index), attention.out_proj)

    def norm_qk(self, q: View, k: View, attention: Part) -> tuple[View, View]:
        return self.norm(q, attention.q_layernorm), self.norm(k, attention.k_layernorm)

    def mlp(self, x: View, mlp: Part) -> View:
        gate, up = self.project(x, mlp.w1), self.project(x, mlp.w3)
        return self.project(self.multiply(self.activate(gate, "silu"), up), mlp.w2)

    def moe(self, x: View, block: Part) -> View:
        """transformers adds 1e-6 to the sum of the chosen sigmoids, which we leave out."""
        router = block.gate
        settings = block.get("expert_bias"), router.norm_topk_prob, router.routed_scaling_factor
        return self.experts(x, self.route_by_sigmoid(x, router, *settings), block.experts)
