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
    list[Path], typer.Argument(help="Files, folders or archives.", metavar="TRACE...")
]
Groups = Annotated[
    int, count("Groups of experts, each kept on one node. Default: those of --model, or 1.")
]
BatchSize = Annotated[int, typer.Option(min=1, help="Tokens in a step, on all GPUs together.")]
DispatchOption = Annotated[
    Dispatch,
    typer.Option(help="Among copies: an even split, the nearest, or the best split of each batch."),
]
PhaseOption = Annotated[Phase | None, typer.Option(help="Default: decode, if there is any.")]


@dataclass
class LayoutOptions:
    """The keywords that `placement.plan` and `placement.report` share."""

    slots: Annotated[int | None, count("In a layer, on all GPUs. Default: no spare ones.")] = None
    nodes: Annotated[
        int | None,
        count(
            "Default: those of --current; else 1 for the plan, and 8 GPUs to a node for its time."
        ),
    ] = None
    groups: Groups = 1
    batch_size: BatchSize = 32
    dispatch: DispatchOption = Dispatch.even
    phase: PhaseOption = None
    current: Annotated[
        Path | None, typer.Option(help="The plan in force. Default: contiguous.")
    ] = None
    max_moves: Annotated[
        int | None, count("Experts that may move to another GPU, in each layer.", 0)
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
    experts: Annotated[int | None, count("Default: stated, or the highest id.")] = None
    first_layer: Annotated[
        int | None, count("The model's number of the trace's first MoE layer.", 0)
    ] = None
    model_layers: Annotated[int | None, count("All layers, dense ones included.")] = None
    top_k: Annotated[int | None, count("Experts a token, if the trace does not say.")] = None
    recorded_under: Annotated[
        Path | None, typer.Option(help="The plan in force while TensorRT-LLM counted its slots.")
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
        str, typer.Option(help="For estimates of time: a100, h100, h200, h800, h20, b200, mi300x.")
    ] = "h100"
    hidden: Annotated[int | None, count("The model's width. Default: that of --model.")] = None
    intermediate: Annotated[int | None, count("An expert's width.")] = None
    dtype: Annotated[
        str | None, typer.Option(help="Of the experts' weights, such as bfloat16, fp8 or int4.")
    ] = None
    memory_bandwidth: Annotated[float | None, typer.Option(help="GB/s. Default: the card's.")] = (
        None
    )
    tflops: Annotated[float | None, typer.Option(help="In that dtype.")] = None
    link_bandwidth: Annotated[float | None, typer.Option(help="GB/s within a node.")] = None
    network_bandwidth: Annotated[float | None, typer.Option(help="GB/s between nodes.")] = None
    latency: Annotated[float, typer.Option(help="Of an all-to-all, in microseconds.")] = 10.0
    launch: Annotated[float, typer.Option(help="Of a layer's experts, in microseconds.")] = 20.0
    memory_share: Annotated[float, typer.Option(help="Of the memory's peak rate.")] = 0.8
    compute_share: Annotated[float, typer.Option(help="Of the peak TFLOP/s.")] = 0.6
    tile: Annotated[int, count("An expert's tokens are rounded up to a multiple of this.")] = 64

    def model(self, nodes: int | None) -> "TimeModel":
        """A plan has one node by default, so the estimate has to be told if the user meant that."""
        from ctx2lora.placement import TimeModel

        return TimeModel(**asdict(self), nodes=1 if nodes == 1 else None)


@dataclass
class MeasureOptions:
    measure: Annotated[
        bool,
        typer.Option("--measure", help="Time each GPU's experts on this machine, in a minute."),
    ] = False
    device: Annotated[
        str | None, typer.Option(help="For --measure. Default: a GPU, if there is one.")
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
