"""Compares a step on a GPU with the reference executor, launch by launch.

Each launch is judged on the operands that the GPU gave it. So rounding does not add up with depth,
and a token that was routed otherwise does not spoil what follows. Layers repeat, so only the first
launch of each kind is compared.
"""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.lora.batched import lora_reference
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.lora.triton_planes import Planes
from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.step import lower, program as ops, reference
from ctx2lora_kernels.step.batch import Cache, Step
from ctx2lora_kernels.step.gpu import GpuProgram, Options, Value
from ctx2lora_kernels.step.program import Op, View, find_all
from ctx2lora_kernels.testing.step_cases import STEP_TOLERANCE


class Difference(NamedTuple):
    op: Op
    error: float  # relative, of the worst token; NaN if the GPU's value is not finite


class Sample(NamedTuple):
    """The first launch of its kind."""

    launch: lower.Launch
    results: list[Op]
    dropped: set[Op]  # its values that have rows only for the tokens whose logits are wanted


class Witness(GpuProgram):
    """The same launches, but it holds on to the samples' tensors, which a graph's replay refills.

    It launches nothing more, so that a capture has the neighbours and the races of a real step.
    """

    def __init__(self, gpu: GpuProgram) -> None:
        self.program, self.lowered = gpu.program, gpu.lowered
        self.samples = dict(_first_of_each_kind(gpu))  # by their positions among the launches
        self.is_watching = True
        self._values: dict[int, dict[Op, Value]] = {}
        self._states_before: dict[ops.State, Tensor] = {}

    def note_states(self, cache: Cache) -> None:
        """Call it before a step, which overwrites the recurrent states that it starts from."""
        for op in (op for sample in self.samples.values() for op in sample.results):
            if isinstance(op, ops.Conv | ops.GatedDelta):
                group, layer = self.program.locations[op.state]
                self._states_before[op.state] = cache[group][:, layer].clone()

    def run(self, cache: Cache, step: Step, lora: LoraArgs | None, options: Options) -> Tensor:
        self._values = {}
        observe = self._keep if self.is_watching else None
        return super().run(cache, step, lora, options._replace(observe=observe))

    @property
    def unfinished_op(self) -> Op | None:
        """After `run` has raised, an op of the first sample that it did not get past."""
        unseen = (each for n, each in self.samples.items() if n not in self._values)
        return next((each.results[0] for each in unseen), None)

    @torch.no_grad()
    def difference(self, cache: Cache, step: Step, lora: LoraArgs | None) -> Difference | None:
        """The first op that the last run or replay got wrong. Here the step has no padding."""
        limit = tolerance(self.program)
        for position, sample in self.samples.items():
            comparison = _Comparison(self.program, cache, step, lora, sample)
            for op, error in comparison.errors(self._values[position], self._states_before):
                if not error <= limit:
                    return Difference(op, error)
        return None

    def _keep(self, position: int, values: dict[Op, Value]) -> None:
        if sample := self.samples.get(position):
            if self.program.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream().synchronize()  # so that a fault is raised at its launch
            self._values[position] = {op: values[op] for op in _values_of(sample.launch)}


def tolerance(program: ops.Program) -> float:
    """For one launch. fp32 gets that of fp16, since a user may let cuBLAS round it to TF32."""
    packed = (each.weight for each in program.tensors if isinstance(each, PackedTensor))
    is_coarse = (
        program.dtype == torch.bfloat16
        or torch.backends.cuda.matmul.allow_fp16_accumulation
        # On CPU tensors the reference rounds such inputs, and Triton's kernels never do.
        or any(each.int8_activations and each.values.is_cpu for each in packed)
    )
    return STEP_TOLERANCE[torch.bfloat16 if is_coarse else torch.float16]


