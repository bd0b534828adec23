"""A program on a GPU: its launches, one after the other.

Nothing here reads a tensor back, and grids follow from shapes, so a captured step replays with any
tokens, blocks and adapters.
"""

import zlib
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.attention.paged import AttentionRule
from ctx2lora_kernels.attention.triton_paged import PagedAttention
from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.sorting import sort_into_segments
from ctx2lora_kernels.core.triton_chain import chaining
from ctx2lora_kernels.core.triton_common import FEW_REGISTERS, NO_SPILLS, constant, on_device_of
from ctx2lora_kernels.core.tuning import MAX_GROUP, MAX_HEAD_DIM, MAX_HIDDEN, cdiv, next_power_of_2
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.lora.triton_batched import Projections, project
from ctx2lora_kernels.lora.triton_planes import PlanePointers, Planes
from ctx2lora_kernels.moe.triton_expert_mlp import experts_down, experts_up
from ctx2lora_kernels.moe.triton_routing import route
from ctx2lora_kernels.moe.triton_tile_table import tile_pairs
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.quant.triton_dequant import weight_args
from ctx2lora_kernels.step import lower, program as ops, reference, triton_fused, triton_recurrent
from ctx2lora_kernels.step.batch import Cache, Step
from ctx2lora_kernels.step.program import Op, Program, Unsupported, View
from ctx2lora_kernels.step.triton_fused import HeadArgs

CAPABILITIES = lower.Capabilities(
    "GPU",
    lower.PATTERNS,
    alone=(ops.Elementwise, ops.Attention, ops.Route, ops.Experts, ops.Conv, ops.GatedDelta),
    drops_tokens_early=False,
)

# An op's value: finished, as a product's planes, or as a routing's weights and ids.
Value = Tensor | Planes | tuple[Tensor, Tensor]


class Options(NamedTuple):
    is_decode: bool = False  # each sequence has one token, whose logits are wanted
    prev_sampled_ids: Tensor | None = None  # which negative ids stand for; see `embed_norm_kernel`
    pool_location: Tensor | None = None  # its size and address, if they may change after a capture
    side_stream: torch.cuda.Stream | None = None  # on which the adapters run beside cuBLAS
    # It is called after each launch, with that launch's position and the values that are alive.
    observe: Callable[[int, dict[Op, Value]], None] | None = None


class GpuProgram:
    def __init__(self, program: Program) -> None:
        self.program, self.lowered = program, lower.lower(program, CAPABILITIES)
        for launch in self.lowered.launches:
            _check_limits(launch)

    @cached_property
    def weights_digest(self) -> str:
        """Stands for the shapes and forms of the weights, so that tuning tells models apart."""
        weights = (as_weight(each.weight) for each in ops.find_all(ops.Linear, self.program.ops))
        kinds = sorted({(*each.shape, each.scheme) for each in weights}, key=str)
        return f"{zlib.crc32(str(kinds).encode()):08x}"

    def run(self, cache: Cache, step: Step, lora: LoraArgs | None, options: Options) -> Tensor:
        """The logits, in the model's dtype or in fp32. `lora` has a row for each sequence."""
        with on_device_of(cache[0]), torch.no_grad():
            return _Launcher(self, cache, step, lora, options).logits()


def _check_limits(launch: lower.Launch) -> None:
    match launch:
        case lower.Alone(op=ops.Attention(query=query, state=state)):
            if query.width % 2 or query.width > MAX_HEAD_DIM:
                limit = f"the GPU takes even sizes to {MAX_HEAD_DIM}"
                raise Unsupported(f"its heads have {query.width} features; {limit}")
            if query.heads // state.heads > MAX_GROUP:
                limit = f"the GPU takes groups of up to {MAX_GROUP}"
                raise Unsupported(f"{query.heads} heads share {state.heads} keys; {limit}")
        case lower.Alone(op=ops.GatedDelta(key=key)) if key.width > tuning.MAX_DELTA_KEY:
            limit = f"the GPU takes up to {tuning.MAX_DELTA_KEY}"
            raise Unsupported(f"the keys of its delta rule have {key.width} features; {limit}")
        case (
            lower.EmbedNorm(embedded=row)
            | lower.AddNorm(sum=row)
            | lower.GatedActivation(out=row, up_norm=ops.RmsNorm())
            | lower.Alone(op=ops.Norm(), out=row)
        ) if row.width > MAX_HIDDEN:
            raise Unsupported(f"it is {row.width} wide; the GPU takes up to {MAX_HIDDEN}")
        case lower.EmbedNorm(table=table):
            if not table.is_contiguous() or as_weight(table).order is not None:
                raise Unsupported("the GPU takes no embedding that is strided or has a group index")


