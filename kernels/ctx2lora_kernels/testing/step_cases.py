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
from ctx2lora_kernels.step.batch import Cache, Chunk, Step, blocks_for, new_cache, pack_step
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
        self._decoder()
        self.program = ops.Program(self._ops)
        adapters = [[self._factors(rank, *shape) for shape in self._shapes] for rank in case.ranks]
        self.pool = LoraPool.pack(adapters, dtype=dtype)

    def arguments(self, spans: Spans) -> tuple[Cache, Step, LoraArgs]:
        """Blocks are shuffled, and unused parts hold NaN. Some sequences have no adapter."""
        device, draws = self.program.device, torch.Generator().manual_seed(0)
        sizes = [blocks_for(cached + new) for cached, new in spans]
        cache = new_cache(self.program, 1 + sum(sizes), is_by_layer=device.type != "cpu")
        groups = [(1 + torch.randperm(sum(sizes), generator=draws)).split(sizes) for _ in cache]
        is_decode, chunks, prefixes = all(new == 1 for _, new in spans), [], []
        for number, (cached, new) in enumerate(spans):
            ids = torch.randint(self.case.vocabulary, (new,), generator=draws).tolist()
            tables = [group[number].tolist() for group in groups]
            chunks.append(Chunk(ids, cached, tables, is_decode or number != 1))
            prefixes.append(Chunk([0] * cached, 0, tables))
        for tensor, filled in zip(cache, pack_step(prefixes, device).cache_indices, strict=True):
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
            x = emit(ops.Embed(self._packed(c.vocabulary, c.hidden), 1.5 * c.hidden**0.5))
        else:
            x = emit(ops.Embed(self._normal(c.vocabulary, c.hidden).to(self.dtype), 1.5))
        for layer in range(c.layers):
            x = self._add(x, self._attention(self._norm(x), 0 if layer % 2 else c.window))
            x = self._add(x, self._feed_forward(self._norm(x)))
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
        q, k, v = (each.by_head(c.head_dim) for each in self._project_all(x, widths))
        q, k = (
            emit(ops.Rope(each if c.is_plain else self._norm(each), self._rotary))
            for each in (q, k)
        )
        state = ops.PagedState(c.key_heads, c.head_dim, window)
        emit(ops.Store(k, v, state))
        scale = (1 if c.is_plain else 2) / c.head_dim**0.5
        return self._project(emit(ops.Attention(q, state, scale, c.softcap)), c.hidden)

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
        return self._emit(ops.Experts(x, routing, gate_up, down, self._activation))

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
