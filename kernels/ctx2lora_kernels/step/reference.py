"""The definition of each op of a program, in plain PyTorch. It runs them unfused, in their order.

It computes in fp32 or wider, and only the cache rounds.
"""

import math
from collections.abc import Callable
from itertools import pairwise, starmap

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.attention import paged
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.layers.elementwise import rms_norm_reference
from ctx2lora_kernels.lora.batched import lora_reference
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.moe.expert_mlp import reference_projection
from ctx2lora_kernels.moe.routing import route_reference
from ctx2lora_kernels.quant.linear import reference_product
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.quant.weight import to_floats
from ctx2lora_kernels.step import program as ops
from ctx2lora_kernels.step.batch import Cache, SequenceInfo, Step
from ctx2lora_kernels.step.program import Activation, Op, Program, View

# From a state and the index of a token, to the next state and the token's output.
Advance = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def reference_step(
    program: Program,
    cache: Cache,
    step: Step,
    lora: LoraArgs | None,
    intercept: Callable[[Op, Tensor], Tensor] = lambda _, value: value,
) -> Tensor:
    """The logits of `step.logit_indices`. `lora` has a row for each sequence.

    `intercept` sees each op's value, as [tokens, columns], and returns what later ops will read.
    """
    evaluation = Evaluation(program, cache, step, lora)
    for op in program.ops:
        evaluation.values[op] = intercept(op, evaluation.compute(op).flatten(1)).contiguous()
    return evaluation.values[program.logits.source][step.logit_indices]


def read(view: View, values: dict[Op, Tensor]) -> Tensor:
    """[tokens, heads, width], with no copy."""
    rest = values[view.source][:, view.offset :]
    return rest.unfold(1, view.width, view.head_stride)[:, : view.heads]


def activate(x: Tensor, activation: Activation, cap: float = 0.0) -> Tensor:
    match activation:
        case "silu":
            return F.silu(x)
        case "gelu_tanh":
            return F.gelu(x, approximate="tanh")
        case "sigmoid":
            return x.sigmoid()
        case "softcap":
            return paged.softcapped(x, cap)


