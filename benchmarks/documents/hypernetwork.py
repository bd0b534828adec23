"""What it costs to turn a document into an adapter, and what that saves on each question."""

import multiprocessing
import random
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import psutil
import torch
import transformers

from ctx2lora.bench import OURS
from ctx2lora.bench.documents.needles import QUESTION, needle_record
from ctx2lora.bench.harness.report import Report
from ctx2lora.bench.harness.samplers import clock
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models.generation import generating, path_of
from ctx2lora.documents.chunking import token_ids
from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork, load_hypernetwork
from ctx2lora.engine.engine import Engine
from ctx2lora.io.prompts import BASE_NAME, Prompt
from ctx2lora.wrapper import MultiLoraModel

CHUNK_TOKENS = 1024


def run(
    checkpoint: str,
    lengths: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    rounds: int,
    show: Callable[[str], object],
) -> Report:
    targets: list[Target] = []
    for tokens in lengths:
        show(f"{tokens} tokens")
        # Each in a new process, whose memory no earlier work has raised.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            path, more = process.submit(
                _measure, checkpoint, tokens, dtype, device, rounds
            ).result()
        targets += more
    return Report.of("Documents through a hypernetwork", path, targets, dtype, device)


def _measure(
    checkpoint: str, tokens: int, dtype: torch.dtype, device: torch.device, rounds: int
) -> tuple[str, list[Target]]:
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")  # recall is not measured here
    hyper = load_hypernetwork(checkpoint, None, dtype=dtype, device=device)
    text = needle_record(random.Random(0), tokens)["context"]
    tokenizer = hyper.tokenizer
    text = tokenizer.decode(token_ids(tokenizer, text)[:tokens])
    hyper.adapter("This brings the weights into memory.")
    figures = list(_internalizing(hyper, text, device, rounds))
    engine = Engine(MultiLoraModel(hyper.base_model), batch_size=1)
    figures += _asking(hyper, engine, text, rounds)
    named = [replace(each, name=f"{tokens:,} tokens: {each.name}") for each in figures]
    return path_of(engine.model), named


def _internalizing(
    hyper: Hypernetwork, text: str, device: torch.device, rounds: int
) -> Iterator[Target]:
    process, done, seconds = psutil.Process(), threading.Event(), []

    def used() -> int:
        is_gpu = device.type == "cuda"
        return torch.cuda.max_memory_allocated(device) if is_gpu else int(process.memory_info().rss)

    def watch() -> None:
        while not done.wait(0.002):
            sizes.append(used())

    sizes = [used()]
    (watcher := threading.Thread(target=watch)).start()
    hyper.adapter(text, chunk_tokens=CHUNK_TOKENS)
    done.set()
    watcher.join()
    for _ in range(rounds):
        start = time.perf_counter()
        hyper.adapter(text, chunk_tokens=CHUNK_TOKENS)
        seconds.append(clock(device) - start)
    yield Target.median("seconds to internalise", seconds, better="lower")
    yield Target("peak MB for that, beyond the models", (max(sizes) - sizes[0]) / 1e6)


def _asking(hyper: Hypernetwork, engine: Engine, text: str, rounds: int) -> Iterator[Target]:
    engine.model.load_adapter(hyper.adapter(text, chunk_tokens=CHUNK_TOKENS), "document")
    prompts = {
        OURS: Prompt(QUESTION, "document"),
        "prompt": Prompt(f"{text}\n\n{QUESTION}", BASE_NAME),
    }
    inputs = {name: engine.encode([prompt]) for name, prompt in prompts.items()}
    peers = {name: {"": generating(engine.model, each, 1)} for name, each in inputs.items()}
    peers[OURS][""]()  # the first call makes the runner and checks it
    timings = compare(peers, rounds, screen=False)["prefill"]
    output = engine.model(**inputs[OURS], use_cache=True)
    layers = (output.get("cache") or output["past_key_values"]).layers
    per_token = (
        sum(layer.keys.nbytes + layer.values.nbytes for layer in layers) / layers[0].keys.shape[2]
    )
    for name, way in ((OURS, "with the adapter"), ("prompt", "with the document in the prompt")):
        yield timings[name].time(f"ms to the first token {way}")
        yield Target(f"MB of cache {way}", per_token * inputs[name]["input_ids"].shape[1] / 1e6)
    sizes = engine.model.runtime.pool.find("document").sizes.values()
    yield Target("MB of adapter", sum(sizes) * engine.model.dtype.itemsize / 1e6)
