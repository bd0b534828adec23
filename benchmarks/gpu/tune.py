"""Times the tuning module's candidates on the card in hand, and writes the table that it reads.

A workload shows which choices it asks for. Each candidate is then timed in that same workload,
under graph replay, so it meets the caches and the neighbours that it will meet in a step.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.bench import OURS
from ctx2lora.bench.gpu.graphs import lora_copies
from ctx2lora.bench.harness.samplers import call_sampler, copies_for
from ctx2lora.bench.harness.shapes import head_sizes
from ctx2lora.bench.harness.timing import compare
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.files import user_path
from ctx2lora.io.writing import replacing
from ctx2lora_kernels import batched_lora_
from ctx2lora_kernels.core import tuning_table
from ctx2lora_kernels.core.backends import HAS_TRITON, choose_backend
from ctx2lora_kernels.core.tuning_table import Key, trying
from ctx2lora_kernels.quant.packed_tensor import as_weight, packed_linear
from ctx2lora_kernels.quant.weight import PARTS
from ctx2lora_kernels.step.program import Unsupported
from ctx2lora_kernels.testing.cases import LoraCase, LoraProblem, relative_error
from ctx2lora_kernels.testing.packed_cases import random_packed
from ctx2lora_kernels.testing.step_cases import STEP_TOLERANCE, Spans, StepCase, StepProblem

MIN_GAIN = 1.01  # below that, a difference may be noise, and the default stays
ROUNDS = 5


class TunedCall(NamedTuple):
    """`result` runs it from a fixed start, and `calls` are what is timed."""

    result: Callable[[], Tensor]
    calls: Sequence[Callable[[], object]]


class TuningOutcome(NamedTuple):
    key: Key
    choice: tuple[Any, ...]
    gain: float  # the workload's time with the default, over its time with the choice
    rejected: dict[str, str]  # candidates, with the cause

    def as_dict(self) -> dict[str, Any]:
        return self.key._asdict() | dict(zip(self._fields[1:], self[1:], strict=True))


class Sizes(NamedTuple):
    """The sizes to tune for, with the most valuable first."""

    decode_rows: Sequence[int] = (32, 1, 8, 128)
    context: int = 1024
    prefill_tokens: Sequence[int] = (2048, 512, 8192)


TINY_SIZES = Sizes([2], 4, [8])  # for Triton's interpreter


def tune(
    configs: Sequence[Any],
    device: torch.device,
    dtype: torch.dtype,
    seconds: float,
    output: Path | None = None,
    sizes: Sizes | None = None,
) -> Iterator[TuningOutcome]:
    """Each outcome is added to the table at once, so an interrupted run keeps what it measured."""
    deadline, card = time.monotonic() + seconds, select_card(device)
    path = user_path(output or tuning_table.table_path(card))
    _entries_to_keep(path, card)  # refuses before any work
    settled: dict[Key, tuple[Any, ...]] = {}
    makers = [_workloads(config, device, dtype, sizes or Sizes()) for config in configs]
    for make in (make for same_rank in zip(*makers, strict=True) for make in same_rank):
        if time.monotonic() > deadline:
            return
        with torch.no_grad(), trying(settled) as trial:
            workload = make()
            expected = workload.result()
        for key, candidates in trial.asked.items():
            if key in settled or len(candidates) < 2:
                continue
            if (outcome := _best(workload, expected, key, candidates, settled, deadline)) is None:
                return
            settled[key] = outcome.choice
            _add_to_table(path, card, outcome)
            yield outcome


def _add_to_table(path: Path, card: str, outcome: TuningOutcome) -> None:
    # It is read again under the writer's lock, since a run on a second card may share the file.
    with replacing(path) as temporary:
        entries = {**_entries_to_keep(path, card), outcome.key: outcome.choice}
        temporary.write_text(tuning_table.table_text(card, entries), encoding="utf-8")
    tuning_table.forget_tables()


def _entries_to_keep(path: Path, card: str) -> tuning_table.Entries:
    """Raises for a file that we cannot add to, because rewriting it would lose its content."""
    if path == tuning_table.table_path(card):
        path = tuning_table.path_in_use(card)  # a new table hides the one that the package ships
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return {}
    try:
        return tuning_table.read_table(path, card)
    except ValueError as error:
        raise Ctx2LoraError(
            f"cannot add to {path}: {error}; move it away, or name another file with --output"
        ) from error


def select_card(device: torch.device) -> str:
    """Makes the device's card the current one, and returns its name."""
    if not HAS_TRITON or choose_backend(torch.empty(0, device=device)) in ("cpp", "reference"):
        raise Ctx2LoraError("tuning needs a GPU and triton; the CPU kernels have nothing to tune")
    if device.type == "cuda":
        torch.cuda.set_device(torch.empty(0, device=device).device)
    return tuning_table.current_card().name


