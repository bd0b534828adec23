"""The estimate of a layer's time against this machine: the expert kernel, and a replay."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from ctx2lora.bench.harness.machine import measure_machine
from ctx2lora.bench.harness.processes import spawned
from ctx2lora.bench.harness.samplers import timed
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.placement.quality import granite_trace
from ctx2lora.placement import TimeModel, plan, replay
from ctx2lora.placement.cost.batches import cut_batches
from ctx2lora.placement.cost.time_model import unit_costs
from ctx2lora.placement.plans.plan import layout_for
from ctx2lora.placement.search.time_objective import estimated_seconds
from ctx2lora_kernels import experts

HIDDEN, INTERMEDIATE, DTYPE, CPU = 1024, 512, torch.bfloat16, torch.device("cpu")
KERNEL_SIZES, REPLAY_SIZES = (1, 4, 16, 64, 256, 1024), (2, 16, 128, 512)
RANKS, REPLAYED_BATCHES, REPLAY_ROUNDS = 2, 2, 5
MESSAGES_OF_AN_EXCHANGE = 2.5  # a replay sends four on the way out, and one back


def _time_model(link_bandwidth: float | None = None, latency: float = 0) -> TimeModel:
    """The rates are measured on other work than that which they are to predict."""
    machine = measure_machine(CPU, DTYPE)
    return TimeModel(
        hidden=HIDDEN,
        intermediate=INTERMEDIATE,
        memory_bandwidth=machine.gigabytes_per_second,
        tflops=machine.gigaflops_per_second / 1e3,
        link_bandwidth=link_bandwidth,
        latency=latency,
    )


@torch.no_grad()
def against_the_kernel(stacks: int = 4) -> Iterator[Target]:
    trace = granite_trace("test")
    costs = unit_costs(_time_model(), trace)
    # There are several stacks, so that none stays in the cache.
    up = torch.full((stacks, trace.experts, 2 * INTERMEDIATE, HIDDEN), 0.01, dtype=DTYPE)
    down = torch.full((stacks, trace.experts, HIDDEN, INTERMEDIATE), 0.01, dtype=DTYPE)
    for size in KERNEL_SIZES:
        x, ratios = torch.randn(size, HIDDEN).to(DTYPE), []
        for layer, ids in enumerate(cut_batches(trace, "decode", size, False)[0].swapaxes(0, 1)):
            topk_ids, start = torch.tensor(ids).long(), time.perf_counter()
            experts(x, topk_ids, torch.ones(ids.shape), up[layer % stacks], down[layer % stacks])
            seconds = time.perf_counter() - start
            ratios.append(costs.expert_seconds(np.bincount(ids.ravel())).sum() / seconds)
        name = f"estimated over measured time of the expert kernel, {size} tokens"
        yield Target(name, float(statistics.median(ratios)))


def against_a_replay(folder: Path) -> Iterator[Target]:
    with spawned(RANKS) as ranks:
        work = partial(_replay, folder=folder, sizes=REPLAY_SIZES, rounds=REPLAY_ROUNDS)
        jobs = [ranks.submit(work, rank) for rank in range(RANKS)]
        yield from [job.result() for job in jobs][0]  # noqa: RUF015  # any rank's error shows


def _replay(rank: int, folder: Path, sizes: tuple[int, ...], rounds: int) -> list[Target]:
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    dist.init_process_group("gloo", (folder / "ranks").as_uri(), rank=rank, world_size=RANKS)
    small, large = _exchange_seconds(RANKS), _exchange_seconds(count := 1 << 20)
    link = 4 * count * (1 - 1 / RANKS) / max(large - small, small) / 1e9
    train, test = granite_trace("train"), granite_trace("test")
    costs = unit_costs(_time_model(link, 1e6 * MESSAGES_OF_AN_EXCHANGE * small), test)
    plans = plan(train, RANKS, method="contiguous"), plan(train, RANKS, slots=40)
    targets = []
    for size in sizes:
        batches = cut_batches(test, "decode", size, False)[:REPLAYED_BATCHES]
        estimated = [
            1e3 * estimated_seconds(layout_for(p, test), batches, "even", 1, costs).sum()
            for p in plans
        ]
        run = partial(replay, trace=test, batch_size=size, batches=REPLAYED_BATCHES, device=CPU)
        # The plans take turns, since the machine's speed varies by more than they differ.
        measured = np.array([[run(each)["total_ms"] for each in plans] for _ in range(rounds)])
        shares, ratios = sum(estimated) / measured.sum(1), measured[:, 1] / measured[:, 0]
        name = f"replay on {RANKS} ranks, {size} tokens"
        targets += [
            Target.median(f"{name}: estimated over measured time", shares.tolist()),
            Target(
                f"{name}: 40 slots over contiguous, estimated", float(estimated[1] / estimated[0])
            ),
            Target.median(f"{name}: 40 slots over contiguous, measured", ratios.tolist()),
        ]
    dist.destroy_process_group()
    return targets


def _exchange_seconds(count: int) -> float:
    exchange = partial(dist.all_to_all_single, torch.zeros(count), torch.zeros(count))
    return statistics.median(timed(exchange) for _ in range(50))
