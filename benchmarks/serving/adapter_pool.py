"""What it costs to load adapters, and to have thousands of them."""

import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import peft
import psutil
import torch

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.comparison import Settings
from ctx2lora.bench.harness.random_adapters import body_sites, random_adapter
from ctx2lora.bench.harness.report import Report
from ctx2lora.bench.harness.samplers import timed
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models.generation import Prompts, generate_path, generate_sampler
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.wrapper import MultiLoraModel

BATCH, RANK, REGISTERED = 32, 16, 10_000
CHURN_RANKS = (4, 8, 16, 32)
CHURN_BUDGET = 128 * 2**20


def run(name: str, loads: int, settings: Settings, show: Callable[[str], object]) -> Report:
    base, rounds = load_model(name, dtype=settings.dtype).to(settings.device), settings.rounds
    sites = body_sites(MultiLoraModel(base))
    with tempfile.TemporaryDirectory() as temporary:
        folders = {rank: Path(temporary, str(rank)) for rank in CHURN_RANKS}
        for rank, folder in folders.items():
            random_adapter(sites, rank, rank).save(folder)
        show("Loading")
        targets = list(_loading(base, name, folders[RANK], rounds))
        show("Decoding")
        targets.append(_registered(base, folders[RANK], rounds))
        targets += _churn(base, list(folders.values()), loads, show)
    return settings.report(f"Many adapters on {name}", generate_path(MultiLoraModel(base)), targets)


def _loading(base: torch.nn.Module, name: str, folder: Path, rounds: int) -> Iterator[Target]:
    ours = MultiLoraModel(base, pool_bytes=CHURN_BUDGET)
    seconds: tuple[list[float], list[float]] = ([], [])
    with warnings.catch_warnings(action="ignore"):
        in_peft = peft.PeftModel.from_pretrained(load_model(name, dtype=ours.dtype), folder)
        for number in range(rounds):
            for model, times, repeats in zip((ours, in_peft), seconds, (5, 1), strict=True):
                load = partial(model.load_adapter, folder, f"adapter_{number}")
                times.extend(1e3 * timed(load) for _ in range(repeats))
    yield Target.median(f"ms to load a rank-{RANK} adapter", seconds[0], 50, True)
    yield Target.median("ms for PEFT to add one", seconds[1])


def _registered(base: torch.nn.Module, folder: Path, rounds: int) -> Target:
    peers = {}
    for peer, count in ((OURS, BATCH), ("many", REGISTERED)):
        model = MultiLoraModel(base)
        for number in range(count):
            model.register_adapter(folder, str(number))
        names = [str(number) for number in range(0, count, count // BATCH)][:BATCH]
        ids = torch.ones(BATCH, 4, dtype=torch.long, device=model.device)
        peers[peer] = {"": generate_sampler(model, Prompts(ids, names).inputs(), 6)}
    many = compare(peers, 2 * rounds)["decode"]["many"]
    return many.over_ours(f"a decode step with {REGISTERED:,} registered, over {BATCH}", 1.05, True)


def _churn(
    base: torch.nn.Module, folders: list[Path], loads: int, show: Callable[[str], object]
) -> Iterator[Target]:
    model, process = MultiLoraModel(base, pool_bytes=CHURN_BUDGET), psutil.Process()
    for number in range(loads):
        model.register_adapter(folders[number * number // 3 % len(folders)], str(number))
    sizes = []
    for number in range(loads):
        show(f"Loading and evicting, {number} of {loads}")
        with model.runtime.pool.pin([str(number)]):
            sizes.append(process.memory_info().rss)
    held = max(factors.nbytes for factors in model.runtime.pool.view([]).factors)
    yield Target(f"the pool over its budget after {loads:,} loads", held / CHURN_BUDGET, 1, True)
    tenth = max(loads // 10, 1)
    growth = statistics.median(sizes[-tenth:]) - statistics.median(sizes[tenth:][:tenth] or sizes)
    yield Target("MB that the process grew, from the second tenth to the last", growth / 1e6)
