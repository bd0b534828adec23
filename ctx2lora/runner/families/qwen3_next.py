"""Qwen3-Next: Qwen3.5 with the delta rule's projections fused, and interleaved by key head."""

from ctx2lora.runner.families.qwen3_5 import Qwen35
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import View


class Qwen3Next(Qwen35):
    def delta_inputs(self, x: View, block: Part) -> list[View]:
        group = block.num_v_heads // block.num_k_heads
        keys, values = block.head_k_dim, group * block.head_v_dim
        qkvz, ba = self.project(x, block.in_proj_qkvz), self.project(x, block.in_proj_ba)
        return [
            *qkvz.by_head(2 * keys + 2 * values).split(keys, keys, values, values),
            *ba.by_head(2 * group).split(group, group),
        ]
