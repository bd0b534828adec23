"""GLM-4: a fused MLP, a rotary embedding that turns neighbours, and norms after the branches."""

from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import Rotary, View


class Glm4(Llama):
    def layer(self, x: View, layer: Part, index: int) -> View:
        attended = self.attention(self.norm(x, layer.input_layernorm), layer, index)
        # The models from before GLM-4-0414 lack these two norms.
        x = self.add(x, self.norm(attended, layer.get("post_self_attn_layernorm")))
        mixed = self.feed_forward(self.norm(x, layer.post_attention_layernorm), layer)
        return self.add(x, self.norm(mixed, layer.get("post_mlp_layernorm")))

    def rotary(self, layer_type: str) -> Rotary:
        return super().rotary(layer_type)._replace(in_pairs=True)

    def mlp(self, x: View, mlp: Part) -> View:
        return self.fused_mlp(x, mlp.gate_up_proj, mlp.activation_fn, mlp.down_proj)
