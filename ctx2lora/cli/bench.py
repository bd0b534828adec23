import json
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Column, Table

from ctx2lora.bench import SMALL_MODEL
from ctx2lora.cli.console import activity, announce, as_text, console, print_table, progress
from ctx2lora.cli.options import (
    MODEL_HELP,
    ActivationsOption,
    DeviceOption,
    Dtype,
    JsonOption,
    QuantizeOption,
    start_torch,
)
from ctx2lora.errors import Ctx2LoraError

if TYPE_CHECKING:
    from ctx2lora.bench.report import Report
    from ctx2lora.bench.targets import Target

app = typer.Typer(help="Time the kernels against their peers and the roofline.")


def _picture(path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("the name must end in .png, .svg or .pdf")
    return path


PlotOption = Annotated[
    Path | None, typer.Option(callback=_picture, help="Draw the results into this file.")
]
RoundsOption = Annotated[int, typer.Option(min=1, help="How often each peer is timed.")]


@app.command()
def lora(
    shape: Annotated[
        list[str] | None,
        typer.Option(help="Such as smollm2-up or mistral-down. Repeatable. Default: all."),
    ] = None,
    lowra: Annotated[
        Path | None, typer.Option(help="A subset of LoWRA-Bench, in place of random weights.")
    ] = None,
    delta_only: Annotated[
        bool, typer.Option("--delta-only", help="Leave out the base product.")
    ] = False,
    dtype: Dtype = Dtype.bfloat16,
    device: DeviceOption = None,
    rounds: RoundsOption = 7,
    as_json: JsonOption = False,
    plot: PlotOption = None,
) -> None:
    """The batched LoRA op on one layer."""
    if lowra is not None and shape:
        raise typer.BadParameter("--lowra brings its own shapes")
    target = start_torch(device)
    from ctx2lora.bench.lora import run as on_shapes
    from ctx2lora.bench.lowra import run as on_subset

    run = partial(on_shapes, shape or []) if lowra is None else partial(on_subset, lowra)
    report = run(
        dtype=dtype.resolve(),
        device=target,
        delta_only=delta_only,
        rounds=rounds,
        progress=progress,
    )
    _show(report, as_json, plot)


@app.command()
def moe(
    shape: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: granite and qwen3-30b-a3b.")
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Repeatable. Default: 1, 8 and 128.")
    ] = None,
    dtype: Dtype = Dtype.bfloat16,
    device: DeviceOption = None,
    rounds: RoundsOption = 7,
    as_json: JsonOption = False,
    plot: PlotOption = None,
) -> None:
    """The routing, sorting and expert ops on one layer."""
    target = start_torch(device)
    from ctx2lora.bench.moe import run

    report = run(
        shape or [],
        tokens or [1, 8, 128],
        dtype=dtype.resolve(),
        device=target,
        rounds=rounds,
        progress=progress,
    )
    _show(report, as_json, plot)


@app.command()
def model(
    model: Annotated[
        str | None, typer.Argument(help=f"{MODEL_HELP} Default: SmolLM2-135M-Instruct.")
    ] = None,
    adapters: Annotated[
        int | None, typer.Option(min=1, help="Random adapters to load. Default: 32, or 8 for MoE.")
    ] = None,
    rank: Annotated[
        int | None, typer.Option(min=1, max=512, help="Default: 16, or 8 for MoE.")
    ] = None,
    batch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROWSxTOKENS",
            help="Repeatable. Default: 1x16, 8x16, 32x16, or 1x128, 8x16 for MoE.",
        ),
    ] = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Compile our decode step; the peers stay eager.")
    ] = False,
    llama_cpp: Annotated[
        bool,
        typer.Option("--llama-cpp", help="Time the engine against llama.cpp, in place of PEFT."),
    ] = False,
    dtype: Dtype = Dtype.bfloat16,
    quantize: QuantizeOption = None,
    activations: ActivationsOption = None,
    device: DeviceOption = None,
    rounds: RoundsOption = 5,
    as_json: JsonOption = False,
    plot: PlotOption = None,
) -> None:
    """Prefill and decode of a whole model, dense or MoE."""
    batches = [_rows_and_tokens(each) for each in batch or []]
    announce("Loading the model and its peers")
    target = start_torch(device)
    from ctx2lora.bench.model import run

    report = run(
        model,
        adapters=adapters,
        rank=rank,
        batches=batches,
        dtype=dtype.resolve(),
        device=target,
        quantize=quantize,
        activations=activations,
        compiled=compiled,
        llama_cpp=llama_cpp,
        rounds=rounds,
        progress=progress,
    )
    _show(report, as_json, plot)


@app.command()
def adapters(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = SMALL_MODEL,
    loads: Annotated[int, typer.Option(min=1, help="Adapters to page through the pool.")] = 10_000,
    dtype: Dtype = Dtype.bfloat16,
    device: DeviceOption = None,
    rounds: RoundsOption = 5,
    as_json: JsonOption = False,
) -> None:
    """Loading adapters, and having thousands of them."""
    target = start_torch(device)
    from ctx2lora.bench.adapter_pool import run

    with activity() as show:
        targets = run(model, dtype.resolve(), target, loads, rounds, show)
    _show_targets(targets, as_json)


