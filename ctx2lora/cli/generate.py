"""`ctx2lora generate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.cli.console import as_text, progress
from ctx2lora.cli.loading import LoadOptions, load_base, with_adapters
from ctx2lora.cli.option_groups import with_groups
from ctx2lora.cli.options import (
    MODEL_HELP,
    AdaptersOption,
    ChunkTokensOption,
    JsonOption,
    parse_adapters,
)
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.files import read_text
from ctx2lora.io.prompts import BASE_NAME, checked_prompt, read_prompts


@with_groups
def generate(
    *,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    adapter: AdaptersOption = None,
    document: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="Turn this text file into an adapter that is named after it. Repeatable.",
        ),
    ] = None,
    hypernetwork: Annotated[
        str | None, typer.Option(help="The checkpoint that turns documents into adapters.")
    ] = None,
    chunk_tokens: ChunkTokensOption = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="A prompt, which each adapter answers. Repeatable."),
    ] = None,
    use: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Use only this adapter for --prompt; __base__ is the base model. Repeatable.",
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(
            help="A table with the columns prompt and adapter: JSON lines, CSV, TSV or parquet."
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 64,
    batch_size: Annotated[int, typer.Option(min=1, help="The most prompts in one step.")] = 32,
    temperature: Annotated[
        float, typer.Option(min=0, help="The temperature of sampling; 0 is greedy.")
    ] = 0.0,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="Sample from this share of the probability.")
    ] = 1.0,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="The seed of sampling.")
    ] = None,
    chat: Annotated[
        bool, typer.Option(help="Use the model's chat template, if it has one.")
    ] = True,
    load: LoadOptions,
    as_json: JsonOption = False,
) -> None:
    """Answer prompts, each with its own adapter."""
    sources = parse_adapters(adapter or [])
    documents = {path.stem: path for path in document or []}
    adapters = [*sources, *documents]
    if len(set(adapters)) < len(sources) + len(document or []):
        raise Ctx2LoraError("a document's name is that of another, or of an adapter")
    if bool(documents) != (hypernetwork is not None):
        raise Ctx2LoraError("--document and --hypernetwork go together")
    texts = {name: read_text(path) for name, path in documents.items()}
    if (prompts is None) == (not prompt):
        raise Ctx2LoraError("give either --prompt TEXT or --prompts FILE")
    if prompts is not None and use:
        raise Ctx2LoraError("--use goes with --prompt; a file names each prompt's adapter")
    if top_p != 1 and not temperature:
        raise Ctx2LoraError("--top-p needs a --temperature above 0")
    if prompts is not None:
        requests = read_prompts(prompts, adapters)
    else:
        names = use or list(adapters) or [BASE_NAME]
        requests = [checked_prompt(text, name, adapters) for text in prompt or [] for name in names]

    base, hyper = load_base(model, hypernetwork, load)
    from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
    from ctx2lora.engine.encoder_decoder import EncoderDecoderEngine
    from ctx2lora.engine.engine import Engine

    wrapper, tokenizer = with_adapters(base, sources), load_tokenizer(base)
    if hyper is not None:
        for name, text in texts.items():
            with prefixed(str(documents[name])):
                wrapper.load_adapter(hyper.adapter(text, chunk_tokens=chunk_tokens), name)
    engine_class = EncoderDecoderEngine if base.config.is_encoder_decoder else Engine
    engine = engine_class(wrapper, tokenizer, batch_size=batch_size)
    bar = iter(progress(requests, "Generating"))
    next(bar)

    def show(index: int, answer: str) -> None:
        text, name = requests[index]
        if as_json:
            record = {
                "prompt": text,
                "adapter": None if name == BASE_NAME else name,
                "text": answer,
            }
            print(json.dumps(record), flush=True)
        else:
            print(as_text(f"[{name}] {text}\n{answer.strip()}\n"), flush=True)
        next(bar, None)

    engine.answer(
        requests,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        chat=chat,
        on_answer=show,
    )
