"""The three MoE ops on one layer, against transformers' implementations and the roofline."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.comparison import Comparison, Settings
from ctx2lora.bench.harness.quantization import Quantization, as_floats
from ctx2lora.bench.harness.report import Parameters, Report, Result
from ctx2lora.bench.harness.samplers import GRAPH_CALLS, Call, copies_for
from ctx2lora.bench.harness.shapes import (
    MoeShape,
    parse_shapes,
    require_few,
    require_room,
    shape_name,
)
from ctx2lora.bench.harness.user_checks import Arguments, NextStep, OtherBatch, UserChecks
from ctx2lora.bench.ops import backward, moe_peers, vllm_peers
from ctx2lora.bench.ops.moe_adapters import StackedFactors, random_adapters, segment_loop
from ctx2lora.bench.ops.moe_routing import BATCHES, Batches, routings
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.models import read_model
from ctx2lora.placement.traces.trace import Trace, checked_phase
from ctx2lora_kernels import LoraPool, RowTable, experts, route, sort_by_expert
from ctx2lora_kernels.core.tuning import MAX_EXPERTS
from ctx2lora_kernels.moe.routing import MAX_TOP_K
from ctx2lora_kernels.testing.cases import EXPERT_TOLERANCE, ExpertCase, ExpertProblem

SHAPES = {
    "granite": MoeShape(32, 8, 1024, 512),
    "qwen3-30b-a3b": MoeShape(128, 8, 2048, 768),
    "qwen3-235b-a22b": MoeShape(128, 8, 4096, 1536),
}
DEFAULT_SHAPES = ("granite", "qwen3-30b-a3b")  # the largest takes 25 GB with its fp32 copy
DEFAULT_ADAPTERS, DEFAULT_RANK = 8, 16
MAX_COPIED_BYTES = 2**32  # batched_mm copies an expert for every pair; above this it is left out

# Makes a peer's calls from what builds its layer, the copies of the weights, and their dtype.
MakeCalls = Callable[[Callable[..., Any], list[Any], torch.dtype], list[Call]]


class Sweep(NamedTuple):
    shapes: Sequence[str] = ()
    model: str | None = None
    tokens: Sequence[int] = ()
    traces: Sequence[Path] = ()
    phase: str | None = None
    adapters: Sequence[int] = ()
    ranks: Sequence[int] = ()
    is_backward: bool = False

    @property
    def adapter_sizes(self) -> list[tuple[int, int]]:
        """Each number of adapters with each rank. A forward pass has none unless asked."""
        if not (self.adapters or self.ranks or self.is_backward):
            return [(0, 0)]
        return list(product(self.adapters or [DEFAULT_ADAPTERS], self.ranks or [DEFAULT_RANK]))


def run(sweep: Sweep, quantization: Quantization, settings: Settings) -> Report:
    (shapes, trace), tokens = _shapes_and_trace(sweep), sweep.tokens or [1, 8, 128]
    phase = checked_phase(trace, sweep.phase) if trace else ""
    require_few(shapes, tokens, sweep.adapter_sizes)
    ranks = max(min(count, max(tokens)) * rank for count, rank in sweep.adapter_sizes)
    for name, shape in shapes.items():
        if shape.experts > MAX_EXPERTS or shape.top_k > min(shape.experts, MAX_TOP_K):
            limits = f"{MAX_EXPERTS} experts, of which a token takes up to {MAX_TOP_K}"
            raise Ctx2LoraError(f"{name}: there may be {limits}, and no more than there are")
        quantization.check(name, shape.hidden, shape.width)
        require_room({name: _bytes_needed(shape, max(tokens), ranks, settings)}, settings.device)

    def figures() -> Iterator[Result]:
        layer = None
        for name, count in settings.progress(list(product(shapes, tokens))):
            if layer is None or layer.name != name:
                layer = None  # frees its weights first
                layer = MoeLayer(name, shapes[name], quantization, settings)
            named = routings(shapes[name], count, trace, phase)
            measure = layer.measure_backward if sweep.is_backward else layer.measure
            yield from measure(count, named, sweep.adapter_sizes)

    title = f"A MoE layer{quantization}" + ", forward and backward" * sweep.is_backward
    if trace:
        title += f", routed as in the {phase} of {', '.join(p.name for p in sweep.traces)}"
    return settings.report(title, "route, sort_by_expert and experts", figures())


def _shapes_and_trace(sweep: Sweep) -> tuple[dict[str, MoeShape], Trace | None]:
    shapes = parse_shapes(sweep.shapes, SHAPES)
    if sweep.model:
        model = read_model(sweep.model)
        size = model.expert_size
        if size.matrices != 3 or not (model.top_k and size.weights):
            raise Ctx2LoraError(f"{sweep.model} states no sizes of gated experts; give --shape")
        shape = MoeShape(model.experts, model.top_k, size.hidden, size.intermediate)
        shapes[shape_name(shape)] = shape
    if not sweep.traces:
        return shapes or {name: SHAPES[name] for name in DEFAULT_SHAPES}, None
    if len({shape[:2] for shape in shapes.values()}) > 1:
        raise Ctx2LoraError("with --trace, all shapes need the same experts and top k")
    count, top_k = next(iter(shapes.values()))[:2] if shapes else (None, None)
    trace = Trace.load(*sweep.traces, experts=count, top_k=top_k, model=sweep.model)
    for name, shape in SHAPES.items():
        if not shapes and shape[:2] == (trace.experts, trace.top_k or shape.top_k):
            shapes = {name: shape}
    if not shapes:
        raise Ctx2LoraError(
            "a trace does not say how large the experts are; add --model or --shape"
        )
    return shapes, trace


def _bytes_needed(shape: MoeShape, tokens: int, ranks: int, settings: Settings) -> int:
    """`ranks` is the sum over the adapters."""
    size = 4 + settings.dtype.itemsize * (2 + len(settings.user_peers))
    pairs = tokens * shape.top_k * (24 * (shape.hidden + shape.width) + 16 * BATCHES)
    factors = ranks * (2 * shape.hidden + 3 * shape.width)
    return shape.experts * (3 * shape.hidden * shape.width + factors) * size + pairs


class MoeLayer:
    def __init__(
        self, name: str, shape: MoeShape, quantization: Quantization, settings: Settings
    ) -> None:
        self.name, self._shape = name, shape
        self._quantization, self._settings = quantization, settings
        case = ExpertCase([-1], *shape, scheme=quantization.scheme)
        self._problem = p = ExpertProblem(case, settings.dtype, str(settings.device))
        self._size = p.up.nbytes + p.down.nbytes
        self._floats = {
            dtype: self._copies(as_floats(p.up, dtype), as_floats(p.down, dtype), torch.clone)
            for dtype in settings.peer_dtypes
        }
        self._ours = self._floats[settings.dtype]
        if quantization.scheme:
            clone = quantization.copy
            self._ours = self._copies(clone(p.up), clone(p.down), clone)

    def measure(
        self, tokens: int, named: dict[str, Batches], adapter_sizes: Sequence[tuple[int, int]]
    ) -> Iterator[Result]:
        def sizes(op: str, **others: str) -> Parameters:
            return {"op": op, "shape": self.name, "tokens": tokens, **others}

        yield self._route(sizes("route"), tokens)
        for routing, batches in named.items():
            batches = [each.to(self._settings.device) for each in batches]
            yield self._sort(sizes("sort", routing=routing), batches[0])
            for count, rank in dict.fromkeys((min(n, tokens), rank) for n, rank in adapter_sizes):
                lora: Parameters = {"adapters": count, "rank": rank} if count else {}
                self._problem.adapters = random_adapters(self._problem, count, rank)
                yield self._experts(sizes("experts", routing=routing) | lora, batches)

    def measure_backward(
        self, tokens: int, named: dict[str, Batches], adapter_sizes: Sequence[tuple[int, int]]
    ) -> Iterator[Result]:
        counted = dict.fromkeys((min(count, tokens), rank) for count, rank in adapter_sizes)
        for (routing, batches), (count, rank) in product(named.items(), counted):
            p, batches = self._problem, [batches[0].to(self._settings.device)]
            p.adapters = random_adapters(p, count, rank)
            self._draw_tokens(batches[0])
            p.rows = RowTable.from_ids(p.case.slots, LoraPool.pack(p.adapters))
            sizes: Parameters = {"op": "experts", "shape": self.name, "tokens": tokens}
            sizes |= {"routing": routing, "adapters": count, "rank": rank}
            yield backward.measure(_workload(sizes), sizes, p, self._work(batches), self._settings)

    def _copies(
        self, up: Tensor, down: Tensor, clone: Callable[[Tensor], Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        count = copies_for(up.nbytes, up.device, BATCHES // 2)  # each meets several routings
        return [(up, down), *((clone(up), clone(down)) for _ in range(count - 1))]

    def _route(self, sizes: Parameters, tokens: int) -> Result:
        s, k = self._settings, self._shape.top_k
        logits = torch.randn(tokens, self._shape.experts, device=s.device).to(s.dtype)
        calls = {
            OURS: partial(route, logits, k, renormalize=True),
            "eager": partial(moe_peers.route, logits, k),
        }
        expected = logits.double().topk(k).values.softmax(-1)
        size = logits.nbytes + 12 * k * tokens
        return self._on_cached_inputs(sizes, size, expected, calls, 1e-5, itemgetter(0))

    def _sort(self, sizes: Parameters, ids: Tensor) -> Result:
        calls = {
            OURS: partial(sort_by_expert, ids, self._shape.experts),
            "grouped_mm": partial(moe_peers.sort, ids, self._shape.experts),
        }
        keys = ids.flatten()
        size, expected = 12 * ids.numel(), keys.sort()[0]
        return self._on_cached_inputs(sizes, size, expected, calls, 0, lambda out: keys[out[0]])

    def _on_cached_inputs(
        self,
        sizes: Parameters,
        bytes_moved: int,
        expected: Tensor,
        calls: Mapping[str, Call],
        limit: float,
        read: Callable[[Any], Tensor],
    ) -> Result:
        """Times calls whose inputs stay in the cache, as in a model that has just written them."""
        comparison = Comparison(_workload(sizes), expected, self._settings)
        for peer, call in calls.items():
            repeated = ([call] * GRAPH_CALLS).copy
            comparison.add_peer(peer, self._settings.dtype, repeated, limit, read)
        result = comparison.result(sizes, bytes_moved, 0)
        return replace(result, errors={key.split()[0]: each for key, each in result.errors.items()})

    def _draw_tokens(self, ids: Tensor) -> list[int]:
        """Gives the problem a token for each row of `ids`, and returns their slots."""
        p, s = self._problem, self._settings
        slots = [t % len(p.adapters) if p.adapters else -1 for t in range(len(ids))]
        p.case, p.ids = replace(p.case, slots=slots), ids
        generator = torch.Generator(s.device).manual_seed(0)
        p.x = torch.randn(len(p.ids), 1, p.case.hidden, device=s.device, generator=generator)
        p.x = p.x.to(s.dtype)
        p.weights = torch.randn(p.ids.shape, device=s.device, generator=generator).softmax(-1)
        return slots

    def _experts(self, sizes: Parameters, batches: Batches) -> Result:
        p, s, slots = self._problem, self._settings, self._draw_tokens(batches[0])
        comparison = Comparison(_workload(sizes), p.expected()[:, 0], s)
        limit = EXPERT_TOLERANCE[s.dtype]

        def calls(
            make_layer: Callable[..., Any], copies: list[Any], dtype: torch.dtype
        ) -> list[Call]:
            x, weights = p.x[:, 0].to(dtype), p.weights.to(dtype)
            layers = cycle([make_layer(up=up, down=down) for up, down in copies])
            return [partial(next(layers), x, ids, weights) for ids in batches]

        def user_arguments() -> list[Arguments]:
            x, weights = p.x[:, 0].clone(), p.weights.clone()
            copies = [(up.clone(), down.clone()) for up, down in self._floats[s.dtype]]
            lora = self._user_adapters(slots)
            return [
                [
                    (x, ids.clone(), weights, *stacks, *lora)
                    for ids in batches[number :: len(copies)]
                ]
                for number, stacks in enumerate(copies)
            ]

        def user_checks() -> UserChecks:
            last, step = copy.copy(p), copy.copy(p)
            last.ids = batches[-1]
            # These weights do not add up to 1, so they count even where a token has one expert.
            step.x, step.ids, step.weights = -p.x, (p.ids + 1) % p.case.experts, 0.5 + p.weights
            values = {0: step.x[:, 0], 1: step.ids, 2: step.weights}
            next_step = NextStep("x, topk_ids and topk_weights", values, step.expected()[:, 0])
            other_batch = None
            if len(p.adapters) > 1:
                other = copy.copy(p)
                other.case = replace(p.case, slots=[len(p.adapters) - 1 - each for each in slots])
                arguments: tuple[Tensor, ...] = (
                    p.x[:, 0],
                    p.ids,
                    p.weights,
                    *self._floats[s.dtype][0],
                )
                arguments += self._user_adapters(other.case.slots)
                other_batch = OtherBatch("adapter_ids", arguments, other.expected()[:, 0])
            return UserChecks(last.expected()[:, 0], [next_step], other_batch)

        if p.adapters:
            self._add_adapted_peers(comparison, calls, limit)
        else:
            self._add_bare_peers(comparison, calls, limit)
        user_limit = max(2 * limit, self._quantization.tolerance(0))
        comparison.add_user_peers(user_arguments, user_limit, user_checks)
        size, base, adapters = self._work(batches)
        return comparison.result(sizes, size, base + adapters)

    def _work(self, batches: Batches) -> tuple[float, float, float]:
        """A forward pass's bytes, and the FLOPs of its experts and of their adapters."""
        p, s, pairs = self._problem, self._settings, batches[0].numel()
        used = sum(len(ids.unique()) for ids in batches) / len(batches) / self._shape.experts
        # Each adapter's factors for an expert are read once, if some token takes both.
        factors = sum(w.rank * sum(w.shape[1:]) for each in p.adapters[:1] for w in each)
        by_token = torch.tensor(p.case.slots, device=s.device)[:, None] * self._shape.experts
        groups = sum(len((by_token + ids).unique()) for ids in batches) / len(batches)
        size = used * self._size + groups * factors * s.dtype.itemsize
        return size, 2 * pairs * 3 * p.case.hidden * p.case.width, 2 * pairs * factors

    def _add_bare_peers(self, comparison: Comparison, calls: MakeCalls, limit: float) -> None:
        p, s = self._problem, self._settings
        copied = p.ids.numel() * 3 * p.case.hidden * p.case.width
        ours = partial(calls, partial(partial, experts), self._ours, s.dtype)
        comparison.add_peer(OURS, s.dtype, ours, self._quantization.tolerance(limit))
        for peer, (dtype, copies) in product(moe_peers.IMPLEMENTATIONS, self._floats.items()):
            if peer != "batched_mm" or copied * dtype.itemsize <= MAX_COPIED_BYTES:
                stock = partial(calls, partial(moe_peers.experts, peer), copies, dtype)
                comparison.add_peer(peer, dtype, stock, 2 * limit)
        if s.device.type == "cuda" and not vllm_peers.why_no_experts(s.device):
            fused = partial(
                calls, partial(partial, vllm_peers.experts), self._floats[s.dtype], s.dtype
            )
            comparison.add_peer("vLLM", s.dtype, fused, 2 * limit)

    def _add_adapted_peers(self, comparison: Comparison, calls: MakeCalls, limit: float) -> None:
        """transformers has no adapters, and PEFT takes no mixed batch on experts."""
        p, s = self._problem, self._settings
        pool = LoraPool.pack(p.adapters)
        adapted = partial(experts, pool=pool, rows=RowTable.from_ids(p.case.slots, pool))
        ours = partial(calls, partial(partial, adapted), self._ours, s.dtype)
        comparison.add_peer(OURS, s.dtype, ours, self._quantization.tolerance(limit))
        bare = partial(calls, partial(partial, experts), self._ours, s.dtype)
        comparison.add_peer("ours with no adapter", s.dtype, bare, None)
        slots = torch.tensor(p.case.slots, device=s.device)
        for dtype, copies in self._floats.items():
            factors = StackedFactors.of(p.adapters, dtype)
            loop = partial(partial, segment_loop, factors=factors, slots=slots)
            comparison.add_peer(
                "segment loop", dtype, partial(calls, loop, copies, dtype), 2 * limit
            )

    def _user_adapters(self, slots: Sequence[int]) -> tuple[Tensor, ...]:
        """The arguments that a user's kernel gets after the usual five."""
        if not self._problem.adapters:
            return ()
        factors = StackedFactors.of(self._problem.adapters, self._settings.dtype)
        return (*factors, torch.tensor(slots, device=self._settings.device))


def _workload(sizes: Parameters) -> str:
    named = ("adapters", "rank")
    return " ".join(f"{key} {each}" if key in named else str(each) for key, each in sizes.items())
