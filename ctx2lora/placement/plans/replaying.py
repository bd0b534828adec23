"""Running a trace's batches under a plan, one process for each GPU."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError, require_choice, require_whole
from ctx2lora.placement.cost.batches import cut_batches, home_gpus
from ctx2lora.placement.cost.dispatch import dispatch_choices, loads_from_counts
from ctx2lora.placement.layouts import DISPATCHES, Ints, count_in_rows
from ctx2lora.placement.models import ExpertSize
from ctx2lora.placement.plans.plan import Plan, layout_for
from ctx2lora.placement.plans.planning import DEFAULT_BATCH_SIZE
from ctx2lora.placement.plans.random_experts import ExpertStacks, random_stacks
from ctx2lora.placement.traces.trace import Trace, checked_phase
from ctx2lora_kernels import experts
from ctx2lora_kernels.core import describe_backend

# A token's sum is rounded once on each GPU, so it differs from the whole by a few roundings.
ROUNDINGS = 4
FLOAT32_TOLERANCE = 1e-5


class StepResult(NamedTuple):
    out: Tensor
    pairs: int
    expert_seconds: float
    total_seconds: float


def replay(
    plan: Plan,
    trace: Trace,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    dispatch: str = "even",
    phase: str | None = None,
    batches: int = 8,
    hidden: int = 1024,
    intermediate: int = 512,
    dtype: torch.dtype = torch.bfloat16,
    device: str | torch.device | None = None,
    progress: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """Call it on every rank, under `torchrun`. Weights and activations are random.

    Raises unless the outputs equal those of one process that holds all experts.
    """
    phase = checked_phase(trace, phase)
    require_choice("dispatch", dispatch, DISPATCHES)
    layout = layout_for(plan, trace)
    if trace.top_k is None:
        raise Ctx2LoraError("a replay needs each token's choices, and this trace has only counts")
    chosen = cut_batches(trace, phase, require_whole("batch_size", batch_size), by_label=False)
    chosen = chosen[: require_whole("batches", batches)].astype(np.int64)
    widths = require_whole("hidden", hidden), require_whole("intermediate", intermediate)
    size = ExpertSize(*widths, dtype=str(dtype).removeprefix("torch."))
    homes = home_gpus(len(chosen), batch_size, plan.gpus)

    with _process_group(plan.gpus, device) as (rank, target), torch.no_grad():
        whole = random_stacks(trace.experts, size, target)
        generator = torch.Generator().manual_seed(1 + rank)
        figures = torch.zeros(len(layout), len(chosen), 6, dtype=torch.float64)
        for layer in range(len(layout)):
            if progress is not None:
                progress(f"Replaying layer {layer + 1} of {len(layout)}")
            held = torch.tensor(layout[layer, rank], device=target)
            local = ExpertStacks(whole.up[held], whole.down[held])
            ids = chosen[:, :, layer]
            physical = dispatch_choices(ids, layout[layer], dispatch, plan.nodes)
            counts = count_in_rows(ids, trace.experts)
            predicted = loads_from_counts(counts, layout[layer], dispatch, plan.nodes)
            results = []
            for batch, starts_here in enumerate(homes == rank):
                chosen_here = torch.tensor(physical[batch, starts_here], device=target)
                x = torch.randn(len(chosen_here), hidden, generator=generator).to(target, dtype)
                weights = torch.rand(chosen_here.shape, generator=generator).to(target)
                if layer == batch == 0:
                    _step(x, chosen_here, weights, local)  # compiles and connects
                results.append(
                    (_step(x, chosen_here, weights, local), x, weights, ids[batch, starts_here])
                )
            # The check comes after the timed steps, since one rank's check would delay the others.
            for batch, (step, x, weights, ids_here) in enumerate(results):
                expected = experts(
                    x, torch.tensor(ids_here, device=target), weights, *whole
                ).double()
                error, norm = (step.out - expected).square().sum(), expected.square().sum()
                row = [predicted[batch, rank], *step[1:], float(error), float(norm)]
                figures[layer, batch] = torch.tensor(row, dtype=torch.float64)
        gathered = [torch.empty_like(figures, device=target) for _ in range(plan.gpus)]
        dist.all_gather(gathered, figures.to(target))
        backends = {"transport": dist.get_backend(), "backend": describe_backend(whole.up)}
    return backends | _summary(torch.stack(gathered).cpu().numpy(), dtype)


@contextmanager
def _process_group(
    gpus: int, device: str | torch.device | None
) -> Iterator[tuple[int, torch.device]]:
    is_ours = not dist.is_initialized()
    ranks = int(os.environ.get("WORLD_SIZE", 0)) if is_ours else dist.get_world_size()
    if ranks != gpus:
        raise Ctx2LoraError(
            f"the plan needs {gpus} ranks; start them with "
            f"`torchrun --nproc-per-node {gpus} -m ctx2lora experts replay ...`"
        )
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if target.type == "cuda" and target.index is None:
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
            raise Ctx2LoraError("there are more ranks than GPUs on this node; use the device cpu")
        target = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if target.type == "cuda":
        torch.cuda.set_device(target)
    if is_ours:
        dist.init_process_group("nccl" if target.type == "cuda" else "gloo")
    try:
        yield dist.get_rank(), target
    finally:
        if is_ours:
            dist.destroy_process_group()


def _step(x: Tensor, physical: Tensor, weights: Tensor, local: ExpertStacks) -> StepResult:
    """A token goes once to each GPU that it needs, which sends back its experts' weighted sum."""
    width, ranks = len(local.up), torch.arange(dist.get_world_size(), device=x.device)
    dist.barrier()
    start = _clock(x)
    is_needed = (physical // width == ranks[:, None, None]).any(2)
    gpu, token = is_needed.nonzero(as_tuple=True)
    sending = is_needed.sum(1)
    receiving = torch.empty_like(sending)
    dist.all_to_all_single(receiving, sending)
    outward, inward = sending.tolist(), receiving.tolist()
    local_ids = physical[token] - width * gpu[:, None]  # out of range for those of other GPUs
    arrived = [_exchange(each, outward, inward) for each in (x[token], local_ids, weights[token])]
    before = _clock(x)
    sums = experts(arrived[0], arrived[1], arrived[2], *local)
    after = _clock(x)
    out = torch.zeros_like(x, dtype=torch.float32)
    out.index_add_(0, token, _exchange(sums, inward, outward).float())
    end = _clock(x)
    pairs = int(((arrived[1] >= 0) & (arrived[1] < width)).sum())
    return StepResult(out, pairs, after - before, end - start)


def _exchange(rows: Tensor, outward: list[int], inward: list[int]) -> Tensor:
    arrived = rows.new_empty(sum(inward), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), inward, outward)
    return arrived


