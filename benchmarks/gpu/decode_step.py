"""A whole decode step on a card, through the engine, beside its floor and transformers."""

import gc
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ctx2lora.bench.gpu.model_shapes import DENSE, FP8, INT4, random_model
from ctx2lora.bench.harness.comparison import require_accuracy
from ctx2lora.bench.harness.machine import Machine, measure_machine
from ctx2lora.bench.harness.random_adapters import body_sites, random_adapter, random_prompts
from ctx2lora.bench.harness.samplers import clock
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models.generation import first_logits, step_seconds
from ctx2lora.checkpoints.loading import cache_keyword
from ctx2lora.engine.engine import Engine
from ctx2lora.engine.memory import bytes_per_token
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.sites import Site
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.testing.cases import relative_error

RANK = 16
# The limit on the logits' error against transformers. A wrong step is off by about 1.
LOGIT_TOLERANCE = 0.25


class Setup(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    rows: int = 32
    context: int = 1024
    steps: int = 24
    rounds: int = 3
    layers: int | None = None  # by default all
    is_tiny: bool = False  # for Triton's interpreter

    def model(self, name: str, scheme: str | None = None) -> Any:
        return random_model(name, scheme, self.device, self.dtype, self.layers, self.is_tiny)

    def machine(self) -> Machine:
        """A rehearsal's figures mean nothing, so it saves the seconds that measuring takes."""
        return (
            Machine("", "", {}, 1, 1) if self.is_tiny else measure_machine(self.device, self.dtype)
        )


class Batch(NamedTuple):
    rows: int
    adapters: int

    def names(self) -> list[str]:
        return [str(n % self.adapters) if self.adapters else "__base__" for n in range(self.rows)]


@torch.no_grad()
def float_steps(name: str, setup: Setup) -> Iterator[Target]:
    base, rows = setup.model(name), setup.rows
    prompts = random_prompts(base.config.vocab_size, rows, setup.context).to(setup.device)
    eager_ms, expected = _transformers(base, prompts, setup.steps)
    yield Target(f"{name}: ms a step in transformers, with no adapter", eager_ms)

    engine = engine_with_adapters(base, setup, rows)
    error = relative_error(first_logits(engine.model, prompts[:2]), expected)
    require_accuracy(name, {"the runner": error}, LOGIT_TOLERANCE)
    yield Target(f"{name}: relative error of the logits against transformers", error)

    batches = {"no adapter": 0, "one adapter": 1, "an adapter for each row": rows}
    times = _step_milliseconds(engine, [Batch(rows, count) for count in batches.values()], setup)
    machine = setup.machine()
    for (batch, count), milliseconds in zip(batches.items(), times, strict=True):
        floor = machine.floor_milliseconds(_bytes_read(engine.model, setup, count), 0)
        yield Target(f"{name}: ms a step with {batch}", milliseconds)
        yield Target(f"{name}: ms at the floor with {batch}", floor)
    none, one, each = times
    if name == DENSE:
        yield Target(f"{name}: that step over the one with no adapter", each / none)
        yield Target(f"{name}: the step with one adapter over the one with none", one / none)
    else:
        yield Target(f"{name}: speed with an adapter for each row over none", none / each)


@torch.no_grad()
def packed_steps(setup: Setup) -> Iterator[Target]:
    """The models take turns in memory. The runner has compared each with the reference."""
    batches = {
        "one row": Batch(1, 0),
        "one row with an adapter": Batch(1, 1),
        f"{setup.rows} rows with an adapter each": Batch(setup.rows, setup.rows),
    }
    if setup.is_tiny:
        batches = {"one row": Batch(1, 0)}

    def times(scheme: str | None) -> list[float]:
        gc.collect()
        engine = engine_with_adapters(setup.model(DENSE, scheme), setup, setup.rows)
        return _step_milliseconds(engine, list(batches.values()), setup)

    in_floats = times(None)
    for form, scheme in {"4 bits": INT4, "FP8": FP8}.items():
        for batch, packed, floats in zip(batches, times(scheme), in_floats, strict=True):
            yield Target(f"{DENSE}: ms a step in {form}, at {batch}", packed)
            yield Target(f"{DENSE}: speed in {form} over bf16, at {batch}", floats / packed)


def engine_with_adapters(base: Any, setup: Setup, batch_size: int) -> Engine:
    """The adapters are named by their numbers, and there is one for each of the setup's rows."""
    model = MultiLoraModel(base)
    cache_tokens = setup.rows * (setup.context + setup.steps + 32)
    engine = Engine(model, cache_tokens=cache_tokens, batch_size=batch_size)
    if not engine.path.startswith("the runner"):
        raise Ctx2LoraError(f"the model runs on {engine.path}")
    adapter = random_adapter(_adapted_sites(model), RANK, 0)
    for number in range(setup.rows):  # each load takes its own space in the pool
        model.load_adapter(adapter, str(number))
    return engine


def _adapted_sites(model: MultiLoraModel) -> list[Site]:
    return [site for site in body_sites(model) if not site.path.endswith(".gate")]


def _step_milliseconds(engine: Engine, batches: Sequence[Batch], setup: Setup) -> list[float]:
    """The batches take turns in each round, so that drift hits them alike."""
    prompts = random_prompts(engine.model.config.vocab_size, setup.rows, setup.context).tolist()
    rounds = [
        [step_seconds(engine, prompts[: each.rows], each.names(), setup.steps) for each in batches]
        for _ in range(setup.rounds)
    ]
    return [1e3 * statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def _transformers(model: Any, prompts: torch.Tensor, steps: int) -> tuple[float, torch.Tensor]:
    """Returns the milliseconds of its eager decode step, and the first logits of two rows."""
    keyword, times = cache_keyword(model), []
    output = model(prompts, logits_to_keep=1, use_cache=True)
    first = output.logits[:2, -1]
    for _ in range(steps + 1):
        output = model(output.logits[:, -1:].argmax(2), **{keyword: output[keyword]})
        times.append(clock(prompts.device))
    return 1e3 * statistics.median(end - start for start, end in pairwise(times)), first


def _bytes_read(model: MultiLoraModel, setup: Setup, adapters: int) -> float:
    """Counts weights, keys, values and factors, and the experts that even routing would reach."""
    config, total = model.config, float(model.model.get_output_embeddings().weight.numel())

    def reached(rows: float) -> float:
        experts: int = config.num_experts
        return float(experts * (1 - (1 - config.num_experts_per_tok / experts) ** rows))

    for site in _adapted_sites(model):
        *stack, outputs, inputs = site.shape
        total += (reached(setup.rows) if stack else 1) * outputs * inputs
        each = reached(setup.rows / adapters) if stack and adapters else 1
        total += adapters * each * RANK * (outputs + inputs)
    return total * model.dtype.itemsize + setup.rows * setup.context * bytes_per_token(model.model)
