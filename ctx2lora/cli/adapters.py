"""`ctx2lora adapters`: inspecting an adapter, and importing LoWRA-Bench."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.cli.console import as_text, print_json, progress
from ctx2lora.cli.options import JsonOption

app = typer.Typer(help="Look into adapters, and convert them.")


@app.command()
def inspect(
    source: Annotated[str, typer.Argument(help="A folder, or owner/name[/subfolder][@revision].")],
    model: Annotated[
        str | None,
        typer.Option(help="The model to try it on. Default: the one that the adapter names."),
    ] = None,
    as_json: JsonOption = False,
) -> int:
    """Show an adapter's sizes, and whether it can be served."""
    from ctx2lora.model.inspecting import inspect_adapter

    found = inspect_adapter(source, model)
    if as_json:
        print_json(found)
    else:
        for name, value in found.items():
            if name == "servable" or value not in (None, []):
                print(as_text(f"{name.replace('_', ' '):15}{_shown(value)}"))
    return int(found["servable"] is False)


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} x{count}" for name, count in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if value is None or isinstance(value, bool):
        return {None: "unknown", True: "yes", False: "no"}[value]
    return f"{value:,}" if isinstance(value, int) else str(value)


@app.command()
def import_lowra(
    subset: Annotated[Path, typer.Argument(help="A subset's folder of parquet files.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder for the adapters.")],
    as_json: JsonOption = False,
) -> None:
    """Turn a subset of LoWRA-Bench into PEFT folders."""
    from ctx2lora.adapters.lowra import import_subset

    folders = import_subset(subset, output, lambda items: progress(items, "Importing"))
    names = list(map(str, folders))
    print(json.dumps(names, indent=2) if as_json else as_text("\n".join(names)))
