"""A whole decode step on a card, through the engine, beside its floor and transformers."""

import statistics
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from ctx2lora.bench.gpu.model_shapes import DENSE, config_of
from ctx2lora.bench.harness.comparison import require_accuracy
from ctx2lora.bench.harness.machine import measure_machine
from ctx2lora.bench.harness.random_adapters import random_adapter
from ctx2lora.bench.harness.samplers import clock
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models.engine_timing import on_engine
from ctx2lora.checkpoints.loading import cache_keyword
from ctx2lora.engine.engine import Engine
from ctx2lora.engine.memory import bytes_per_token
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.testing.cases import relative_error

RANK = 16
# Of the logits against transformers', which rounds more often. A wrong step is off by about 1.
LOGIT_TOLERANCE = 0.25
# For the dense model on an H100: the most that each may be.
GOALS = {
    "ms a step with an adapter for each row": 9.5,
    "that step over the one with no adapter": 1.25,
    "the step with one adapter over the one with none": 1.05,
}


class Workload(NamedTuple):
    rows: int = 32
    context: int = 1024
    steps: int = 24
    rounds: int = 3


@torch.no_grad()
def run(name: str, device: torch.device, dtype: torch.dtype, is_tiny: bool) -> Iterator[Target]:
    rows, context, steps, rounds = w = Workload(2, 3, 1, 1) if is_tiny else Workload()
    with device:
        base = AutoModelForCausalLM.from_config(config_of(name, is_tiny), dtype=dtype).eval()
    draws = torch.Generator().manual_seed(0)
    prompts = torch.randint(base.config.vocab_size, (rows, context), generator=draws)
    theirs, expected = _transformers(base, prompts.to(device), steps)
    yield Target(f"{name}: ms a step in transformers, with no adapter", theirs)

    model = MultiLoraModel(base)
    options: dict[str, Any] = {"output_logits": True, "return_dict_in_generate": True}
    ids = prompts[:2].to(device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, **options)
    error = relative_error(output.logits[0], expected)
    require_accuracy(name, {"the runner": error}, LOGIT_TOLERANCE)
    yield Target(f"{name}: relative error of the logits against transformers", error)
    engine = Engine(model, cache_tokens=rows * (context + steps + 32), batch_size=rows)
    if not engine.path.startswith("the runner"):
        raise Ctx2LoraError(f"{name} runs on {engine.path}")
    runtime, head = model.runtime, base.get_output_embeddings()
    sites = [s for s in runtime.sites if s.module is not head and not s.path.endswith(".gate")]
    adapter, names = random_adapter(sites, RANK, 0), list(map(str, range(rows)))
    for each in names:  # every load has its own place in the pool
        model.load_adapter(adapter, each)

    batches = {0: ["__base__"] * rows, 1: names[:1] * rows, rows: names}
    samplers = {n: on_engine(engine, prompts.tolist(), each, steps) for n, each in batches.items()}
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
    """Its eager decode step, and the first logits of two rows."""
    keyword, times = cache_keyword(model), []
    output = model(prompts, logits_to_keep=1, use_cache=True)
    first = output.logits[:2, -1]
    for _ in range(steps + 1):
        output = model(output.logits[:, -1:].argmax(2), **{keyword: output[keyword]})
        times.append(clock(prompts.device))
    return 1e3 * statistics.median(end - start for start, end in pairwise(times)), first


def _bytes_read(model: MultiLoraModel, sites: list[Any], w: Workload, adapters: int) -> float:
    """Weights, keys and values, and factors. Of experts, the share that even routing reaches."""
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
