"""Many LoRA adapters in one batch. The public names are those that docs/api.md shows."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

from ctx2lora.errors import Ctx2LoraError

if TYPE_CHECKING:
    from ctx2lora import placement
    from ctx2lora.adapters.adapter import Adapter
    from ctx2lora.documents.distill.distillation import distill
    from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork
    from ctx2lora.engine.engine import Engine
    from ctx2lora.model.patch.registry import patch, unpatch
    from ctx2lora.wrapper import MultiLoraModel

# In a clone, Python finds this folder before the installed package, and only that one has `bench`.
__path__ = extend_path(__path__, __name__)

__all__ = [
    "Adapter",
    "Ctx2LoraError",
    "Engine",
    "Hypernetwork",
    "MultiLoraModel",
    "distill",
    "patch",
    "placement",
    "unpatch",
]

# These import torch, which takes seconds, so they load on first use.
_HOMES = {
    "Adapter": "adapters.adapter",
    "Engine": "engine.engine",
    "Hypernetwork": "documents.hypernet.hypernetwork",
    "MultiLoraModel": "wrapper",
    "distill": "documents.distill.distillation",
    "patch": "model.patch.registry",
    "unpatch": "model.patch.registry",
}


def __getattr__(name: str) -> Any:
    if name == "placement":
        return import_module("ctx2lora.placement")
    if name not in _HOMES:
        raise AttributeError(f"module 'ctx2lora' has no attribute {name!r}")
    return getattr(import_module(f"ctx2lora.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
