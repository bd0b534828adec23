"""Options that several benchmarks take."""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctx2lora.cli.bench.output import show
from ctx2lora.cli.console import activity, progress
from ctx2lora.cli.options import DeviceOption, Dtype, JsonOption, start_torch
from ctx2lora.errors import Ctx2LoraError

if TYPE_CHECKING:
    from ctx2lora.bench.harness.comparison import Settings
    from ctx2lora.bench.harness.report import Report

RoundsOption = Annotated[int, typer.Option(min=1, help="How many times each peer is timed.")]


def sweep_option(help: str) -> Any:
    return typer.Option(metavar="N,N..N", help=help)


def swept(option: str, texts: list[str] | None, least: int = 1, most: int = 1 << 20) -> list[int]:
    """Parses numbers, lists such as 1,8,32, and ranges such as 1..64, which go by doubling."""
    numbers = []
    for text in ",".join(texts).split(",") if texts else ():
        # 1,024 would be two numbers.
        match = re.fullmatch(r"\s*(0|[1-9]\d{0,8})\s*(?:\.\.\s*([1-9]\d{0,8})\s*)?", text)
        if match is None:
            raise typer.BadParameter(f"{option} takes 8, 1,8,32 or 1..64, not {text!r}")
        number, last = int(match[1]), int(match[2] or match[1])
        if not least <= number <= last <= most:
            raise typer.BadParameter(f"{option} must ascend from {least} to {most}, not {text!r}")
        while number < last:
            numbers.append(number)
            number = 2 * number or 1
        numbers.append(last)
    return list(dict.fromkeys(numbers))


def _picture(path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("the name must end in .png, .svg or .pdf")
    return path


@contextmanager
def _output_as_progress() -> Iterator[None]:
    """What a user's kernel or its compiler prints must not get into the JSON."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


@dataclass(frozen=True)
class PeerOptions:
    peer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE.py:FUNCTION",
            help="Import and time your kernel. PACKAGE.MODULE:FUNCTION works too. Repeatable.",
        ),
    ] = None
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=1e-12, help="The largest relative error for your kernel. Default: by the dtype."
        ),
    ] = None


@dataclass(frozen=True)
class RunOptions:
    dtype: Annotated[Dtype, typer.Option(help="The dtype that ours runs in.")] = Dtype.bfloat16
    device: DeviceOption = None
    as_json: JsonOption = False

    def list_targets(self, measure: "Callable[..., Report]", rounds: int) -> None:
        """Runs a benchmark whose JSON is a list of targets.

        `measure` takes the settings, and a function that shows what it is doing.
        """
        device = start_torch(self.device)
        from ctx2lora.bench.harness.comparison import Settings

        with activity() as say:
            report = measure(Settings(self.dtype.resolve(), device, rounds), say)
        show(report, self.as_json, is_a_list=True)


@dataclass(frozen=True)
class Harness(RunOptions):
    plot: Annotated[
        Path | None, typer.Option(callback=_picture, help="Draw the results into this file.")
    ] = None
    profile: Annotated[Path | None, typer.Option(help="Write a Chrome trace to this file.")] = None

    def run(
        self, measure: "Callable[[Settings], Report]", rounds: int, peers: PeerOptions | None = None
    ) -> None:
        device, peers = start_torch(self.device), peers or PeerOptions()
        import torch

        from ctx2lora.bench.harness.comparison import Settings
        from ctx2lora.bench.harness.profiling import Profile
        from ctx2lora.bench.harness.user_peers import load_peers

        profile = Profile(device) if self.profile else None
        with _output_as_progress(), torch.cuda.device(device if device.type == "cuda" else -1):
            kernels, dtype = load_peers(peers.peer or []), self.dtype.resolve()
            settings = Settings(dtype, device, rounds, progress, kernels, peers.tolerance, profile)
            report = measure(settings)
        show(report, self.as_json)
        if profile and self.profile:
            profile.save(self.profile)
        if self.plot:
            from ctx2lora.bench.harness.plots import plot

            plot(report, self.plot)
        failed = [p for p in report.user_peers if any(p in r.failures for r in report.results)]
        if failed:
            raise Ctx2LoraError(f"{', '.join(failed)} did not pass the check; the report says why")
