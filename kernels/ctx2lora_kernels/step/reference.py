"""The definition of each op of a program, in plain PyTorch. It runs them unfused, in their order.

It computes in fp32 or wider, and only the cache rounds.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.attention import paged
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.layers.norm_rope import rms_norm_reference
from ctx2lora_kernels.lora.batched import lora_reference
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.moe.expert_mlp import reference_projection
from ctx2lora_kernels.moe.routing import route_reference
from ctx2lora_kernels.quant.linear import reference_product
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.quant.weight import to_floats
from ctx2lora_kernels.step import program as ops
from ctx2lora_kernels.step.batch import Cache, Step
from ctx2lora_kernels.step.program import Activation, Op, Program, View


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


def cos_and_sin(positions: Tensor, rotary: ops.Rotary) -> Tensor:
    """[tokens, the cosines and then the sines], from fp32 angles as in transformers."""
    angles = positions[:, None] * rotary.inv_freq.float()
    return torch.cat([angles.cos(), angles.sin()], 1) * rotary.scale


def elementwise(op: ops.Elementwise, values: dict[Op, Tensor], positions: Tensor) -> Tensor:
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
            cos, sin = cos_and_sin(positions, op.rotary)[:, None].chunk(2, dim=2)
            pairs = len(op.rotary.inv_freq)
            low, high, rest = x.split([pairs, pairs, op.x.width - 2 * pairs], dim=2)
            return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
        case ops.Arithmetic():
            y = read(op.y, values) if isinstance(op.y, View) else op.y
            return x + y if isinstance(op, ops.Add) else x * y
    raise NotImplementedError(type(op).__name__)


class Evaluation:
    """Computes any op whose operands are in `values`."""

    def __init__(self, program: Program, cache: Cache, step: Step, lora: LoraArgs | None) -> None:
        self.values: dict[Op, Tensor] = {}
        self.lora: LoraArgs | None = None  # with a row for each token
        self._program, self._cache, self._step = program, cache, step
        self._dtype = torch.promote_types(cache[0].dtype, torch.float32)
        if lora is not None:
            slots = lora.rows.ids.repeat_interleave(step.cu_seqlens.diff())
            self.lora = lora._replace(rows=Segments(slots))

    def compute(self, op: Op) -> Tensor:
        step = self._step
        match op:
            case ops.Elementwise():
                return elementwise(op, self.values, step.positions)
            case ops.Embed():
                rows = as_weight(op.table).take_rows(step.token_ids)
                return to_floats(rows).to(self._dtype) * op.scale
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
                rule = paged.AttentionRule(op.scale, op.softcap, op.state.window)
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
        return group, self._cache[group][:, layer]

    def _sequences(self, state: ops.RecurrentState) -> Iterator[tuple[slice, Tensor]]:
        """Each sequence's tokens, and its state, which the caller updates in place."""
        step, (group, states) = self._step, self._state(state)
        for sequence, (first, end) in enumerate(pairwise(step.cu_seqlens.tolist())):
            own = states[int(step.block_tables[group, sequence, 0])]
            is_new = step.seq_lens[sequence] == end - first
            yield slice(first, end), own.zero_() if is_new else own

    def _experts(self, op: ops.Experts) -> Tensor:
        weights, ids = self._read(op.routing)[:, 0].chunk(2, dim=1)

        def project(linear: ops.Linear, pairs: Tensor) -> Tensor:
            lora = self.lora and self.lora._replace(site=linear.site)
            return reference_projection(
                pairs, as_weight(linear.weight), linear.bias, ids.long(), lora
            )

        pairs = self._read(op.x)[:, 0].repeat_interleave(ids.shape[1], dim=0)
        gate, up = project(op.gate_up, pairs).chunk(2, dim=1)
        out = project(op.down, activate(gate, op.activation) * up).view(*ids.shape, op.columns)
        return (out * weights[:, :, None]).sum(1)

    def _conv(self, op: ops.Conv) -> Tensor:
        x = self._read(op.x)[:, 0]
        out = torch.empty_like(x)
        for tokens, history in self._sequences(op.state):
            inputs = torch.cat([history.to(x.dtype), x[tokens].T], 1)
            out[tokens] = F.conv1d(inputs, op.taps.to(x.dtype), groups=len(inputs)).T
            history.copy_(inputs[:, -history.shape[1] :])
        return out if op.bias is None else out + op.bias

    def _gated_delta(self, op: ops.GatedDelta) -> Tensor:
        def unit_heads(view: View) -> Tensor:
            x = self._read(view).repeat_interleave(op.value.heads // view.heads, dim=1)
            return x * torch.rsqrt(x.square().sum(2, keepdim=True) + 1e-6)

        query, key, value = unit_heads(op.query), unit_heads(op.key), self._read(op.value)
        beta, dt = self._read(op.beta)[:, 0], self._read(op.dt)[:, 0]
        decay = torch.exp(-op.a_log.to(dt.dtype).exp() * F.softplus(dt + op.dt_bias))
        out = torch.empty_like(value)
        for tokens, stored in self._sequences(op.state):
            state = stored.to(value.dtype)
            for t in range(tokens.start, tokens.stop):
                state = state * decay[t, :, None, None]
                error = value[t] - torch.einsum("hk,hkv->hv", key[t], state)
                state = state + torch.einsum("hk,hv,h->hkv", key[t], error, beta[t])
                out[t] = torch.einsum("hk,hkv->hv", query[t], state)
            stored.copy_(state)
        return out / math.sqrt(op.key.width)
