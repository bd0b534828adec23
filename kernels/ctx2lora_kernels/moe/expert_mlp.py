"""The experts of a MoE layer. A pair is one of a token's k choices: `token * k + choice`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.core.autocast import autocast_operand, is_autocast
from ctx2lora_kernels.core.backends import HAS_TRITON, Backend, choose_backend, needs_grad
from ctx2lora_kernels.core.checks import (
    as_pairs,
    check_floats,
    check_linear,
    check_rows,
    check_tensor,
    describe,
)
from ctx2lora_kernels.core.dispatch import RegisteredOp, on_triton
from ctx2lora_kernels.core.sorting import Segments, local_ids, sort_into_segments
from ctx2lora_kernels.layers.elementwise import swiglu_op
from ctx2lora_kernels.lora.entries import Entry, read_entry
from ctx2lora_kernels.lora.pool import LoraPool
from ctx2lora_kernels.lora.row_table import LoraArgs, RowTable, checked_lora_args
from ctx2lora_kernels.lora.trainable import Trainable
from ctx2lora_kernels.moe.backward import DifferentiableExperts
from ctx2lora_kernels.quant.linear import reference_product
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.quant.weight import Weight

ExpertActivation = Literal["swiglu"] | Callable[[Tensor], Tensor]
Hook = Callable[[Tensor, Tensor], object]


class ExpertWeights(NamedTuple):
    up: Tensor
    up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: ExpertActivation = "swiglu",
    pool: LoraPool | None = None,
    rows: RowTable | None = None,
    site: int = 0,
    expert_map: Tensor | None = None,
    after_up: Hook | None = None,
    after_down: Hook | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """For each token, the sum over its `ids` of `weights * down[e] @ activation(up[e] @ x)`.

    `x` is [rows, ..., hidden]; `ids` and `weights` are [rows, ..., k] or [tokens, k], and an id
    that names no expert is skipped. `up` and `down` are [experts, out, in]; pass `.mT` for a stack
    stored the other way. Autocast casts `x`, the stacks and their biases.

    "swiglu" is `silu(first half) * second half`, fused. Any other layout or gate is a function from
    up's output to down's input, one pair a row. A `pool` adapts `up` at `site`, `down` at the next.

    `expert_map[id]` is an expert's index in the stacks, or -1 if another rank holds it. `after_up`
    and `after_down` get that projection's output, one pair a row, and its input. They may change
    the output in place, as `stacked_lora_` does.
    """
    check_rows(x)
    pairs = as_pairs(ids)
    for name, tensor in (("weights", weights), ("up", up), ("down", down)):
        check_floats(name, tensor)
    if not (activation == "swiglu" if isinstance(activation, str) else callable(activation)):
        raise ValueError(f'activation must be "swiglu" or a function, not {activation!r:.40}')
    for hook in (after_up, after_down):
        if hook is not None and not callable(hook):
            raise ValueError(f"after_up and after_down must be functions, not {hook!r:.40}")
    if ids.shape[-1] == 0:
        raise ValueError("ids must give each token one expert or more")
    leading = x.shape[:-1] if ids.dim() > 2 else (math.prod(x.shape[:-1]),)
    if ids.shape[:-1] != leading or ids.device != x.device:
        raise ValueError(
            f"ids ({describe(ids)}) must have a row for each token of x ({describe(x)})"
        )
    if weights.shape != ids.shape or weights.device != x.device:
        raise ValueError(f"weights ({describe(weights)}) must match ids ({describe(ids)})")
    if is_autocast(x):
        x, up, down = map(autocast_operand, (x, up, down))
        up_bias, down_bias = map(autocast_operand, (up_bias, down_bias))
    check_linear(x, up, up_bias, stacked=True)
    check_linear(x, down, down_bias, stacked=True, inputs=down.shape[-1] if down.dim() else 0)
    if (
        up.shape[0] != down.shape[0]
        or 0 in (up.numel(), down.numel())
        or (activation == "swiglu" and up.shape[1] != 2 * down.shape[2])
    ):
        raise ValueError(
            f"up {list(up.shape)} does not feed down {list(down.shape)}; for SwiGLU they are "
            "[experts, 2 * width, hidden] and [experts, hidden, width]"
        )
    if (pool is None) != (rows is None):
        raise ValueError("pool and rows go together")
    lora = None
    trainable: list[Trainable | None] = [None, None]
    if pool is not None and rows is not None:
        lora = checked_lora_args(x, [up.shape, down.shape], pool, rows, site)
        trainable = pool.trainable_at(lora.site, 2)
    stacks = ExpertWeights(up, up_bias, down, down_bias)
    if weights.dtype == torch.float64:
        weights = weights.to(torch.promote_types(x.dtype, torch.float32))
    routing, hooks = (local_ids(pairs, expert_map), weights.flatten(0, -2)), (after_up, after_down)
    arguments = x.flatten(0, -2), *routing, stacks, activation, lora, choose_backend(x, backend)
    # Autograd follows the reference by itself, even to second derivatives, but not into a pool.
    if any(trainable) or (backend != "reference" and needs_grad((x, weights, *stacks))):
        out = run_experts_with_gradients(*arguments, trainable, *hooks)
    else:
        out = run_experts(*arguments, *hooks)
    return out.view(*x.shape[:-1], out.shape[1])


def run_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    stacks: ExpertWeights,
    activation: ExpertActivation,
    lora: LoraArgs | None,
    backend: Backend,
    after_up: Hook | None = None,
    after_down: Hook | None = None,
) -> Tensor:
    """`experts` for callers that have checked their arguments."""
    up, down = as_weight(stacks.up), as_weight(stacks.down)
    pairs = _group_pairs(x, ids.long().contiguous(), up, down, lora, backend)
    down_lora = None if lora is None else lora._replace(site=lora.site + 1)
    is_fused = isinstance(activation, str) and after_up is None
    hidden = up_op(backend, x, up, stacks.up_bias, pairs, is_fused, lora)
    if after_up is not None:
        after_up(hidden, x)
        if isinstance(activation, str):
            hidden = swiglu_op(backend, *hidden.chunk(2, dim=1))
    if not isinstance(activation, str):
        hidden = _activated(hidden, activation, stacks.down)
    if after_down is None:
        out: Tensor = down_op(backend, hidden, down, stacks.down_bias, pairs, weights, down_lora)
        return out
    # The hook needs each pair's output before the sum. As a token of its own, a pair gets that.
    by_pair = pairs._replace(ids=pairs.ids.view(-1, 1))
    projected = up_op(backend, hidden, down, stacks.down_bias, by_pair, False, down_lora)
    after_down(projected, hidden)
    summed: Tensor = sum_op(backend, projected, pairs.ids, weights, stacks.down.shape[0])
    return summed


def run_experts_with_gradients(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    stacks: ExpertWeights,
    activation: ExpertActivation,
    lora: LoraArgs | None,
    backend: Backend,
    trainable: Sequence[Trainable | None],
    after_up: Hook | None = None,
    after_down: Hook | None = None,
) -> Tensor:
    """Each pair is a token of its own, and the activation and the sum are left to autograd."""
    by_pair = sort_into_segments(ids.long().reshape(-1, 1), stacks.up.shape[0])
    is_skipped = (by_pair.ids < 0) | (by_pair.ids >= stacks.up.shape[0])

    def run(inputs: Tensor, weight: Weight, bias: Tensor | None, lora: LoraArgs | None) -> Tensor:
        out: Tensor = up_op(backend, inputs, weight, bias, by_pair, False, lora)
        return out.masked_fill_(is_skipped, 0)  # the kernels leave those rows unwritten

    def project(inputs: Tensor, weight: Tensor, bias: Tensor | None, site: int) -> Tensor:
        at_site = None if lora is None else lora._replace(site=lora.site + site)
        own = trainable[site]
        factors = (None, None) if own is None else (own.factors, own.offsets)
        out: Tensor = DifferentiableExperts.apply(
            inputs, weight, bias, *factors, by_pair.ids[:, 0], at_site, backend, run
        )
        return out

    hidden = project(x.repeat_interleave(ids.shape[1], dim=0), stacks.up, stacks.up_bias, 0)
    if after_up is not None:
        after_up(hidden, x)
    hidden = _activated(hidden, _swiglu if isinstance(activation, str) else activation, stacks.down)
    projected = project(hidden, stacks.down, stacks.down_bias, 1)
    if after_down is not None:
        after_down(projected, hidden)
    return reference_sum(projected, ids, weights, stacks.down.shape[0])


def _activated(hidden: Tensor, activation: Callable[[Tensor], Tensor], down: Tensor) -> Tensor:
    result = activation(hidden)
    check_tensor("the activation's result", result)
    if result.shape != (hidden.shape[0], down.shape[2]):
        raise ValueError(
            f"the activation gave {list(result.shape)}, which does not feed down {list(down.shape)}"
        )
    return result.to(hidden.dtype)


def _swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=1)
    return F.silu(gate) * up


def _group_pairs(
    x: Tensor, ids: Tensor, up: Weight, down: Weight, lora: LoraArgs | None, backend: Backend
) -> Any:
    """Groups the pairs by expert: into `Segments`, or for Triton's kernels into a `TileTable`."""
    if HAS_TRITON and backend not in ("reference", "cpp"):
        if not torch.compiler.is_compiling():
            return on_triton("moe.triton_tile_table.tile_pairs")(ids, (up, down), x.dtype, lora)
        if ids.is_cuda:  # each registered op will make its own table, so a sort would go unused
            return Segments(ids, ids.new_empty(0), ids.new_empty(0))
    return sort_into_segments(ids, up.shape[0], backend)


