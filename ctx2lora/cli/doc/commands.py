"""The `doc` commands that use and train hypernetworks, and that describe their data."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.cli.console import activity, as_text, print_json, print_table, progress
from ctx2lora.cli.doc.distill import distill
from ctx2lora.cli.doc.evaluate import evaluate
from ctx2lora.cli.loading import LoadOptions, load_hyper
from ctx2lora.cli.option_groups import with_groups
from ctx2lora.cli.options import (
    BaseModelOption,
    ChunkTokensOption,
    Dtype,
    JsonOption,
    count,
    start_torch,
)
from ctx2lora.documents.distill import distilled
from ctx2lora.documents.recipe import Recipe
from ctx2lora.errors import Ctx2LoraError, prefixed, require_choice
from ctx2lora.io.files import read_text, user_path
from ctx2lora.io.writing import adding_to

app = typer.Typer(help="Turn documents into adapters, and train the hypernetworks that do it.")

Checkpoint = Annotated[str, typer.Argument(help="A file, a folder or a hub id.")]
Data = Annotated[Path, typer.Argument(help="JSON lines, CSV, TSV or parquet.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="A folder.")]


class Loss(StrEnum):
    distill = "distill"
    cross_entropy = "cross-entropy"


@app.command()
@with_groups
def internalize(
    *,
    checkpoint: Checkpoint,
    files: Annotated[list[Path], typer.Argument(help="Text files.")],
    output: Output,
    model: BaseModelOption = None,
    chunk_tokens: ChunkTokensOption = None,
    load: LoadOptions,
    as_json: JsonOption = False,
) -> None:
    """Write a PEFT folder for each file, under the file's name."""
    folders = {folder: file for file, folder in distilled.folders_for(files, output).items()}
    for folder in folders:
        if folder.exists():
            raise Ctx2LoraError(f"{folder} exists already")
    texts = [read_text(file) for file in files]

    hyper = load_hyper(checkpoint, model, load)
    for file, text in zip(files, texts, strict=True):
        with prefixed(str(file)):
            hyper.chunks(text, chunk_tokens)
    adapters = hyper.adapters(texts, chunk_tokens=chunk_tokens)
    ranks = {}
    with adding_to(output) as new:  # all or none, so that the same command can be tried again
        for folder, adapter in zip(progress(list(folders), "Reading"), adapters, strict=True):
            adapter.save(new / folder.name)
            ranks[folder] = adapter.config.fields["r"]
    for folder, rank in ranks.items():
        result = {"file": str(folders[folder]), "adapter": str(folder), "rank": rank}
        print(json.dumps(result) if as_json else as_text(f"{folder}: rank {rank}"))


app.command()(distill)


@app.command()
def train(
    model: Annotated[str, typer.Argument(help="The base model: a hub id or a folder.")],
    data: Data,
    output: Output,
    loss: Annotated[
        Loss, typer.Option(help="From the model's own answers, or on the given ones.")
    ] = Loss.distill,
    top_k: Annotated[int, count("Teacher probabilities kept for a token.")] = Recipe.top_k,
    max_answer_tokens: Annotated[int, count("Of the teacher.")] = Recipe.max_answer_tokens,
    module: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: down_proj.")
    ] = None,
    last_layers: Annotated[int | None, count("Adapt only these. Default: all.")] = None,
    rank: Annotated[int, count("For each chunk.")] = Recipe.rank,
    exit_layer: Annotated[
        int | None, count("Encode with this many blocks. Default: a state for each layer.", 0)
    ] = None,
    width: Annotated[int, count("Of the Perceiver.")] = Recipe.width,
    projection_width: Annotated[int | None, count("Default: 4x the model's width.")] = None,
    latents: Annotated[int, count()] = Recipe.latents,
    blocks: Annotated[int, count()] = Recipe.blocks,
    heads: Annotated[int, count()] = Recipe.heads,
    head_size: Annotated[int, count()] = Recipe.head_size,
    chunk_tokens: Annotated[int, count()] = Recipe.chunk_tokens,
    scale_b: Annotated[float, typer.Option(min=0, help="B's first scale.")] = Recipe.scale_b,
    steps: Annotated[int, count()] = Recipe.steps,
    batch_size: Annotated[int, count("Documents a step, on all devices.")] = Recipe.batch_size,
    micro_batch_size: Annotated[int | None, count("Documents at once on a device.")] = None,
    learning_rate: Annotated[float, typer.Option(min=0)] = Recipe.learning_rate,
    warmup: Annotated[int, count("Steps.", 0)] = Recipe.warmup,
    l1: Annotated[float, typer.Option(min=0, help="The weight of the factors' size.")] = Recipe.l1,
    seed: Annotated[int, typer.Option(min=0, max=2**31)] = Recipe.seed,
    save_every: Annotated[int, count("Steps.")] = 100,
    dtype: Annotated[Dtype, typer.Option(help="Of the base model.")] = Dtype.float32,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. Default: a GPU if any.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Train a hypernetwork. The same command goes on after an interruption."""
    given = dict(locals())
    given |= {"loss": loss.value, "modules": tuple(module or Recipe.modules)}
    recipe = Recipe(**{name: given[name] for name in Recipe.__dataclass_fields__})
    require_choice("--device", device or "cpu", ("cpu", "cuda"))
    start_torch(device or "cpu")
    from ctx2lora.documents.hypernet.training import train as run

    with activity(log_every=30) as show:
        summary = run(
            model,
            data,
            user_path(output),
            recipe,
            dtype=dtype.resolve(),
            cpu=device == "cpu",
            save_every=save_every,
            show=show,
        )
    if summary is not None and as_json:
        print_json(summary)
    elif summary is not None:
        print_table(["", ""], ([name.replace("_", " "), f"{v:.6g}"] for name, v in summary.items()))


app.command(name="eval")(evaluate)


@app.command()
def stats(
    data: Data,
    tokenizer: Annotated[str, typer.Option(help="The model whose tokens to count.")],
    histograms: Annotated[Path | None, typer.Option(help="A folder for two PNG files.")] = None,
    responses_below: Annotated[int | None, count("List those with fewer characters.")] = None,
    responses_above: Annotated[int | None, count("List those with more.", 0)] = None,
    contexts_below: Annotated[int | None, count("List those with fewer tokens.")] = None,
    contexts_above: Annotated[int | None, count("List those with more.", 0)] = None,
    as_json: JsonOption = False,
) -> None:
    """The lengths of a data set's responses and contexts."""
    from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
    from ctx2lora.documents.datasets import read_documents
    from ctx2lora.documents.hypernet.lengths import draw_histogram, measure_lengths, summarise

    with activity() as show:
        show("Counting")
        measured = measure_lengths(
            read_documents(data, need_responses=False), load_tokenizer(tokenizer)
        )
    bounds = ((responses_below, responses_above), (contexts_below, contexts_above))
    summaries = {}
    for (name, lengths), limits in zip(measured.items(), bounds, strict=True):
        if not lengths:  # data for distillation needs no responses
            continue
        summaries[name] = summarise(lengths, *limits)
        if histograms is not None:
            draw_histogram(lengths, name, histograms / f"{name}.png")
    if as_json:
        print_json(summaries)
        return
    columns = ["count", "mean", "deviation", "minimum", "maximum"]
    print_table(
        ["", *columns],
        ([n.replace("_", " "), *(round(s[c], 1) for c in columns)] for n, s in summaries.items()),
    )
    for name, summary in summaries.items():
        for each in summary["below"] + summary["above"]:
            length = f"{each['length']} {name.replace('_', ' ')}"
            print(as_text(f"{each['place']}: {length}: {each['text']!r}"))
