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
from ctx2lora_kernels.core.triton_common import (
    FEW_REGISTERS,
    NO_SPILLS,
    on_device_of,
    segment_tiles,
)
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.lora.triton_batched import Grouped
from ctx2lora_kernels.moe import triton_expert_mlp
from ctx2lora_kernels.moe.expert_mlp import sort_pairs
from ctx2lora_kernels.moe.routing import route_op
from ctx2lora_kernels.quant import triton_linear
from ctx2lora_kernels.quant.packed_tensor import PackedTensor, as_weight
from ctx2lora_kernels.quant.triton_dequant import weight_arguments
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
    earlier: Tensor | None = None  # the tokens that negative ids stand for; see `embed_norm`
    pool_location: Tensor | None = None  # its size and address, if they may change after a capture
    side_stream: torch.cuda.Stream | None = None  # on which a shrink runs beside its base product


class _Product(NamedTuple):
    """Outputs of base products, with the shrink's sums if their LoRA is still to be expanded."""

    outs: tuple[Tensor, ...]
    lora: Grouped | None = None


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
        triton_fused.embed_norm[(self._tokens,)](
            self._step.token_ids, self._options.earlier, len(embedding),
            *weight_arguments(as_weight(embedding)),
            float(self._decoder.embedding_scale), self._residual, out, _plain(norm),
            self._hidden, tile.block, num_warps=tile.warps,
        )  # fmt: skip
        return out

    def _attend(self, a: Attention, x: Tensor, cache: Tensor) -> _Product:
        qkv, lora = self._project((a.q, a.k, a.v), x)
        blocks, key_heads, _, block_size, head_dim = cache.shape
        block_m, warps = tuning.rotary_tile(self._tile, head_dim)
        tiles, adapters = _by_tile(lora, self._tokens, block_m)
        triton_fused.rotate_and_store[tiles, self._heads + 2 * key_heads](
            qkv, _plain(a.q_norm), _plain(a.k_norm), self._turns(a.rotary),
            cache, cache.stride(0), blocks * block_size, self._step.slot_mapping,
            self._tokens, *adapters, self._heads, key_heads, head_dim // 2, block_size,
            block_m, max(triton.next_power_of_2(head_dim // 2), 16),
            num_warps=warps, num_stages=1, **NO_SPILLS,
        )  # fmt: skip
        return self._project_for_norm(a.o, self._attention.run(qkv[0], cache, a.rule))

    def _turns(self, rotary: Rotary | None) -> Tensor | None:
        """[tokens, cosines and then sines], once for all layers with that rule."""
        if rotary is not None and rotary not in self._cos_sin:
            turns = self._step.positions[:, None] * rotary.inv_freq.float()
            self._cos_sin[rotary] = torch.cat([turns.cos(), turns.sin()], 1) * rotary.scale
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
        (gate, up), lora, tile = *product, self._tile
        tiles, adapters = _by_tile(lora, len(gate), tile.block_m)
        triton_fused.gated_activation[tiles, triton.cdiv(gate.shape[1], tile.block_n)](
            gate, up, gate.stride(0), gate.shape[1], len(gate), *adapters,
            activation == Activation.GELU_TANH, tile.block_m, tile.block_n,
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
        (y,), lora, tile = *branch, tuning.norm_tile(self._hidden)
        out = y.new_empty(self._tokens if wanted is None else len(wanted), self._hidden)
        adapters = (
            (lora.partial, lora.splits, lora.args.rows.ids, *lora.pool) if lora else (None,) * 9
        )
        if len(out):
            triton_fused.add_norm[(len(out),)](
                self._residual, y, gate, experts, _plain(branch_norm), float(layer.residual_scale),
                _plain(norm), wanted, out, self._tokens, *adapters,
                self._hidden, tile.block, tile.block_r,
                num_warps=tile.warps, num_stages=1, **FEW_REGISTERS,
            )  # fmt: skip
        return out

    def _project(self, linears: Sequence[Linear], x: Tensor) -> _Product:
        """The next kernel has to expand the LoRA."""
        lora, side = self._plan(linears, x), self._options.side_stream
        if lora is not None and side is not None:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                lora.shrink()
        elif lora is not None:
            lora.shrink()
        outs = tuple(_base_product(x, each) for each in linears)
        if lora is not None and side is not None:
            torch.cuda.current_stream().wait_stream(side)
        return _Product(outs, lora)

    def _project_for_norm(self, linear: Linear, x: Tensor) -> _Product:
        """The norm takes a token at a time, so in a large step it would read B too often."""
        if not self._lora or self._tokens * self._lora.rank_hint <= tuning.MOST_RANKS_IN_NORM:
            return self._project([linear], x)
        out = _base_product(x, linear)
        if (lora := self._plan([linear], x, is_split=False)) is not None:
            lora.shrink_and_expand((out,))
        return _Product((out,))

    def _linear(self, linear: Linear, x: Tensor) -> Tensor:
        outs, lora = self._project([linear], x)
        if lora is not None:
            lora.expand(outs)
        return outs[0]

    def _plan(self, linears: Sequence[Linear], x: Tensor, is_split: bool = True) -> Grouped | None:
        if self._lora is None or not len(x):
            return None
        lora, widths = self._lora._replace(site=linears[0].site), [len(w) for w, *_ in linears]
        return Grouped(
            x, widths, lora, tuning.grouped_tile(self._tile), self._options.pool_location, is_split
        )


def _base_product(x: Tensor, linear: Linear) -> Tensor:
    if isinstance(linear.weight, PackedTensor):
        return triton_linear.linear(x, *_operands(linear))
    return F.linear(x, linear.weight, linear.bias)


def _operands(linear: Linear) -> tuple[Weight, Tensor | None]:
    return as_weight(linear.weight), linear.bias


def _by_tile(lora: Grouped | None, rows: int, block_m: int) -> tuple[int, tuple[Any, ...]]:
    """The tiles of a kernel that takes `tile_of_all`, and its arguments for the adapters."""
    if lora is None:
        return triton.cdiv(rows, block_m), (None,) * 10
    args, sums = lora.args, (lora.partial, lora.splits)
    if block_m == 1:
        return rows, (*sums, args.rows.ids, None, *lora.pool)
    tiles = segment_tiles(rows, len(args.table) + 1, block_m)
    return tiles, (*sums, args.rows.order, args.rows.starts, *lora.pool)


def _plain(norm: Norm | None) -> tuple[Tensor, float, float] | None:
    return norm and (norm.weight, float(norm.offset), float(norm.epsilon))