class _Launcher:
    """One step. PyTorch's allocator hands out the buffers, and a graph records where they lie."""

    def __init__(
        self, gpu: GpuProgram, cache: Cache, step: Step, lora: LoraArgs | None, options: Options
    ) -> None:
        self._program, self._lowered = gpu.program, gpu.lowered
        self._cache, self._step, self._options = cache, step, options
        self._tokens = len(step.token_ids)
        self._values: dict[Op, Tensor] = {}
        self._planes: dict[Op, Planes] = {}  # the products that their readers finish
        self._routings: dict[Op, tuple[Tensor, Tensor]] = {}
        self._cos_sin: dict[ops.Rotary, Tensor] = {}
        self._attention_plans: dict[tuple[object, ...], PagedAttention] = {}
        self._lora, self._num_slots = None, 0
        if lora is not None:  # from here on, each token is a row
            slots, self._num_slots = lora.rows.ids, len(lora.table)
            self._lora = _with_rows(lora, slots if options.is_decode else step.by_token(slots))
        dtypes = cache[0].dtype, lora and lora.factors.dtype
        self._is_chained = tuning.is_chained("step", self._tokens, *dtypes, gpu.weights_digest)

    def logits(self) -> Tensor:
        for position, launch in enumerate(self._lowered.launches):
            match launch:
                case lower.GroupedLinear():
                    self._grouped_linear(launch)
                case lower.AddNorm():
                    self._add_norm(launch)
                case lower.RopeStore():
                    self._rope_store(launch)
                case lower.GatedActivation(gate, up, activation, out, norm):
                    sources = self._heads(gate), self._heads(up, norm)
                    self._gated(*sources, activation, self._new(out))
                case lower.Alone(op=ops.Norm(x, norm), out=out):
                    self._gated(None, self._heads(x, norm), None, self._new(out))
                case lower.Alone(op=ops.Conv() as op):
                    inputs = [reference.read(each, self._values) for each in op.inputs]
                    self._recurrence.convolve(
                        op, inputs, self._state(op.state)[1], self._new(op.out)
                    )
                case lower.Alone(op=ops.GatedDelta() as op):
                    self._gated_delta(op)
                case lower.Alone(op=ops.Attention() as op):
                    self._values[op] = self._attend(op)
                case lower.Alone(op=ops.Route() as op):
                    self._routings[op] = self._route(op)
                case lower.Alone(op=ops.Experts() as op):
                    self._values[op] = self._experts(op)
                case lower.Alone(op=ops.Elementwise() as op):
                    value = reference.elementwise(op, self._values, self._step)
                    self._values[op] = value.flatten(1).to(self._dtype(op.out)).contiguous()
                case lower.EmbedNorm():
                    self._embed_norm(launch)
                case lower.DropTokens(values):
                    self._drop_tokens(values)
            if observe := self._options.observe:
                observe(position, {**self._values, **self._planes, **self._routings})
            for source in self._lowered.dead_after[position]:
                self._values.pop(source, None)
                self._planes.pop(source, None)
                self._routings.pop(source, None)
        return self._values[self._program.logits.source]

    def _read(self, view: View) -> Tensor:
        """[tokens, columns], whose rows may lie further apart than they are wide."""
        if view.is_whole:
            return self._values[view.source]
        return reference.read(view, self._values).flatten(1)

    def _read_planes(self, view: View) -> PlanePointers:
        if view.source in self._planes:
            return self._planes[view.source].pointers(view.offset)
        return Planes(self._values[view.source][:, None]).pointers(view.offset)

    def _heads(
        self, view: View, norm: ops.RmsNorm | None = None, rotary: ops.Rotary | None = None
    ) -> HeadArgs:
        if rotary is not None and rotary not in self._cos_sin:
            self._cos_sin[rotary] = reference.cos_and_sin(self._step, rotary)
        cos_sin, sizes = rotary and self._cos_sin[rotary], (view.heads, view.head_stride)
        return HeadArgs(self._read_planes(view), _norm_args(norm), cos_sin, *map(constant, sizes))

    def _dtype(self, view: View) -> torch.dtype:
        buffer = self._lowered.buffers[self._lowered.buffer_index[view.source]]
        return torch.float32 if buffer.is_fp32 else self._program.dtype

    def _new(self, view: View) -> Tensor:
        out = self._cache[0].new_empty(self._tokens, view.source.columns, dtype=self._dtype(view))
        self._values[view.source] = out
        return out

    def _drop_tokens(self, values: list[View]) -> None:
        if self._options.is_decode:
            return
        wanted = self._step.logit_indices
        self._tokens = len(wanted)
        for view in values:
            self._values[view.source] = self._read(view).index_select(0, wanted)
        if self._lora is not None:
            self._lora = _with_rows(self._lora, self._lora.rows.ids.index_select(0, wanted))

    def _embed_norm(self, launch: lower.EmbedNorm) -> None:
        width, tile = launch.embedded.width, tuning.norm_tile(launch.embedded.width)
        triton_fused.embed_norm_kernel[(self._tokens,)](
            token_ids_ptr=self._step.token_ids, prev_sampled_ids_ptr=self._options.prev_sampled_ids,
            embedding=weight_args(as_weight(launch.table)), vocab_size=len(launch.table),
            placeholders=launch.placeholders and tuple(map(constant, launch.placeholders.ids)),
            placeholders_row=launch.placeholders and constant(launch.placeholders.embedded_as),
            scale=float(launch.scale), embedded_ptr=self._new(launch.embedded),
            norm=_norm_args(launch.norm), normed_ptr=launch.normed and self._new(launch.normed),
            WIDTH=width, BLOCK=tile.block, num_warps=tile.warps,
        )  # fmt: skip

    def _add_norm(self, launch: lower.AddNorm) -> None:
        num_tokens, width, indices = self._tokens, launch.sum.width, None
        tile = tuning.norm_tile(width)
        if launch.drops_tokens and not self._options.is_decode:
            indices = self._step.logit_indices
            self._drop_tokens([])
        normed, total = launch.normed and self._new(launch.normed), self._new(launch.sum)
        if len(total):
            triton_fused.add_norm_kernel[(len(total),)](
                residual_ptr=self._read(launch.residual), branch=self._read_planes(launch.branch),
                gate_ptr=launch.gate and self._read(launch.gate),
                addend_ptr=launch.addend and self._read(launch.addend),
                branch_norm=_norm_args(launch.branch_norm), scale=launch.scale,
                sum_ptr=total, norm=_norm_args(launch.norm), normed_ptr=normed,
                indices_ptr=indices, num_tokens=num_tokens, num_slots=self._num_slots,
                WIDTH=width, BLOCK=tile.block,
                num_warps=tile.warps, **chaining(self._is_chained), **FEW_REGISTERS,
            )  # fmt: skip

    def _rope_store(self, launch: lower.RopeStore) -> None:
        group, cache = self._state(launch.state)
        blocks, key_heads, _, block_size, head_dim = cache.shape
        rotary, heads = launch.rotary, launch.query.heads if launch.query else 0
        k, v = self._heads(launch.key, launch.key_norm, rotary), self._heads(launch.value)
        q = k._replace(HEADS=constant(0))
        if launch.query:
            q = self._heads(launch.query, launch.query_norm, launch.query_rotary)
        pairs = len(rotary.inv_freq) if rotary else head_dim // 2
        block_n = next_power_of_2(max(pairs, head_dim - 2 * pairs))
        block_h = min(tuning.rotary_heads(block_n), next_power_of_2(max(heads, key_heads)))
        head_blocks = cdiv(heads, block_h) + 2 * cdiv(key_heads, block_h)
        triton_fused.rope_and_store_kernel[self._tokens, head_blocks](
            q=q, k=k, v=v, num_slots=self._num_slots, out_ptr=launch.out and self._new(launch.out),
            cache_ptr=cache, cache_block_stride=cache.stride(0), cache_size=blocks * block_size,
            cache_indices_ptr=self._step.cache_indices[group],
            PAIRS=pairs, REST=head_dim - 2 * pairs, IN_PAIRS=bool(rotary and rotary.in_pairs),
            BLOCK_SIZE=block_size, BLOCK_H=block_h, BLOCK_N=block_n,
            num_warps=tuning.ROTARY_WARPS, **chaining(self._is_chained), **NO_SPILLS,
        )  # fmt: skip

    def _state(self, state: ops.State) -> tuple[int, Tensor]:
        group, layer = self._program.locations[state]
        return group, self._cache[group][:, layer]

    def _attend(self, op: ops.Attention) -> Tensor:
        group, cache = self._state(op.state)
        rule = AttentionRule(op.scale, op.softcap, op.state.window, op.sinks)
        kind = group, op.query.heads, op.scale, op.softcap, op.sinks is None
        if kind not in self._attention_plans:
            sequences = self._step.sequences(group)
            if self._options.is_decode:
                sequences = sequences._replace(cu_seqlens=None)
            sizes = self._tokens, op.query.heads
            plan = PagedAttention(cache, sequences, *sizes, rule, self._is_chained)
            self._attention_plans[kind] = plan
        return self._attention_plans[kind].run(self._read(op.query).contiguous(), cache, op.sinks)

    def _gated(
        self, gate: HeadArgs | None, up: HeadArgs, activation: ops.Activation | None, out: Tensor
    ) -> None:
        heads = up.HEADS.value
        width = out.shape[1] // heads
        block_h, block_n, warps = tuning.head_tile(heads, width, has_norm=up.norm is not None)
        if len(out):
            grid = len(out), cdiv(heads, block_h), cdiv(width, block_n)
            triton_fused.gated_activation_kernel[grid](
                gate=gate, up=up, num_slots=self._num_slots, out_ptr=out, width=width,
                ACTIVATION=activation, BLOCK_H=block_h, BLOCK_N=block_n,
                num_warps=warps, **chaining(self._is_chained), **FEW_REGISTERS,
            )  # fmt: skip

    @cached_property
    def _recurrence(self) -> triton_recurrent.Recurrence:
        return triton_recurrent.Recurrence(self._step, self._options.is_decode, self._is_chained)

    def _gated_delta(self, op: ops.GatedDelta) -> None:
        views = op.query, op.key, op.value, op.beta, op.dt
        inputs = [reference.read(each, self._values) for each in views]
        self._recurrence.gated_delta(op, inputs, self._state(op.state)[1], self._new(op.out))

    def _route(self, op: ops.Route) -> tuple[Tensor, Tensor]:
        return route(
            self._read(op.logits), op.selection_bias, op.rule, op.expert_scale,
            self._is_chained, self._is_padding,
        )  # fmt: skip

    @cached_property
    def _is_padding(self) -> Tensor:
        return self._step.cache_indices[0] < 0

    def _experts(self, op: ops.Experts) -> Tensor:
        x, lora, location = self._read(op.x), self._lora, self._options.pool_location
        (weights, ids), linears = self._routings[op.routing.source], (op.gate_up, op.down)
        up, down = (as_weight(each.weight) for each in linears)
        up_lora, down_lora = (lora and lora._replace(site=each.site) for each in linears)
        table = tile_pairs(ids, (up, down), x.dtype, lora, self._is_chained)
        is_silu = op.activation == "silu"
        hidden = experts_up(x, up, op.gate_up.bias, table, is_silu, up_lora, location)
        if not is_silu:
            hidden = self._gate_experts(hidden, op.activation)
        return experts_down(hidden, down, op.down.bias, table, weights, down_lora, location)

    def _gate_experts(
        self, gate_up: Tensor, activation: ops.Activation | ops.ClampedGate
    ) -> Tensor:
        pairs, width = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(pairs, width)
        if isinstance(activation, ops.ClampedGate):
            triton_fused.clamped_gate_kernel[pairs, cdiv(width, tuning.SUM_BLOCK)](
                gate_up_ptr=gate_up, out_ptr=out, width=width,
                slope=float(activation.slope), limit=float(activation.limit),
                BLOCK=tuning.SUM_BLOCK, num_warps=tuning.SUM_WARPS, **chaining(self._is_chained),
            )  # fmt: skip
            return out
        gate, up = (
            HeadArgs(Planes(gate_up[:, None]).pointers(first), None, None, *[constant(1)] * 2)
            for first in (0, width)
        )
        self._gated(gate, up, activation, out)
        return out

    def _grouped_linear(self, launch: lower.GroupedLinear) -> None:
        x, linears, options = self._read(launch.x), launch.linears, self._options
        x = x.float() if launch.in_fp32 else x
        if not len(x):  # a step of prompts that all go on wants no logits
            self._values |= {out.source: x.new_empty(0, out.width) for out in launch.outs}
            return
        group = Projections(
            x, [as_weight(each.weight) for each in linears], [each.bias for each in linears],
            self._lora and self._lora._replace(site=linears[0].site),
            options.pool_location, self._is_chained,
        )  # fmt: skip
        leaves_planes = all(out.source in self._lowered.read_as_planes for out in launch.outs)
        outs = project(group, leaves_planes, options.side_stream)
        for view, planes in zip(launch.outs, outs, strict=True):
            if planes.is_finished:
                self._values[view.source] = planes.sums[:, 0]
            else:
                self._planes[view.source] = planes


def _with_rows(lora: LoraArgs, slots: Tensor) -> LoraArgs:
    return lora._replace(rows=sort_into_segments(slots, len(lora.table), "triton"))


def _norm_args(norm: ops.RmsNorm | None) -> triton_fused.NormArgs | None:
    return norm and triton_fused.NormArgs(norm.weight, float(norm.offset), float(norm.epsilon))
