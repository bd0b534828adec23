"""A random decoder with every feature, and a step of it. `doctor`, `tune` and the tests use it."""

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
from ctx2lora_kernels.step import decoder_records as records
from ctx2lora_kernels.step.batch import Chunk, blocks_for, new_cache, packed
from ctx2lora_kernels.step.decoder import Step
from ctx2lora_kernels.testing.packed_cases import random_packed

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
    window: int = 0
    softcap: float = 0.0  # with one, the gate is GELU
    experts: int = 0
    expert_width: int = 11
    top_k: int | None = None  # by default all, since rounding would otherwise flip near-ties
    layers: int = 2
    vocabulary: int = 53
    ranks: Sequence[int] = (3, 17)
    is_plain: bool = False  # like Llama: no biases, gains, or norms on heads and branches
    schemes: Sequence[str] = ()  # of packed weights, which take turns


class StepProblem:
    def __init__(self, case: StepCase, dtype: torch.dtype, device: str = "cpu") -> None:
        self.case, self.dtype, self._shapes = case, dtype, list[tuple[int, ...]]()
        self._device = device
        self._generator = torch.Generator("cpu" if device == "meta" else device).manual_seed(0)
        self._normal = partial(torch.randn, generator=self._generator, device=device)
        pairs = torch.arange(case.head_dim // 2, device=device)
        self._rotary = records.Rotary(0.6**pairs, 1.1)
        self.decoder = records.Decoder(
            self._packed(case.vocabulary, case.hidden)
            if case.schemes
            else self._normal(case.vocabulary, case.hidden).to(dtype),
            1.5 * case.hidden**0.5 if case.schemes else 1.5,  # packed values are that much smaller
            [self._layer() for _ in range(case.layers)],
            self._norm(case.hidden),
            self._linear(case.vocabulary, case.hidden),
            1.0 if case.is_plain else 0.7,
            case.softcap,
        )
        adapters = [[self._factors(rank, *shape) for shape in self._shapes] for rank in case.ranks]
        self.pool = LoraPool.pack(adapters, dtype=dtype)

    def arguments(self, spans: Spans) -> tuple[Tensor, Step, LoraArgs]:
        """On shuffled blocks, whose other places hold NaN. Of several, some have no adapter."""
        device, draws = self.decoder.embedding.device, torch.Generator().manual_seed(0)
        sizes = [blocks_for(cached + new) for cached, new in spans]
        tables = (1 + torch.randperm(sum(sizes), generator=draws)).split(sizes)
        cache = new_cache(self.decoder, 1 + sum(sizes), self.case.head_dim, device.type != "cpu")
        is_decode, chunks, filled = all(new == 1 for _, new in spans), [], []
        for number, ((cached, new), table) in enumerate(zip(spans, tables, strict=True)):
            ids = torch.randint(self.case.vocabulary, (new,), generator=draws).tolist()
            chunks.append(Chunk(ids, cached, table.tolist(), is_decode or number != 1))
            filled.append(Chunk([0] * cached, 0, chunks[-1].blocks))
        places = packed(filled, device).slot_mapping.long()
        index = places // BLOCK_SIZE, slice(None), slice(None), slice(None), places % BLOCK_SIZE
        cache.fill_(torch.nan)[index] = self._normal(cache[index].shape).to(self.dtype)
        count = len(self.case.ranks) + (not self.case.is_plain)
        slots = [n % count if n % count < len(self.case.ranks) else -1 for n in range(len(spans))]
        rows = torch.tensor(slots, dtype=torch.int32, device=device)
        lora = LoraArgs(self.pool.factors, self.pool.table, 0, Segments(rows), GRAPH_RANK_HINT)
        return cache, packed(chunks, device), lora

    def _layer(self) -> records.Layer:
        c, linear = self.case, self._linear
        gate = records.Activation.GELU_TANH if c.softcap else records.Activation.SILU
        q, k, v = (linear(n * c.head_dim, c.hidden) for n in (c.heads, c.key_heads, c.key_heads))
        o = linear(c.hidden, c.heads * c.head_dim)
        q_norm, k_norm, after_attention, after_mlp = (
            None if c.is_plain else self._norm(size) for size in (c.head_dim,) * 2 + (c.hidden,) * 2
        )
        scale = (1 if c.is_plain else 2) / c.head_dim**0.5
        attention = records.Attention(
            q, k, v, o, q_norm, k_norm, self._rotary, scale, c.softcap, c.window
        )
        mlp = moe = None
        if c.width:
            parts = linear(c.width, c.hidden), linear(c.width, c.hidden), linear(c.hidden, c.width)
            mlp = records.Mlp(*parts, gate, linear(1, c.hidden) if c.experts else None)
        if c.experts:
            rule = checked_rule(c.experts, c.top_k or c.experts, "softmax", 1, 1, "max", False, 1.0)
            up = linear(c.experts, 2 * c.expert_width, c.hidden)
            down = linear(c.experts, c.hidden, c.expert_width)
            moe = records.Moe(linear(c.experts, c.hidden), rule, up, down, gate)
        first, second = self._norm(c.hidden), self._norm(c.hidden)
        return records.Layer(first, attention, after_attention, second, mlp, moe, after_mlp, 0.5)

    def _linear(self, *shape: int) -> records.Linear:
        self._shapes.append(shape)
        weight = (
            self._packed(*shape)
            if self.case.schemes
            else self._normal(shape, dtype=self.dtype).mul_(shape[-1] ** -0.5)
        )
        bias = None if self.case.is_plain else 0.1 * self._normal(shape[:-1], dtype=self.dtype)
        return records.Linear(weight, bias, len(self._shapes) - 1)

    def _packed(self, *shape: int) -> Tensor:
        schemes, count = self.case.schemes, len(self._shapes)
        return random_packed(schemes[count % len(schemes)], shape, self.dtype, self._device, count)

    def _norm(self, width: int) -> records.Norm:
        return records.Norm(0.1 * self._normal(width, dtype=self.dtype), 1.0, 0.01)

    def _factors(self, rank: int, *shape: int) -> LoraWeights:
        *stack, outputs, inputs = shape
        normal = partial(self._normal, dtype=self.dtype)
        a, b = normal(*stack, rank, inputs), normal(*stack, outputs, rank)
        has_vectors = rank > 16 and not stack and not self.case.is_plain
        vectors = (1 + 0.1 * normal(outputs), 0.1 * normal(outputs)) if has_vectors else ()
        return LoraWeights(a, b, 0.5 / (rank * inputs) ** 0.5, *vectors)
