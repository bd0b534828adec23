"""Options that several commands take."""

import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctx2lora.errors import Ctx2LoraError, first_line

if TYPE_CHECKING:
    import torch


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"

    def resolve(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self.value)
        return dtype


class Quantize(StrEnum):
    int8 = "int8"
    int4 = "int4"


class Activations(StrEnum):
    int8 = "int8"


MODEL_HELP = "A hub id, a folder or a GGUF file."
AdaptersOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=SOURCE",
        help="Load an adapter from a PEFT folder, a GGUF file or a hub id. Repeatable.",
    ),
]
QuantizeOption = Annotated[
    Quantize | None, typer.Option(help="Quantise a float model as it loads.")
]
ActivationsOption = Annotated[
    Activations | None,
    typer.Option(
        help="On a CPU, quantise the activations of quantised layers. It is faster, not exact."
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(help="The device, such as cpu or cuda:1. Default: a GPU if there is one."),
]
BaseModelOption = Annotated[
    str | None, typer.Option(help="The base model. Default: the one that the checkpoint names.")
]
ChunkTokensOption = Annotated[
    int | None,
    typer.Option(
        min=1, help="The tokens that a hypernetwork reads at once. Default: as it was trained."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def count(help: str = "", least: int = 1) -> Any:
    return typer.Option(min=least, help=help)


def is_given(context: typer.Context, option: str) -> bool:
    source = context.get_parameter_source(option)
    return source is not None and source.name != "DEFAULT"


def start_torch(device: str | None) -> "torch.device":
    """Imports the libraries, and returns the device to use."""
    import torch
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        probe = torch.zeros(1, device=device or ("cuda" if torch.cuda.is_available() else "cpu"))
        probe.item()  # "meta" holds no values
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Ctx2LoraError(f"cannot use the device {device!r}: {first_line(error)}") from error


def parse_adapters(specifications: list[str]) -> dict[str, str]:
    adapters = {}
    for specification in specifications:
        name, _, source = specification.partition("=")
        if not name or not source:
            raise Ctx2LoraError(f"--adapter takes NAME=SOURCE, not {specification!r}")
        if name in adapters:
            raise Ctx2LoraError(f"--adapter names {name!r} twice")
        adapters[name] = source
    return adapters
