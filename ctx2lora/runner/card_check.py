"""Whether our kernels are right on the card in hand, for this model's shapes and weights.

Two short steps with random adapters, one of decodes and one with prompts, are launched and then
replayed from a graph. They are padded as the engine's are, so they compile what it needs anyway.
"""

import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.runner.capture import CudaCapture
from ctx2lora_kernels import LoraPool, LoraWeights, RowTable, batched_lora, experts
from ctx2lora_kernels.core import (
    BLOCK_SIZE,
    Backend,
    Segments,
    choose_backend,
    current_card,
    table_for,
    tuning,
)
from ctx2lora_kernels.core.triton_common import on_device_of
from ctx2lora_kernels.lora import LoraArgs, empty_table
from ctx2lora_kernels.moe import route_op
from ctx2lora_kernels.quant import PackedTensor, as_weight, packed_linear_op, to_floats
from ctx2lora_kernels.step import (
    Chunk,
    FixedPool,
    Op,
    StepShape,
    Unsupported,
    activate,
    blocks_for,
    gpu,
    lower,
    new_cache,
    pack_step,
    padded,
    program as ops,
)
from ctx2lora_kernels.testing import witness

# The rows of the decode step. The step with prompts has twice as many tokens.
ROWS_ON_A_CARD, ROWS_IN_THE_INTERPRETER = 32, 4
RANKS = (5, tuning.GRAPH_RANK_HINT + 4)  # the second adapter has gains too, as DoRA does
# All sequences share these few blocks of random keys. Their new tokens go to different places, as
# long as their positions differ modulo the cache's size.
CACHE_BLOCKS = 5
DECODE_SPACING, LONG_CONTEXT, SHORT_CONTEXT = 19, 600, 60
TABLE_BLOCKS = 256  # the width of the block tables, for a context such as an engine allows

Spans = list[tuple[int, int]]  # each sequence's cached tokens, and its new ones


class _Fault(Exception):
    """A kernel is wrong, or does not run."""


@torch.no_grad()
def check(
    executable: gpu.GpuProgram, paths: Mapping[Op, str], num_sites: int, pool_dtype: torch.dtype
) -> None:
    """Raises `Unsupported` if the step is wrong, and an error if the patched layers would be too.

    `paths` names the model's projections. Running out of memory is no verdict, and passes through.
    """
    with on_device_of(executable.program.tensors[0]):
        checks = _Checks(executable, paths, num_sites, pool_dtype)
        if (reason := _fault_in(checks.steps)) is None:
            return
        table = table_for(current_card().name)
        advice = f"; the cause may be a candidate among the {table.origin}" if table.entries else ""
        if (other := _fault_in(checks.patched_layers)) is not None:
            raise Ctx2LoraError(
                f"ctx2lora's kernels are wrong on this GPU: {reason}, and on the patched layers "
                f"{other}{advice}. `ctx2lora doctor` checks each kernel"
            )
    reason = f"it failed its check on this GPU: {reason}{advice}"
    warnings.warn(f"the slower patched layers replace the runner, since {reason}", stacklevel=1)
    raise Unsupported(reason)


def _fault_in(check: Callable[[], None]) -> str | None:
    try:
        check()
    except _Fault as fault:
        return str(fault)
    return None