def gate_experts(gate_up: Tensor, activation: Activation | ops.ClampedGate) -> Tensor:
    if not isinstance(activation, ops.ClampedGate):
        gate, up = gate_up.chunk(2, dim=1)
        return activate(gate, activation) * up
    slope, limit = activation
    gate, up = gate_up[:, ::2].clamp(max=limit), gate_up[:, 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(slope * gate) * (up + 1)


def cos_and_sin(step: Step, rotary: ops.Rotary) -> Tensor:
    """[tokens, the cosines and then the sines], from fp32 angles as in transformers."""
    positions, inv_freq = step.positions[:, None], rotary.inv_freq
    if rotary.long_inv_freq is not None:
        assert step.sequence_info is not None
        is_long = step.by_token(step.sequence_info[:, SequenceInfo._fields.index("is_long")])
        inv_freq = torch.where(is_long[:, None] != 0, rotary.long_inv_freq, inv_freq)
    angles = positions * inv_freq.float()
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1) * rotary.scale
    if growth := rotary.growth:
        return cos_sin * (1 + growth.rate * torch.log1p((positions // growth.period).float()))
    return cos_sin


def _rotated(x: Tensor, cos_sin: Tensor, in_pairs: bool) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=2)
    turning, rest = x[..., : cos_sin.shape[1]], x[..., cos_sin.shape[1] :]
    low, high = (turning[..., ::2], turning[..., 1::2]) if in_pairs else turning.chunk(2, dim=2)
    turned = torch.stack([low * cos - high * sin, high * cos + low * sin], 3 if in_pairs else 2)
    return torch.cat([turned.flatten(2), rest], dim=2)


def elementwise(op: ops.Elementwise, values: dict[Op, Tensor], step: Step) -> Tensor:
    """These ops never wait for a device, so a GPU runs them from here too when they are unfused."""
    x = read(op.x, values)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    match op:
        case ops.Norm(norm=(weight, offset, epsilon)):
            return rms_norm_reference(
                x, x.new_ones(1) if weight is None else weight, offset, epsilon
            )
        case ops.Activate():
            return activate(x, op.activation, op.cap)
        case ops.Rope():
            return _rotated(x, cos_and_sin(step, op.rotary), op.rotary.in_pairs)
        case ops.Arithmetic():
            y = read(op.y, values) if isinstance(op.y, View) else op.y
            return x + y if isinstance(op, ops.Add) else x * y
    raise NotImplementedError(type(op).__name__)


class Evaluation:
    """Computes any op whose operands are in `values`."""

    def __init__(self, program: Program, cache: Cache, step: Step, lora: LoraArgs | None) -> None:
        self.values: dict[Op, Tensor] = {}
        self.lora: LoraArgs | None = None  # with a row for each token
        self.states: dict[ops.State, Tensor] = {}  # those that are not to be taken from the cache
        self._program, self._cache, self._step = program, cache, step
        self._dtype = torch.promote_types(cache[0].dtype, torch.float32)
        if lora is not None:
            self.lora = lora._replace(rows=Segments(step.by_token(lora.rows.ids)))

    def compute(self, op: Op) -> Tensor:
        step = self._step
        match op:
            case ops.Elementwise():
                return elementwise(op, self.values, step)
            case ops.Embed():
                ids = step.token_ids
                if op.placeholders:
                    is_placeholder = torch.isin(ids, ids.new_tensor(op.placeholders.ids))
                    ids = ids.masked_fill(is_placeholder, op.placeholders.embedded_as)
                return to_floats(as_weight(op.table).take_rows(ids)).to(self._dtype) * op.scale
            case ops.Project(linear=(weight, bias, site)):
                x = self._read(op.x)[:, 0]
                out = reference_product(x, as_weight(weight), bias)
                return lora_reference(out, x, self.lora, site) if self.lora else out
            case ops.Store():
                group, cache = self._state(op.state)
                indices, block_size = step.cache_indices[group], cache.shape[-2]
                stored = torch.stack([self._read(op.key), self._read(op.value)], 2)
                cache[indices // block_size, :, :, indices % block_size] = stored.to(cache.dtype)
                return stored[:, :0]
            case ops.Attention():
                group, cache = self._state(op.state)
                rule = paged.AttentionRule(op.scale, op.softcap, op.state.window, op.sinks)
                return paged.reference(self._read(op.query), cache, step.sequences(group), rule)
            case ops.Route():
                weights, ids = route_reference(
                    self._read(op.logits)[:, 0], op.selection_bias, op.rule
                )
                if op.expert_scale is not None:
                    weights = weights * op.expert_scale[ids]
                return torch.cat([weights, ids], 1)
            case ops.Experts():
                return self._experts(op)
            case ops.Conv():
                return self._conv(op)
            case ops.GatedDelta():
                return self._gated_delta(op)
        raise NotImplementedError(type(op).__name__)

    def _read(self, view: View) -> Tensor:
        return read(view, self.values)

    def _state(self, state: ops.State) -> tuple[int, Tensor]:
        group, layer = self._program.locations[state]
        return group, self.states.get(state, self._cache[group][:, layer])

    def _recur(self, op: ops.Conv | ops.GatedDelta, advance: Advance) -> Tensor:
        """Takes each sequence's tokens in turn, and moves its state as `SequenceInfo` says."""
        step, (_, states) = self._step, self._state(op.state)
        assert step.sequence_info is not None
        out = states.new_empty(len(step.token_ids), op.columns, dtype=self._dtype)
        spans, lengths = pairwise(step.cu_seqlens.tolist()), step.seq_lens.tolist()
        infos = starmap(SequenceInfo, step.sequence_info.tolist())
        for (first, end), length, info in zip(spans, lengths, infos, strict=True):
            state = states[info.source].to(self._dtype, copy=True)
            if length == end - first:
                state.zero_()
            for position, token in enumerate(range(first, end), length - (end - first)):
                if info.kept >= 0 and position == info.kept_position:
                    states[info.kept] = state
                state, out[token] = advance(state, token)
            states[info.place] = state
        return out

    def _experts(self, op: ops.Experts) -> Tensor:
        weights, ids = self._read(op.routing)[:, 0].chunk(2, dim=1)

        def project(linear: ops.Linear, pairs: Tensor) -> Tensor:
            lora = self.lora and self.lora._replace(site=linear.site)
            return reference_projection(
                pairs, as_weight(linear.weight), linear.bias, ids.long(), lora
            )

        pairs = self._read(op.x)[:, 0].repeat_interleave(ids.shape[1], dim=0)
        hidden = gate_experts(project(op.gate_up, pairs), op.activation)
        out = project(op.down, hidden).view(*ids.shape, op.columns)
        return (out * weights[:, :, None]).sum(1)

    def _conv(self, op: ops.Conv) -> Tensor:
        x = torch.cat([self._read(each).flatten(1) for each in op.inputs], 1)

        def advance(history: Tensor, token: int) -> tuple[Tensor, Tensor]:
            window = torch.cat([history, x[token, None]])
            return window[1:], (window * op.taps[:, 0].T).sum(0)

        out = self._recur(op, advance)
        out = out if op.bias is None else out + op.bias
        return F.silu(out) if op.with_silu else out

    def _gated_delta(self, op: ops.GatedDelta) -> Tensor:
        def unit_heads(view: View) -> Tensor:
            x = self._read(view).repeat_interleave(op.value.heads // view.heads, dim=1)
            return x * torch.rsqrt(x.square().sum(2, keepdim=True) + 1e-6)

        query, key, value = unit_heads(op.query), unit_heads(op.key), self._read(op.value)
        beta, dt = self._read(op.beta).flatten(1).sigmoid(), self._read(op.dt).flatten(1)
        decay = torch.exp(-op.a_log.to(dt.dtype).exp() * F.softplus(dt + op.dt_bias))

        def advance(state: Tensor, t: int) -> tuple[Tensor, Tensor]:
            state = state * decay[t, :, None, None]
            error = value[t] - (key[t, :, :, None] * state).sum(1)
            state = state + key[t, :, :, None] * (error * beta[t, :, None])[:, None]
            return state, (query[t, :, :, None] * state).sum(1).flatten()

        return self._recur(op, advance) / math.sqrt(op.key.width)
