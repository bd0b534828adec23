"""A decoder's step on a GPU: cuBLAS for the float base products, and our kernels for the rest.

Nothing here reads a tensor back, and grids follow from shapes, so a captured step replays with any
tokens, blocks and adapters.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from ctx2lora_kernels.attention.paged import softcapped
from ctx2lora_kernels.attention.triton_paged import PagedAttention
from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.backends import choose_backend
from ctx2lora_kernels.core.sorting import sort_into_segments
from ctx2lora_kernels.core.triton_common import FEW_REGISTERS, NO_SPILLS, on_device_of
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.lora.triton_batched import PendingDelta, TiledLora
from ctx2lora_kernels.moe import triton_expert_mlp
from ctx2lora_kernels.moe.expert_mlp import sort_pairs
from ctx2lora_kernels.moe.routing import route_op
from ctx2lora_kernels.quant import triton_linear
from ctx2lora_kernels.quant.packed_tensor import PackedTensor, as_weight
from ctx2lora_kernels.quant.triton_dequant import weight_args
from ctx2lora_kernels.quant.weight import Weight
from ctx2lora_kernels.step import triton_fused
from ctx2lora_kernels.step.decoder import Step
from ctx2lora_kernels.step.decoder_records import (
    Activation,
    Attention,
    Decoder,
    FlatDecoder,
    Layer,
    Linear,
    Mlp,
    Moe,
    Norm,
    Rotary,
    unflatten,
)


class Options(NamedTuple):
    is_decode: bool = False  # each sequence has one token, whose logits are wanted
    prev_sampled_ids: Tensor | None = None  # which negative ids stand for; see `embed_norm_kernel`
    pool_location: Tensor | None = None  # its size and address, if they may change after a capture
    side_stream: torch.cuda.Stream | None = None  # on which a shrink runs beside its base product


class _Product(NamedTuple):
    """Outputs of base products, with the shrink's sums if their LoRA is still to be expanded."""

    outs: tuple[Tensor, ...]
    delta: PendingDelta = PendingDelta()


def flat_step(
    logits: Tensor, cache: Tensor, flat: FlatDecoder, step: Step, lora: LoraArgs | None, *_: Any
) -> None:
    logits.copy_(run(cache, unflatten(flat, cache.dtype), step, lora, Options()))


def run(
    cache: Tensor, decoder: Decoder, step: Step, lora: LoraArgs | None, options: Options
) -> Tensor:
    """The logits, in the model's dtype or in fp32. `decoder.gpu_obstacle` must have found none."""
    with on_device_of(cache), torch.no_grad():
        return _Forward(cache, decoder, step, lora, options).logits()


