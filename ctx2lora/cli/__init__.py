"""The `ctx2lora` command. Commands import torch when they run, so that `--help` is quick."""

import io
import signal
import sys
import warnings
from concurrent.futures import BrokenExecutor

import typer

from ctx2lora.cli import adapters, demo, doctor, generate, serve, tune
from ctx2lora.cli.bench import commands as bench
from ctx2lora.cli.console import as_text, notice
from ctx2lora.cli.doc import commands as doc
from ctx2lora.cli.experts import commands as experts
from ctx2lora.errors import Ctx2LoraError

app = typer.Typer(
    help="Run many LoRA adapters in one batch, place MoE experts, and benchmark kernels.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(generate.generate)
app.command()(serve.serve)
app.command()(doctor.doctor)
app.command()(tune.tune)
app.add_typer(adapters.app, name="adapters")
app.add_typer(experts.app, name="experts")
app.add_typer(doc.app, name="doc")
app.add_typer(bench.app, name="bench")


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may not have every character
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: notice(f"Warning: {message}")
            return app(arguments or ["--help"], prog_name="ctx2lora", standalone_mode=False) or 0
    except (Ctx2LoraError, OSError) as error:
        return _fail(str(error), 1)
    except BrokenExecutor:
        return _fail("a process that this command started has crashed, or ran out of memory", 1)
    except Exception as error:
        # Usage errors. Their class is click's or typer's own, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        return _fail(error.format_message(), 2)


def run() -> int:
    """The program's entry point. SIGTERM unwinds it, so that unfinished files are removed."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return main()


def _fail(message: str, status: int) -> int:
    print(f"ctx2lora: {as_text(' '.join(message.splitlines()))}", file=sys.stderr)
    return status
