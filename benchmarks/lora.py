"""The batched LoRA op on one layer, against its peers and the roofline."""

import random
import statistics
from collections.abc import Sequence
from itertools import product

import torch

from ctx2lora.bench import lora_peers
from ctx2lora.bench.cases import TOLERANCE, LoraCase, LoraProblem, relative_error
from ctx2lora.bench.machine import UNCACHED_BYTES, measure_machine
from ctx2lora.bench.report import (
    Progress,
    Report,
    Result,
    chosen_shapes,
    dtype_name,
    require_accuracy,
)
from ctx2lora.bench.targets import Target
from ctx2lora.bench.timing import OURS, Sampler, compare, rotating
from ctx2lora_kernels import batched_lora

# name: (inputs, outputs, rank)
SHAPES = {
    "smollm2-attention": (576, 576, 16),
    "smollm2-up": (576, 1536, 16),
    "mistral-attention": (4096, 4096, 64),
    "mistral-up": (4096, 14336, 64),
    "mistral-down": (14336, 4096, 64),
}
BATCHES = ((1, 1), (32, 1), (32, 16))  # rows, and tokens in each
PEER_TOLERANCE = 4 * TOLERANCE[torch.bfloat16]  # they round after every step


def adapter_choices(rows: int) -> dict[str, list[int]]:
    """Each row's slot, sorted and with no slot unused."""
    if rows == 1:
        return {"identical": [0]}
    drawn = random.Random(0).choices(range(rows), [1 / k for k in range(1, rows + 1)], k=rows)
    zipf = [sorted(set(drawn)).index(slot) for slot in sorted(drawn)]
    return {"distinct": list(range(rows)), "zipf": zipf, "identical": [0] * rows}


@torch.no_grad()
def run(
    shapes: Sequence[str],
    *,
    dtype: torch.dtype,
    device: torch.device,
    delta_only: bool,
    rounds: int,
    progress: Progress,
) -> Report:
    cases = {
        f"{shape} {rows}x{length} {choice}": LoraCase(
            ids, [rank] * len(set(ids)), inputs, [outputs], length
        )
        for shape, (rows, length) in product(chosen_shapes(shapes, SHAPES), BATCHES)
        for inputs, outputs, rank in [SHAPES[shape]]
        for choice, ids in adapter_choices(rows).items()
    }
    machine = measure_machine(device, dtype)
    results = [
        measure(
            name,
            LoraProblem(cases[name], dtype, str(device), zero_base=delta_only),
            delta_only,
            rounds,
        )
        for name in progress(list(cases))
    ]
    title = f"{'LoRA deltas' if delta_only else 'A linear layer with LoRA'}, {dtype_name(dtype)}"
    widest = max(cases.values(), key=lambda case: case.inputs * len(case.ranks))
    return Report(
        title, measure_machine(device, dtype, machine), results, _accuracy_targets(widest, device)
    )


def measure(name: str, p: LoraProblem, delta_only: bool, rounds: int) -> Result:
    dtype, (outputs, inputs) = p.x.dtype, p.weights[0].shape
    rank = round(statistics.mean(p.case.ranks))
    base, factors = 0 if delta_only else inputs * outputs, rank * (inputs + outputs)
    parameters, tokens = base + factors * len(p.adapters), p.x.shape[:2].numel()
    (expected,) = p.expected()
    peers: dict[str, dict[str, Sampler]] = {}
    errors = {}

    def copies(dtype: torch.dtype) -> int:
        return -(-UNCACHED_BYTES // 2 // (parameters * dtype.itemsize))

    def enter(peer: str, dtype: torch.dtype, calls: list[lora_peers.Call]) -> None:
        error = {f"{peer} {dtype_name(dtype)}": relative_error(calls[0](), expected)}
        require_accuracy(name, error, TOLERANCE[dtype] if peer == OURS else PEER_TOLERANCE)
        errors.update(error)
        peers.setdefault(peer, {})[dtype_name(dtype)] = rotating(calls, p.x.device)

    enter(OURS, dtype, lora_peers.ours(p, dtype, delta_only, copies(dtype)))
    for each in dict.fromkeys([torch.float32, dtype]):
        if not delta_only:  # PEFT's layer always includes the base product
            enter("PEFT", each, lora_peers.peft_layer(p, each, copies(each)))
        for peer, make in (
            ("gather + bmm", lora_peers.gather_bmm),
            ("segment loop", lora_peers.segment_loop),
        ):
            enter(peer, each, make(p, each, delta_only, copies(each)))

    activations = tokens * (inputs + outputs * (2 if delta_only else 1))
    work = ((parameters + activations) * dtype.itemsize, 2 * tokens * (base + factors))
    return Result(name, compare(peers, rounds)["call"], *work, errors)


def _accuracy_targets(case: LoraCase, device: torch.device) -> list[Target]:
    """On the delta alone: a base product would hide its error."""

    def error(p: LoraProblem) -> float:
        return relative_error(batched_lora(p.x, p.weights[0], p.pool, p.rows), p.expected()[0])

    full, half = (
        LoraProblem(case, dtype, str(device), zero_base=True)
        for dtype in (torch.float32, torch.bfloat16)
    )
    # By default PEFT computes the delta in fp32 and rounds it once.
    peft = lora_peers.peft_layer(half, torch.float32, 1)[0]().bfloat16()
    return [
        Target("fp32 error of the delta", error(full), 1e-4, is_upper_limit=True),
        Target(
            "bf16 error of the delta over PEFT's",
            error(half) / relative_error(peft, half.expected()[0]),
            1.5,
            is_upper_limit=True,
        ),
    ]
