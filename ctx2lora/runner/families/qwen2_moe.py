"""Qwen2-MoE: beside the routed experts, a shared one that a sigmoid gate scales."""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import View


class Qwen2Moe(Llama):
    narrow_sizes = Llama.narrow_sizes | {"shared_expert_intermediate_size": 4}

    def moe(self, x: View, block: Part) -> View:
        routed, shared = super().moe(x, block), self.mlp(x, block.shared_expert)
        gate = self.activate(self.project(x, block.shared_expert_gate), "sigmoid")
        return self.add(self.multiply(shared, gate), routed)
