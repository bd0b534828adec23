"""The options that the `experts` commands share, and reading the traces that they name."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctx2lora.cli.console import activity, notice
from ctx2lora.cli.options import count, is_given, start_torch
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.files import user_path

if TYPE_CHECKING:
    import torch

    from ctx2lora.placement import TimeModel, Trace


class Dispatch(StrEnum):
    even = "even"
    nearest = "nearest"
    lp = "lp"


class PlanObjective(StrEnum):
    load = "load"
    time = "time"


class Phase(StrEnum):
    decode = "decode"
    prefill = "prefill"


Traces = Annotated[
    list[Path], typer.Argument(help="The trace, as files, folders or archives.", metavar="TRACE...")
]
Groups = Annotated[
    int,
    count(
        "Keep each of this many groups of experts on one node. With several nodes, "
        "--model gives the number."
    ),
]
BatchSize = Annotated[int, typer.Option(min=1, help="The tokens in a step, on all GPUs together.")]
DispatchOption = Annotated[
    Dispatch,
    typer.Option(
        help="How the engine splits an expert's tokens among its copies: evenly, to the "
        "nearest, or as is best for each batch (lp)."
    ),
]
PhaseOption = Annotated[
    Phase | None,
    typer.Option(help="The tokens of the trace to use. Default: decode, if it has any."),
]


@dataclass
class LayoutOptions:
    """The keywords that `placement.plan` and `placement.report` share."""

    slots: Annotated[
        int | None,
        count("The places for one layer's experts on all GPUs. Default: one for each expert."),
    ] = None
    nodes: Annotated[
        int | None,
        count(
            "The number of nodes. Default: that of --current. Without one, the plan "
            "assumes one node, and the estimate of time 8 GPUs on each."
        ),
    ] = None
    groups: Groups = 1
    batch_size: BatchSize = 32
    dispatch: DispatchOption = Dispatch.even
    phase: PhaseOption = None
    current: Annotated[
        Path | None, typer.Option(help="The plan that runs now. Default: the experts in order.")
    ] = None
    max_moves: Annotated[
        int | None, count("The most experts of a layer that may move to another GPU.", 0)
    ] = None
    objective: Annotated[
        PlanObjective, typer.Option(help="Lower the busiest GPU's load, or the estimated time.")
    ] = PlanObjective.load

    def read(
        self, traces: list[Path], gpus: int | None, reading: "TraceOptions", timing: "TimeOptions"
    ) -> "tuple[Trace, dict[str, Any]]":
        """Returns the trace and the keywords. The plan in force gives the sizes that it has."""
        from ctx2lora.placement import Plan

        keywords = asdict(self) | {"time_model": timing.model(self.nodes)}
        if self.current is None:
            return reading.read(traces), keywords | {"gpus": gpus or 8, "nodes": self.nodes or 1}
        current = Plan.load(self.current, gpus=gpus, nodes=self.nodes)
        keywords |= {"current": current, "gpus": current.gpus, "nodes": current.nodes}
        return reading.read(traces, current.experts), keywords


@dataclass
class TraceOptions:
    model: Annotated[
        str | None, typer.Option(help="A hub id or folder whose config gives the model's sizes.")
    ] = None
    experts: Annotated[
        int | None,
        count(
            "The experts in a layer. Default: what the trace or --model says, or the "
            "highest id plus one."
        ),
    ] = None
    first_layer: Annotated[
        int | None, count("The model's index of the trace's first layer.", 0)
    ] = None
    model_layers: Annotated[
        int | None, count("The model's number of layers, with the dense ones.")
    ] = None
    top_k: Annotated[
        int | None, count("The experts that a token chooses, if the trace does not say.")
    ] = None
    recorded_under: Annotated[
        Path | None, typer.Option(help="The plan that ran while TensorRT-LLM recorded this trace.")
    ] = None
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Name damaged records and go on.")
    ] = False

    def read(self, paths: list[Path], experts: int | None = None) -> "Trace":
        """`experts` is from a plan or another trace: a short trace may never use the last one."""
        from ctx2lora.placement import Trace
        from ctx2lora.placement.plans.plan import read_layout

        options: dict[str, Any] = asdict(self) | {"experts": self.experts or experts}
        if self.recorded_under is not None:
            options["recorded_under"] = read_layout(self.recorded_under)
        with activity() as show:
            trace = Trace.load(*paths, **options, progress=lambda name: show(f"Reading {name}"))
        for note in trace.notes:
            notice(note)
        return trace


@dataclass
class TimeOptions:
    card: Annotated[
        str,
        typer.Option(
            help="The GPU to estimate times for: a100, h100, h200, h800, h20, b200 or mi300x."
        ),
    ] = "h100"
    hidden: Annotated[int | None, count("The model's width. Default: that of --model.")] = None
    intermediate: Annotated[int | None, count("An expert's width. Default: that of --model.")] = (
        None
    )
    dtype: Annotated[
        str | None,
        typer.Option(help="The dtype of the experts' weights, such as bfloat16, fp8 or int4."),
    ] = None
    memory_bandwidth: Annotated[
        float | None, typer.Option(help="A GPU's memory bandwidth in GB/s. Default: the card's.")
    ] = None
    tflops: Annotated[
        float | None,
        typer.Option(help="A GPU's peak TFLOP/s in the experts' dtype. Default: the card's."),
    ] = None
    link_bandwidth: Annotated[
        float | None, typer.Option(help="The GB/s one way within a node. Default: the card's.")
    ] = None
    network_bandwidth: Annotated[
        float | None, typer.Option(help="The GB/s one way between nodes. Default: the card's.")
    ] = None
    latency: Annotated[float, typer.Option(help="The microseconds to start an all-to-all.")] = 10.0
    launch: Annotated[float, typer.Option(help="The microseconds to launch a layer's experts.")] = (
        20.0
    )
    memory_share: Annotated[
        float, typer.Option(help="The share of the memory bandwidth that kernels reach.")
    ] = 0.8
    compute_share: Annotated[
        float, typer.Option(help="The share of the peak TFLOP/s that kernels reach.")
    ] = 0.6
    tile: Annotated[int, count("An expert's tokens are rounded up to a multiple of this.")] = 64

    def model(self, nodes: int | None) -> "TimeModel":
        """A plan has one node by default, so the estimate has to be told if the user meant that."""
        from ctx2lora.placement import TimeModel

        return TimeModel(**asdict(self), nodes=1 if nodes == 1 else None)


@dataclass
class MeasureOptions:
    measure: Annotated[
        bool,
        typer.Option(
            "--measure",
            help="Time the experts on this machine for a minute, in place of an estimate.",
        ),
    ] = False
    device: Annotated[
        str | None, typer.Option(help="The device for --measure. Default: a GPU if there is one.")
    ] = None

    def checked_device(self) -> "torch.device | None":
        if self.device is not None and not self.measure:
            raise Ctx2LoraError("--device needs --measure")
        return start_torch(self.device) if self.measure else None

    def activity(self) -> AbstractContextManager[Callable[[str], None]]:
        """Measuring takes long enough to show its progress in a log too."""
        return activity(log_every=10) if self.measure else activity()


def groups_for(context: typer.Context, trace: "Trace", nodes: int) -> int:
    """As in EPLB, the model's groups count only if they divide among the nodes."""
    model = trace.model
    if is_given(context, "groups") or model is None or nodes == 1 or model.groups % nodes:
        return int(context.params["groups"])
    notice(f"Each of the model's {model.groups} groups stays on one node; --groups 1 frees them.")
    return model.groups


def check_output(output: Path, traces: list[Path]) -> None:
    """Refuses a bad output before the work, which may take minutes."""
    from ctx2lora.placement.traces.sources import FILE_SUFFIXES

    if (output := user_path(output).resolve()).is_dir():
        raise Ctx2LoraError(f"{output} is a folder; name a file")
    for trace in (user_path(each).resolve() for each in traces):
        if output.exists() and trace.exists() and output.samefile(trace):
            raise Ctx2LoraError(f"{output} is the trace; name another output")
        if trace in output.parents and output.name.lower().endswith(FILE_SUFFIXES):
            raise Ctx2LoraError(f"{output} would be read as part of the trace; name another output")
