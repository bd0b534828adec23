"""The benchmarks of whole models and of the product's other parts."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.bench import SMALL_MODEL
from ctx2lora.cli.bench import compare, ops
from ctx2lora.cli.bench.options import Harness, RoundsOption, RunOptions
from ctx2lora.cli.bench.output import show
from ctx2lora.cli.console import activity, announce
from ctx2lora.cli.option_groups import with_groups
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

app = typer.Typer(help="Time kernels, ours and yours, against their peers and the roofline.")
app.command()(ops.lora)
app.command()(ops.moe)
app.command()(ops.attention)
app.command()(compare.compare)


@app.command()
@with_groups
def model(
    harness: Harness,
    model: Annotated[
        str | None, typer.Argument(help=f"{MODEL_HELP} Default: SmolLM2-135M-Instruct.")
    ] = None,
    adapters: Annotated[
        int | None,
        typer.Option(
            min=1, help="Random adapters to load. Default: 32, 8 for MoE, 16 for an encoder."
        ),
    ] = None,
    rank: Annotated[
        int | None, typer.Option(min=1, max=512, help="Default: 16, or 8 for MoE.")
    ] = None,
    batch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROWSxTOKENS",
            help="Repeatable. Default: 1x16, 8x16, 32x16; for MoE 1x128, 8x16; for an encoder "
            "16x12, 16x128.",
        ),
    ] = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Compile our decode step; the peers stay eager.")
    ] = False,
    llama_cpp: Annotated[
        bool,
        typer.Option("--llama-cpp", help="Time the engine against llama.cpp, in place of PEFT."),
    ] = False,
    openvino: Annotated[
        bool,
        typer.Option("--openvino", help="Time the engine against OpenVINO, in place of PEFT."),
    ] = False,
    quantize: QuantizeOption = None,
    activations: ActivationsOption = None,
    rounds: RoundsOption = 5,
) -> None:
    """A decoder's prefill and decode, or an encoder's pass. --profile shows where time goes."""
    if llama_cpp and openvino:
        raise typer.BadParameter("give --llama-cpp or --openvino, not both")
    batches = [_rows_and_tokens(each) for each in batch or []]
    announce("Loading the model and its peers")
    from ctx2lora.bench.models.model import run

    measure = partial(
        run,
        model,
        adapters=adapters,
        rank=rank,
        batches=batches,
        quantize=quantize,
        activations=activations,
        compiled=compiled,
        other_engine="llama-cpp" if llama_cpp else "openvino" if openvino else None,
    )
    harness.run(measure, rounds)


@app.command()
@with_groups
def train(
    options: RunOptions,
    model: Annotated[
        str, typer.Argument(help="A hub id or a folder.")
    ] = "HuggingFaceTB/SmolLM2-360M",
    rounds: RoundsOption = 3,
) -> None:
    """Training many adapters in one batch, against PEFT on one after another."""
    from ctx2lora.bench.models.training import run

    options.list_targets(partial(run, model), rounds)


@app.command()
@with_groups
def adapters(
    options: RunOptions,
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = SMALL_MODEL,
    loads: Annotated[int, typer.Option(min=1, help="Adapters to page through the pool.")] = 10_000,
    rounds: RoundsOption = 5,
) -> None:
    """Loading adapters, and having thousands of them."""
    from ctx2lora.bench.serving.adapter_pool import run

    options.list_targets(partial(run, model, loads), rounds)


@app.command()
@with_groups
def serve(
    options: RunOptions,
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = SMALL_MODEL,
    requests: Annotated[int, typer.Option(min=1, help="In the test of endurance.")] = 1000,
    adapters: Annotated[int, typer.Option(min=1, help="In the folder.")] = 1000,
    rate: Annotated[
        float | None, typer.Option(min=0.01, help="Arrivals a second. Default: half the most.")
    ] = None,
    rounds: RoundsOption = 3,
) -> None:
    """The server under load, on loopback."""
    from ctx2lora.bench.serving.throughput import run

    options.list_targets(partial(run, model, requests, adapters, rate), rounds)


@app.command()
@with_groups
def host(options: RunOptions, rounds: RoundsOption = 5) -> None:
    """The host's work for a step on a GPU, with the launches left out. It needs no GPU."""
    from ctx2lora.bench.gpu.host_work import run

    options.list_targets(run, rounds)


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
    from ctx2lora.bench.models.vllm_engine import run

    with activity() as say:
        report = run(model, rows or [1, 8, 32], dtype.resolve(), rounds, say)
    show(report, as_json)


@app.command()
@with_groups
def doc(
    options: RunOptions,
    checkpoint: Annotated[str | None, typer.Argument(help="Default: the demonstration.")] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Repeatable. Default: 1000 and 10000.")
    ] = None,
    rounds: RoundsOption = 3,
) -> None:
    """Turning a document into an adapter, against keeping it in the prompt."""
    from ctx2lora.bench.documents.hypernetwork import run
    from ctx2lora.bench.documents.needles import CHECKPOINT

    options.list_targets(
        partial(run, checkpoint or str(CHECKPOINT), tokens or [1000, 10_000]), rounds
    )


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
    from ctx2lora.documents.datasets import read_documents

    if len(rows := list(read_documents(data, need_responses=True))[skip:]) < documents:
        raise Ctx2LoraError(f"{data} has {len(rows)} documents after {skip}, not {documents}")
    target = start_torch(device)
    from ctx2lora.bench.documents.distillation import run

    chosen = [rows[number * len(rows) // documents] for number in range(documents)]
    with activity(log_every=30) as say:
        report = run(model, chosen, target, rounds, say)
    show(report, as_json)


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
    from ctx2lora.bench.placement.suite import run

    with activity() as say:
        report = run(counts or [], model, say)
    show(report, as_json, is_a_list=True)


def _rows_and_tokens(batch: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", batch)) is None:
        raise typer.BadParameter(f"--batch takes ROWSxTOKENS, such as 8x16, not {batch!r}")
    return int(match[1]), int(match[2])
