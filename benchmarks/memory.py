"""Resident memory while decoding, measured in a process of its own."""

import multiprocessing
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from ctx2lora.bench.generation import generate_steps
from ctx2lora.model.wrapper import MultiLoraModel

STEPS = 16


def resident_bytes(
    name: str,
    model_class: str,
    dtype: torch.dtype,
    adapters: Mapping[str, Path],
    inputs: Mapping[str, Any],
) -> int:
    """The most at any decode step, mapped files included, beyond what the imports take."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, name, model_class, dtype, adapters, inputs).result()


def _measure(
    name: str,
    model_class: str,
    dtype: torch.dtype,
    adapters: Mapping[str, Path],
    inputs: Mapping[str, Any],
) -> int:
    transformers.logging.disable_progress_bar()
    getattr(transformers, model_class)  # imports its modelling code
    process = psutil.Process()
    imported = process.memory_info().rss
    model = MultiLoraModel.from_pretrained(name, dtype=dtype)
    for adapter, folder in adapters.items():
        model.load_adapter(folder, adapter)
    sizes: list[int] = []
    generate_steps(model, inputs, 1 + STEPS, lambda _: sizes.append(process.memory_info().rss))
    return max(sizes[1:]) - int(imported)
