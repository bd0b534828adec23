"""Refusing `adapter_names` on the model inside the wrapper, whose forward would ignore them."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.patch.entry_points import networks
from ctx2lora.model.patch.watch import OptionalHook

STRAY_NAMES = (
    "adapter_names went to the model inside a MultiLoraModel, which cannot apply them; "
    "give them to the MultiLoraModel itself"
)


class StrayNamesHook(OptionalHook):
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def hook(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if kwargs.get("adapter_names") is not None:
            raise Ctx2LoraError(STRAY_NAMES)


def keyword_takers(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that a user's unknown keywords reach first, and that would swallow them.

    `forward` itself and methods such as `get_image_features` run no hook of their own module, but
    they hand their keywords on to its parts, or to the first layer in a list of them.
    """
    found = networks(model)
    parts = (
        part[0] if isinstance(part, nn.ModuleList) and len(part) else part
        for network in found
        for part in network.children()
    )
    for module in dict.fromkeys([*found, *parts]):
        parameters = inspect.signature(type(module).forward).parameters.values()
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            yield module
