"""The options that the `experts` commands share, and reading the traces that they name."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ctx2lora.cli.console import activity, notice
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.files import user_path

if TYPE_CHECKING:
    from ctx2lora.placement import Plan, Trace


class Dispatch(StrEnum):
    even = "even"
    nearest = "nearest"


class Phase(StrEnum):
    decode = "decode"
    prefill = "prefill"


Traces = Annotated[
    list[Path], typer.Argument(help="Files, folders or archives.", metavar="TRACE...")
]
Gpus = Annotated[int, typer.Option(min=1, help="The expert-parallel size.")]
Slots = Annotated[
    int | None, typer.Option(min=1, help="In a layer, on all GPUs. Default: no spare ones.")
]
Nodes = Annotated[int | None, typer.Option(min=1, help="Default: those of --current, or 1.")]
Groups = Annotated[int, typer.Option(min=1, help="Groups of experts, each kept on one node.")]
BatchSize = Annotated[int, typer.Option(min=1, help="Tokens in a step, on all GPUs together.")]
DispatchOption = Annotated[
    Dispatch, typer.Option(help="Copies share tokens evenly, or the nearest takes them.")
]
PhaseOption = Annotated[Phase | None, typer.Option(help="Default: decode, if there is any.")]
Current = Annotated[Path | None, typer.Option(help="The plan in force. Default: contiguous.")]
MaxMoves = Annotated[
    int | None, typer.Option(min=0, help="Experts that may move to another GPU, in each layer.")
]
Experts = Annotated[int | None, typer.Option(min=1, help="Default: stated, or the highest id.")]
FirstLayer = Annotated[
    int | None, typer.Option(min=0, help="The model's number of the trace's first MoE layer.")
]
ModelLayers = Annotated[int | None, typer.Option(min=1, help="All layers, dense ones included.")]
SkipDamaged = Annotated[
    bool, typer.Option("--skip-damaged", help="Name damaged records and go on.")
]


def check_output(output: Path, traces: list[Path]) -> None:
    """Before the work, which may take minutes."""
    from ctx2lora.placement.traces.sources import FILE_SUFFIXES

    if (output := user_path(output).resolve()).is_dir():
        raise Ctx2LoraError(f"{output} is a folder; name a file")
    for trace in (user_path(each).resolve() for each in traces):
        if output.exists() and trace.exists() and output.samefile(trace):
            raise Ctx2LoraError(f"{output} is the trace; name another output")
        if trace in output.parents and output.name.lower().endswith(FILE_SUFFIXES):
            raise Ctx2LoraError(f"{output} would be read as part of the trace; name another output")


def read_current(path: Path | None, gpus: int | None, nodes: int | None) -> "Plan | None":
    from ctx2lora.placement import Plan

    return None if path is None else Plan.load(path, gpus=gpus, nodes=nodes)


def read_trace(
    paths: list[Path],
    experts: int | None,
    first_layer: int | None,
    model_layers: int | None,
    skip_damaged: bool,
) -> "Trace":
    from ctx2lora.placement import Trace

    with activity() as show:
        trace = Trace.load(
            *paths,
            experts=experts,
            first_layer=first_layer,
            model_layers=model_layers,
            skip_damaged=skip_damaged,
            progress=lambda name: show(f"Reading {name}"),
        )
    for note in trace.notes:
        notice(note)
    return trace
