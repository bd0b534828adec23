"""The models and hypernetworks that commands run."""

from typing import TYPE_CHECKING, Any

from ctx2lora.cli.console import notice
from ctx2lora.cli.options import Dtype, start_torch

if TYPE_CHECKING:
    import torch

    from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork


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


def load_hyper(
    checkpoint: str, model: str | None, dtype: Dtype | None, device: "torch.device", **options: Any
) -> "Hypernetwork":
    from ctx2lora.documents.hypernet.hypernetwork import load_hypernetwork

    hyper = load_hypernetwork(checkpoint, model, dtype=dtype or "auto", device=device, **options)
    for note in hyper.notes:
        notice(f"Warning: {note}")
    return hyper
