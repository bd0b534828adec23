"""The peers of `bench model`, and a way to build one for each way that a model can be run."""

import copy
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor

from ctx2lora.bench.harness.processes import spawned
from ctx2lora.bench.harness.report import dtype_name
from ctx2lora.bench.harness.samplers import Sampler
from ctx2lora.bench.models.generation import Prompts, engine_sampler, generate_sampler
from ctx2lora.bench.models.workload import Workload
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.engine.engine import Engine

GENERATE_STEPS, ENGINE_STEPS = 5, 12  # the decode steps in one sample
GOAL_RANK = 16  # of the adapters, in the goals against another engine
SETTLE_SECONDS = 0.05  # until another process's idle threads have stopped spinning

Logits = Callable[[Prompts], Tensor]
Samplers = Callable[[Prompts], Mapping[str, Sampler]]  # by variant, of which the fastest counts
BatchGoals = Mapping[tuple[int, int], tuple[float, float]]  # by batch, for prefill and for decode


class Check(NamedTuple):
    """A peer's error is that of its `logits` relative to the `reference`."""

    logits: Logits
    reference: Logits
    # Gives the largest error allowed, from those of all peers. Without it, the error is only shown.
    limit: Callable[[Mapping[str, float]], float] | None = None


class Peer(NamedTuple):
    name: str
    samplers: Samplers
    check: Check | None = None
    goals: Mapping[str, float] = {}  # for its time over ours, by result, such as "decode 8x16"
    goals_are_upper_limits: bool = False


def through_generate(models: Mapping[str, Any], with_adapters: bool = True) -> Samplers:
    """Times transformers' `generate`. Each of the `models` is a variant."""
    return lambda batch: {
        variant: generate_sampler(model, batch.inputs(with_adapters), GENERATE_STEPS)
        for variant, model in models.items()
    }


def through_engine(engine: Engine, dtype: torch.dtype) -> Samplers:
    return lambda batch: {
        dtype_name(dtype): engine_sampler(
            engine, batch.ids.tolist(), batch.adapter_names, ENGINE_STEPS
        )
    }


def through_process(
    workload: Workload, variants: Mapping[str, Callable[..., Any]], checked: Callable[..., Any]
) -> tuple[Samplers, Logits]:
    """Runs another engine with no adapter, in a process where PyTorch's threads cannot disturb it.

    The variants and `checked` are functions from a module that imports no torch. They take the
    keywords `prompts`, `steps` and `threads`, and return a pair. A variant's begins with the
    seconds by phase, and that of `checked` ends with the prefill's logits as an array.
    """
    process = workload.resources.enter_context(spawned())

    def call(function: Callable[..., Any], batch: Prompts) -> Any:
        prompts, threads = batch.ids.tolist(), torch.get_num_threads()
        time.sleep(SETTLE_SECONDS)
        job = process.submit(function, prompts=prompts, steps=ENGINE_STEPS, threads=threads)
        result = job.result()
        time.sleep(SETTLE_SECONDS)
        return result

    def samplers(batch: Prompts) -> dict[str, Sampler]:
        return {name: partial(lambda f: call(f, batch)[0], f) for name, f in variants.items()}

    return samplers, lambda batch: torch.from_numpy(call(checked, batch)[1])


def engine_goals(w: Workload, goals: BatchGoals) -> dict[str, float]:
    """Goals against another engine hold in bf16, with another adapter on each row."""
    return {
        f"{phase} {rows}x{length}": goal
        for (rows, length), both in goals.items()
        for phase, goal in zip(("prefill", "decode"), both, strict=True)
        if (w.spec.rank, w.dtype) == (GOAL_RANK, torch.bfloat16) and rows <= w.spec.adapters
    }


def stock_variants(workload: Workload) -> dict[str, Any]:
    """Plain transformers in fp32 and in the workload's dtype, by the dtype's name."""
    return {
        dtype_name(dtype): load_model(workload.name, dtype=dtype).to(workload.model.device)
        for dtype in dict.fromkeys([torch.float32, workload.dtype])
    }


def peft_variants(
    name: str, adapters: Mapping[str, Path], dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    """PEFT in fp32, in `dtype` with its default of fp32 adapters, and wholly in `dtype`."""
    model = load_model(name, dtype=torch.float32).to(device)
    with warnings.catch_warnings(action="ignore"):  # such as on fan_in_fan_out, which it corrects
        for adapter, folder in adapters.items():
            if isinstance(model, peft.PeftModel):
                model.load_adapter(folder, adapter)
            else:
                model = peft.PeftModel.from_pretrained(model, folder, adapter)
    variants = {"float32": model.eval()}
    if dtype != torch.float32:
        variants[dtype_name(dtype)] = _cast(model, dtype, lambda key: "lora_" not in key)
        variants[f"all {dtype_name(dtype)}"] = _cast(model, dtype, lambda _: True)
    return variants


def _cast(model: Any, dtype: torch.dtype, applies: Callable[[str], bool]) -> Any:
    """Casts parameters only, as `from_pretrained` does, so rotary frequencies stay in fp32."""
    replaced = {
        id(parameter): torch.nn.Parameter(parameter.to(dtype)) if applies(key) else parameter
        for key, parameter in model.named_parameters()
    }
    return copy.deepcopy(model, replaced)
