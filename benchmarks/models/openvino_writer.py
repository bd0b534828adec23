"""A transformers decoder as a model in OpenVINO's format, with the same weights.

OpenVINO's own exporter, optimum-intel, needs an older transformers than we do. So this builds the
graph that it would export, in the patterns that OpenVINO fuses and turns into paged attention.
"""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ctx2lora.bench.models.openvino_process import ov
from ctx2lora.checkpoints.loading import load_model

ARCHITECTURES = ("llama", "qwen2", "qwen3")
INT4_GROUP = 128  # columns
_FLOATS = {torch.bfloat16: ov.Type.bf16, torch.float16: ov.Type.f16, torch.float32: ov.Type.f32}
ops = ov.opset13
Node = Any


@torch.no_grad()
def write_openvino(
    name: str, options: dict[str, Any], bits: int | None, folder: Path, batches: list[Tensor]
) -> dict[torch.Size, Tensor]:
    """The `options` must load the model in floats. With `bits`, its weights are then rounded.

    Returns transformers' logits on the written weights for each batch of ids, by its shape.
    """
    model = load_model(name, **options)
    graph = _Graph(model, bits).build()
    ov.save_model(graph, folder / "openvino_model.xml", compress_to_fp16=False)
    model.config.save_pretrained(folder)
    return {ids.shape: model(ids, logits_to_keep=1).logits[:, 0] for ids in batches}


