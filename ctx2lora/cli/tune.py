"""`ctx2lora tune`: running the tuner, and printing its choices."""

from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.cli.console import activity, notice, print_json, print_table
from ctx2lora.cli.options import (
    DeviceOption,
    Dtype,
    JsonOption,
    QuantizeOption,
    is_given,
    start_torch,
)
from ctx2lora.errors import Ctx2LoraError


def tune(
    context: typer.Context,
    model: Annotated[
        list[str] | None,
        typer.Argument(
            help="The models to tune for. Default: the shapes of Llama-8B and Qwen3-30B-A3B."
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="Start no new measurement after this time.")
    ] = 300,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The table to write. Default: the one that the kernels read."
        ),
    ] = None,
    dtype: Annotated[
        Dtype,
        typer.Option(
            help="The dtype that you serve in. Default: the model's, or bfloat16.",
            show_default=False,
        ),
    ] = Dtype.bfloat16,
    quantize: QuantizeOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Choose the fastest kernels for a model on this GPU."""
    if quantize and not model:
        raise Ctx2LoraError("--quantize needs a model")
    target = start_torch(device)
    from ctx2lora.bench.gpu.tune.run import Tuner

    tuner = Tuner(target, seconds, output)
    from ctx2lora.bench.gpu.model_shapes import DENSE, MOE, model_config
    from ctx2lora.bench.gpu.tune.models import load_shapes, on_meta, sketch_of
    from ctx2lora.bench.gpu.tune.workloads import workloads_for

    outcomes = {}
    with activity(log_every=30) as show:
        show("Reading the model")
        given = dtype.resolve() if is_given(context, "dtype") else None
        models = [load_shapes(name, given, quantize) for name in model or []]
        usual = (model_config(name, is_tiny=target.type != "cuda") for name in (DENSE, MOE))
        models = models or [on_meta(config, dtype.resolve()) for config in usual]
        workloads = workloads_for(list(map(sketch_of, models)), tuner.effort)
        for outcome in tuner.tune(workloads):
            outcomes[outcome.key] = outcome
            show(f"{len(tuner.unfinished(workloads))} of {len(workloads)} workloads are left")
    rejected = {pair: key for key, each in outcomes.items() for pair in each.rejected.items()}
    for (candidate, cause), key in rejected.items():
        notice(f"Warning: {key.kernel}: {candidate} is left out: {cause}")
    left = len(tuner.unfinished(workloads))
    if as_json:
        choices = [each.as_dict() for each in outcomes.values()]
        print_json({"card": tuner.card, "table": str(tuner.path), "choices": choices, "left": left})
        return
    if won := [each for each in outcomes.values() if not each.is_default]:
        rows = ((*each.key, each.choice, f"{each.gain:.3f}x") for each in won)
        print_table(["kernel", "shape", "tokens", "choice", "gain"], rows)
    notice(f"{len(won)} of {len(outcomes)} new choices differ from the defaults.")
    rest = f"{left} workloads are left, which another run takes up" if left else "It is complete"
    notice(f"The table for {tuner.card} is {tuner.path}. {rest}.")
