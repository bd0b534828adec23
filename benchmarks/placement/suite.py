"""All that `bench placement` runs, and what planning, reading and recording cost."""

import gzip
import io
import json
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import psutil

from ctx2lora.bench import DATA
from ctx2lora.bench.harness.processes import in_new_process
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.placement import plan_times, quality
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement import Trace, plan
from ctx2lora.placement.plans.rebalancing import rebalance

if TYPE_CHECKING:
    from ctx2lora.bench.harness.report import Report


def write_synthetic(path: Path, requests: int, layers: int, experts: int, steps: int = 128) -> None:
    """Top-8 routing with skew, topics and correlated experts, in the public archive's layout."""
    random = np.random.default_rng(0)
    directions = random.standard_normal((layers, 8, experts), np.float32) / 2
    popularity = random.standard_normal((layers, 1, experts), np.float32)
    topics, keys = random.standard_normal((4, 8), np.float32), [str(n) for n in range(layers)]
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for number in range(requests):
            states = topics[number % 4] / 2 + random.standard_normal((steps, 8), np.float32)
            noise = random.standard_normal((steps, experts), np.float32)
            ids = np.argpartition(-(states @ directions + popularity + noise), 8)[:, :, :8]
            tokens = [dict(zip(keys, row, strict=True)) for row in ids.swapaxes(0, 1).tolist()]
            record = {"dataset": f"topic {number % 4}", "decode_steps": tokens}
            data = json.dumps(record, separators=(",", ":")).encode()
            member = tarfile.TarInfo(f"model/topic_req{number:05}.json")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def planning_time(folder: Path) -> Iterator[Target]:
    write_synthetic(path := folder / "large.tar.gz", 256, layers=75, experts=256)
    tokens = Trace.load(path, experts=256)
    for name, trace, goal in (
        ("counts", Trace.from_counts(tokens.counts()), 2),
        ("covariance", tokens, 30),
    ):
        seconds = _seconds(plan, trace, 32, slots=288)
        yield Target(f"seconds to plan 75 x 256 on 32 GPUs, from {name}", seconds, goal, True)


def planning_from_steps(folder: Path, layers: int = 58) -> Iterator[Target]:
    """Times the whole command, on a dump as SGLang writes it."""
    import torch

    random = np.random.default_rng(0)
    one, other = random.lognormal(5, 1, (layers, 256)) * random.lognormal(0, 0.3, (2, layers, 256))
    counts = [random.poisson(part * one + (1 - part) * other) for part in random.random(1000)]
    torch.save({"logical_count": torch.tensor(np.array(counts)).int()}, path := folder / "steps.pt")
    command = [sys.executable, "-m", "ctx2lora", "experts", "plan", str(path), "--gpus=32"]
    for dispatch in ("even", "lp"):
        options = ["--slots=288", f"--dispatch={dispatch}", f"--output={folder / 'plan.json'}"]
        start, peak = time.perf_counter(), 0
        with psutil.Popen(command + options, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.01)
        if process.returncode:
            raise Ctx2LoraError(f"planning from steps ended with status {process.returncode}")
        name = f"to plan {layers} x 256 from 1,000 steps, --dispatch {dispatch}"
        yield Target(f"seconds {name}", time.perf_counter() - start, 30, True)
        yield Target(f"MB {name}", peak / 1e6, 1000, True)


def rebalancing_time(layers: int = 58) -> Iterator[Target]:
    """Times the plug-ins' call, after each expert's load has drifted by about 15%."""
    random = np.random.default_rng(0)
    load = random.lognormal(5, 0.8, (1, layers, 256))
    for num_physical, gpus in (288, 32), (320, 320):
        in_force = rebalance(load, num_physical, 1, 1, gpus).reshape(layers, -1)
        drifted, start = load * random.lognormal(0, 0.15, load.shape), time.perf_counter()
        layout = rebalance(drifted, num_physical, 1, 1, gpus, in_force).reshape(layers, -1)
        seconds = time.perf_counter() - start
        yield Target(f"seconds to rebalance {layers} x 256 on {gpus} GPUs", seconds, 60, True)
        changed = float((layout != in_force).mean())
        yield Target(f"part of the {num_physical} slots that it changes", changed)


def reading(folder: Path, requests: int = 300) -> Iterator[Target]:
    small, large = folder / "small.tar.gz", folder / "tenfold.tar.gz"
    write_synthetic(small, requests, layers=94, experts=128)
    write_synthetic(large, 10 * requests, layers=94, experts=128)
    ratios = [_seconds(Trace.load, small) / _seconds(_parse_only, small) for _ in range(5)]
    yield Target.median("a pass, over decompressing and parsing", ratios, 3, True)
    peaks = [in_new_process(_peak_bytes, path) for path in (small, large)]
    yield Target(f"MB to read {10 * requests} requests of 94 x 128", peaks[1] / 1e6, 1000, True)
    yield Target("that, over the memory for a tenth of them", peaks[1] / peaks[0], 1.1, True)


def recording(folder: Path, name: str, rounds: int = 5) -> Iterator[Target]:
    import transformers

    from ctx2lora import patch
    from ctx2lora.checkpoints.loading import load_model
    from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
    from ctx2lora.placement.traces.recording import generate_greedily, record

    transformers.logging.disable_progress_bar()
    model, tokenizer = load_model(name, dtype="bfloat16"), load_tokenizer(name)
    patch(model)
    passages = json.loads((DATA / "passages.json").read_text("utf-8"))
    texts = [passage[:120] for passage in passages]
    prompts = [np.array(tokenizer.encode(text)) for text in texts]
    options: dict[str, Any] = {"decode_steps": 32, "batch_size": len(texts), "chat": False}
    ratios = []
    for number in range(1 + rounds):
        output = folder / f"recorded-{number}.tar.gz"
        recorded = _seconds(record, model, tokenizer, texts, output, **options)
        ratios.append(recorded / _seconds(generate_greedily, model, prompts, 32))
    yield Target.median("recording, over generating alone", ratios[1:], 1.05, True)


def run(counts: Sequence[Path], model: str | None, show: Callable[[str], object]) -> "Report":
    # These load torch, which must stay out of the processes whose memory is measured.
    import torch

    from ctx2lora.bench.harness.report import Report
    from ctx2lora.bench.placement import estimates

    with tempfile.TemporaryDirectory() as name:
        parts = {
            "Planning on the given traces": quality.on_given(counts, Path(name)),
            "Planning on Granite": quality.held_out(),
            "Planning on Granite's steps": quality.from_steps(),
            "Planning for time": plan_times.run(counts),
            "Checking estimates against the kernels": estimates.against_the_kernels(),
            "Checking --measure against a replay": estimates.against_a_replay(Path(name)),
            "Timing the planner on steps": planning_from_steps(Path(name)),
            "Timing the planner": planning_time(Path(name)),
            "Timing the plug-ins' planner": rebalancing_time(),
            "Timing the reader": reading(Path(name)),
            "Timing the recorder": recording(Path(name), model) if model else iter(()),
        }
        targets: list[Target] = []
        for activity, part in parts.items():
            show(activity)
            targets += part
    where = torch.bfloat16, estimates.CPU
    return Report.of("Placement", "the planner, in NumPy", targets, *where)


def _seconds(call: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - start


def _parse_only(path: Path) -> None:
    with gzip.open(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            orjson.loads(file.read(member.size))


def _peak_bytes(path: Path) -> int:
    process, sizes = psutil.Process(), []
    Trace.load(path, progress=lambda _: sizes.append(process.memory_info().rss))
    return int(max(sizes))
