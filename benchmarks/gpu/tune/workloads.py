"""What is tuned for a model, and in which order."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from ctx2lora.bench.gpu.tune import ops
from ctx2lora.bench.gpu.tune.case import SEARCHED_TOKENS, Case, Effort, Workload
from ctx2lora.bench.gpu.tune.sketch import Sketch
from ctx2lora.bench.gpu.tune.steps import step_cases
from ctx2lora_kernels.core.tuning import TOKENWISE_SHARING

MAX_ROWS, PROMPTS = 256, 4  # more tokens than the first are taken as that many prompts
MAX_SLOTS = MAX_ROWS // TOKENWISE_SHARING  # which still count as distinct

_OpCase = Callable[[Sketch, torch.device, ops.RowsAndSlots, bool], Case]
_NamedCases = Iterator[tuple[str, Callable[[torch.device], Sequence[Case]]]]


def workloads_for(sketches: Sequence[Sketch], effort: Effort) -> list[Workload]:
    """A model's steps come before its ops, since time may run out."""
    return [
        Workload(f"{sketch.kind}: {name}", tokens, cases, tokens in SEARCHED_TOKENS)
        for sketch in sketches
        for kind in (partial(_steps, context=effort.context), _ops)
        for tokens in effort.tokens
        for name, cases in kind(sketch, tokens)
    ]


def _steps(sketch: Sketch, tokens: int, context: int) -> _NamedCases:
    for name, is_adapted in [("with", True), ("without", False)] if sketch.program else []:
        yield f"steps {name} adapters", partial(step_cases, sketch, tokens, is_adapted, context)


def _ops(sketch: Sketch, tokens: int) -> _NamedCases:
    rows = tokens if tokens <= MAX_ROWS else PROMPTS
    # The ops' keys tell these apart.
    sharing = {"distinct adapters": min(rows, MAX_SLOTS)} if tokens <= MAX_ROWS else {}
    if tokens > TOKENWISE_SHARING:
        sharing["shared adapters"] = 1 if tokens <= MAX_ROWS else PROMPTS
    none, any_adapters = {"no adapter": 0}, dict([*sharing.items()][:1])
    calls: list[tuple[str, _OpCase, dict[str, int]]] = []
    if sketch.groups:
        calls += [
            ("batched_lora", ops.ProjectionsCall, sharing),
            ("packed products", ops.ProjectionsCall, none if sketch.packed_rows else {}),
            ("stacked_lora_", ops.StackedCall, sharing),
        ]
    if sketch.experts:
        calls.insert(0, ("experts", ops.ExpertsCall, none | any_adapters))
    for op, kind, batches in calls:
        for name, slots in batches.items():
            cases = partial(_op_cases, kind, sketch, ops.RowsAndSlots(rows, tokens // rows, slots))
            yield f"{op} with {name}", cases


def _op_cases(
    kind: _OpCase, sketch: Sketch, timed: ops.RowsAndSlots, device: torch.device
) -> list[Case]:
    """The others are the fewest tokens that the entries serve, and three rows that fill no tile."""
    tokens = timed.rows * timed.length
    fewest = tokens // 2 + 1
    shapes = [(fewest, 1) if tokens <= MAX_ROWS else (1, fewest)]
    if tokens >= 8:
        shapes.append((3, tokens // 3))
    others = [ops.RowsAndSlots(*each, timed.slots) for each in shapes if each != timed[:2]]
    return [kind(sketch, device, batch, batch is timed) for batch in [timed, *others]]
