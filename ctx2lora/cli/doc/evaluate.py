"""`ctx2lora doc eval`: how well adapters answer questions on their documents."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from ctx2lora.cli.console import notice, print_json, print_table, progress
from ctx2lora.cli.loading import LoadOptions, load_base, load_hyper
from ctx2lora.cli.option_groups import with_groups
from ctx2lora.cli.options import BaseModelOption, ChunkTokensOption, JsonOption
from ctx2lora.documents.distill import distilled
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.files import user_path

if TYPE_CHECKING:
    from ctx2lora import Adapter
    from ctx2lora.documents.datasets import Document


class _Adapters(NamedTuple):
    model: Any
    documents: "list[Document]"
    chunks: list[int]
    make_adapters: "Callable[[Sequence[str]], Iterable[Adapter]]"


@with_groups
def evaluate(
    *,
    checkpoint: Annotated[
        str, typer.Argument(help="A hypernetwork, or the folder that `doc distill` wrote to.")
    ],
    data: Annotated[
        Path, typer.Argument(help="A table with the columns context, prompt and response.")
    ],
    model: BaseModelOption = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Score only this many documents.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 64,
    batch_size: Annotated[int, typer.Option(min=1, help="The most questions in one step.")] = 32,
    chunk_tokens: ChunkTokensOption = None,
    load: LoadOptions,
    as_json: JsonOption = False,
) -> None:
    """Score documents' adapters against three controls."""
    from ctx2lora.documents.datasets import read_documents

    documents = list(islice(read_documents(data, need_responses=True), limit))
    if (user_path(checkpoint) / distilled.ORIGIN_FILE).exists():
        raise Ctx2LoraError(f"{checkpoint} is one adapter; name the folder that holds it")
    if origins := distilled.distilled_in(Path(checkpoint)):
        if chunk_tokens is not None:
            raise Ctx2LoraError("--chunk-tokens is for a hypernetwork")
        source = _from_folder(origins, documents, model, load)
    else:
        source = _from_hypernetwork(checkpoint, documents, model, chunk_tokens, load)
    from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
    from ctx2lora.documents import evaluation
    from ctx2lora.documents.distill.distillation import NO_THOUGHTS
    from ctx2lora.engine.engine import Engine
    from ctx2lora.wrapper import MultiLoraModel

    asked = evaluation.ask(
        source.make_adapters,
        Engine(MultiLoraModel(source.model), load_tokenizer(source.model), batch_size=batch_size),
        source.documents,
        batch_size=batch_size,
        max_new_tokens=max_new_tokens,
        template_options=NO_THOUGHTS if origins else None,
        progress=lambda items: progress(items, "Answering"),
    )
    rows = evaluation.summary(list(asked), source.chunks)
    if as_json:
        print_json(rows)
        return
    pieces = "sections" if origins else "chunks"
    print_table(
        ["answered with", pieces, "questions", "exact", "ROUGE-L", "recall"],
        (
            [condition, row["chunks"], row["questions"], *_cells(row[condition])]
            for row in rows
            for condition in evaluation.CONDITIONS
        ),
    )


def _cells(scores: dict[str, float] | None) -> list[str]:
    if not scores:
        return ["too long", "", ""]
    return [f"{scores['exact']:.1%}", f"{scores['rouge_l']:.2f}", f"{scores['recall']:.2f}"]


def _from_hypernetwork(
    checkpoint: str,
    documents: "list[Document]",
    model: str | None,
    chunk_tokens: int | None,
    load: LoadOptions,
) -> _Adapters:
    hyper, chunks = load_hyper(checkpoint, model, load), []
    for document in documents:
        with prefixed(document.place):
            chunks.append(len(hyper.chunks(document.context, chunk_tokens)))
    make_adapters = partial(hyper.adapters, chunk_tokens=chunk_tokens)
    return _Adapters(hyper.base_model, documents, chunks, make_adapters)


def _from_folder(
    origins: dict[Path, dict[str, Any]],
    documents: "list[Document]",
    model: str | None,
    load: LoadOptions,
) -> _Adapters:
    """An adapter is found by its document's text."""
    wanted = {distilled.text_digest(each.context) for each in documents}
    found: dict[str, Path] = {}
    for folder, origin in origins.items():
        digest = origin["document"]
        if digest in wanted and found.setdefault(digest, folder) != folder:
            raise Ctx2LoraError(f"{found[digest]} and {folder} are of one document; keep one")
    if not found:
        raise Ctx2LoraError("none of the adapters was made from a context in the data")

    def find_folder(text: str) -> Path:
        return found[distilled.text_digest(text)]

    def make_adapters(texts: Sequence[str]) -> "Iterator[Adapter]":
        from ctx2lora import Adapter

        return (Adapter.load(find_folder(text)) for text in texts)

    kept = [each for each in documents if distilled.text_digest(each.context) in found]
    if len(kept) < len(documents):
        notice(f"Left out documents that have no adapter: {len(documents) - len(kept)}.")
    bases = {(origins[each]["model"], origins[each].get("quantize")) for each in found.values()}
    if model is None and len(bases) > 1:
        raise Ctx2LoraError("the adapters were made on different models; name one with --model")
    if len(packings := {quantize for _, quantize in bases}) == 1:
        load = replace(load, quantize=load.quantize or packings.pop())
    if model is None:
        model = bases.pop()[0]
        _require_same_weights(model, {folder: origins[folder] for folder in found.values()})
    chunks = [origins[find_folder(each.context)]["sections"] for each in kept]
    return _Adapters(load_base(model, None, load)[0], kept, chunks, make_adapters)


def _require_same_weights(model: str, origins: dict[Path, dict[str, Any]]) -> None:
    from ctx2lora.documents.model_digest import digest_of_weights

    now = digest_of_weights(model)
    if stale := [folder for folder, each in origins.items() if each.get("weights", now) != now]:
        raise Ctx2LoraError(
            f"{stale[0]} was made when {model} had other weights; distil it again, or name the "
            "model to score it on with --model"
        )
