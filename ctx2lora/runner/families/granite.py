"""Granite and its MoE: Llama with multipliers on the embedding, the branches and the logits."""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import View


class Granite(Llama):
    def embedding(self) -> View:
        return self.embed(self.body.embed_tokens, self.body.embedding_multiplier)

    def add_branch(self, x: View, branch: View, layer: Part) -> View:
        return self.add(x, self.multiply(branch, layer.residual_multiplier))

    def head(self, x: View) -> View:
        return self.multiply(super().head(x), 1 / self.config.logits_scaling)