@torch.no_grad()
def _best(
    workload: TunedCall,
    expected: Tensor,
    key: Key,
    candidates: Sequence[tuple[Any, ...]],
    settled: dict[Key, tuple[Any, ...]],
    deadline: float,
) -> TuningOutcome | None:
    """Returns None if time runs out, since a half-tried choice would pass for a measured one."""
    peers, choices, rejected = {}, {}, {}
    for number, candidate in enumerate(candidates):
        if time.monotonic() > deadline:
            return None
        name, forcing = repr(candidate) if number else OURS, settled | {key: candidate}
        try:
            with trying(forcing):
                error = relative_error(workload.result(), expected)
            if not error <= STEP_TOLERANCE[expected.dtype]:
                raise Ctx2LoraError(f"it is off by {error:.2g}")
            calls = [trying(forcing)(call) for call in workload.calls]
            peers[name], choices[name] = {"": call_sampler(calls, expected.device)}, candidate
        except Exception as error:  # one that does not fit this card fails to compile or launch
            if not number:
                raise
            rejected[name] = first_line(error)
    timings = compare(peers, ROUNDS if expected.is_cuda else 1, screen=expected.is_cuda)["call"]
    best = min(timings, key=lambda name: timings[name].times_ours)
    best = best if 1 / timings[best].times_ours >= MIN_GAIN else OURS
    return TuningOutcome(key, choices[best], 1 / timings[best].times_ours, rejected)


def _workloads(
    config: Any, device: torch.device, dtype: torch.dtype, sizes: Sizes
) -> Iterator[Callable[[], TunedCall]]:
    case = _one_layer(config)
    step = partial(_step, case, device, dtype)
    for rows in sizes.decode_rows:
        for adapters in (rows, 1, 0):
            yield partial(step, [(sizes.context - 1, 1)] * rows, adapters)
    for tokens, adapters in product(sizes.prefill_tokens, (2, 0)):
        yield partial(step, [(0, tokens // 2)] * 2, adapters)
    widths = [count * case.head_dim for count in (case.heads, case.key_heads, case.key_heads)]
    width = case.width or case.expert_width
    groups = [(case.hidden, widths), (widths[0], [case.hidden])]
    groups += [(case.hidden, [width] * 2), (width, [case.hidden])]
    for rows, is_shared, (inputs, outputs) in product(sizes.decode_rows, (False, True), groups):
        ids = [0] * rows if is_shared else range(rows)
        yield partial(_lora, LoraCase(ids, [16] * len(set(ids)), inputs, outputs), device, dtype)
    for tokens, (inputs, outputs) in product([*sizes.decode_rows, sizes.prefill_tokens[0]], groups):
        yield partial(_packed, tokens, (outputs[0], inputs), device, dtype)


def _one_layer(config: Any) -> StepCase:
    config = config.get_text_config()
    try:
        experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", 0)
        return StepCase(
            *head_sizes(config),
            config.hidden_size,
            0 if experts else config.intermediate_size,
            experts=experts,
            expert_width=getattr(config, "moe_intermediate_size", config.intermediate_size),
            top_k=getattr(config, "num_experts_per_tok", None),
            layers=1,
            vocabulary=64,
            is_plain=True,
        )
    except AttributeError as error:
        raise Ctx2LoraError(f"the runner does not take this kind of model: {error}") from error


def _step(
    case: StepCase, device: torch.device, dtype: torch.dtype, spans: Spans, adapters: int
) -> TunedCall:
    from ctx2lora_kernels.step import gpu

    problem = StepProblem(replace(case, ranks=[16] * max(adapters, 1)), dtype, str(device))
    try:
        program = gpu.GpuProgram(problem.program)
    except Unsupported as reason:
        raise Ctx2LoraError(f"the runner does not take this model: {reason}") from reason
    cache, step, lora = problem.arguments(spans)
    is_decode = spans[0][1] == 1
    side_stream = torch.cuda.Stream(device) if is_decode and device.type == "cuda" else None
    options = gpu.Options(is_decode, side_stream=side_stream)
    call = partial(program.run, cache, step, lora if adapters else None, options)
    return TunedCall(call, [call])  # a layer's weights are several times the L2 cache


def _packed(
    tokens: int, shape: tuple[int, int], device: torch.device, dtype: torch.dtype
) -> TunedCall:
    weight = random_packed("Q4_0", shape, dtype, device)
    x = torch.randn(tokens, shape[1], device=device, dtype=dtype)
    count = copies_for(weight.nbytes, device) if x.is_cuda else 1
    copies = [as_weight(weight).map(torch.clone, PARTS) for _ in range(count)]
    calls = [partial(packed_linear, x, each, None) for each in copies]
    return TunedCall(calls[0], calls)


def _lora(case: LoraCase, device: torch.device, dtype: torch.dtype) -> TunedCall:
    p = LoraProblem(case, dtype, str(device), zero_base=True)
    outs = [p.x.new_zeros(len(p.x), 1, width) for width in case.widths]
    calls = [partial(batched_lora_, outs, p.x, pool, p.rows) for pool in lora_copies(p)]

    def result() -> Tensor:
        for out in outs:
            out.zero_()
        calls[0]()
        return torch.cat(outs, 2)

    return TunedCall(result, calls)