def reference_projection(
    inputs: Tensor, weight: Weight, bias: Tensor | None, ids: Tensor, lora: LoraArgs | None
) -> Tensor:
    """Projects each pair's input with its expert and adapter. A pair with no expert gets zeros."""
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    inputs, ids = inputs.to(dtype), ids.flatten()
    out = inputs.new_zeros(len(ids), weight.shape[1])
    used = [expert for expert in ids.unique().tolist() if 0 <= expert < weight.shape[0]]
    for e in used:
        out[ids == e] = reference_product(
            inputs[ids == e], weight.expert(e), None if bias is None else bias[e]
        )
    if lora is None or not used:
        return out
    slot_of_pair = lora.rows.ids.repeat_interleave(len(ids) // len(lora.rows.ids))
    for slot, fields in enumerate(lora.table[:, lora.site].tolist()):
        w = read_entry(lora.factors, Entry(*fields), weight.shape)
        for e in set(used).intersection(ids[slot_of_pair == slot].tolist()):
            selected = (ids == e) & (slot_of_pair == slot)
            out[selected] += w.scale * inputs[selected] @ w.a[e].to(dtype).T @ w.b[e].to(dtype).T
    return out


def reference_up(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    pairs: Segments,
    swiglu: bool,
    lora: LoraArgs | None,
) -> Tensor:
    ids = pairs.ids
    out = reference_projection(x.repeat_interleave(ids.shape[1], dim=0), weight, bias, ids, lora)
    return (_swiglu(out) if swiglu else out).to(x.dtype)


def reference_down(
    hidden: Tensor,
    weight: Weight,
    bias: Tensor | None,
    pairs: Segments,
    topk_weights: Tensor,
    lora: LoraArgs | None,
) -> Tensor:
    projected = reference_projection(hidden, weight, bias, pairs.ids, lora)
    return reference_sum(projected, pairs.ids, topk_weights, weight.shape[0]).to(hidden.dtype)


def reference_sum(
    projected: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: int
) -> Tensor:
    topk_weights = topk_weights.masked_fill((topk_ids < 0) | (topk_ids >= experts), 0)
    wide = projected.to(torch.promote_types(projected.dtype, torch.float32))
    by_token = wide.view(*topk_ids.shape, projected.shape[1])
    return (by_token * topk_weights[:, :, None]).sum(1).to(projected.dtype)


def _fake_up(
    x: Tensor, weight: Weight, bias: Any, pairs: Segments, swiglu: bool, lora: Any
) -> Tensor:
    return x.new_empty(pairs.ids.numel(), weight.shape[1] // (2 if swiglu else 1))


def _fake_down(hidden: Tensor, weight: Weight, bias: Any, pairs: Segments, *_: Any) -> Tensor:
    return hidden.new_empty(pairs.ids.shape[0], weight.shape[1])


def _fake_sum(projected: Tensor, topk_ids: Tensor, *_: Any) -> Tensor:
    return projected.new_empty(topk_ids.shape[0], projected.shape[1])


sum_op = RegisteredOp("sum_choices", reference_sum, _fake_sum, "moe.triton_expert_mlp.sum_choices")
up_op = RegisteredOp("experts_up", reference_up, _fake_up, "moe.triton_expert_mlp.experts_up")
down_op = RegisteredOp(
    "experts_down", reference_down, _fake_down, "moe.triton_expert_mlp.experts_down"
)
