"""The host's work for a step on a GPU, with the launches left out, so that no GPU is needed."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, product
from unittest.mock import patch

import transformers
from tokenizers import Tokenizer, decoders, models

from ctx2lora.bench.gpu.model_shapes import DENSE, model_config
from ctx2lora.bench.harness.comparison import Settings
from ctx2lora.bench.harness.random_adapters import body_sites, random_adapter
from ctx2lora.bench.harness.report import Report
from ctx2lora.bench.harness.targets import Target
from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.fair_scheduler import FairScheduler
from ctx2lora.engine.params import SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.engine.text.detokenizer import Detokenizer, Spelling
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.core import HAS_TRITON

LAYERS, CONTEXT, GOAL_MILLISECONDS = 32, 1024, 1.0
ROWS = (32, 256)
PROMPT_TOKENS = (128, 1024)  # that a step computes. The rest of the context is in the prefix cache
IDLE_ADAPTERS = 4  # so that each arrival brings an adapter that is not in the batch
STEPS = 200  # in a round


def run(settings: Settings, show: Callable[[str], object]) -> Report:
    if not HAS_TRITON:
        raise Ctx2LoraError("this times the engine's GPU executor, which needs triton")
    title, targets = f"The host's work for a GPU step of {LAYERS} layers", figures(settings, show)
    return settings.report(title, "the runner's graphs, with no launches", list(targets))


def figures(settings: Settings, show: Callable[[str], object]) -> Iterator[Target]:
    with _without_launches():
        show("Loading adapters")
        model = _narrow_model(settings)
        for rows, tokens in product(ROWS, PROMPT_TOKENS):
            show(name := f"ms a step for {rows} rows and a prompt of {tokens:,} tokens")
            steps = _step_seconds(model, rows, tokens)
            for _ in range(3 * (rows + IDLE_ADAPTERS)):  # until the batch and the cache are full
                next(steps)
            rounds = [sum(next(steps) for _ in range(STEPS)) for _ in range(settings.rounds)]
            milliseconds = [1e3 * seconds / STEPS for seconds in rounds]
            yield Target.median(name, milliseconds, GOAL_MILLISECONDS, True)


@contextmanager
def _without_launches() -> Iterator[None]:
    """The engine takes its GPU executor on any device. Graphs are empty, and no kernel runs."""

    def refuse(*_: object) -> None:
        raise Ctx2LoraError("a step ran without a graph")

    with (
        patch("ctx2lora.runner.runner.choose_backend", lambda _: "triton"),
        patch("ctx2lora.engine.sampling.choose_backend", lambda _: "triton"),
        patch("ctx2lora.runner.runner.Runner.check_on_card"),
        patch("ctx2lora.runner.runner.Runner.step", refuse),
        patch("ctx2lora_kernels.step.padded.PaddedSteps.run", lambda *_: 0.0),
        patch("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *_, **__: None),
    ):
        yield


def _narrow_model(settings: Settings) -> MultiLoraModel:
    """The host's work follows the number of layers and of adapters, but not their widths."""
    config = model_config(DENSE, is_tiny=True)
    config.num_hidden_layers = LAYERS
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=settings.dtype)
    model = MultiLoraModel(base.to(settings.device).eval())
    adapter = random_adapter(body_sites(model), rank=1, seed=0)
    for number in range(max(ROWS) + IDLE_ADAPTERS):
        model.load_adapter(adapter, str(number))
    return model


def _step_seconds(model: MultiLoraModel, rows: int, prompt_tokens: int) -> Iterator[float]:
    """Yields the processor time of the server's steps. In each, one request starts and one ends."""
    draw, pool, vocabulary = random.Random(0), model.runtime.pool, range(model.config.vocab_size)
    cache_tokens = 2 * (rows + IDLE_ADAPTERS) * CONTEXT
    # A request keeps its place for one more step, while its last token is read.
    core = EngineCore(model, cache_tokens, rows + 1, rows + CONTEXT, FairScheduler)
    tokenizer = Tokenizer(models.WordLevel({f"word{n}": n for n in vocabulary}, "word0"))
    tokenizer.decoder = decoders.ByteLevel()
    cached = draw.choices(vocabulary, k=CONTEXT - prompt_tokens)
    for name in cycle(map(str, range(rows + IDLE_ADAPTERS))):
        prompt = cached + draw.choices(vocabulary, k=prompt_tokens)
        params = SamplingParams(rows, temperature=0.7, top_k=20, top_p=0.8)
        request = Request(prompt, params, detokenizer=Detokenizer(Spelling(tokenizer, {}), [], []))
        pool.acquire([name], request.lease)
        core.add(request)
        began = time.thread_time()
        advanced = core.step()
        yield time.thread_time() - began
        for ended in (each for each in advanced if each.finish_reason):
            if ended.error:
                raise Ctx2LoraError(f"a request failed: {ended.error}")
            pool.release(ended.lease)
