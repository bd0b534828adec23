"""Causal attention on a paged cache, against PyTorch's and the roofline."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.comparison import Comparison, Settings
from ctx2lora.bench.harness.report import Parameters, Report, Result, dtype_name
from ctx2lora.bench.harness.samplers import Call, copies_for
from ctx2lora.bench.harness.shapes import (
    AttentionShape,
    attention_shape,
    parse_shapes,
    require_few,
    require_room,
    shape_name,
)
from ctx2lora.bench.harness.user_checks import Arguments, NextStep, OtherBatch, UserChecks
from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.attention.paged import AttentionRule, Sequences, paged_attention_op
from ctx2lora_kernels.core.backends import choose_backend
from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.testing.cases import TOLERANCE

SHAPES = {"smollm2": AttentionShape(9, 3, 64), "llama-8b": AttentionShape(32, 8, 128)}
# Rows, new tokens in each, and the tokens before those.
BATCHES = ((1, 1, 4096), (32, 1, 1024), (8, 16, 1024), (1, 1024, 0))


class Sweep(NamedTuple):
    """Every combination is measured. What is empty takes its default."""

    shapes: Sequence[str] = ()
    model: str | None = None
    rows: Sequence[int] = ()
    tokens: Sequence[int] = ()
    contexts: Sequence[int] = ()
    window: int = 0


class Case(NamedTuple):
    shape: AttentionShape
    rows: int
    tokens: int
    context: int
    window: int

    @property
    def length(self) -> int:
        return self.context + self.tokens

    @property
    def first_seen(self) -> int:
        return max(self.context + 1 - self.window, 0) if self.window else 0

    def bytes_needed(self) -> int:
        heads, key_heads, head_dim = self.shape
        values = self.rows * head_dim * (self.length * key_heads + self.tokens * heads)
        return 64 * values + 24 * self.rows * self.tokens * self.length


def run(sweep: Sweep, settings: Settings) -> Report:
    shapes = parse_shapes(sweep.shapes, SHAPES)
    if sweep.model:
        shape = attention_shape(sweep.model)
        shapes[shape_name(shape)] = shape
    for name, shape in shapes.items():
        if shape.heads % shape.key_heads:
            raise Ctx2LoraError(f"{name}: the heads must be a multiple of the key heads")
    batches: Sequence[tuple[int, int, int]] = BATCHES
    if sweep.rows or sweep.tokens or sweep.contexts:
        axes = sweep.rows or [1], sweep.tokens or [1], sweep.contexts or [1024]
        require_few(shapes or SHAPES, *axes)
        batches = list(product(*axes))
    cases = {
        f"{name} {rows}x{tokens} after {context}": (
            name,
            Case(shape, rows, tokens, context, sweep.window),
        )
        for (name, shape), (rows, tokens, context) in product((shapes or SHAPES).items(), batches)
    }
    require_room({name: case.bytes_needed() for name, (_, case) in cases.items()}, settings.device)
    figures = (_measure(name, *cases[name], settings) for name in settings.progress(list(cases)))
    title = "Paged attention" + (f" with a window of {sweep.window}" if sweep.window else "")
    return settings.report(title, "the runner's paged_attention", figures)


def _measure(name: str, shape: str, case: Case, settings: Settings) -> Result:
    p, limit = Problem(case, settings.dtype, settings.device), 2 * TOLERANCE[settings.dtype]
    comparison = Comparison(name, expected := p.expected(), settings)
    comparison.add_peer(OURS, settings.dtype, p.ours, limit)
    for dtype, is_gathered in product(settings.peer_dtypes, (False, True)):
        for is_folded in (False, True)[: 1 + (case.tokens == 1)]:
            make = partial(p.sdpa, dtype, is_gathered, is_folded)
            variant = dtype_name(dtype) + ", folded" * is_folded
            peer = "gather + SDPA" if is_gathered else "SDPA"
            comparison.add_peer(peer, variant, make, 2 * limit)
    comparison.add_user_peers(p.user_arguments, 2 * limit, partial(p.user_checks, expected))
    seen = torch.arange(case.context + 1, case.length + 1).clamp(max=case.window or case.length)
    flops = 4 * case.rows * case.shape.heads * case.shape.head_dim * int(seen.sum())
    sizes: Parameters = {"shape": shape, "rows": case.rows, "tokens": case.tokens}
    sizes["context"] = case.context
    return comparison.result(sizes, p.seen_bytes + 2 * p.q.nbytes, flops)


class Problem:
    """Each row's blocks are scattered over the cache. The methods make calls on copies of it."""

    def __init__(self, case: Case, dtype: torch.dtype, device: torch.device) -> None:
        self._case, (heads, key_heads, head_dim) = case, case.shape
        generator = torch.Generator(device).manual_seed(0)
        options: dict[str, Any] = {"generator": generator, "device": device}
        passed = case.first_seen // BLOCK_SIZE  # blocks behind the window, which an engine frees
        blocks = case.rows * (-(-case.length // BLOCK_SIZE) - passed)
        self.q = torch.randn(case.rows, case.tokens, heads, head_dim, **options).to(dtype)
        cache = torch.randn(2, blocks, BLOCK_SIZE, key_heads, head_dim, **options)
        self._k, self._v = cache.to(dtype)
        table = torch.randperm(blocks, **options).int().view(case.rows, -1)
        self._table = F.pad(table, (passed, 0))
        self._seq_lens = self._table.new_full((case.rows,), case.length)
        seen_values = 2 * case.rows * (case.length - case.first_seen) * key_heads * head_dim
        self.seen_bytes = seen_values * dtype.itemsize
        self._stress_the_edges()

    def _stress_the_edges(self) -> None:
        """Makes the values at the edges of what a token sees as large as all the others together.

        Otherwise one key too many or too few would be lost in the rounding of a long context.
        """
        case = self._case
        newest = [case.context, case.length - 1]  # of the first and the last new token
        oldest = [max(each + 1 - case.window, 0) if case.window else 0 for each in newest]
        edges = {*newest, *oldest, *(each + 1 for each in newest), *(each - 1 for each in oldest)}
        first_stored = case.first_seen // BLOCK_SIZE * BLOCK_SIZE
        stored = range(first_stored, self._table.shape[1] * BLOCK_SIZE)
        for position in edges:
            if position in stored:
                block, offset = divmod(position, BLOCK_SIZE)
                self._v[self._table[:, block], offset] *= (case.context + 1 - oldest[0]) ** 0.5

    def expected(self) -> Tensor:
        return _reference(self.q, self._k, self._v, self._table, self._seq_lens, self._case.window)

    def ours(self) -> list[Call]:
        case, q = self._case, self.q.flatten(0, 1)
        starts = torch.arange(0, len(q) + 1, case.tokens, dtype=torch.int32, device=q.device)
        sequences = Sequences(self._seq_lens, self._table, starts if case.tokens > 1 else None)
        rule, backend = AttentionRule(q.shape[2] ** -0.5, window=case.window), choose_backend(q)

        def call(cache: Tensor) -> Any:
            return paged_attention_op(backend, q, cache, sequences, rule).view(self.q.shape)

        parts = [each.transpose(1, 2) for each in (self._k, self._v)]
        return [partial(call, torch.stack(parts, 2).contiguous()) for _ in self._copies(q.dtype)]

    def sdpa(self, dtype: torch.dtype, is_gathered: bool, is_folded: bool) -> list[Call]:
        """Unless `is_gathered`, each row's keys lie side by side already, as in transformers."""
        case, q, mask = self._case, self.q.to(dtype), None
        if case.tokens > 1:
            mask = self._mask() if case.window else causal_lower_right(case.tokens, case.length)

        def call(k: Tensor, v: Tensor) -> Tensor:
            if is_gathered:
                k, v = self._seen(k), self._seen(v)
            if is_folded:  # the heads that share a key stand in for tokens, so the key is read once
                folded = q.view(case.rows, case.shape.key_heads, -1, case.shape.head_dim)
                return F.scaled_dot_product_attention(folded, k, v).reshape(q.shape)
            return _sdpa(q, k, v, mask)

        parts = [self._k, self._v] if is_gathered else [self._seen(self._k), self._seen(self._v)]
        copy = partial(Tensor.to, dtype=dtype, copy=True, memory_format=torch.contiguous_format)
        return [partial(call, *map(copy, parts)) for _ in self._copies(dtype)]

    def user_arguments(self) -> list[Arguments]:
        q, table, lengths = (each.clone() for each in (self.q, self._table, self._seq_lens))
        caches = ((self._k.clone(), self._v.clone()) for _ in self._copies(q.dtype))
        return [[(q, *cache, table, lengths, self._case.window)] for cache in caches]

    def user_checks(self, expected: Tensor) -> UserChecks:
        case, table = self._case, self._table
        flipped = _reference(-self.q, self._k, self._v, table, self._seq_lens, case.window)
        # The workload's rows are equally long, and a table of one block can be guessed. So each
        # row here loses its own share of the context, and the caches gain a block in front.
        rows = torch.arange(case.rows, device=table.device)
        lengths = (case.tokens + case.context * (rows + 1) // (case.rows + 1)).int()
        k, v = (torch.cat([-cache[:1], cache]) for cache in (self._k, self._v))
        arguments = self.q, k, v, table + 1, lengths, case.window
        other = OtherBatch("block_table and seq_lens", arguments, _reference(*arguments))
        return UserChecks(expected, [NextStep("q", {0: -self.q}, flipped)], other)

    def _copies(self, dtype: torch.dtype) -> range:
        return range(copies_for(2 * self._k.numel() * dtype.itemsize, self.q.device))

    def _seen(self, cache: Tensor) -> Tensor:
        """Gathers what the new tokens see of a cache, as [rows, key heads, keys, head_dim]."""
        first, skipped = divmod(self._case.first_seen, BLOCK_SIZE)
        blocks = cache.index_select(0, self._table[:, first:].flatten())
        keys = blocks.view(self._case.rows, -1, *cache.shape[2:])
        return keys[:, skipped : self._case.length - first * BLOCK_SIZE].transpose(1, 2)

    def _mask(self) -> Tensor:
        case = self._case
        positions = torch.arange(case.first_seen, case.length, device=self.q.device)
        distance = positions[-case.tokens :, None] - positions
        return (distance >= 0) & (distance < (case.window or case.length))


def _reference(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, seq_lens: Tensor, window: int
) -> Tensor:
    """Attention in float64. It takes one head at a time, since a GPU keeps all the scores."""
    new_positions = seq_lens[:, None] + torch.arange(-q.shape[1], 0, device=q.device)
    first_block = max(int(new_positions.min()) + 1 - window, 0) // BLOCK_SIZE if window else 0
    positions = torch.arange(first_block * BLOCK_SIZE, table.shape[1] * BLOCK_SIZE, device=q.device)
    distance = new_positions[:, None, :, None] - positions
    mask = (distance >= 0) & (distance < (window or len(positions)))
    outs = []
    for head, group in enumerate(q.double().chunk(k.shape[2], 2)):
        keys, values = (
            cache[table[:, first_block:], :, head].flatten(1, 2)[:, None].double()
            for cache in (k, v)
        )
        outs += [_sdpa(each, keys, values, mask) for each in group.split(1, 2)]
    return torch.cat(outs, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    out = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, enable_gqa=True)
    return out.transpose(1, 2)
