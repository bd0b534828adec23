"""The model that `generate` and `serve` run."""

from typing import TYPE_CHECKING, Any

from ctx2lora.cli.options import Dtype, start_torch

if TYPE_CHECKING:
    from ctx2lora.hypernet.hypernetwork import Hypernetwork


def load_base(
    name: str, hypernetwork: str | None, dtype: Dtype | None, device: str | None
) -> "tuple[Any, Hypernetwork | None]":
    """A hypernetwork loads the model itself, since its encoder may need another attention."""
    target = start_torch(device)
    from ctx2lora.model.loading import load_model

    if hypernetwork is None:
        return load_model(name, dtype=dtype or "auto").to(target), None
    from ctx2lora.hypernet.hypernetwork import load_hypernetwork

    hyper = load_hypernetwork(hypernetwork, name, dtype=dtype or "auto", device=target)
    return hyper.base_model, hyper
