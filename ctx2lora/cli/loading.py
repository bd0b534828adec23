"""The models and hypernetworks that commands run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ctx2lora.cli.console import notice
from ctx2lora.cli.options import Dtype, start_torch
from ctx2lora.errors import Ctx2LoraError

if TYPE_CHECKING:
    import torch

    from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork
    from ctx2lora.wrapper import MultiLoraModel


def load_base(
    name: str, hypernetwork: str | None, dtype: Dtype | None, device: str | None, **options: Any
) -> "tuple[Any, Hypernetwork | None]":
    """A hypernetwork loads the model itself, since its encoder may need another attention."""
    target = start_torch(device)
    from ctx2lora.checkpoints.loading import load_model

    if hypernetwork is None:
        return load_model(name, dtype=dtype or "auto", **options).to(target), None
    hyper = load_hyper(hypernetwork, name, dtype, target, **options)
    return hyper.base_model, hyper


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


def load_hyper(
    checkpoint: str, model: str | None, dtype: Dtype | None, device: "torch.device", **options: Any
) -> "Hypernetwork":
    from ctx2lora.documents.hypernet.hypernetwork import load_hypernetwork

    hyper = load_hypernetwork(checkpoint, model, dtype=dtype or "auto", device=device, **options)
    for note in hyper.notes:
        notice(f"Warning: {note}")
    return hyper
