"""`ctx2lora doc distill`: an adapter for each document, by training."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ctx2lora.cli.console import activity, as_text, notice
from ctx2lora.cli.options import (
    MODEL_HELP,
    DeviceOption,
    Dtype,
    JsonOption,
    QuantizeOption,
    start_torch,
)
from ctx2lora.documents.distill import distilled
from ctx2lora.documents.recipe import Distillation
from ctx2lora.errors import Ctx2LoraError, prefixed


def distill(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    documents: Annotated[list[Path], typer.Argument(help="The documents, as text files.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the adapters.")],
    teacher: Annotated[
        str | None, typer.Option(help="A stronger model to write the questions.")
    ] = None,
    questions: Annotated[
        int, typer.Option(help="The questions to write on each section of 320 tokens.")
    ] = Distillation.questions,
    steps: Annotated[
        int, typer.Option(help="The training steps for each section.")
    ] = Distillation.steps,
    rank: Annotated[int, typer.Option(help="The adapters' rank.")] = Distillation.rank,
    learning_rate: Annotated[
        float, typer.Option(help="Adam's rate for a layer 1,024 wide. It is scaled for each layer.")
    ] = Distillation.learning_rate,
    seed: Annotated[
        int, typer.Option(help="The seed of the questions and of the training.")
    ] = Distillation.seed,
    batch_size: Annotated[int, typer.Option(min=1, help="The adapters that train at once.")] = 8,
    dtype: Annotated[
        Dtype | None,
        typer.Option(
            help="The dtype to run the model in. Default: float32 on a CPU, or else the "
            "checkpoint's."
        ),
    ] = None,
    quantize: QuantizeOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train an adapter for each text file, on any model."""
    from ctx2lora.io.locations import lasting_name

    settings = Distillation(rank, questions, steps, learning_rate, seed)
    origin: dict[str, Any] = asdict(settings) | {"quantize": quantize}
    origin |= {"model": lasting_name(model), "teacher": teacher and lasting_name(teacher)}
    folders = distilled.folders_for(documents, output)
    for file in documents:  # a bad one is named before the weights are read
        distilled.read_document(file)
    target = start_torch(device)
    from ctx2lora.documents.model_digest import digest_of_weights

    origin["weights"] = digest_of_weights(model)
    done = {
        file
        for file, folder in folders.items()
        if distilled.is_done(folder, distilled.read_document(file), origin)
    }

    def report(file: Path) -> None:
        result = {"file": str(file), "adapter": str(folders[file]), "rank": rank}
        text = f"{folders[file]}: rank {rank}{', done before' * (file in done)}"
        line = json.dumps(result | {"done_before": file in done}) if as_json else as_text(text)
        print(line, flush=True)

    for file in filter(done.__contains__, documents):
        report(file)
        if "weights" not in distilled.read_origin(folders[file]):
            notice(
                f"{folders[file]} does not record its model's weights; delete it if they changed."
            )
    if not (files := {str(file): file for file in documents if file not in done}):
        return
    from ctx2lora.checkpoints.loading import load_config
    from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
    from ctx2lora.documents.distill.distillation import (
        Distiller,
        default_dtype,
        split_into_sections,
    )
    from ctx2lora.documents.hypernet.hypernetwork import loaded

    tokenizer, config, facts = load_tokenizer(model), load_config(model), {}

    def sections(name: str) -> list[str]:
        """Each file is read again when its turn comes, so that none is held for long."""
        text = distilled.read_document(files[name])
        with prefixed(name):
            parts = split_into_sections(text, tokenizer, config)
        facts[name] = {"document": distilled.text_digest(text), "sections": len(parts)}
        return parts

    for name in files:
        sections(name)
    try:
        folders[documents[0]].parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Ctx2LoraError(f"cannot write {output}: {error.strerror}") from error
    base = loaded(model, dtype or default_dtype(target), target, quantize=quantize)
    writer = None if teacher is None else loaded(teacher, "auto", target)
    with activity(log_every=30) as show:
        distiller = Distiller(base, tokenizer, writer, settings, show)
        inputs = ((name, sections(name)) for name in files)
        for name, adapter in distiller.run(inputs, len(files), batch_size):
            distilled.write_distilled(folders[files[name]], adapter, facts[name] | origin)
            report(files[name])
