"""The methods through which other people's code runs a model, so that `using` can reach them.

A hook would not do. SentenceTransformer calls `forward` itself, methods such as
`get_image_features` run no hook, and a hook cannot run a call once for each adapter.
"""

import inspect
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import MethodType
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from ctx2lora.model.batch import CurrentBatch, Relay

# A probe calls these with rows of its own, so the list has only methods that compute and return.
_COMPUTING = re.compile(r"forward|get_\w+_features|(embed|encode|decode)(_\w+)?")


class Method:
    """A way to run a module. By default it is a call of the module, with its hooks."""

    def __init__(self, module: Any, name: str = "__call__") -> None:
        self.module, self.name = module, name

    @property
    def is_forward(self) -> bool:
        return self.name in ("__call__", "forward")

    @property
    def parameter_names(self) -> tuple[str, ...]:
        function = getattr(type(self.module), "forward" if self.is_forward else self.name)
        return _parameter_names(function)

    def on(self, model: Any) -> Any:
        """The function to call. `model` is the module, or a shallow copy of it."""
        return getattr(model, self.name)


class Receiver(Relay):
    """A batch that takes the calls of the entry points, and gives each a batch of its own."""

    @abstractmethod
    def receive(self, method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...


class EntryPoint(Method):
    """Stands in for one method of a module. Outside `using`, it only passes the call on."""

    def __init__(self, module: nn.Module, name: str, current: CurrentBatch) -> None:
        super().__init__(module, name)
        self.replaced = vars(module).get(name)  # what someone else has put there before us
        self._current = current
        setattr(module, name, self)

    @property
    def __wrapped__(self) -> Any:
        """`generate` and the pipelines find the method's signature through this."""
        return self.replaced or MethodType(getattr(type(self.module), self.name), self.module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__", "__func__", "__globals__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(batch := self._current.batch, Receiver):
            return batch.receive(self, args, kwargs)
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        # The compiler can trace this, and not the making of `__wrapped__`.
        return getattr(type(self.module), self.name)(self.module, *args, **kwargs)

    def on(self, model: Any) -> Any:
        return self.__wrapped__ if model is self.module else super().on(model)

    def remove_from(self, model: nn.Module) -> None:
        """`model` is the module, or a shallow copy of it, which must not run the module itself."""
        if vars(model).get(self.name) is self:
            del vars(model)[self.name]
            if self.replaced is not None:
                vars(model)[self.name] = self.replaced


def networks(model: nn.Module) -> list[nn.Module]:
    """The model and the transformers models in it, such as CLIP's `vision_model`."""
    return [each for each in model.modules() if each is model or isinstance(each, PreTrainedModel)]


def entry_methods(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for network in networks(model):
        for name in filter(_COMPUTING.fullmatch, dir(type(network))):
            if inspect.isfunction(inspect.getattr_static(type(network), name)):
                yield network, name
    if isinstance(model, GenerationMixin):
        yield model, "generate"


def has_own_forward(module: nn.Module) -> bool:
    """Whether something other than an entry point has replaced this module's forward."""
    forward = vars(module).get("forward")
    return (forward.replaced if isinstance(forward, EntryPoint) else forward) is not None


@cache
def _parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    _, *parameters = inspect.signature(function).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