class _Forward:
    def __init__(
        self, cache: Tensor, decoder: Decoder, step: Step, lora: LoraArgs | None, options: Options
    ) -> None:
        self._cache, self._decoder, self._step, self._options = cache, decoder, step, options
        self._tokens, self._hidden = len(step.token_ids), decoder.embedding.shape[1]
        self._residual = cache.new_empty(self._tokens, self._hidden, dtype=torch.float32)
        self._heads = len(decoder.layers[0].attention.q.weight) // cache.shape[-1]
        sequences = (
            step.sequences._replace(cu_seqlens=None) if options.is_decode else step.sequences
        )
        self._attention = PagedAttention(cache, sequences, self._tokens, self._heads)
        self._cos_sin: dict[Rotary | None, Tensor | None] = {None: None}
        self._lora: LoraArgs | None = None
        if lora is not None:  # each token is a row
            ids = lora.rows.ids
            if not options.is_decode:
                ids = ids.repeat_interleave(step.cu_seqlens.diff(), output_size=self._tokens)
            self._lora = self._grouped(lora, ids)
        segments = 0 if lora is None else min(len(lora.table), len(lora.rows.ids))
        self._tile = tuning.step_tile(self._tokens, segments, self._hidden, cache.dtype)

    def logits(self) -> Tensor:
        decoder, wanted = self._decoder, self._step.logit_indices
        x = self._embed(decoder.layers[0].attention_norm)
        for index, layer in enumerate(decoder.layers):
            attended = self._attend(layer.attention, x, self._cache[:, index])
            x = self._add_norm(attended, layer.attention_output_norm, layer, layer.mlp_norm)
            is_last = index + 1 == len(decoder.layers)
            x = self._feed_forward(
                layer,
                x,
                decoder.norm if is_last else decoder.layers[index + 1].attention_norm,
                wanted if is_last and not self._options.is_decode else None,
            )
        if self._lora is not None and not self._options.is_decode:
            self._lora = self._grouped(self._lora, self._lora.rows.ids.index_select(0, wanted))
        logits = self._linear(decoder.head, x)
        if decoder.logit_scale != 1 or decoder.logit_softcap:
            logits = logits.float() * decoder.logit_scale
        return softcapped(logits, decoder.logit_softcap)

    def _grouped(self, lora: LoraArgs, ids: Tensor) -> LoraArgs:
        return lora._replace(rows=sort_into_segments(ids, len(lora.table), "triton"))

    def _embed(self, norm: Norm) -> Tensor:
        embedding, tile = self._decoder.embedding, tuning.norm_tile(self._hidden)
        out = self._cache.new_empty(self._tokens, self._hidden)
        triton_fused.embed_norm_kernel[(self._tokens,)](
            token_ids_ptr=self._step.token_ids, prev_sampled_ids_ptr=self._options.prev_sampled_ids,
            embedding=weight_args(as_weight(embedding)), vocab_size=len(embedding),
            scale=float(self._decoder.embedding_scale), norm=_norm_args(norm),
            residual_ptr=self._residual, out_ptr=out,
            WIDTH=self._hidden, BLOCK=tile.block, num_warps=tile.warps,
        )  # fmt: skip
        return out

    def _attend(self, a: Attention, x: Tensor, cache: Tensor) -> _Product:
        qkv, delta = self._project((a.q, a.k, a.v), x)
        blocks, key_heads, _, block_size, head_dim = cache.shape
        block_m, warps = tuning.rotary_tile(self._tile, head_dim)
        grid = delta.count_tiles(self._tokens, block_m), self._heads + 2 * key_heads
        triton_fused.rope_and_store_kernel[grid](
            qkv_ptrs=qkv, q_norm=_norm_args(a.q_norm), k_norm=_norm_args(a.k_norm),
            cos_sin_ptr=self._cos_sin_for(a.rotary),
            cache_ptr=cache, cache_block_stride=cache.stride(0), cache_size=blocks * block_size,
            cache_indices_ptr=self._step.slot_mapping, num_tokens=self._tokens,
            lora=delta.pointers, site=delta.site,
            num_slots=delta.num_slots, num_splits=delta.num_splits,
            HEADS=self._heads, KEY_HEADS=key_heads, HALF=head_dim // 2, BLOCK_SIZE=block_size,
            BLOCK_M=block_m, BLOCK_N=max(triton.next_power_of_2(head_dim // 2), 16),
            num_warps=warps, num_stages=1, **NO_SPILLS,
        )  # fmt: skip
        return self._project_for_norm(a.o, self._attention.run(qkv[0], cache, a.rule))

    def _cos_sin_for(self, rotary: Rotary | None) -> Tensor | None:
        """[tokens, cosines and then sines], once for all layers with that rule."""
        if rotary is not None and rotary not in self._cos_sin:
            angles = self._step.positions[:, None] * rotary.inv_freq.float()
            self._cos_sin[rotary] = torch.cat([angles.cos(), angles.sin()], 1) * rotary.scale
        return self._cos_sin[rotary]

    def _feed_forward(self, layer: Layer, x: Tensor, norm: Norm, wanted: Tensor | None) -> Tensor:
        experts, gate = layer.moe and self._moe(layer.moe, x), None
        if layer.mlp is None:
            assert experts is not None
            branch, experts = _Product((experts,)), None
        else:
            branch = self._mlp(layer.mlp, x)
            gate = layer.mlp.output_gate and self._linear(layer.mlp.output_gate, x)
        return self._add_norm(branch, layer.mlp_output_norm, layer, norm, gate, experts, wanted)

    def _mlp(self, m: Mlp, x: Tensor) -> _Product:
        hidden = self._activate(self._project((m.gate, m.up), x), m.activation)
        return self._project_for_norm(m.down, hidden)

    def _activate(self, product: _Product, activation: Activation) -> Tensor:
        ((gate, up), delta), tile = product, self._tile
        grid = delta.count_tiles(len(gate), tile.block_m), triton.cdiv(gate.shape[1], tile.block_n)
        triton_fused.gated_activation_kernel[grid](
            gate_ptr=gate, up_ptr=up, row_stride=gate.stride(0),
            width=gate.shape[1], num_tokens=len(gate),
            lora=delta.pointers, site=delta.site,
            num_slots=delta.num_slots, num_splits=delta.num_splits,
            IS_GELU=activation == Activation.GELU_TANH, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n,
            num_warps=tile.warps, num_stages=1, **NO_SPILLS,
        )  # fmt: skip
        return gate

    def _moe(self, m: Moe, x: Tensor) -> Tensor:
        backend, lora, location = choose_backend(x), self._lora, self._options.pool_location
        backend = "triton" if backend == "cpp" else backend
        weights, ids = route_op(backend, self._linear(m.router, x), None, m.rule)
        pairs = sort_pairs(ids, len(m.gate_up.weight), lora, backend)
        up, down = (lora and lora._replace(site=each.site) for each in (m.gate_up, m.down))
        is_silu = m.activation == Activation.SILU
        hidden = triton_expert_mlp.experts_up(
            x, *_operands(m.gate_up), pairs, is_silu, up, location
        )
        if not is_silu:
            hidden = self._activate(_Product(hidden.chunk(2, dim=1)), m.activation)
        return triton_expert_mlp.experts_down(
            hidden, *_operands(m.down), pairs, weights, down, location
        )

    def _add_norm(
        self,
        branch: _Product,
        branch_norm: Norm | None,
        layer: Layer,
        norm: Norm,
        gate: Tensor | None = None,
        experts: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        ((y,), delta), tile = branch, tuning.norm_tile(self._hidden)
        out = y.new_empty(self._tokens if wanted is None else len(wanted), self._hidden)
        if len(out):
            triton_fused.add_norm_kernel[(len(out),)](
                residual_ptr=self._residual, branch_ptr=y, gate_ptr=gate, experts_ptr=experts,
                branch_norm=_norm_args(branch_norm), scale=float(layer.residual_scale),
                norm=_norm_args(norm), indices_ptr=wanted, out_ptr=out, num_tokens=self._tokens,
                lora=delta.pointers, site=delta.site,
                num_slots=delta.num_slots, num_splits=delta.num_splits,
                WIDTH=self._hidden, BLOCK=tile.block, BLOCK_R=tile.block_r,
                num_warps=tile.warps, num_stages=1, **FEW_REGISTERS,
            )  # fmt: skip
        return out

    def _project(self, linears: Sequence[Linear], x: Tensor, is_final: bool = False) -> _Product:
        """Unless `is_final`, the next kernel has to expand the LoRA."""
        lora, side = self._plan(linears, x), self._options.side_stream
        if lora is None:
            return _Product(tuple(_base_product(x, each) for each in linears))
        if side is not None:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                lora.shrink()
        else:
            lora.shrink()
        outs = tuple(_base_product(x, each) for each in linears)
        if side is not None:
            torch.cuda.current_stream().wait_stream(side)
        if not is_final:
            return _Product(outs, lora.delta)
        lora.expand(outs)
        return _Product(outs)

    def _project_for_norm(self, linear: Linear, x: Tensor) -> _Product:
        """The norm takes a token at a time, so in a large step it would read B too often."""
        if not self._lora or self._tokens * self._lora.rank_hint <= tuning.MAX_RANKS_IN_NORM:
            return self._project([linear], x)
        out = _base_product(x, linear)
        if (lora := self._plan([linear], x, is_split=False)) is not None:
            lora.shrink_and_expand(out)
        return _Product((out,))

    def _linear(self, linear: Linear, x: Tensor) -> Tensor:
        return self._project([linear], x, is_final=True).outs[0]

    def _plan(
        self, linears: Sequence[Linear], x: Tensor, is_split: bool = True
    ) -> TiledLora | None:
        if self._lora is None or not len(x):
            return None
        lora, widths = (
            self._lora._replace(site=linears[0].site),
            tuple(len(each.weight) for each in linears),
        )
        return TiledLora(
            x, widths, lora, tuning.grouped_tile(self._tile), self._options.pool_location, is_split
        )


def _base_product(x: Tensor, linear: Linear) -> Tensor:
    if isinstance(linear.weight, PackedTensor):
        return triton_linear.linear(x, *_operands(linear))
    return F.linear(x, linear.weight, linear.bias)


def _operands(linear: Linear) -> tuple[Weight, Tensor | None]:
    return as_weight(linear.weight), linear.bias


def _norm_args(norm: Norm | None) -> triton_fused.NormArgs | None:
    return norm and triton_fused.NormArgs(norm.weight, float(norm.offset), float(norm.epsilon))