def _clock(x: Tensor) -> float:
    if x.is_cuda:
        torch.cuda.synchronize(x.device)
    return time.perf_counter()


def _summary(figures: Ints, dtype: torch.dtype) -> dict[str, Any]:
    """`figures` is [ranks, layers, batches, the six figures of a step]."""
    predicted, pairs, expert_seconds, total_seconds, errors, norms = np.moveaxis(figures, 3, 0)
    error = float(np.sqrt(errors.sum(0) / norms.sum(0)).max())
    if not error <= (limit := max(ROUNDINGS * torch.finfo(dtype).eps, FLOAT32_TOLERANCE)):
        raise Ctx2LoraError(f"outputs are off by {error:.2g} from one process's; limit {limit:.2g}")
    by_rank = {
        "predicted_load": predicted,
        "load": pairs,
        "expert_ms": 1e3 * expert_seconds,
        "exchange_ms": 1e3 * (total_seconds - expert_seconds),
    }
    return {
        "batches": figures.shape[2],
        "relative_error": error,
        "predicted_imbalance": float((predicted.max(0) / predicted.mean(0)).mean()),
        "slowest_expert_ms": 1e3 * float(expert_seconds.max(0).sum(0).mean()),
        "total_ms": 1e3 * float(total_seconds.max(0).sum(0).mean()),
        "time_imbalance": float((expert_seconds.max(0) / expert_seconds.mean(0)).mean()),
        "ranks": [
            {name: float(values[rank].sum(0).mean()) for name, values in by_rank.items()}
            for rank in range(len(figures))
        ],
    }