class _Graph:
    """Values are in fp32, and OpenVINO lowers their precision when it compiles the graph."""

    def __init__(self, model: Any, bits: int | None) -> None:
        self.model, self.decoder, self.bits = model, model.get_decoder(), bits
        self.weight = cache(self.new_weight)  # a tied weight is stored once
        self.cache_writes: list[Node] = []
        self.ids, self.mask, self.positions = (
            ops.parameter([-1, -1], np.int64, name=name)
            for name in ("input_ids", "attention_mask", "position_ids")
        )
        self.beams = ops.parameter([-1], np.int32, name="beam_idx")
        self.rows = ops.gather(ops.shape_of(self.ids), [0], 0)
        positions = ops.convert(self.positions, np.float32)
        frequencies = self.decoder.rotary_emb.inv_freq.repeat(2).numpy()
        angles = ops.multiply(ops.unsqueeze(positions, [1, 3]), frequencies)
        self.cos, self.sin = ops.cos(angles), ops.sin(angles)
        # This mask suits whole prompts with no padding. Paged attention replaces it.
        self.is_visible = ops.greater_equal(
            ops.unsqueeze(positions, [1, 3]), ops.unsqueeze(positions, [1, 2])
        )

    def build(self) -> Any:
        x = ops.gather(self.weight(self.decoder.embed_tokens.weight), self.ids, 0)
        for layer in self.decoder.layers:
            x = ops.add(x, self.attention(self.norm(x, layer.input_layernorm), layer.self_attn))
            x = ops.add(x, self.mlp(self.norm(x, layer.post_attention_layernorm), layer.mlp))
        logits = self.linear(self.norm(x, self.decoder.norm), self.model.lm_head)
        logits.output(0).set_names({"logits"})
        inputs = [self.ids, self.mask, self.positions, self.beams]
        return ov.Model([ops.result(logits)], self.cache_writes, inputs)

    def new_weight(self, weight: Tensor) -> Node:
        """As in the exporter, the embedding and the head keep 8 bits."""
        if self.bits is None or weight.dim() == 1:
            return ops.convert(_constant(weight, _FLOATS[weight.dtype], weight.shape), np.float32)
        is_table = weight is self.decoder.embed_tokens.weight or weight is self.model.lm_head.weight
        return _quantised(weight, 8 if is_table else self.bits)

    def linear(self, x: Node, layer: nn.Linear) -> Node:
        product = ops.matmul(x, self.weight(layer.weight), False, True)
        return product if layer.bias is None else ops.add(product, self.weight(layer.bias))

    def norm(self, x: Node, layer: Any) -> Node:
        mean_square = ops.reduce_mean(ops.power(x, np.float32(2)), [-1], True)
        root = ops.sqrt(ops.add(mean_square, np.float32(layer.variance_epsilon)))
        normed = ops.multiply(x, ops.divide(np.float32(1), root))
        return ops.multiply(layer.weight.float().numpy(), normed)

    def mlp(self, x: Node, layer: Any) -> Node:
        gate, up = self.linear(x, layer.gate_proj), self.linear(x, layer.up_proj)
        return self.linear(ops.multiply(ops.swish(gate), up), layer.down_proj)

    def attention(self, x: Node, layer: Any) -> Node:
        def heads(part: str) -> Node:
            """Gives [rows, heads, tokens, head_dim]."""
            projected = self.linear(x, getattr(layer, f"{part}_proj"))
            split = ops.reshape(projected, [0, 0, -1, layer.head_dim], True)
            if norm := getattr(layer, f"{part}_norm", None):
                split = self.norm(split, norm)
            return ops.transpose(split, [0, 2, 1, 3])

        query, key = (self.rotate(heads(part), layer.head_dim) for part in "qk")
        keys, values = self.cached(key, "key", layer), self.cached(heads("v"), "value", layer)
        mask = ops.select(self.is_visible, np.float32(0), np.float32(-np.inf))
        scale = ops.constant(np.float32(layer.scaling))
        mixed = ops.scaled_dot_product_attention(query, keys, values, mask, scale)
        merged = ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, -1], True)
        return self.linear(merged, layer.o_proj)

    def rotate(self, x: Node, width: int) -> Node:
        first = ops.slice(x, [0], [width // 2], [1], [3])
        second = ops.slice(x, [width // 2], [np.iinfo(np.int64).max], [1], [3])
        swapped = ops.concat([ops.multiply(second, np.float32(-1)), first], -1)
        return ops.add(ops.multiply(x, self.cos), ops.multiply(swapped, self.sin))

    def cached(self, new: Node, kind: str, layer: Any) -> Node:
        """Appends keys or values to a state, and gives all of them for each head of the queries."""
        heads, width = self.model.config.num_key_value_heads, layer.head_dim
        group, info = layer.num_key_value_groups, ov.op.util.VariableInfo()
        info.data_shape, info.data_type = ov.PartialShape([-1, heads, -1, width]), ov.Type.f32
        info.variable_id = f"past_key_values.{layer.layer_idx}.{kind}"
        state = ov.op.util.Variable(info)
        empty = ops.broadcast(np.float32(0), ops.concat([self.rows, [heads, 0, width]], 0))
        past = ops.gather(ops.read_value(empty, state), self.beams, 0)
        both = ops.concat([past, new], -2)
        self.cache_writes.append(ops.assign(both, state))
        if group == 1:
            return both
        copies = ops.broadcast(ops.unsqueeze(both, 2), [1, 1, group, 1, 1], None, "BIDIRECTIONAL")
        return ops.reshape(copies, [0, heads * group, -1, width], True)


def _quantised(weight: Tensor, bits: int) -> Node:
    """The exporter's default: a scale and a zero point for each group, or with 8 bits each row.

    `weight` is overwritten with the rounded values.
    """
    rows, columns = weight.shape
    groups = weight.float()
    if bits == 4:
        groups = groups.view(rows, -1, math.gcd(columns, INT4_GROUP))
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    largest = 2**bits - 1
    scales = ((high - low) / largest).clamp(min=torch.finfo(torch.float16).tiny).half()
    zeros = (-low / scales).round().clamp(max=largest)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, largest)
    weight.copy_((codes - zeros).mul_(scales).view_as(weight))
    centred = ops.subtract(_integers(codes, bits), _integers(zeros, bits))
    scaled = ops.multiply(centred, scales.numpy())
    matrix = ops.reshape(scaled, [rows, columns], False) if bits == 4 else scaled
    return ops.convert(matrix, np.float32)


def _integers(values: Tensor, bits: int) -> Node:
    data = values.to(torch.uint8).flatten()
    if bits == 4:
        data = data[::2] | data[1::2] << 4
    kind = ov.Type.u4 if bits == 4 else ov.Type.u8
    return ops.convert(_constant(data, kind, values.shape), np.float16)


def _constant(data: Tensor, kind: Any, shape: torch.Size) -> Node:
    """NumPy has neither bf16 nor 4-bit integers, so OpenVINO is given the bytes."""
    tensor = ov.Tensor(data.view(torch.uint8).numpy(), ov.Shape(list(shape)), kind)
    return ov.op.Constant(tensor, shared_memory=False)
