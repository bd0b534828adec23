"""What it costs to turn a document into an adapter, and what that saves on each question."""

import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import psutil
import torch
import transformers

from ctx2lora.bench import OURS
from ctx2lora.bench.documents.needles import QUESTION, needle_record
from ctx2lora.bench.harness.comparison import Settings
from ctx2lora.bench.harness.processes import in_new_process
from ctx2lora.bench.harness.report import Report
from ctx2lora.bench.harness.samplers import timed
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models.generation import generate_path, generate_sampler
from ctx2lora.documents.chunking import token_ids
from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork, load_hypernetwork
from ctx2lora.engine.engine import Engine
from ctx2lora.io.prompts import BASE_NAME, Prompt
from ctx2lora.wrapper import MultiLoraModel

CHUNK_TOKENS = 1024


def run(
    checkpoint: str, lengths: Sequence[int], settings: Settings, show: Callable[[str], object]
) -> Report:
    targets: list[Target] = []
    for tokens in lengths:
        show(f"{tokens} tokens")
        # Each length gets a new process, whose memory no earlier work has raised.
        path, more = in_new_process(_measure, checkpoint, tokens, settings)
        targets += more
    return settings.report("Documents through a hypernetwork", path, targets)


def _measure(checkpoint: str, tokens: int, settings: Settings) -> tuple[str, list[Target]]:
    dtype, device, rounds = settings.dtype, settings.device, settings.rounds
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
    return generate_path(engine.model), named


def _internalizing(
    hyper: Hypernetwork, text: str, device: torch.device, rounds: int
) -> Iterator[Target]:
    process, done = psutil.Process(), threading.Event()
    internalize = partial(hyper.adapter, text, chunk_tokens=CHUNK_TOKENS)

    def used() -> int:
        is_gpu = device.type == "cuda"
        return torch.cuda.max_memory_allocated(device) if is_gpu else int(process.memory_info().rss)

    def watch() -> None:
        while not done.wait(0.002):
            sizes.append(used())

    sizes = [used()]
    (watcher := threading.Thread(target=watch)).start()
    internalize()
    done.set()
    watcher.join()
    seconds = [timed(internalize, device) for _ in range(rounds)]
    yield Target.median("seconds to internalise", seconds, better="lower")
    yield Target("peak MB for that, beyond the models", (max(sizes) - sizes[0]) / 1e6)


def _asking(hyper: Hypernetwork, engine: Engine, text: str, rounds: int) -> Iterator[Target]:
    engine.model.load_adapter(hyper.adapter(text, chunk_tokens=CHUNK_TOKENS), "document")
    prompts = {
        OURS: Prompt(QUESTION, "document"),
        "prompt": Prompt(f"{text}\n\n{QUESTION}", BASE_NAME),
    }
    inputs = {name: engine.encode([prompt]) for name, prompt in prompts.items()}
    peers = {name: {"": generate_sampler(engine.model, each, 1)} for name, each in inputs.items()}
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