@app.command()
def serve(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = SMALL_MODEL,
    requests: Annotated[int, typer.Option(min=1, help="In the test of endurance.")] = 1000,
    adapters: Annotated[int, typer.Option(min=1, help="In the folder.")] = 1000,
    rate: Annotated[
        float | None, typer.Option(min=0.01, help="Arrivals a second. Default: half the most.")
    ] = None,
    dtype: Dtype = Dtype.bfloat16,
    device: DeviceOption = None,
    rounds: RoundsOption = 3,
    as_json: JsonOption = False,
) -> None:
    """The server under load, on loopback."""
    target = start_torch(device)
    from ctx2lora.bench.serving import run

    with activity() as show:
        targets = run(model, dtype.resolve(), target, requests, rounds, adapters, rate, show)
    _show_targets(targets, as_json)


@app.command()
def vllm(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = SMALL_MODEL,
    rows: Annotated[
        list[int] | None, typer.Option(min=1, help="Repeatable. Default: 1, 8 and 32.")
    ] = None,
    dtype: Dtype = Dtype.bfloat16,
    rounds: RoundsOption = 5,
    as_json: JsonOption = False,
) -> None:
    """A decode step inside vLLM, with our LoRA kernels and with its own."""
    from ctx2lora.bench.vllm_engine import run

    with activity() as show:
        targets = run(model, rows or [1, 8, 32], dtype.resolve(), rounds, show)
    _show_targets(targets, as_json)


@app.command()
def doc(
    checkpoint: Annotated[str | None, typer.Argument(help="Default: the demonstration.")] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Repeatable. Default: 1000 and 10000.")
    ] = None,
    dtype: Dtype = Dtype.bfloat16,
    device: DeviceOption = None,
    rounds: RoundsOption = 3,
    as_json: JsonOption = False,
) -> None:
    """Turning a document into an adapter, against keeping it in the prompt."""
    target = start_torch(device)
    from ctx2lora.bench.documents import run
    from ctx2lora.bench.needles import CHECKPOINT

    with activity() as show:
        lengths = tokens or [1000, 10_000]
        targets = run(checkpoint or str(CHECKPOINT), lengths, dtype.resolve(), target, rounds, show)
    _show_targets(targets, as_json)


@app.command()
def distill(
    data: Annotated[Path, typer.Argument(help="Documents with questions and answers.")],
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    documents: Annotated[int, typer.Option(min=2, help="How many, evenly spaced.")] = 8,
    skip: Annotated[int, typer.Option(min=0, help="Leave out the first rows.")] = 0,
    device: DeviceOption = None,
    rounds: RoundsOption = 3,
    as_json: JsonOption = False,
) -> None:
    """What distillation learns and keeps, and its speed against PEFT."""
    from ctx2lora.hypernet.documents import read_documents

    if len(rows := list(read_documents(data, need_responses=True))[skip:]) < documents:
        raise Ctx2LoraError(f"{data} has {len(rows)} documents after {skip}, not {documents}")
    target = start_torch(device)
    from ctx2lora.bench.distillation import run

    chosen = [rows[number * len(rows) // documents] for number in range(documents)]
    with activity(log_every=30) as show:
        targets = run(model, chosen, target, rounds, show)
    _show_targets(targets, as_json)


@app.command()
def placement(
    counts: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Traces to plan on as well. Two counts of one shape are two workloads."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="A MoE model to time recording on.")] = None,
    as_json: JsonOption = False,
) -> None:
    """The planner against EPLB, its estimates of time, and what reading and recording cost."""
    from ctx2lora.bench.placement import run

    with activity() as show:
        targets = run(counts or [], model, show)
    _show_targets(targets, as_json)


def _rows_and_tokens(batch: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", batch)) is None:
        raise typer.BadParameter(f"--batch takes ROWSxTOKENS, such as 8x16, not {batch!r}")
    return int(match[1]), int(match[2])


def _show(report: "Report", as_json: bool, plot: Path | None) -> None:
    if as_json:
        print(json.dumps(report.as_dict(), indent=2))
    else:
        _print_tables(report)
    if plot is not None:
        report.plot(plot)


def _print_tables(report: "Report") -> None:
    out, machine, (ours, *peers) = console(), report.machine, report.peers
    out.print(as_text(report.title), style="bold")
    out.print(
        f"{machine.device}; back end {machine.backend}; measured "
        f"{machine.gigabytes_per_second:,.0f} GB/s and {machine.gigaflops_per_second:,.0f} GFLOP/s"
    )
    columns = [Column(name, justify="right") for name in (f"{ours} ms", "of roofline", *peers)]
    table = Table(
        "workload",
        *columns,
        box=box.SIMPLE_HEAD,
        caption="Peers: their time over ours, at their fastest variant.",
    )
    for result in report.results:
        milliseconds = result.timings[ours].milliseconds
        timings = (result.timings.get(peer) for peer in peers)
        cells = [f"{t.times_ours:.2f}x {t.variant}" if t else "" for t in timings]
        table.add_row(
            result.workload,
            f"{milliseconds:,.4g}",
            f"{report.share_of_roofline(result):.0%}",
            *cells,
        )
    out.print(table)
    if report.targets:
        _show_targets(report.targets, as_json=False)


def _show_targets(targets: "list[Target]", as_json: bool) -> None:
    if as_json:
        print(json.dumps([asdict(target) for target in targets], indent=2))
        return
    rows = (
        [
            target.name,
            f"{target.measured:.5g}",
            ""
            if target.goal is None
            else f"{'at most' if target.is_upper_limit else 'at least'} {target.goal:.5g}",
            {True: "met", False: "MISSED", None: ""}[target.met],
        ]
        for target in targets
    )
    print_table(["target", "measured", "goal", ""], rows)
