"""Times on this machine: the estimate against `--measure`, and `--measure` against a replay."""

import statistics
from collections.abc import Iterator
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from ctx2lora.bench.harness.processes import spawned
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.placement.quality import granite_trace
from ctx2lora.placement import Plan, TimeModel, Trace, plan, replay
from ctx2lora.placement.cost.batches import cut_batches, timed_batches
from ctx2lora.placement.cost.dispatch import dispatch_choices
from ctx2lora.placement.cost.time_model import estimated_parts, unit_costs
from ctx2lora.placement.layouts import Floats, Ints
from ctx2lora.placement.models import ExpertSize
from ctx2lora.placement.plans.measuring import ShareTimer

EXPERT, CPU = ExpertSize(1024, 512), torch.device("cpu")  # Granite's
ESTIMATED_SIZES, REPLAYED_SIZES = (2, 8, 32, 128, 512, 2048), (2, 16, 128, 512)
GPUS, RANKS, REPLAYED_BATCHES, ROUNDS = 8, 2, 4, 5
FITTED_EXPERTS, TILES = 8, (1, 2, 4, 8, 16, 32, 64)
CLEAR_DIFFERENCE = 0.05


def own_time_model(timer: ShareTimer) -> TimeModel:
    """Fits this machine's values to calls in which every expert has equally many tokens."""

    def seconds(ids: Ints) -> float:
        return statistics.median(timer.seconds(ids) for _ in range(15))

    launch, counts = seconds(np.array([[-1]])), np.array([1, 6, 12, 20, 28, 40, 72, 150])
    calls = [seconds(np.tile(np.arange(FITTED_EXPERTS), (count, 1))) for count in counts]
    by_expert = (np.array(calls) - launch) / FITTED_EXPERTS
    read = by_expert[:3].mean()

    def fit(tile: int) -> tuple[float, float, int]:
        rounded = -(-counts // tile) * tile
        multiply = np.median(by_expert[-3:] / rounded[-3:])
        return np.abs(np.maximum(read, rounded * multiply) / by_expert - 1).sum(), multiply, tile

    _, multiply, tile = min(map(fit, TILES))
    return TimeModel(
        hidden=EXPERT.hidden,
        intermediate=EXPERT.intermediate,
        memory_bandwidth=EXPERT.nbytes / read / 1e9,
        tflops=2 * EXPERT.weights / multiply / 1e12,
        memory_share=1,
        compute_share=1,
        launch=1e6 * launch,
        tile=tile,
    )


def _measured(timer: ShareTimer, plans: list[Plan], batches: Ints) -> Floats:
    """Each plan's seconds for a batch. They take turns in each layer."""
    seconds = np.zeros(len(plans))
    for layer in range(batches.shape[2]):
        for number, made in enumerate(plans):
            layout = made.by_gpu[layer]
            for physical in dispatch_choices(batches[:, :, layer], layout, "even", 1):
                seconds[number] += timer.slowest_share(physical, *layout.shape)
    return seconds / len(batches)


def against_the_kernels() -> Iterator[Target]:
    """The machine's speed drifts, so its values are fitted again for each size."""
    train, test = granite_trace("train"), granite_trace("test")
    plans = [plan(train, GPUS, method=method) for method in ("contiguous", "eplb")]
    plans += [plan(train, GPUS, slots=40), plan(train, GPUS, slots=64, method="eplb")]
    timer, signs = ShareTimer(EXPERT, FITTED_EXPERTS, len(test.layers), CPU), []
    for size in ESTIMATED_SIZES:
        batches = timed_batches(test, "decode", size)[: max(min(256 // size, 8), 1)]
        costs = unit_costs(own_time_model(timer), test)
        parts = [estimated_parts(made.by_gpu, batches, "even", 1, costs) for made in plans]
        estimated = np.array([each[0].mean(1).sum() for each in parts])
        measured = _measured(timer, plans, batches)
        error = float(np.abs(estimated / measured - 1).max())
        yield Target(f"the estimate's worst error on 4 layouts, {size} tokens", error, 0.2, True)
        for pair in map(list, combinations(range(len(plans)), 2)):
            if measured[pair].max() >= measured[pair].min() * (1 + CLEAR_DIFFERENCE):
                signs.append(estimated[pair].argmax() == measured[pair].argmax())
    yield Target("pairs of layouts that differ by 5%", len(signs))
    yield Target(
        "share of those whose faster one the estimate names", float(np.mean(signs or [True])), 1
    )


def against_a_replay(folder: Path) -> Iterator[Target]:
    with spawned(RANKS) as ranks:
        work = partial(_replay, folder=folder, sizes=REPLAYED_SIZES, rounds=ROUNDS)
        jobs = [ranks.submit(work, rank) for rank in range(RANKS)]
        yield from [job.result() for job in jobs][0]  # noqa: RUF015  # any rank's error shows


def _replay(rank: int, folder: Path, sizes: tuple[int, ...], rounds: int) -> list[Target]:
    """Ranks on one CPU compete for its memory, which slows a replay and not a lone measurement."""
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    dist.init_process_group("gloo", (folder / "ranks").as_uri(), rank=rank, world_size=RANKS)
    test: Trace = granite_trace("test")
    made = plan(granite_trace("train"), RANKS, slots=40)
    timer, targets = ShareTimer(EXPERT, made.slots // RANKS, len(test.layers), CPU), []
    for size in sizes:
        batches, alone, together = (
            cut_batches(test, "decode", size, False)[:REPLAYED_BATCHES],
            [],
            [],
        )
        for _ in range(rounds):
            replayed = replay(made, test, batch_size=size, batches=REPLAYED_BATCHES, device=CPU)
            seconds = replayed["slowest_expert_ms"] / 1e3
            together.append(_measured(timer, [made], batches).item() / seconds)
            dist.barrier()
            alone.append(_measured(timer, [made], batches).item() / seconds if rank == 0 else 1)
            dist.barrier()
        name = f"--measure against a replay on {RANKS} ranks, {size} tokens"
        targets += [
            Target(f"{name}: error", abs(statistics.median(alone) - 1), 0.15, True),
            Target.median(f"{name}: ratio", alone),
            Target.median(f"{name}: ratio while the other rank measures too", together),
        ]
    dist.destroy_process_group()
    return targets
