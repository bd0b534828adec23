"""The models and hypernetworks that commands run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctx2lora.cli.console import notice
from ctx2lora.cli.options import ActivationsOption, DeviceOption, Dtype, QuantizeOption, start_torch
from ctx2lora.errors import Ctx2LoraError

if TYPE_CHECKING:
    from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork
    from ctx2lora.wrapper import MultiLoraModel


@dataclass(frozen=True)
class LoadOptions:
    dtype: Annotated[
        Dtype | None, typer.Option(help="The dtype to run the model in. Default: its checkpoint's.")
    ] = None
    quantize: QuantizeOption = None
    activations: ActivationsOption = None
    device: DeviceOption = None

    def keywords(self) -> dict[str, Any]:
        """Imports the libraries, and returns the loaders' keywords."""
        return asdict(self) | {"dtype": self.dtype or "auto", "device": start_torch(self.device)}


def load_base(
    name: str, hypernetwork: str | None, options: LoadOptions
) -> "tuple[Any, Hypernetwork | None]":
    """A hypernetwork loads the model itself, since its encoder may need another attention."""
    if hypernetwork is not None:
        hyper = load_hyper(hypernetwork, name, options)
        return hyper.base_model, hyper
    device = (keywords := options.keywords()).pop("device")
    from ctx2lora.checkpoints.loading import load_model

    return load_model(name, **keywords).to(device), None


def with_adapters(
    base: Any, sources: Mapping[str, str], pool_bytes: int | None = None
) -> "MultiLoraModel":
    from ctx2lora.checkpoints.generation_config import continues_text
    from ctx2lora.wrapper import MultiLoraModel

    if not continues_text(base):
        kind = type(base).__name__
        raise Ctx2LoraError(f"{base.name_or_path} is a {kind}, which does not continue text")
    model = MultiLoraModel(base, pool_bytes)
    for name, source in sources.items():
        model.load_adapter(source, name)
    return model


def load_hyper(checkpoint: str, model: str | None, options: LoadOptions) -> "Hypernetwork":
    keywords = options.keywords()
    from ctx2lora.documents.hypernet.hypernetwork import load_hypernetwork

    hyper = load_hypernetwork(checkpoint, model, **keywords)
    for note in hyper.notes:
        notice(f"Warning: {note}")
    return hyper
