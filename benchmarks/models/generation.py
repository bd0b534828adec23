"""Whole models as peers: building them, and timing the steps of `generate`."""

import copy
import statistics
import warnings
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

from ctx2lora.bench.harness.report import dtype_name
from ctx2lora.bench.harness.samplers import Sampler, clock
from ctx2lora.checkpoints.generation_config import PLAIN_DECODING
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.wrapper import MultiLoraModel


class _Observer:
    """Not a function: transformers would parse the signature of its `__call__` at every step."""

    def __init__(self, after_step: Callable[[Tensor], object]) -> None:
        self._after_step = after_step

    def __call__(self, _: Tensor, logits: Tensor) -> Tensor:
        self._after_step(logits)
        return logits


def path_of(model: MultiLoraModel) -> str:
    """Of its `generate`."""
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


def second_logits(model: Any, inputs: Mapping[str, Any]) -> Tensor:
    """Of the first decode step, which rests on the prefill too. All models get the same token."""
    seen: list[Tensor] = []

    def keep_and_steer(logits: Tensor) -> None:
        seen.append(logits.clone())
        logits[:, len(logits[0]) // 2] = torch.inf

    generate_steps(model, inputs, 2, keep_and_steer)
    return seen[1]


def generating(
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
    """Parameters only, as `from_pretrained` does: rotary frequencies stay in fp32."""
    replaced = {
        id(parameter): torch.nn.Parameter(parameter.to(dtype)) if applies(key) else parameter
        for key, parameter in model.named_parameters()
    }
    return copy.deepcopy(model, replaced)
