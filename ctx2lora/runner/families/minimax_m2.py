"""MiniMax-M2: OLMoE's norms, and a sigmoid router whose selection bias lies in the block."""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.families.olmo import Olmoe
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import View


class MiniMaxM2(Olmoe):
    narrow_sizes, heads_span_hidden = Llama.narrow_sizes, False

    def moe(self, x: View, block: Part) -> View:
        bias = block.e_score_correction_bias
        routing = self.route_by_sigmoid(x, block.gate, bias, renormalize=True)
        return self.experts(x, routing, block.experts)
