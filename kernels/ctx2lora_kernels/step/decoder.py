"""One step of a whole decoder, from packed tokens to logits, on a paged cache.

The cache is [blocks, layers, key heads, keys and then values, block_size, head_dim], and is written
in place. In each layer all of a step's keys are written before any is read, so one sequence may
list blocks that another fills in the same step.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.attention import paged
from ctx2lora_kernels.core.dispatch import Op
from ctx2lora_kernels.core.tuning import MAX_GROUP, MAX_HEAD_DIM, MAX_HIDDEN
from ctx2lora_kernels.layers.norm_rope import rms_norm_reference, rotary_reference
from ctx2lora_kernels.lora import batched as batched_lora
from ctx2lora_kernels.lora.row_table import LoraArgs, sort_rows
from ctx2lora_kernels.moe import routing
from ctx2lora_kernels.moe.expert_mlp import reference_projection
from ctx2lora_kernels.quant.linear import reference_product
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.quant.weight import to_floats
from ctx2lora_kernels.step.decoder_records import (
    Activation,
    Attention,
    Decoder,
    FlatDecoder,
    Linear,
    Mlp,
    Moe,
    Norm,
    Rotary,
    unflatten,
)

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
}


class Step(NamedTuple):
    """All int32. The first three have an element for each token."""

    token_ids: Tensor
    positions: Tensor
    slot_mapping: Tensor  # where its key goes: block * block_size + offset
    cu_seqlens: Tensor  # where each sequence's tokens begin, and where the last one's end
    seq_lens: Tensor  # with the tokens that were cached before
    block_table: Tensor  # [sequences, blocks], padded with any block
    logit_indices: Tensor  # the tokens whose logits are wanted, ascending

    @property
    def sequences(self) -> paged.Sequences:
        return paged.Sequences(self.seq_lens, self.block_table, self.cu_seqlens)


def reference(cache: Tensor, decoder: Decoder, step: Step, lora: LoraArgs | None) -> Tensor:
    """The definition, in fp32 or wider. Only the cache rounds."""
    forward = _Reference(cache, step, lora)
    x = to_floats(as_weight(decoder.embedding))[step.token_ids].to(forward.dtype)
    x = x * decoder.embedding_scale
    for index, layer in enumerate(decoder.layers):
        attended = forward.attention(layer.attention, _norm(layer.attention_norm, x), index)
        x = x + layer.residual_scale * _norm(layer.attention_output_norm, attended)
        normed, mixed = _norm(layer.mlp_norm, x), torch.zeros_like(x)
        if layer.mlp:
            mixed += forward.mlp(layer.mlp, normed)
        if layer.moe:
            mixed += forward.moe(layer.moe, normed)
        x = x + layer.residual_scale * _norm(layer.mlp_output_norm, mixed)
    logits = forward.linear(decoder.head, _norm(decoder.norm, x))[step.logit_indices]
    return paged.softcapped(logits * decoder.logit_scale, decoder.logit_softcap)


class _Reference:
    def __init__(self, cache: Tensor, step: Step, lora: LoraArgs | None) -> None:
        self.dtype = torch.promote_types(cache.dtype, torch.float32)
        self._cache, self._step, self._lora = cache, step, None
        if lora is not None:  # each token is a row
            slots = lora.rows.ids.repeat_interleave(step.cu_seqlens.diff())
            self._lora = lora._replace(rows=sort_rows(slots, len(lora.table), slots.device))

    def linear(self, linear: Linear, x: Tensor) -> Tensor:
        out = reference_product(x, as_weight(linear.weight), linear.bias)
        return batched_lora.reference(out, x, self._lora, linear.site) if self._lora else out

    def attention(self, a: Attention, x: Tensor, layer: int) -> Tensor:
        step, cache = self._step, self._cache[:, layer]
        block_size, head_dim = cache.shape[-2:]
        q, k, v = (self.linear(each, x).unflatten(1, (-1, head_dim)) for each in (a.q, a.k, a.v))
        q, k = _norm(a.q_norm, q), _norm(a.k_norm, k)
        if a.rotary:
            turns = (step.positions[:, None].float() * a.rotary.inv_freq.float()).repeat(1, 2)
            cos, sin = (each[:, None] * a.rotary.scale for each in (turns.cos(), turns.sin()))
            q, k = (rotary_reference(each[:, :, None], cos, sin)[:, :, 0] for each in (q, k))
        blocks, offsets = step.slot_mapping // block_size, step.slot_mapping % block_size
        cache[blocks, :, :, offsets] = torch.stack([k, v], 2).to(cache.dtype)

        out = paged.reference(q, cache, step.sequences, a.rule)
        return self.linear(a.o, out.flatten(1))

    def mlp(self, m: Mlp, x: Tensor) -> Tensor:
        hidden = ACTIVATIONS[m.activation](self.linear(m.gate, x)) * self.linear(m.up, x)
        out = self.linear(m.down, hidden)
        return out * self.linear(m.output_gate, x).sigmoid() if m.output_gate else out

    def moe(self, m: Moe, x: Tensor) -> Tensor:
        topk_weights, topk_ids = routing.reference(self.linear(m.router, x), None, m.rule)

        def project(linear: Linear, pairs: Tensor) -> Tensor:
            lora = self._lora
            own = lora and lora._replace(site=linear.site)
            return reference_projection(pairs, as_weight(linear.weight), linear.bias, topk_ids, own)

        gate, up = project(m.gate_up, x.repeat_interleave(m.rule.k, dim=0)).chunk(2, dim=1)
        out = project(m.down, ACTIVATIONS[m.activation](gate) * up).view(*topk_ids.shape, -1)
        return (out * topk_weights[:, :, None]).sum(1)


def _norm(norm: Norm | None, x: Tensor) -> Tensor:
    return x if norm is None else rms_norm_reference(x, *norm)


def gpu_obstacle(decoder: Decoder, head_dim: int) -> str | None:
    """Why the Triton kernels cannot take the decoder. They trust all that this checks."""
    first, hidden = decoder.layers[0].attention, decoder.embedding.shape[1]
    heads, key_heads = (len(each.weight) // head_dim for each in (first.q, first.k))
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        return f"its heads have {head_dim} features; the GPU takes even sizes to {MAX_HEAD_DIM}"
    if not key_heads or heads % key_heads or heads // key_heads > MAX_GROUP:
        return (
            f"{heads} heads share {key_heads} keys; the GPU takes equal groups of up to {MAX_GROUP}"
        )
    if hidden > MAX_HIDDEN:
        return f"it is {hidden} wide; the GPU takes up to {MAX_HIDDEN}"
    if as_weight(decoder.embedding).order is not None:
        return "its embedding has a group index, which the GPU does not take there"
    widths = [count * head_dim for count in (heads, key_heads, key_heads)]
    vectors: list[tuple[Norm | Rotary | None, int]] = [(decoder.norm, hidden)]
    for index, layer in enumerate(decoder.layers):
        a, m = layer.attention, layer.mlp
        vectors += [(a.q_norm, head_dim), (a.k_norm, head_dim), (a.rotary, head_dim // 2)]
        vectors += [(each, hidden) for each in layer if isinstance(each, Norm)]
        outputs = [a.o, *(each.down for each in (m, layer.moe) if each)]
        if (
            [(len(each.weight), each.site - a.q.site) for each in a[:3]]
            != [*zip(widths, range(3), strict=True)]
            or (m and (m.up.weight.shape, m.up.site) != (m.gate.weight.shape, m.gate.site + 1))
            or any(each.weight.shape[-2] != hidden for each in outputs)
        ):
            return f"layer {index} has other sizes than the first"
    tensors = [(record[0], (size,)) for record, size in vectors if record]
    if not decoder.embedding.is_contiguous() or any(
        each.shape != shape or not each.is_contiguous() for each, shape in tensors
    ):
        return "a norm, the rotary rule or the embedding has another size or layout"
    return None


def _flat_reference(
    logits: Tensor,
    cache: Tensor,
    flat: FlatDecoder,
    step: Step,
    lora: LoraArgs | None,
    _is_invariant: bool,
) -> None:
    logits.copy_(reference(cache, unflatten(flat, cache.dtype), step, lora))


def new_logits(decoder: Decoder, rows: int) -> Tensor:
    """For `step_op` to fill."""
    shape = rows, len(decoder.head.weight)
    return torch.empty(shape, dtype=torch.float32, device=decoder.embedding.device)


step_op = Op("decoder_step_", _flat_reference, lambda *_: None, "step.gpu.flat_step")
