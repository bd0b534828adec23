"""`ctx2lora tune`: running the tuner, and printing its choices."""

from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.cli.console import activity, notice, print_json, print_table
from ctx2lora.cli.options import DeviceOption, Dtype, JsonOption, start_torch


def tune(
    model: Annotated[
        list[str] | None,
        typer.Argument(help="Only their configs are read. Default: Llama-8B and Qwen3-30B-A3B."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="It starts nothing after that.")] = 300,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: where the kernels look.")
    ] = None,
    dtype: Dtype = Dtype.bfloat16,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the GPU kernels' tiles on this card, and keep the fastest."""
    target = start_torch(device)
    from ctx2lora.bench.gpu import tune as tuner
    from ctx2lora.bench.gpu.model_shapes import DENSE, MOE, model_config
    from ctx2lora.checkpoints.loading import load_config
    from ctx2lora_kernels.core import table_path

    card, is_tiny = tuner.select_card(target), target.type != "cuda"
    configs = list(map(load_config, model or []))
    configs = configs or [model_config(name, is_tiny) for name in (DENSE, MOE)]
    sizes, outcomes = tuner.TINY_SIZES if is_tiny else None, []
    with activity(log_every=30) as show:
        for outcome in tuner.tune(configs, target, dtype.resolve(), seconds, output, sizes):
            outcomes.append(outcome)
            show(f"{len(outcomes)} choices are measured")
            for candidate, cause in outcome.rejected.items():
                notice(f"Warning: {candidate} is left out: {cause}")
    path = str(output or table_path(card))
    if as_json:
        choices = [each.as_dict() for each in outcomes]
        print_json({"card": card, "table": path, "choices": choices})
        return
    rows = ((*each.key, each.choice, f"{each.gain:.2f}x") for each in outcomes)
    print_table(["kernel", "shape", "tokens", "choice", "gain"], rows)
    notice(f"The table for {card} is {path}." if outcomes else "No time was left to measure.")
