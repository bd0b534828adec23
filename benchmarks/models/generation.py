"""Timing prefill and decode, through transformers' `generate` and through the engine."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from ctx2lora.bench.harness.samplers import Call, Sampler, clock, timed
from ctx2lora.checkpoints.generation_config import PLAIN_DECODING
from ctx2lora.engine.engine import Engine
from ctx2lora.wrapper import MultiLoraModel


class Prompts(NamedTuple):
    """Prompts of one length, and an adapter for each."""

    ids: Tensor  # [rows, tokens]
    adapter_names: list[str]

    def inputs(self, with_adapters: bool = True) -> dict[str, Any]:
        """The keywords of `generate`."""
        bare = bare_inputs(self.ids)
        return bare | {"adapter_names": self.adapter_names} if with_adapters else bare


def bare_inputs(ids: Tensor) -> dict[str, Any]:
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class _Observer:
    """A logits processor. As a function, transformers would parse its signature at every step."""

    def __init__(self, after_step: Callable[[Tensor], object]) -> None:
        self._after_step = after_step

    def __call__(self, _: Tensor, logits: Tensor) -> Tensor:
        self._after_step(logits)
        return logits


def generate_path(model: MultiLoraModel) -> str:
    """Says which path the model's `generate` takes."""
    runner = model.runner_choice.get()
    return f"patched layers, since {runner}" if isinstance(runner, str) else "the runner"


def generate_steps(
    model: Any, inputs: Mapping[str, Any], steps: int, after_step: Callable[[Tensor], object]
) -> None:
    """Greedy generation of exactly `steps` tokens, showing each step's logits to `after_step`."""
    # With no end token, no row stops early.
    model.generate(
        **inputs,
        **PLAIN_DECODING,
        max_new_tokens=steps,
        do_sample=False,
        eos_token_id=[],
        pad_token_id=0,
        logits_processor=[_Observer(after_step)],
    )


def first_logits(model: Any, ids: Tensor) -> Tensor:
    """The logits that follow the prompts, with no adapter."""
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = model.generate(**bare_inputs(ids), **options, max_new_tokens=1)
    logits: Tensor = output.logits[0]
    return logits


def second_logits(model: Any, inputs: Mapping[str, Any]) -> Tensor:
    """The logits of the first decode step, which depend on the prefill too.

    Every model is made to decode the same token.
    """
    seen: list[Tensor] = []

    def keep_and_steer(logits: Tensor) -> None:
        seen.append(logits.clone())
        logits[:, len(logits[0]) // 2] = torch.inf

    generate_steps(model, inputs, 2, keep_and_steer)
    return seen[1]


def generate_sampler(
    model: Any,
    inputs: Mapping[str, Any],
    decode_steps: int,
    after_prefill: Callable[[], object] = lambda: None,
) -> Sampler:
    """Times `generate`, which lets PEFT set its hooks once and not at every step."""
    device = inputs["input_ids"].device

    def sample() -> dict[str, float]:
        times = [clock(device)]

        def after_step(_: Tensor) -> None:
            times.append(clock(device))
            if len(times) == 2:
                after_prefill()

        generate_steps(model, inputs, 1 + decode_steps, after_step)
        prefill, *steps = (end - start for start, end in pairwise(times))
        return {"prefill": prefill, "decode": statistics.median(steps)}

    return sample


def engine_steps(
    engine: Engine,
    prompts: list[list[int]],
    names: Sequence[str],
    steps: int,
    after_step: Call,
    **options: Any,
) -> None:
    """Calls `after_step` once every prompt has its first token, and after each of `steps` more."""
    core = engine.core
    step, scheduler = core.step, core.scheduler

    def observed_step() -> Any:
        if all(each.new_tokens for each in scheduler.running) and not scheduler.waiting:
            after_step()
        return step()

    with mock.patch.object(core, "step", observed_step):
        engine.generate(prompts, names, max_new_tokens=2 + steps, ignore_eos=True, **options)


def first_token_seconds(engine: Engine, prompts: list[list[int]], names: Sequence[str]) -> float:
    return timed(lambda: engine.generate(prompts, names, max_new_tokens=1))


def step_seconds(
    engine: Engine, prompts: list[list[int]], names: Sequence[str], steps: int, **options: Any
) -> float:
    """The median time from one decode step to the next."""
    times: list[float] = []
    engine_steps(
        engine, prompts, names, steps, lambda: times.append(time.perf_counter()), **options
    )
    return statistics.median(end - start for start, end in pairwise(times[: 1 + steps]))


def engine_sampler(
    engine: Engine, prompts: list[list[int]], names: Sequence[str], steps: int
) -> Sampler:
    """Times the engine.

    Prefill is a whole call for one token, from an empty cache. Decode is the time from one step to
    the next in a second call.
    """

    def sample() -> dict[str, float]:
        engine.core.clear()
        prefill = first_token_seconds(engine, prompts, names)
        return {"prefill": prefill, "decode": step_seconds(engine, prompts, names, steps)}

    return sample
