"""Ministral 3: Llama whose queries grow with their position."""

from ctx2lora.runner.families.llama import Llama
from ctx2lora_kernels.step import Growth, Rope, Rotary, View


class Ministral3(Llama):
    def rope(self, q: View, k: View, rotary: Rotary) -> tuple[View, View]:
        settings = self.config.rope_parameters
        rate = settings.get("llama_4_scaling_beta") or 0.0
        growth = Growth(rate, settings.get("original_max_position_embeddings") or 1)
        return self.emit(Rope(q, rotary._replace(growth=growth))), self.emit(Rope(k, rotary))
