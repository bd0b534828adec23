"""The batched LoRA op on one layer, against its peers and the roofline."""

import random
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.comparison import Comparison, Settings
from ctx2lora.bench.harness.quantization import Quantization
from ctx2lora.bench.harness.report import Parameters, Report, Result
from ctx2lora.bench.harness.samplers import copies_for
from ctx2lora.bench.harness.shapes import (
    LinearShape,
    linear_shapes,
    parse_shapes,
    require_few,
    require_room,
)
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.ops import backward, lora_peers
from ctx2lora_kernels import batched_lora
from ctx2lora_kernels.testing.cases import TOLERANCE, LoraCase, LoraProblem, relative_error

SHAPES = {
    "smollm2-attention": LinearShape(576, 576),
    "smollm2-up": LinearShape(576, 1536),
    "mistral-attention": LinearShape(4096, 4096),
    "mistral-up": LinearShape(4096, 14336),
    "mistral-down": LinearShape(14336, 4096),
}
BATCHES = ((1, 1), (32, 1), (32, 16))  # rows, and tokens in each
SPREADS = ("distinct", "zipf", "identical")
MAX_PEFT_ADAPTERS = 256  # PEFT's time to add an adapter grows with their number


class Sweep(NamedTuple):
    """Every combination is measured. What is empty takes its default."""

    shapes: Sequence[str] = ()
    model: str | None = None
    ranks: Sequence[int] = ()
    rows: Sequence[int] = ()
    tokens: Sequence[int] = ()
    adapters: Sequence[int] = ()
    spreads: Sequence[str] = ()


def assign_slots(rows: int, spread: str, adapters: int) -> list[int]:
    """Gives each row an adapter's slot. The slots ascend, and none is left unused."""
    drawn = [0 if spread == "identical" else row % adapters for row in range(rows)]
    if spread == "zipf":
        weights = [1 / k for k in range(1, adapters + 1)]
        drawn = random.Random(0).choices(range(adapters), weights, k=rows)
    numbers = {slot: number for number, slot in enumerate(sorted(set(drawn)))}
    return sorted(map(numbers.__getitem__, drawn))


def run(
    sweep: Sweep,
    quantization: Quantization,
    delta_only: bool,
    is_backward: bool,
    settings: Settings,
) -> Report:
    workloads = dict(_workloads(sweep, quantization))
    cases = {name: case for name, (case, _) in workloads.items()}
    require_room({name: _bytes_needed(case) for name, case in cases.items()}, settings.device)

    def figures() -> Iterator[Result | Target]:
        for name, (case, parameters) in settings.progress(list(workloads.items())):
            problem = LoraProblem(case, settings.dtype, str(settings.device), zero_base=delta_only)
            if is_backward:
                yield backward.measure(name, parameters, problem, _work(problem), settings)
            else:
                yield measure(name, parameters, problem, quantization, delta_only, settings)
        widest = max(cases.values(), key=lambda case: case.inputs * len(case.ranks))
        yield from _accuracy_targets(widest, settings.device)

    title = "LoRA deltas" if delta_only else f"A linear layer with LoRA{quantization}"
    title += ", forward and backward" * is_backward
    return settings.report(title, op_name(delta_only), figures())


def op_name(delta_only: bool) -> str:
    return "batched_lora_" if delta_only else "batched_lora"


def _workloads(
    sweep: Sweep, quantization: Quantization
) -> Iterator[tuple[str, tuple[LoraCase, Parameters]]]:
    shapes = parse_shapes(sweep.shapes, SHAPES)
    shapes |= linear_shapes(sweep.model) if sweep.model else {}
    batches: Sequence[tuple[int, int]] = BATCHES
    if sweep.rows or sweep.tokens:
        batches = list(product(sweep.rows or [32], sweep.tokens or [1]))
    shapes, ranks, counts = shapes or SHAPES, sweep.ranks or [0], sweep.adapters or [0]
    require_few(shapes, batches, ranks, counts, sweep.spreads or SPREADS)
    for label, (rows, tokens), rank, adapters in product(shapes, batches, ranks, counts):
        inputs, outputs = shapes[label]
        quantization.check(label, inputs)
        adapters = min(adapters, rows)
        given = {name: each for name, each in (("rank", rank), ("adapters", adapters)) if each}
        rank = rank or (64 if label.startswith("mistral") else 16)
        for spread in sweep.spreads or (SPREADS if rows > 1 else ["identical"]):
            ids = assign_slots(rows, spread, adapters or rows)
            case = LoraCase(
                ids, [rank] * (ids[-1] + 1), inputs, [outputs], tokens, scheme=quantization.scheme
            )
            name = f"{label} {rows}x{tokens} {spread}"
            name += "".join(f" {option} {value}" for option, value in given.items())
            sizes: Parameters = {"shape": label, "spread": spread, "rows": rows, "tokens": tokens}
            yield name, (case, {**sizes, "rank": rank, **given})


