"""Resident memory while decoding."""

from collections.abc import Mapping
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import transformers

from ctx2lora.bench.models.generation import generate_steps
from ctx2lora.engine.engine import Engine
from ctx2lora.engine.memory import bytes_per_token
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.step import block_bytes

STEPS = 16


def resident_bytes(
    name: str,
    model_class: str,
    options: Mapping[str, Any],
    adapters: Mapping[str, Path],
    inputs: Mapping[str, Any],
    on_engine: bool,
) -> tuple[int, int]:
    """Loads the model and decodes. Call it in a new process.

    Returns the most memory that was resident at any step, mapped files included and imports left
    out, and the bytes of the engine's blocks that were in use.
    """
    transformers.logging.disable_progress_bar()
    getattr(transformers, model_class)  # imports its modelling code
    process = psutil.Process()
    imported = process.memory_info().rss
    model = MultiLoraModel.from_pretrained(name, **options)
    for adapter, folder in adapters.items():
        model.load_adapter(folder, adapter)
    sizes: list[int] = []
    if not on_engine:
        generate_steps(model, inputs, 1 + STEPS, lambda _: sizes.append(process.memory_info().rss))
        return max(sizes[1:]) - int(imported), 0
    engine, held = Engine(model), []
    runner = model.runner_choice.get()
    each_bytes = (
        [BLOCK_SIZE * bytes_per_token(model.model)]
        if isinstance(runner, str)
        else block_bytes(runner.program)
    )
    core, step = engine.core, engine.core.step

    def measured_step() -> Any:
        sizes.append(process.memory_info().rss)
        blocks = core.scheduler.blocks
        pools = chain(blocks.pools, repeat(blocks.places))
        held.append(
            sum(len(p.ref_counts) * size for p, size in zip(pools, each_bytes, strict=False))
        )
        return step()

    with mock.patch.object(core, "step", measured_step):
        engine.generate(
            inputs["input_ids"], inputs["adapter_names"], max_new_tokens=1 + STEPS, ignore_eos=True
        )
    return max(sizes) - int(imported), max(held)
