"""A whole decode step on a card, through the engine, beside its floor and transformers."""

import statistics
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from ctx2lora.bench.gpu.model_shapes import DENSE, model_config
from ctx2lora.bench.harness.comparison import require_accuracy
from ctx2lora.bench.harness.machine import measure_machine
from ctx2lora.bench.harness.random_adapters import body_sites, random_adapter, random_prompts
from ctx2lora.bench.harness.samplers import clock
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models.generation import engine_sampler, first_logits
from ctx2lora.checkpoints.loading import cache_keyword
from ctx2lora.engine.engine import Engine
from ctx2lora.engine.memory import bytes_per_token
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.testing.cases import relative_error

RANK = 16
# The limit on the logits' error against transformers. A wrong step is off by about 1.
LOGIT_TOLERANCE = 0.25
# For the dense model on an H100: these are upper limits.
GOALS = {
    "ms a step with an adapter for each row": 9.5,
    "that step over the one with no adapter": 1.25,
    "the step with one adapter over the one with none": 1.05,
}


class StepSizes(NamedTuple):
    rows: int = 32
    context: int = 1024
    steps: int = 24
    rounds: int = 3


@torch.no_grad()
def run(name: str, device: torch.device, dtype: torch.dtype, is_tiny: bool) -> Iterator[Target]:
    rows, context, steps, rounds = w = StepSizes(2, 3, 1, 1) if is_tiny else StepSizes()
    with device:
        base = AutoModelForCausalLM.from_config(model_config(name, is_tiny), dtype=dtype).eval()
    prompts = random_prompts(base.config.vocab_size, rows, context)
    eager_ms, expected = _transformers(base, prompts.to(device), steps)
    yield Target(f"{name}: ms a step in transformers, with no adapter", eager_ms)

    model = MultiLoraModel(base)
    error = relative_error(first_logits(model, prompts[:2].to(device)), expected)
    require_accuracy(name, {"the runner": error}, LOGIT_TOLERANCE)
    yield Target(f"{name}: relative error of the logits against transformers", error)
    engine = Engine(model, cache_tokens=rows * (context + steps + 32), batch_size=rows)
    if not engine.path.startswith("the runner"):
        raise Ctx2LoraError(f"{name} runs on {engine.path}")
    sites = [site for site in body_sites(model) if not site.path.endswith(".gate")]
    adapter, names = random_adapter(sites, RANK, 0), list(map(str, range(rows)))
    for each in names:  # each load takes its own space in the pool
        model.load_adapter(adapter, each)

    batches = {0: ["__base__"] * rows, 1: names[:1] * rows, rows: names}
    samplers = {
        n: engine_sampler(engine, prompts.tolist(), each, steps) for n, each in batches.items()
    }
    machine, times = measure_machine(device, dtype), {count: list[float]() for count in batches}
    for _ in range(rounds):
        for count, sample in samplers.items():
            times[count].append(1e3 * sample()["decode"])
    step = {count: statistics.median(each) for count, each in times.items()}
    for count, milliseconds in step.items():
        floor = machine.floor_milliseconds(_bytes_read(model, sites, w, count), 0)
        yield Target(f"{name}: ms a step with {count} adapters", milliseconds)
        yield Target(f"{name}: ms at the floor with {count} adapters", floor)
    if name == DENSE and "H100" in machine.device:
        figures = (step[rows], step[rows] / step[0], step[1] / step[0])
        for (goal, most), figure in zip(GOALS.items(), figures, strict=True):
            yield Target(goal, figure, most, is_upper_limit=True)


def _transformers(model: Any, prompts: torch.Tensor, steps: int) -> tuple[float, torch.Tensor]:
    """Returns the milliseconds of its eager decode step, and the first logits of two rows."""
    keyword, times = cache_keyword(model), []
    output = model(prompts, logits_to_keep=1, use_cache=True)
    first = output.logits[:2, -1]
    for _ in range(steps + 1):
        output = model(output.logits[:, -1:].argmax(2), **{keyword: output[keyword]})
        times.append(clock(prompts.device))
    return 1e3 * statistics.median(end - start for start, end in pairwise(times)), first


def _bytes_read(model: MultiLoraModel, sites: list[Any], w: StepSizes, adapters: int) -> float:
    """Counts weights, keys, values and factors, and the experts that even routing would reach."""
    config, total = model.config, float(model.model.get_output_embeddings().weight.numel())

    def reached(rows: float) -> float:
        experts: int = config.num_experts
        return float(experts * (1 - (1 - config.num_experts_per_tok / experts) ** rows))

    for site in sites:
        *stack, outputs, inputs = site.shape
        total += (reached(w.rows) if stack else 1) * outputs * inputs
        each = reached(w.rows / adapters) if stack and adapters else 1
        total += adapters * each * RANK * (outputs + inputs)
    return total * model.dtype.itemsize + w.rows * w.context * bytes_per_token(model.model)