def _bytes_needed(case: LoraCase) -> int:
    both, rows = case.inputs + case.widths[0], len(case.ids)
    parameters = case.inputs * case.widths[0] + sum(case.ranks) * both
    return 32 * parameters + rows * both * (48 * case.length + 4 * case.ranks[0])


def _work(p: LoraProblem, delta_only: bool = False) -> tuple[float, float, float]:
    """The bytes that a forward pass moves, and the FLOPs of its base and of its adapters."""
    (outputs, inputs), tokens = p.weights[0].shape, p.x.shape[:2].numel()
    factors = statistics.mean(p.case.ranks) * (inputs + outputs)
    values = factors * len(p.adapters) + tokens * (inputs + outputs)
    if delta_only:  # it reads the output, and no weight
        return (values + tokens * outputs) * p.x.itemsize, 0, 2 * tokens * factors
    size = p.weights[0].nbytes + values * p.x.itemsize
    return size, 2 * tokens * inputs * outputs, 2 * tokens * factors


def measure(
    name: str,
    parameters: Parameters,
    p: LoraProblem,
    quantization: Quantization,
    delta_only: bool,
    settings: Settings,
) -> Result:
    dtype, (outputs, inputs) = p.x.dtype, p.weights[0].shape
    base = 0 if delta_only else inputs * outputs
    factors = round(statistics.mean(p.case.ranks)) * (inputs + outputs)
    all_factors = factors * len(p.adapters)
    size = all_factors * dtype.itemsize + (0 if delta_only else p.weights[0].nbytes)

    def copies(size: int) -> int:
        return copies_for(size, p.x.device, 8192 if delta_only else 512)

    (expected,) = p.expected()
    comparison, limit = Comparison(name, expected, settings), TOLERANCE[dtype]
    ours = partial(lora_peers.ours, p, quantization, delta_only, copies(size))
    comparison.add_peer(OURS, dtype, ours, quantization.tolerance(limit))
    limit *= 4  # the peers round after every step
    peers = {"gather + bmm": lora_peers.gather_bmm, "segment loop": lora_peers.segment_loop}
    for each in settings.peer_dtypes:
        count = copies((base + all_factors) * each.itemsize)
        if not delta_only and len(p.adapters) <= MAX_PEFT_ADAPTERS:  # PEFT always has a base
            comparison.add_peer("PEFT", each, partial(lora_peers.peft_layer, p, each, count), limit)
        for peer, make in peers.items():
            comparison.add_peer(peer, each, partial(make, p, each, delta_only, count), limit)
    arguments = partial(lora_peers.user_arguments, p, delta_only, copies(size))
    checks = partial(lora_peers.user_checks, p, delta_only, expected)
    comparison.add_user_peers(arguments, max(limit, quantization.tolerance(0)), checks)
    moved, base_flops, adapter_flops = _work(p, delta_only)
    return comparison.result(parameters, moved, base_flops + adapter_flops)


def _accuracy_targets(widest: LoraCase, device: torch.device) -> Iterator[Target]:
    """Measures the error of the delta alone, which a base product would hide."""

    def error(p: LoraProblem) -> float:
        return relative_error(batched_lora(p.x, p.weights[0], p.pool, p.rows), p.expected()[0])

    ranks = widest.ranks[:32]
    case = LoraCase(range(len(ranks)), ranks, widest.inputs, widest.widths, -(-32 // len(ranks)))
    full, half = (
        LoraProblem(case, dtype, str(device), zero_base=True)
        for dtype in (torch.float32, torch.bfloat16)
    )
    # By default PEFT computes the delta in fp32 and rounds it once.
    peft = lora_peers.peft_layer(half, torch.float32, 1)[0]().bfloat16()
    yield Target("fp32 error of the delta", error(full), 1e-4, is_upper_limit=True)
    ratio = error(half) / relative_error(peft, half.expected()[0])
    yield Target("bf16 error of the delta over PEFT's", ratio, 1.5, is_upper_limit=True)
