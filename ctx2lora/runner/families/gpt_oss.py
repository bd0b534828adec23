"""gpt-oss: experts with a clamped gate. `Llama.attend` finds the attention's sinks by itself."""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import ClampedGate, View


class GptOss(Llama):
    def moe(self, x: View, block: Part) -> View:
        gate = ClampedGate(block.experts.alpha, block.experts.limit)
        return self.experts(x, self.route(x, block.router), block.experts, gate)
