"""What is tuned for a model, and in which order."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from ctx2lora.bench.gpu.tune import ops
from ctx2lora.bench.gpu.tune.case import Case, Effort, Workload
from ctx2lora.bench.gpu.tune.sketch import Sketch
from ctx2lora.bench.gpu.tune.steps import step_cases
from ctx2lora_kernels.core.tuning import TOKENWISE_SHARING

EARLY_STEPS = 3  # these many sizes of step come before the ops' first size, and the others after
MAX_ROWS, PROMPTS = 256, 4  # more tokens than the first are taken as that many prompts

_OpCase = Callable[[Sketch, torch.device, ops.RowsAndSlots, bool], Case]


def workloads_for(sketches: Sequence[Sketch], effort: Effort) -> list[Workload]:
    """The most valuable come first, for all the models, since time may run out."""
    steps, public = (
        [[each for s in sketches for each in kind(s, tokens)] for tokens in effort.tokens]
        for kind in (partial(_steps, context=effort.context), _ops)
    )
    ordered = [*steps[:EARLY_STEPS], *public[:1], *steps[EARLY_STEPS:], *public[1:]]
    return [each for of_one_size in ordered for each in of_one_size]


def _steps(sketch: Sketch, tokens: int, context: int) -> Iterator[Workload]:
    for name, is_adapted in [("with", True), ("without", False)] if sketch.program else []:
        cases = partial(step_cases, sketch, tokens, is_adapted, context)
        yield Workload(f"{sketch.kind}: steps {name} adapters", tokens, cases)


def _ops(sketch: Sketch, tokens: int) -> Iterator[Workload]:
    rows = tokens if tokens <= MAX_ROWS else PROMPTS
    # The ops' keys tell these apart.
    sharing = {"distinct adapters": rows} if tokens <= MAX_ROWS else {}
    if tokens > TOKENWISE_SHARING:
        sharing["shared adapters"] = 1 if tokens <= MAX_ROWS else PROMPTS
    none, any_adapters = {"no adapter": 0}, dict([*sharing.items()][:1])
    calls: list[tuple[str, _OpCase, dict[str, int]]] = []
    if sketch.groups:
        calls += [
            ("batched_lora", ops.ProjectionsCall, sharing),
            ("packed products", ops.ProjectionsCall, none if sketch.packed_rows else {}),
            ("stacked_lora_", ops.StackedCall, sharing),
            ("batched_lora_", ops.InPlaceCall, sharing),
        ]
    if sketch.experts:
        calls.insert(0, ("experts", ops.ExpertsCall, none | any_adapters))
    for op, kind, batches in calls:
        for name, slots in batches.items():
            cases = partial(_op_cases, kind, sketch, ops.RowsAndSlots(rows, tokens // rows, slots))
            yield Workload(f"{sketch.kind}: {op} with {name}", tokens, cases)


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
