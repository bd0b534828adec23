"""`ctx2lora bench compare`: printing what has changed between two saved runs."""

from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.cli.console import notice, print_json, print_table
from ctx2lora.cli.options import JsonOption


def compare(
    old: Annotated[Path, typer.Argument(help="What a benchmark printed with --json.")],
    new: Annotated[Path, typer.Argument(help="The same, from the later run.")],
    threshold: Annotated[
        float, typer.Option(min=0, max=10, help="Count any smaller change as noise; 0.05 is 5%.")
    ] = 0.05,
    fail_on_regression: Annotated[
        bool,
        typer.Option("--fail-on-regression", help="Exit with status 1 if something got worse."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what changed between two saved runs."""
    from ctx2lora.bench.harness.changes import changes, differences, read_run

    runs = read_run(old), read_run(new)
    found, warnings = changes(*runs, threshold), list(differences(*runs))
    regressions = sum(each.is_regression for each in found)
    for warning in warnings:
        notice(f"Warning: {warning}")
    if as_json:
        whole = {"changes": [each._asdict() for each in found], "warnings": warnings}
        print_json(whole | {"regressions": regressions})
    else:
        rows = (
            [
                f"{each.name}: {each.peer} ms" if each.peer else each.name,
                *(_cell(figure, ",.4g") for figure in (each.old, each.new)),
                _cell(each.change, "+.1%"),
                _cell(each.noise, ".1%"),
                _cell(each.others_change, "+.1%"),
                each.verdict.upper() if each.is_regression else each.verdict,
            ]
            for each in found
        )
        print_table(["", "old", "new", "change", "noise", "other peers", ""], rows)
        print(f"Regressions: {regressions} of {len(found)}.")
    if regressions and fail_on_regression:
        raise typer.Exit(1)


def _cell(figure: float | None, pattern: str) -> str:
    return "" if figure is None else format(figure, pattern)
