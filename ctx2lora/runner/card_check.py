"""Whether our kernels are right on the card in hand, for this model's shapes and weights.

Two short steps with random adapters, one of decodes and one with prompts, are launched and then
replayed from a graph. They are padded as the engine's are, so they compile what it needs anyway.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.runner.capture import CudaCapture
from ctx2lora_kernels import LoraPool, RowTable, batched_lora, experts
from ctx2lora_kernels.core import Backend, choose_backend, current_card, table_for
from ctx2lora_kernels.core.triton_common import on_device_of
from ctx2lora_kernels.moe import route_op
from ctx2lora_kernels.quant import PackedTensor, as_weight, packed_linear_op
from ctx2lora_kernels.step import (
    Op,
    StepShape,
    Unsupported,
    gate_experts,
    gpu,
    lower,
    program as ops,
)
from ctx2lora_kernels.testing import RANK, Mix, RandomAdapters, Spans, random_steps, witness

# The rows of the decode step. The step with prompts has twice as many tokens.
ROWS_ON_A_CARD, ROWS_IN_THE_INTERPRETER = 32, 4
DECODE_SPACING, LONG_CONTEXT, SHORT_CONTEXT = 19, 600, 60
CONTEXT_BLOCKS = 5  # all sequences share them, since a block spans every layer of the model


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
        self._executable, self._program, self._paths = executable, executable.program, paths
        self._device = self._program.device
        self._launches = [sample.launch for sample in witness.Witness(executable).samples.values()]
        # The other weights get no adapters, since their launches are not compared.
        self._adapters = RandomAdapters(ops.find_all(ops.Linear, self._launches), sites, dtype)

    def steps(self) -> None:
        rows = ROWS_ON_A_CARD if self._device.type == "cuda" else ROWS_IN_THE_INTERPRETER
        decodes = [(row * DECODE_SPACING, 1) for row in range(rows - 1)]
        prompts = [(0, rows), (LONG_CONTEXT, rows // 4 + 1), (SHORT_CONTEXT, 1)]
        self._step(StepShape(rows, rows, rows), decodes)
        self._step(StepShape(2 * rows, 2 * rows + 1, 2 * rows), prompts)

    def _step(self, shape: StepShape, spans: Spans) -> None:
        """The replay has other tokens and adapters, so it cannot pass on what the launch left."""
        ways = ["launched", "replayed"] if self._device.type == "cuda" else ["launched"]
        inputs = {how: (spans, self._mix(len(spans), first)) for first, how in enumerate(ways)}
        steps = random_steps.RandomSteps(
            self._executable, self._adapters, inputs, shape, CONTEXT_BLOCKS
        )
        run: Callable[[], object] = steps.launch
        for how in ways:
            if how == "replayed":
                with self._running("a step fails when it is captured", steps.witness):
                    run = CudaCapture(self._device)(steps.launch)
            steps.load(how)
            with self._running(f"a step fails when it is {how}", steps.witness):
                run()
            if found := steps.wrong_op():
                raise _Fault(f"{self._name(found.op)} is {_off_by(found.error)} when it is {how}")

    def _mix(self, rows: int, first: int) -> Mix:
        """The rows take each adapter in turn, and then none."""
        count = self._adapters.pool.num_slots
        return Mix([*range(count)], [(first + row + 1) % (count + 1) - 1 for row in range(rows)])

    def patched_layers(self) -> None:
        """The ops that they would call, with the same weights: in decode, and for a prompt."""
        limit = witness.tolerance(self._program)
        backend = choose_backend(self._program.tensors[0])
        whole = self._adapters.pool
        for length, pool in (1, whole.with_table(whole.table, RANK)), (48, whole):
            with self._running("the adapters' rows cannot be sorted"):
                rows = RowTable.from_ids(self._mix(pool.num_slots + 1, 0).slots, pool)
            for op, call in self._ops_of_patched_layers(pool, rows, length):
                with self._running(f"{self._name(op)} fails"):
                    ours, expected = call(backend), call("reference")
                if not (error := witness.value_error(op, ours, expected, ours.dtype)) <= limit:
                    raise _Fault(f"{self._name(op)} is {_off_by(error)}")

    def _ops_of_patched_layers(
        self, pool: LoraPool, rows: RowTable, length: int
    ) -> Iterator[tuple[Op, Callable[[Backend], Tensor]]]:
        generator = torch.Generator(self._device).manual_seed(0)

        def normal(width: int, dtype: torch.dtype = self._program.dtype) -> Tensor:
            shape = len(rows.segments.ids), length, width
            return torch.randn(shape, generator=generator, device=self._device, dtype=dtype)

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
    gated = partial(gate_experts, activation=op.activation)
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
