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

app = typer.Typer(help="Time your kernels and ours.")
SIZES = "A size is a number, a list such as 1,8,32, or a range such as 1..64, which doubles."
app.command(epilog=SIZES)(ops.lora)
app.command(epilog=SIZES)(ops.moe)
app.command(epilog=SIZES)(ops.attention)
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
            min=1,
            help="The number of random adapters. Default: 32, 8 for MoE, or 16 for an encoder.",
        ),
    ] = None,
    rank: Annotated[
        int | None,
        typer.Option(min=1, max=512, help="The adapters' rank. Default: 16, or 8 for MoE."),
    ] = None,
    batch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROWSxTOKENS",
            help="A batch of prompts. Repeatable. Default: 1x16, 8x16 and 32x16; for MoE "
            "1x128 and 8x16; for an encoder 16x12 and 16x128.",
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
    """Time a whole model against PEFT, llama.cpp or OpenVINO."""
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
    """Time training many adapters at once, against PEFT."""
    from ctx2lora.bench.models.training import run

    options.list_targets(partial(run, model), rounds)


@app.command()
@with_groups
def adapters(
    options: RunOptions,
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = SMALL_MODEL,
    loads: Annotated[
        int, typer.Option(min=1, help="The number of adapters to page through the pool.")
    ] = 10_000,
    rounds: RoundsOption = 5,
) -> None:
    """Time loading adapters, and having thousands."""
    from ctx2lora.bench.serving.adapter_pool import run

    options.list_targets(partial(run, model, loads), rounds)


@app.command()
@with_groups
def serve(
    options: RunOptions,
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = SMALL_MODEL,
    requests: Annotated[
        int, typer.Option(min=1, help="The number of mixed requests in the endurance test.")
    ] = 1000,
    adapters: Annotated[
        int, typer.Option(min=1, help="The number of adapters in the served folder.")
    ] = 1000,
    rate: Annotated[
        float | None,
        typer.Option(
            min=0.01, help="The arrivals a second. Default: half of what the server can take."
        ),
    ] = None,
    rounds: RoundsOption = 3,
) -> None:
    """Time the server under load, on loopback."""
    from ctx2lora.bench.serving.throughput import run

    options.list_targets(partial(run, model, requests, adapters, rate), rounds)


@app.command()
@with_groups
def host(options: RunOptions, rounds: RoundsOption = 5) -> None:
    """Time the host's work for a GPU step. This needs no GPU."""
    from ctx2lora.bench.gpu.host_work import run

    options.list_targets(run, rounds)


@app.command()
def vllm(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = SMALL_MODEL,
    rows: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N", min=1, help="The rows in a batch. Repeatable. Default: 1, 8 and 32."
        ),
    ] = None,
    dtype: Annotated[
        Dtype,
        typer.Option(
            help="The model's dtype. With AVX2 alone, vLLM emulates bfloat16, so use float32."
        ),
    ] = Dtype.bfloat16,
    rounds: RoundsOption = 5,
    as_json: JsonOption = False,
) -> None:
    """Time a decode step in vLLM, with and without our kernels."""
    from ctx2lora.bench.models.vllm_engine import run

    with activity() as say:
        report = run(model, rows or [1, 8, 32], dtype.resolve(), rounds, say)
    show(report, as_json)


@app.command()
@with_groups
def doc(
    options: RunOptions,
    checkpoint: Annotated[
        str | None, typer.Argument(help="A hypernetwork. Default: the demonstration.")
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N", min=1, help="A document's length. Repeatable. Default: 1000 and 10000."
        ),
    ] = None,
    rounds: RoundsOption = 3,
) -> None:
    """Time a hypernetwork, against the document in the prompt."""
    from ctx2lora.bench.documents.hypernetwork import run
    from ctx2lora.bench.documents.needles import CHECKPOINT

    options.list_targets(
        partial(run, checkpoint or str(CHECKPOINT), tokens or [1000, 10_000]), rounds
    )


@app.command()
def distill(
    data: Annotated[Path, typer.Argument(help="Documents with questions and answers.")],
    model: Annotated[
        str, typer.Option(help="The model to distil into.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    documents: Annotated[
        int, typer.Option(min=2, help="Take this many documents, evenly spaced.")
    ] = 8,
    skip: Annotated[int, typer.Option(min=0, help="Leave out this many rows at the start.")] = 0,
    device: DeviceOption = None,
    rounds: RoundsOption = 3,
    as_json: JsonOption = False,
) -> None:
    """Measure what distillation learns, and its speed."""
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
            help="More traces to plan on. If two files of counts have the same shape, each "
            "is planned on and scored on the other."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="A MoE model to time recording on.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the planner with EPLB, and time it."""
    from ctx2lora.bench.placement.suite import run

    with activity() as say:
        report = run(counts or [], model, say)
    show(report, as_json, is_a_list=True)


def _rows_and_tokens(batch: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", batch)) is None:
        raise typer.BadParameter(f"--batch takes ROWSxTOKENS, such as 8x16, not {batch!r}")
    return int(match[1]), int(match[2])
