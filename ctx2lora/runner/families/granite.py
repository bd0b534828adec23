"""Granite and its MoE: Llama with multipliers on the embedding, the branches and the logits.

Granite 4 has a fused MLP, alone or beside the experts. Its models with Mamba layers are refused.
"""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import View


class Granite(Llama):
    narrow_sizes = Llama.narrow_sizes | {"shared_intermediate_size": 8, "mamba_n_heads": 1}

    def embedding(self) -> View:
        return self.embed(self.body.embed_tokens, self.body.embedding_multiplier)

    def add_branch(self, x: View, branch: View, layer: Part) -> View:
        return self.add(x, self.multiply(branch, layer.residual_multiplier))

    def feed_forward(self, x: View, layer: Part) -> View:
        if (mlp := layer.get("shared_mlp")) is None:
            return super().feed_forward(x, layer)
        routed = layer.get("block_sparse_moe") and super().feed_forward(x, layer)
        shared = self.fused_mlp(x, mlp.input_linear, mlp.activation, mlp.output_linear)
        return self.add(shared, routed) if routed else shared

    def head(self, x: View) -> View:
        return self.multiply(super().head(x), 1 / self.config.logits_scaling)
