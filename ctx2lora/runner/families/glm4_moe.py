"""GLM-4-MoE (GLM-4.5 and later): a shared expert beside the routed ones.

`Reader.route` finds the router's sigmoid, its groups and its selection bias by itself.
"""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import View


class Glm4Moe(Llama):
    def moe(self, x: View, block: Part) -> View:
        routed = super().moe(x, block)
        return self.add(self.mlp(x, block.shared_experts), routed)