def value_error(op: Op, ours: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The worst token's relative error. Taken together, one with outliers would hide the others."""
    ours, expected, forgiven = ours.float(), expected.float(), 0
    if isinstance(op, ops.Route):  # one near-tie may fall the other way
        ours, expected, forgiven = _by_expert(ours, op), _by_expert(expected, op), 1
    if not len(ours) or not expected.to(dtype).isfinite().all():  # the model itself overflows
        return 0.0
    sizes = expected.norm(dim=1)
    # A value that nearly cancels, or that underflows, has lost digits through no kernel's fault.
    least = max(float(sizes.median()), torch.finfo(dtype).tiny * expected.shape[1] ** 0.5)
    errors = (ours - expected).norm(dim=1) / sizes.clamp(min=least)
    return float(errors.topk(min(1 + forgiven, len(errors))).values[-1])


def _by_expert(routing: Tensor, op: ops.Route) -> Tensor:
    """From a token's k weights and k ids to a weight for every expert."""
    weights, ids = routing.chunk(2, dim=1)
    is_chosen = ids[:, :, None] == torch.arange(op.logits.width, device=ids.device)
    return (weights[:, :, None] * is_chosen).sum(1)


class _Comparison:
    """One launch's results beside the reference's.

    Where the GPU has dropped tokens, so does this. Logits for a whole prompt would take gigabytes.
    """

    def __init__(
        self, program: ops.Program, cache: Cache, step: Step, lora: LoraArgs | None, sample: Sample
    ) -> None:
        self._program, self._cache, self._step, self._sample = program, cache, step, sample
        self._reference = reference.Evaluation(program, cache, step, lora)
        self._known = self._reference.values
        self._tokens = step.logit_indices if sample.dropped else slice(len(step.token_ids))
        if lora := self._reference.lora:
            self._reference.lora = lora._replace(rows=Segments(lora.rows.ids[self._tokens]))

    def errors(
        self, values: dict[Op, Value], states_before: dict[ops.State, Tensor]
    ) -> Iterator[tuple[Op, float]]:
        for op, value in values.items():
            self._known[op] = self._by_token(op, value)
        for op in self._sample.results:
            if isinstance(op, ops.Store):
                yield from ((op, error) for error in self._stored_errors(op))
                continue
            if isinstance(op, ops.Conv | ops.GatedDelta):
                self._reference.states[op.state] = states_before[op.state].clone()
            yield op, value_error(op, self._known[op], self._expected(op), self._program.dtype)
            if isinstance(op, ops.Conv | ops.GatedDelta):
                group, layer = self._program.locations[op.state]
                ours, expected = self._cache[group][:, layer], self._reference.states[op.state]
                yield op, value_error(op, ours.flatten(1), expected.flatten(1), ours.dtype)

    def _expected(self, op: Op) -> Tensor:
        self._compute_operands(op)
        return self._reference.compute(op).flatten(1).contiguous()

    def _compute_operands(self, op: Op) -> None:
        """The ops that a launch has fused leave no value on the GPU."""
        for view in find_all(View, op):
            if view.source not in self._known:
                self._known[view.source] = self._expected(view.source)

    def _stored_errors(self, op: ops.Store) -> Iterator[float]:
        self._compute_operands(op)
        group, layer = self._program.locations[op.state]
        cache, indices = self._cache[group][:, layer], self._step.cache_indices[group]
        stored = cache[indices // cache.shape[-2], :, :, indices % cache.shape[-2]]
        for ours, view in zip(stored.unbind(2), (op.key, op.value), strict=True):
            expected = reference.read(view, self._known)
            yield value_error(op, ours.flatten(1), expected.flatten(1), cache.dtype)

    def _by_token(self, op: Op, value: Value) -> Tensor:
        """The value in fp32, with a row for each token that is compared, and none for padding."""
        is_dropped = op in self._sample.dropped
        rows = slice(len(self._step.logit_indices)) if is_dropped else self._tokens
        if isinstance(value, Tensor):
            return value[rows].float()
        if not isinstance(value, Planes):
            return torch.cat([part[rows].float() for part in value], 1)  # weights and expert ids
        sums, lora = value.sums[rows].sum(1, dtype=torch.float32), self._reference.lora
        if value.deltas is None or lora is None:
            return sums
        assert isinstance(op, ops.Project)
        slots, site = lora.rows.ids, op.linear.site
        has_delta = (slots >= 0) & (lora.table[slots, site, 0] > 0)
        sums += torch.where(has_delta[:, None], value.deltas[rows], 0)
        # On an input of zeros, the reference applies only the adapters' gains and biases.
        return lora_reference(sums, sums.new_zeros(len(sums), op.x.width), lora, site)


def _values_of(launch: lower.Launch) -> list[Op]:
    return list(dict.fromkeys(view.source for view in find_all(View, launch)))


def _first_of_each_kind(gpu: GpuProgram) -> Iterator[tuple[int, Sample]]:
    stores = {op.state: op for op in gpu.program.ops if isinstance(op, ops.Store)}
    written: set[Op] = set()
    kinds, has_dropped = set[object](), False
    for position, launch in enumerate(gpu.lowered.launches):
        results = [op for op in _values_of(launch) if op not in written]
        written.update(results)
        dropped = set(_values_of(launch) if has_dropped else ())
        if isinstance(launch, lower.AddNorm) and launch.drops_tokens:
            has_dropped, dropped = True, set(results)
        has_dropped |= isinstance(launch, lower.DropTokens)
        if isinstance(launch, lower.RopeStore):
            results.append(stores[launch.state])
        if results and (kind := _kind(launch)) not in kinds:
            kinds.add(kind)
            yield position, Sample(launch, results, dropped)


def _kind(part: object) -> object:
    """All that can choose a kernel or a path through it: sizes, forms and options."""
    match part:
        case View(source, offset, heads, head_stride, width):
            # The shape and the form of a product decide into how many planes it is split.
            product = _kind(source.linear) if isinstance(source, ops.Project) else None
            return offset, heads, head_stride, width, product
        case ops.Linear(weight, bias):
            return _kind(weight), _kind(bias)
        case PackedTensor():
            return _kind(part.weight)
        case Tensor():
            return part.shape, part.stride(), part.dtype
        case float():
            return part == 0, part == 1
        case list() | tuple():
            return type(part), *map(_kind, part)
    if is_dataclass(part):
        return type(part), *(_kind(each) for _, each in ops.named_fields(part))
    return part
