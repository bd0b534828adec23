"""Phi-3 and Phi-4: q, k and v come from one weight, and so do gate and up.

The rotary frequencies may cover only a part of each head, which `Rope` sees from their number.
`Reader.rotary` finds LongRoPE by itself.
"""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import View


class Phi3(Llama):
    recomputes_long_keys = True

    def qkv(self, x: View, attention: Part) -> list[View]:
        queries = self.config.num_attention_heads * attention.head_dim
        keys = attention.num_key_value_heads * attention.head_dim
        return self.project(x, attention.qkv_proj).split(queries, keys, keys)

    def mlp(self, x: View, mlp: Part) -> View:
        return self.fused_mlp(x, mlp.gate_up_proj, mlp.activation_fn, mlp.down_proj)
