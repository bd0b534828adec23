"""`ctx2lora doctor`: printing the diagnosis."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table

from ctx2lora.cli.console import console, print_json
from ctx2lora.cli.options import DeviceOption, JsonOption, start_torch
from ctx2lora.errors import Ctx2LoraError

if TYPE_CHECKING:
    from ctx2lora.diagnostics.doctor import Diagnosis


def doctor(device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Check the installation and its kernels."""
    target = start_torch(device)
    from ctx2lora.diagnostics.doctor import diagnose

    diagnosis = diagnose(target)
    if as_json:
        print_json(asdict(diagnosis))
    else:
        _print(diagnosis, target.type == "cuda")
    if diagnosis.toolchain_problem:
        raise Ctx2LoraError(diagnosis.toolchain_problem)
    if failed := [f"{c.op} ({c.backend})" for c in diagnosis.checks if c.failure]:
        raise Ctx2LoraError(f"these do not match the reference: {'; '.join(failed)}")


def _print(diagnosis: "Diagnosis", is_gpu: bool) -> None:
    out = console()
    out.print(
        ", ".join(f"{name} {version or 'missing'}" for name, version in diagnosis.versions.items())
    )
    out.print(f"device: {diagnosis.device}; CPU kernels: {diagnosis.cpu_instructions}")
    if is_gpu:
        out.print(f"GPU tiles: {diagnosis.tuning}")
    for backend, reason in diagnosis.unavailable.items():
        out.print(f"{backend} is not used: {reason}")
    table = Table("op", "back end", "against the reference", box=box.SIMPLE_HEAD)
    for check in diagnosis.checks:
        backend = check.backend + (" (default)" if check.is_default else "")
        table.add_row(check.op, backend, check.failure or f"ok, within {check.error:.1g}")
    out.print(table)
