"""`ctx2lora demo`: printing what the demonstration finds."""

from dataclasses import asdict
from typing import Annotated

import typer
from rich.table import Table

from ctx2lora.cli.console import announce, as_text, console, print_json
from ctx2lora.cli.options import DeviceOption, JsonOption, start_torch
from ctx2lora.io.prompts import BASE_NAME, checked_prompt


def demo(
    prompt: Annotated[
        str, typer.Option(help="The prompt that each adapter answers.")
    ] = "What is a lighthouse?",
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run three adapters in one batch, and time that against PEFT.

    It also turns four short documents into adapters, and recalls a secret word from each.
    """
    checked_prompt(prompt, None, [])
    announce("Loading the model")
    target = start_torch(device)
    from ctx2lora.diagnostics.demo import Demo

    show = Demo(prompt, target)
    answers, out = show.answers(), console()
    if not as_json:
        table = Table(
            "adapter", "answer", title=as_text(prompt), show_lines=True, width=min(out.width, 100)
        )
        for name, answer in answers.items():
            table.add_row("none" if name == BASE_NAME else name, as_text(answer.strip()))
        out.print(table)

    documents = show.recalled()
    if not as_json:
        title = f"{documents[0]['prompt']} Each row has only its document's adapter."
        table = Table("document", "answer", title=title, show_lines=True, width=min(out.width, 100))
        for document in documents:
            table.add_row(document["context"], as_text(document["answer"]))
        out.print(table)

    announce("Timing the first batch against PEFT")
    timings = show.decode_timings()
    if as_json:
        decode = {peer: asdict(timing) for peer, timing in timings.items()}
        found = {"prompt": prompt, "answers": answers, "documents": documents}
        print_json(found | {"backend": show.backend, "path": show.path, "decode": decode})
        return
    for peer, timing in timings.items():
        rate = 1e3 * len(answers) / timing.milliseconds
        out.print(
            f"{peer:>8}: {timing.milliseconds:6.1f} ms a step, {rate:4.0f} tokens/s"
            f" ({timing.variant})"
        )
    out.print(f"{timings['PEFT'].times_ours:.1f}x PEFT's speed, through the engine and {show.path}")
