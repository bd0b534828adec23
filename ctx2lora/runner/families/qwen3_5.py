"""Qwen3.5 and its MoE: most layers run a gated delta rule, and the others gate their attention."""

from ctx2lora.runner.families.qwen2_moe import Qwen2Moe
from ctx2lora.runner.reader import Part
from ctx2lora_kernels.step import GatedDelta, RecurrentState, View


class Qwen35(Qwen2Moe):
    narrow_sizes = Qwen2Moe.narrow_sizes | {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 5,
        "linear_value_head_dim": 3,
    }

    def attention(self, x: View, layer: Part, index: int) -> View:
        if self.layer_type(index) == "linear_attention":
            return self.gated_delta(x, layer.linear_attn)
        attention = layer.self_attn
        width = attention.head_dim
        q_and_gate, k, v = self.qkv(x, attention)
        q, gate = q_and_gate.by_head(2 * width).split(width, width)
        attended = self.attend(q, k.by_head(width), v.by_head(width), attention, index)
        gated = self.multiply(self.activate(gate, "sigmoid"), attended)
        return self.project(gated, attention.o_proj)

    def delta_inputs(self, x: View, block: Part) -> list[View]:
        """The inputs of the convolution, and then the output's gate, beta and dt."""
        parts = block.in_proj_qkv, block.in_proj_z, block.in_proj_b, block.in_proj_a
        qkv, gate, beta, dt = (self.project(x, each) for each in parts)
        return [qkv, gate.by_head(block.head_v_dim), beta, dt]

    def gated_delta(self, x: View, block: Part) -> View:
        *inputs, gate, beta, dt = self.delta_inputs(x, block)
        qkv = self.convolve(inputs, block.conv1d, with_silu=True)
        q, k, v = qkv.split(block.key_dim, block.key_dim, block.value_dim)
        rule = GatedDelta(
            query=q.by_head(block.head_k_dim),
            key=k.by_head(block.head_k_dim),
            value=v.by_head(block.head_v_dim),
            beta=beta,
            dt=dt,
            state=RecurrentState((block.num_v_heads, block.head_k_dim, block.head_v_dim)),
            a_log=block.A_log,
            dt_bias=block.dt_bias,
        )
        normed = self.norm(self.emit(rule), block.norm, offset=0.0)
        gated = self.multiply(self.activate(gate, "silu"), normed.by_head(gate.width))
        return self.project(gated, block.out_proj)