class _Checks:
    def __init__(
        self, executable: gpu.GpuProgram, paths: Mapping[Op, str], sites: int, dtype: torch.dtype
    ) -> None:
        self._program, self._paths = executable.program, paths
        self._device, self._witness = self._program.device, witness.Witness(executable)
        self._draw, self._generator = random.Random(0), torch.Generator(self._device).manual_seed(0)
        self._launches = [sample.launch for sample in self._witness.samples.values()]
        # The other weights get no adapters, since their launches are not compared.
        linears = {each.site: each for each in ops.find_all(ops.Linear, self._launches)}
        adapters = [
            [linears.get(site) and self._factors(linears[site], r, dtype) for site in range(sites)]
            for r in RANKS
        ]
        self._pool = LoraPool.pack(adapters)

    def steps(self) -> None:
        is_on_card = self._device.type == "cuda"
        rows = ROWS_ON_A_CARD if is_on_card else ROWS_IN_THE_INTERPRETER
        shapes = padded.graph_shapes(2 * rows, 2 * rows)
        self._cache = new_cache(self._program, CACHE_BLOCKS, is_by_layer=True)
        for tensor in self._cache:
            tensor.normal_(generator=self._generator)
        table = empty_table(shapes[-1].sequences, len(self._pool.shapes)).to(self._device)
        table[: len(RANKS)] = self._pool.table
        pool = FixedPool(self._pool.factors, table)
        pool.follow(self._pool.factors)
        self._steps = padded.PaddedSteps(self._witness, self._cache, pool, shapes, TABLE_BLOCKS)

        decodes = [(row * DECODE_SPACING, 1) for row in range(rows - 1)]
        prompts = [(0, rows), (LONG_CONTEXT, rows // 4 + 1), (SHORT_CONTEXT, 1)]
        for spans in decodes, prompts:
            size = StepShape.of(self._chunks(spans))
            shape = next(each for each in shapes if each.holds(size))
            launch = partial(self._steps.run, shape, has_adapters=True)
            self._compare("launched", launch, shape, spans, first_slot=0)
            if is_on_card:
                with self._running("a step fails when it is captured", self._witness):
                    replay = CudaCapture(self._device)(launch)
                self._compare("replayed", replay, shape, spans, first_slot=1)

    def _compare(
        self, how: str, run: Callable[[], object], shape: StepShape, spans: Spans, first_slot: int
    ) -> None:
        """Each run has other tokens, so that none can pass on what an earlier one has left."""
        chunks, slots = self._chunks(spans), _slots(len(spans), first_slot)
        self._steps.fill(shape, chunks, slots)
        with self._running(f"a step fails when it is {how}", self._witness):
            run()
        rows = Segments(torch.tensor(slots, dtype=torch.int32, device=self._device))
        lora = LoraArgs(self._pool.factors, self._pool.table, 0, rows, tuning.GRAPH_RANK_HINT)
        if found := self._witness.difference(self._cache, pack_step(chunks, self._device), lora):
            raise _Fault(f"{self._name(found.op)} is {_off_by(found.error)} when it is {how}")

    def _chunks(self, spans: Spans) -> list[Chunk]:
        chunks = []
        for cached, new in spans:
            earlier = self._draw.choices(range(CACHE_BLOCKS), k=cached // BLOCK_SIZE)
            written = [n % CACHE_BLOCKS for n in range(len(earlier), blocks_for(cached + new))]
            token_ids = self._draw.choices(range(self._program.vocabulary), k=new)
            chunks.append(Chunk(token_ids, cached, [earlier + written] * len(self._cache)))
        return chunks

    def patched_layers(self) -> None:
        """The ops that they would call, with the same weights: in decode, and for a prompt."""
        limit = witness.tolerance(self._program)
        backend = choose_backend(self._program.tensors[0])
        for length, rank_hint in (1, tuning.GRAPH_RANK_HINT), (48, max(RANKS)):
            pool = replace(self._pool, max_rank=rank_hint)
            with self._running("the adapters' rows cannot be sorted"):
                rows = RowTable.from_ids(_slots(len(RANKS) + 1, 0), pool)
            for op, call in self._ops_of_patched_layers(pool, rows, length):
                with self._running(f"{self._name(op)} fails"):
                    ours, expected = call(backend), call("reference")
                if not (error := witness.value_error(op, ours, expected, ours.dtype)) <= limit:
                    raise _Fault(f"{self._name(op)} is {_off_by(error)}")

    def _ops_of_patched_layers(
        self, pool: LoraPool, rows: RowTable, length: int
    ) -> Iterator[tuple[Op, Callable[[Backend], Tensor]]]:
        def normal(width: int, dtype: torch.dtype = self._program.dtype) -> Tensor:
            return self._normal(len(rows.segments.ids), length, width, dtype=dtype)

        for launch in self._launches:
            match launch:
                case lower.GroupedLinear(view, linears, outs):
                    x = normal(view.width, linears[0].weight.dtype)
                    # Both back ends of `batched_lora` leave a packed product to its kernel.
                    for linear, out in zip(linears, outs, strict=True):
                        if isinstance(linear.weight, PackedTensor):
                            yield out.source, partial(_packed_product, x, linear)
                    yield outs[0].source, partial(_projections, x, linears, pool, rows)
                case lower.Alone(op=ops.Route() as op):
                    yield op, partial(_route, normal(op.logits.width), op)
                case lower.Alone(op=ops.Experts(routing=ops.View(ops.Route() as route)) as op):
                    routing = _route(normal(route.logits.width), route, "reference")
                    yield op, partial(_experts, normal(op.x.width), routing, op, pool, rows)

    @contextmanager
    def _running(self, failure: str, watching: witness.Witness | None = None) -> Iterator[None]:
        """A kernel that does not compile or launch is as bad as a wrong one."""
        try:
            yield
            if self._device.type == "cuda":
                torch.cuda.current_stream().synchronize()
        except Exception as error:
            if _is_out_of_memory(error):
                raise
            if op := watching and watching.unfinished_op:
                failure += f", at {self._name(op)}"
            raise _Fault(f"{failure} ({type(error).__name__}: {first_line(error)})") from error

    def _name(self, op: Op) -> str:
        if op in self._paths:
            return f"the product of {self._paths[op]}"
        earlier = self._program.ops[: self._program.ops.index(op)]
        path = next((self._paths[each] for each in reversed(earlier) if each in self._paths), None)
        return f"the op {type(op).__name__} " + (f"after {path}" if path else "at the embedding")

    def _normal(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=dtype)

    def _factors(self, linear: ops.Linear, rank: int, dtype: torch.dtype) -> LoraWeights:
        """The delta is about half as large as the base product, so that neither hides the other."""
        *stack, outputs, inputs = linear.weight.shape
        matrix = as_weight(linear.weight).expert(0) if stack else as_weight(linear.weight)
        some_rows = to_floats(matrix.take_rows(slice(None, None, max(outputs // 64, 1))))
        row_norm = some_rows.float().norm(dim=1).mean()
        a = self._normal(*stack, rank, inputs, dtype=dtype).mul_(inputs**-0.5)
        b = self._normal(*stack, outputs, rank, dtype=dtype).mul_(row_norm * rank**-0.5)
        has_gain = rank == RANKS[-1] and not stack
        gain = 1 + 0.1 * self._normal(outputs, dtype=dtype) if has_gain else None
        return LoraWeights(a, b, 0.5, gain)


def _slots(count: int, first: int) -> list[int]:
    """Each adapter in turn, and then none."""
    return [(first + row + 1) % (len(RANKS) + 1) - 1 for row in range(count)]


def _packed_product(x: Tensor, linear: ops.Linear, backend: Backend) -> Tensor:
    out: Tensor = packed_linear_op(backend, x.flatten(0, 1), as_weight(linear.weight), linear.bias)
    return out


def _projections(
    x: Tensor, linears: list[ops.Linear], pool: LoraPool, rows: RowTable, backend: Backend
) -> Tensor:
    weights, biases, sites = zip(*linears, strict=True)
    outs = batched_lora(x, weights, pool, rows, bias=biases, site=sites[0], backend=backend)
    return torch.cat(outs, 2).flatten(0, 1)


def _route(logits: Tensor, op: ops.Route, backend: Backend) -> Tensor:
    bias = None if op.selection_bias is None else op.selection_bias.float()
    return torch.cat(route_op(backend, logits.flatten(0, 1), bias, op.rule), 1)


def _experts(
    x: Tensor, routing: Tensor, op: ops.Experts, pool: LoraPool, rows: RowTable, backend: Backend
) -> Tensor:
    def gated(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=1)
        return activate(gate, op.activation) * up

    weights, ids = routing.chunk(2, dim=1)
    return experts(
        x, ids.long(), weights, op.gate_up.weight, op.down.weight,
        up_bias=op.gate_up.bias, down_bias=op.down.bias,
        activation="swiglu" if op.activation == "silu" else gated,
        pool=pool, rows=rows, site=op.gate_up.site, backend=backend,
    ).flatten(0, 1)  # fmt: skip


def _off_by(error: float) -> str:
    return f"off by {error:.1%}" if error < torch.inf else "not finite"


def _is_out_of_memory(error: Exception) -> bool:
    """The driver and cuBLAS report it in their own words, as when Triton loads a kernel."""
    words = ("out of memory", "ALLOC_FAILED")
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or any(each in str(error) for each in words)
