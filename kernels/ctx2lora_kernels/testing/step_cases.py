"""A random decoder with every feature, and a step of it. `doctor` and the tests use it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ctx2lora_kernels import LoraPool, LoraWeights
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.tuning import BLOCK_SIZE, GRAPH_RANK_HINT
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.moe.routing import checked_rule
from ctx2lora_kernels.step import program as ops
from ctx2lora_kernels.step.batch import (
    Cache,
    Chunk,
    SequenceInfo,
    Step,
    blocks_for,
    new_cache,
    pack_step,
)
from ctx2lora_kernels.step.program import View
from ctx2lora_kernels.testing.packed_cases import random_packed
from ctx2lora_kernels.testing.random_adapters import random_factors

# Relative error against float64, through two layers.
STEP_TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

Spans = Sequence[tuple[int, int]]  # each sequence's cached tokens, and its new ones


@dataclass(frozen=True)
class StepCase:
    heads: int = 4
    key_heads: int = 2
    head_dim: int = 16
    hidden: int = 40
    width: int = 27  # of the MLP; 0 for none
    window: int = 0  # of every other layer, starting with the first
    softcap: float = 0.0  # with one, the gate is GELU
    experts: int = 0
    expert_width: int = 11
    top_k: int | None = None  # by default all, since rounding would otherwise flip near-ties
    layers: int = 2
    vocabulary: int = 53
    ranks: Sequence[int] = (3, 17)
    is_plain: bool = False  # like Llama: no biases, gains, or norms on heads and branches
    schemes: Sequence[str] = ()  # of packed weights, which take turns
    is_fused: bool = False  # as in Phi-3: one weight for q, k and v, and one for gate and up
    rotated: int | None = None  # the features of a head that turn; by default all
    is_gpt_oss: bool = False  # sinks, a clamped gate, and experts that are stored transposed
    is_post_norm: bool = False  # as in OLMo 2, which also norms all heads together
    has_special_tokens: bool = False  # placeholders; RoPE in pairs, with LongRoPE and growth
    # As in Qwen3.5, every other layer is then a delta rule, starting with the first. These are its
    # key heads and its value heads, and the widths of both. `is_fused` interleaves its inputs.
    delta: tuple[int, int, int, int] | None = None


def sequence_infos(program: ops.Program, spans: Spans) -> list[SequenceInfo | None]:
    """Some sequences resume from another place, some keep a copy, and some are long.

    Each has three places. The first place of all is for padding.
    """
    infos: list[SequenceInfo | None] = []
    for number, (cached, new) in enumerate(spans):
        place, block_start = 1 + 3 * number, blocks_for(cached) * BLOCK_SIZE
        kept = place + 2 if number % 4 < 3 and block_start < cached + new else -1
        info = SequenceInfo(place, place + number % 2, kept, block_start, number % 3 == 1)
        infos.append(info if program.needs_sequence_info else None)
    return infos


class StepProblem:
    def __init__(self, case: StepCase, dtype: torch.dtype, device: str = "cpu") -> None:
        self.case, self.dtype, self._shapes = case, dtype, list[tuple[int, ...]]()
        self._device = device
        self._generator = torch.Generator("cpu" if device == "meta" else device).manual_seed(0)
        self._normal = partial(torch.randn, generator=self._generator, device=device)
        self._ops: list[ops.Op] = []
        self._activation: ops.Activation = "gelu_tanh" if case.softcap else "silu"
        pairs = torch.arange((case.rotated or case.head_dim) // 2, device=device)
        self._rotary = ops.Rotary(0.6**pairs, 1.1)
        self._query_rotary = self._rotary
        if case.has_special_tokens:
            self._rotary = self._rotary._replace(in_pairs=True, long_inv_freq=0.4**pairs / 2)
            self._query_rotary = self._rotary._replace(growth=ops.Growth(0.3, 7))
        self._decoder()
        self.program = ops.Program(self._ops, rope_limit=32 if case.has_special_tokens else None)
        adapters = [[self._factors(rank, *shape) for shape in self._shapes] for rank in case.ranks]
        self.pool = LoraPool.pack(adapters, dtype=dtype)

    def arguments(self, spans: Spans) -> tuple[Cache, Step, LoraArgs]:
        """Blocks are shuffled, and unused parts hold NaN. Some sequences have no adapter."""
        device, draws = self.program.device, torch.Generator().manual_seed(0)
        sizes = [blocks_for(cached + new) for cached, new in spans]
        paged, infos = len(self.program.windows), sequence_infos(self.program, spans)
        counts = [1 + sum(sizes)] * paged + [1 + 3 * len(spans)] * (
            len(self.program.groups) - paged
        )
        cache = new_cache(self.program, counts, is_by_layer=device.type != "cpu")
        groups = [
            (1 + torch.randperm(sum(sizes), generator=draws)).split(sizes) for _ in range(paged)
        ]
        is_decode, chunks, prefixes = all(new == 1 for _, new in spans), [], []
        for number, (cached, new) in enumerate(spans):
            ids = torch.randint(self.case.vocabulary, (new,), generator=draws).tolist()
            tables = [group[number].tolist() for group in groups]
            chunks.append(Chunk(ids, cached, tables, is_decode or number != 1, info=infos[number]))
            prefixes.append(Chunk([0] * cached, 0, tables))
        for tensor in cache[paged:]:
            tensor.fill_(torch.nan)
            for info in (each.info for each in chunks if each.start and each.info):
                tensor[info.source] = self._normal(tensor[0].shape)
        for tensor, filled in zip(cache, pack_step(prefixes, device).cache_indices, strict=False):
            by_token = tensor.fill_(torch.nan).movedim(4, 1)
            index = filled.long() // BLOCK_SIZE, filled.long() % BLOCK_SIZE
            by_token[index] = self._normal(by_token[index].shape).to(self.dtype)
        count = len(self.case.ranks) + (not self.case.is_plain)
        slots = [n % count if n % count < len(self.case.ranks) else -1 for n in range(len(spans))]
        rows = torch.tensor(slots, dtype=torch.int32, device=device)
        lora = LoraArgs(self.pool.factors, self.pool.table, 0, Segments(rows), GRAPH_RANK_HINT)
        return cache, pack_step(chunks, device), lora

    def _emit(self, op: ops.Op) -> View:
        self._ops.append(op)
        return op.out

    def _decoder(self) -> None:
        c, emit = self.case, self._emit
        if c.schemes:  # packed values are smaller, by the root of the width
            table, scale = self._packed(c.vocabulary, c.hidden), 1.5 * c.hidden**0.5
        else:
            table, scale = self._normal(c.vocabulary, c.hidden).to(self.dtype), 1.5
        placeholders = ops.Placeholders([*range(1, 20, 2)], 0) if c.has_special_tokens else None
        x = emit(ops.Embed(table, scale, placeholders))
        for layer in range(c.layers):
            normed = x if c.is_post_norm else self._norm(x)
            if c.delta and layer % 2 == 0:
                x = self._add(x, self._gated_delta(normed, *c.delta))
            else:
                x = self._add(x, self._attention(normed, 0 if layer % 2 else c.window))
            x = self._add(x, self._feed_forward(x if c.is_post_norm else self._norm(x)))
        logits = self._project(self._norm(x), c.vocabulary)
        if not c.is_plain:
            logits = emit(ops.Multiply(logits, 0.7))
        if c.softcap:
            emit(ops.Activate(logits, "softcap", c.softcap))

    def _add(self, x: View, branch: View) -> View:
        branch = branch if self.case.is_plain else self._norm(branch)
        return self._emit(ops.Add(x, self._emit(ops.Multiply(branch, 0.5))))

    def _attention(self, x: View, window: int) -> View:
        c, emit = self.case, self._emit
        widths = [heads * c.head_dim for heads in (c.heads, c.key_heads, c.key_heads)]
        if c.delta:  # each head of the query has a gate beside it
            widths[0] *= 2
        q, k, v = self._project_all(x, widths)
        if c.delta:
            q, gate = q.by_head(2 * c.head_dim).split(c.head_dim, c.head_dim)

        def turned(heads: View, rotary: ops.Rotary) -> View:
            if c.is_post_norm:
                return emit(ops.Rope(self._norm(heads).by_head(c.head_dim), rotary))
            heads = heads if heads.width == c.head_dim else heads.by_head(c.head_dim)
            return emit(ops.Rope(heads if c.is_plain else self._norm(heads), rotary))

        q, k, v = turned(q, self._query_rotary), turned(k, self._rotary), v.by_head(c.head_dim)
        state = ops.PagedState(c.key_heads, c.head_dim, window)
        emit(ops.Store(k, v, state))
        scale = (1 if c.is_plain else 2) / c.head_dim**0.5
        sinks = 2 + self._normal(c.heads, dtype=self.dtype) if c.is_gpt_oss else None
        attended = emit(ops.Attention(q, state, scale, c.softcap, sinks))
        if c.delta:
            attended = emit(ops.Multiply(emit(ops.Activate(gate, "sigmoid")), attended))
        return self._project(attended, c.hidden)

    def _gated_delta(self, x: View, key_heads: int, heads: int, key: int, value: int) -> View:
        emit, group = self._emit, heads // key_heads
        normal = partial(self._normal, dtype=self.dtype)
        widths = [key_heads * key, key_heads * key, heads * value]
        if self.case.is_fused:
            parts = [key, key, group * value, group * value]
            *inputs, gate = (
                self._project(x, key_heads * sum(parts)).by_head(sum(parts)).split(*parts)
            )
            beta, dt = self._project(x, 2 * heads).by_head(2 * group).split(group, group)
        else:
            *inputs, gate, beta, dt = self._project_all(x, [sum(widths), widths[2], heads, heads])
            gate = gate.by_head(value)
        history, taps = ops.RecurrentState((3, sum(widths))), normal(sum(widths), 1, 4) / 2
        bias = None if self.case.is_plain else normal(sum(widths))
        q, k, v = emit(ops.Conv(inputs, history, taps, bias, with_silu=True)).split(*widths)
        rule = ops.GatedDelta(
            q.by_head(key), k.by_head(key), v.by_head(value), beta, dt,
            ops.RecurrentState((heads, key, value)), normal(heads) - 1, normal(heads),
        )  # fmt: skip
        normed = self._norm(emit(rule)).by_head(gate.width)
        gated = emit(ops.Multiply(emit(ops.Activate(gate, "silu")), normed))
        return self._project(gated, self.case.hidden)

    def _feed_forward(self, x: View) -> View:
        c, emit = self.case, self._emit
        if not (c.width and c.experts):
            return self._mlp(x) if c.width else self._experts(x)
        routed, shared = self._experts(x), self._mlp(x)
        gate = emit(ops.Activate(self._project(x, 1), "sigmoid"))
        return emit(ops.Add(emit(ops.Multiply(shared, gate)), routed))

    def _mlp(self, x: View) -> View:
        gate, up = self._project_all(x, [self.case.width] * 2)
        hidden = self._emit(ops.Multiply(self._emit(ops.Activate(gate, self._activation)), up))
        return self._project(hidden, self.case.hidden)

    def _experts(self, x: View) -> View:
        c = self.case
        rule = checked_rule(c.experts, c.top_k or c.experts, "softmax", 1, 1, "max", False, 1.0)
        expert_scale = None if c.is_plain else 1 + 0.1 * self._normal(c.experts, dtype=self.dtype)
        routing = self._emit(ops.Route(self._project(x, c.experts), rule, None, expert_scale))
        gate_up = self._linear(c.experts, 2 * c.expert_width, c.hidden)
        down = self._linear(c.experts, c.hidden, c.expert_width)
        if not c.is_gpt_oss:
            return self._emit(ops.Experts(x, routing, gate_up, down, self._activation))
        if not c.schemes:
            gate_up, down = (
                e._replace(weight=e.weight.mT.contiguous().mT) for e in (gate_up, down)
            )
        return self._emit(ops.Experts(x, routing, gate_up, down, ops.ClampedGate(1.702, 0.8)))

    def _project_all(self, x: View, widths: list[int]) -> list[View]:
        if self.case.is_fused:
            return self._project(x, sum(widths)).split(*widths)
        return [self._project(x, width) for width in widths]

    def _project(self, x: View, width: int) -> View:
        return self._emit(ops.Project(x.flat(), self._linear(width, x.heads * x.width)))

    def _linear(self, *shape: int) -> ops.Linear:
        self._shapes.append(shape)
        weight = (
            self._packed(*shape)
            if self.case.schemes
            else self._normal(shape, dtype=self.dtype).mul_(shape[-1] ** -0.5)
        )
        bias = None if self.case.is_plain else 0.1 * self._normal(shape[:-1], dtype=self.dtype)
        return ops.Linear(weight, bias, len(self._shapes) - 1)

    def _packed(self, *shape: int) -> Tensor:
        schemes, count = self.case.schemes, len(self._shapes)
        return random_packed(schemes[count % len(schemes)], shape, self.dtype, self._device, count)

    def _norm(self, x: View) -> View:
        weight = 0.1 * self._normal(x.width, dtype=self.dtype)
        return self._emit(ops.Norm(x, ops.RmsNorm(weight, 1.0, 0.01)))

    def _factors(self, rank: int, *shape: int) -> LoraWeights:
        normal = partial(self._normal, dtype=self.dtype)
        has_vectors = rank > 16 and not self.case.is_plain
        return random_factors(shape, rank, normal, has_gain=has_vectors, has_bias=has_vectors)
