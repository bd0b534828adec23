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

app = typer.Typer(help="Turn documents into adapters.")

Checkpoint = Annotated[str, typer.Argument(help="A hypernetwork's file, folder or hub id.")]
Data = Annotated[
    Path,
    typer.Argument(
        help="A table with the columns context, prompt and response: JSON lines, CSV, "
        "TSV or parquet."
    ),
]
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")]


class Loss(StrEnum):
    distill = "distill"
    cross_entropy = "cross-entropy"


@app.command()
@with_groups
def internalize(
    *,
    checkpoint: Checkpoint,
    files: Annotated[list[Path], typer.Argument(help="The documents, as text files.")],
    output: Output,
    model: BaseModelOption = None,
    chunk_tokens: ChunkTokensOption = None,
    load: LoadOptions,
    as_json: JsonOption = False,
) -> None:
    """Turn text files into adapters, with a hypernetwork."""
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
        Loss,
        typer.Option(
            help="Imitate the model with the document in view, or learn the given responses."
        ),
    ] = Loss.distill,
    top_k: Annotated[
        int, count("The likeliest tokens to imitate at each position.")
    ] = Recipe.top_k,
    max_answer_tokens: Annotated[
        int, count("The most tokens in an answer that is imitated.")
    ] = Recipe.max_answer_tokens,
    module: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", help="The name of a layer to adapt. Repeatable. Default: down_proj."
        ),
    ] = None,
    last_layers: Annotated[
        int | None, count("Adapt only this many of the last layers. Default: all.")
    ] = None,
    rank: Annotated[int, count("The rank that each chunk adds to an adapter.")] = Recipe.rank,
    exit_layer: Annotated[
        int | None,
        count(
            "Read documents with only this many of the model's layers. Default: every "
            "layer, each of which feeds its own factors.",
            0,
        ),
    ] = None,
    width: Annotated[int, count("The width of the hypernetwork's Perceiver.")] = Recipe.width,
    projection_width: Annotated[
        int | None, count("The width of its input projection. Default: 4 times the model's.")
    ] = None,
    latents: Annotated[int, count("The Perceiver's number of latents.")] = Recipe.latents,
    blocks: Annotated[int, count("The Perceiver's number of blocks.")] = Recipe.blocks,
    heads: Annotated[int, count("The Perceiver's number of heads.")] = Recipe.heads,
    head_size: Annotated[int, count("The size of one of those heads.")] = Recipe.head_size,
    chunk_tokens: Annotated[
        int, count("The most tokens in a chunk of a document.")
    ] = Recipe.chunk_tokens,
    scale_b: Annotated[
        float, typer.Option(min=0, help="The first value of the learnt scale of the factor B.")
    ] = Recipe.scale_b,
    steps: Annotated[int, count("The optimiser's number of steps.")] = Recipe.steps,
    batch_size: Annotated[
        int, count("The documents in a step, on all devices together.")
    ] = Recipe.batch_size,
    micro_batch_size: Annotated[
        int | None, count("The documents that one device takes at once.")
    ] = None,
    learning_rate: Annotated[
        float, typer.Option(min=0, help="The learning rate after the warm-up.")
    ] = Recipe.learning_rate,
    warmup: Annotated[int, count("The steps of the warm-up.", 0)] = Recipe.warmup,
    l1: Annotated[
        float, typer.Option(min=0, help="The weight of the L1 penalty on the factors.")
    ] = Recipe.l1,
    seed: Annotated[
        int,
        typer.Option(
            min=0, max=2**31, help="The seed of the first weights and of the data's order."
        ),
    ] = Recipe.seed,
    save_every: Annotated[
        int, count("Save after this many steps, so that a run can resume.")
    ] = 100,
    dtype: Annotated[
        Dtype, typer.Option(help="The dtype to run the base model in.")
    ] = Dtype.float32,
    device: Annotated[
        str | None, typer.Option(help="Either cpu or cuda. Default: cuda if there is a GPU.")
    ] = None,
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
    histograms: Annotated[
        Path | None, typer.Option(help="Draw two histograms into this folder.")
    ] = None,
    responses_below: Annotated[
        int | None, count("List the responses with fewer characters.")
    ] = None,
    responses_above: Annotated[
        int | None, count("List the responses with more characters.", 0)
    ] = None,
    contexts_below: Annotated[int | None, count("List the contexts with fewer tokens.")] = None,
    contexts_above: Annotated[int | None, count("List the contexts with more tokens.", 0)] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the lengths of a data set's responses and contexts."""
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
