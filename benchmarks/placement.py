"""The planner against EPLB, and the cost of reading and recording."""

import gzip
import io
import json
import multiprocessing
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ctx2lora.bench.targets import Target
from ctx2lora.placement import Trace, plan, score
from ctx2lora.placement.planner.rebalancing import rebalance
from ctx2lora.placement.traces.texts import loads

# What DeepSeek's own code (d52c72d, global mode) gives on the Granite traces that ship here, for
# (GPUs, slots): on mixed batches and on batches of one kind.
EPLB_ON_GRANITE = {(4, 32): (1.1547, 1.3224), (8, 32): (1.2946, 1.6566), (8, 40): (1.2801, 1.6108)}
# And on the counts of github.com/doramirdor/mbolt (e7e9dbf), planned and scored on the same.
EPLB_ON_COUNTS = {
    "qwen3-30b-a3b": {(8, 128): 1.0009, (32, 160): 1.0145, (64, 192): 1.1112},
    "qwen3-next-80b-a3b": {(64, 576): 1.0047},
    "glm-5.2": {(32, 288): 1.0061, (144, 288): 1.2021},
}
BATCHES = {"mixed": (24, False, 0.25), "one-kind": (6, True, 0.30)}
REPRODUCED_WITHIN = 0.005


def granite_trace(part: str) -> Trace:
    with as_file(files("ctx2lora.bench") / "data" / f"granite-{part}.tar.gz") as path:
        return Trace.load(path)


def held_out() -> Iterator[Target]:
    train, test = granite_trace("train"), granite_trace("test")
    gaps = []
    for (gpus, slots), published in EPLB_ON_GRANITE.items():
        plans = [plan(train, gpus, slots=slots, method=method) for method in ("ctx2lora", "eplb")]
        for (kind, (size, by_label, goal)), theirs in zip(BATCHES.items(), published, strict=True):
            ours, eplb = (
                score(p, test, batch_size=size, by_label=by_label).imbalance for p in plans
            )
            gaps.append(abs(eplb - theirs))
            name = f"{gpus} GPUs, {slots} slots, {kind}: excess removed, {eplb:.4f} to {ours:.4f}"
            yield Target(name, 1 - (ours - 1) / (min(eplb, theirs) - 1), goal)
    yield Target("our EPLB against DeepSeek's, Granite", max(gaps), REPRODUCED_WITHIN, True)


def on_counts(paths: Sequence[Path]) -> Iterator[Target]:
    for path in paths:
        trace, name = Trace.load(path), path.name.removesuffix(".counts.json")
        known = EPLB_ON_COUNTS.get(name, {})
        gaps = []
        for gpus, slots in known or [(8, trace.experts + 8 + -trace.experts % 8)]:
            ours, eplb = (
                score(plan(trace, gpus, slots=slots, method=method), trace).imbalance
                for method in ("ctx2lora", "eplb")
            )
            gaps.append(abs(eplb - known.get((gpus, slots), eplb)))
            yield Target(f"{name}, {gpus} GPUs, {slots} slots: imbalance", ours, eplb, True)
        if known:
            yield Target(f"our EPLB against DeepSeek's, {name}", max(gaps), REPRODUCED_WITHIN, True)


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


def rebalancing_time(layers: int = 58) -> Iterator[Target]:
    """As the plug-ins call it, after each expert's load has drifted by about 15%."""
    random = np.random.default_rng(0)
    load = random.lognormal(5, 0.8, (1, layers, 256))
    for slots, gpus in (288, 32), (320, 320):
        in_force = rebalance(load, slots, 1, 1, gpus).reshape(layers, -1)
        drifted, start = load * random.lognormal(0, 0.15, load.shape), time.perf_counter()
        layout = rebalance(drifted, slots, 1, 1, gpus, in_force).reshape(layers, -1)
        seconds = time.perf_counter() - start
        yield Target(f"seconds to rebalance {layers} x 256 on {gpus} GPUs", seconds, 60, True)
        changed = float((layout != in_force).mean())
        yield Target(f"part of the {slots} slots that it changes", changed)


def reading(folder: Path, requests: int = 300) -> Iterator[Target]:
    small, large = folder / "small.tar.gz", folder / "tenfold.tar.gz"
    write_synthetic(small, requests, layers=94, experts=128)
    write_synthetic(large, 10 * requests, layers=94, experts=128)
    ratios = [_seconds(Trace.load, small) / _seconds(_parse_only, small) for _ in range(5)]
    yield Target("a pass, over decompressing and parsing", statistics.median(ratios), 3, True)
    peaks = []
    for path in (small, large):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks.append(process.submit(_peak_bytes, path).result())
    yield Target(f"MB to read {10 * requests} requests of 94 x 128", peaks[1] / 1e6, 1000, True)
    yield Target("that, over the memory for a tenth of them", peaks[1] / peaks[0], 1.1, True)


def recording(folder: Path, name: str, rounds: int = 5) -> Iterator[Target]:
    import transformers

    from ctx2lora import patch
    from ctx2lora.model.loading import load_model, load_tokenizer
    from ctx2lora.placement.traces.recording import generate_greedily, record

    transformers.logging.disable_progress_bar()
    model, tokenizer = load_model(name, dtype="bfloat16"), load_tokenizer(name)
    patch(model)
    passages = json.loads((files("ctx2lora.bench") / "data" / "passages.json").read_text("utf-8"))
    texts = [passage[:120] for passage in passages]
    prompts = [np.array(tokenizer.encode(text)) for text in texts]
    options: dict[str, Any] = {"decode_steps": 32, "batch_size": len(texts), "chat": False}
    ratios = []
    for turn in range(1 + rounds):
        output = folder / f"recorded-{turn}.tar.gz"
        recorded = _seconds(record, model, tokenizer, texts, output, **options)
        ratios.append(recorded / _seconds(generate_greedily, model, prompts, 32))
    yield Target("recording, over generating alone", statistics.median(ratios[1:]), 1.05, True)


def run(counts: Sequence[Path], model: str | None, show: Callable[[str], object]) -> list[Target]:
    with tempfile.TemporaryDirectory() as name:
        parts = {
            "Planning on counts": on_counts(counts),
            "Planning on Granite": held_out(),
            "Timing the planner": planning_time(Path(name)),
            "Timing the plug-ins' planner": rebalancing_time(),
            "Timing the reader": reading(Path(name)),
            "Timing the recorder": recording(Path(name), model) if model else iter(()),
        }
        targets: list[Target] = []
        for activity, part in parts.items():
            show(activity)
            targets += part
    return targets


def _seconds(call: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - start


def _parse_only(path: Path) -> None:
    with gzip.open(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            loads(file.read(member.size))


def _peak_bytes(path: Path) -> int:
    process, sizes = psutil.Process(), []
    Trace.load(path, progress=lambda _: sizes.append(process.memory_info().rss))
    return int(max(sizes))
