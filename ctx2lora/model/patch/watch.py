"""Our hooks on modules, and noticing other people's.

The runner and a grouped projection do a module's work without calling it, so they must stand back
when someone hooks one.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import itemgetter
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_hook_tables = itemgetter("_forward_hooks", "_forward_pre_hooks")


class OptionalHook(ABC):
    """A hook of ours. It acts only on batches that need it, which the runner does not take."""

    module: nn.Module

    @abstractmethod
    def hook(self, *args: Any, **kwargs: Any) -> Any: ...

    def register(self) -> object:
        return self.module.register_forward_pre_hook(self.hook, with_kwargs=True)

    def install(self) -> None:
        """Registers the hook, unless it is registered already."""
        if not self._hook_keys():
            self.register()

    def remove(self) -> None:
        for key in self._hook_keys():
            for name in ("_forward_hooks", "_forward_pre_hooks"):
                for table in (name, f"{name}_with_kwargs"):
                    vars(self.module)[table].pop(key, None)

    def _hook_keys(self) -> list[int]:
        hooks = chain.from_iterable(table.items() for table in _hook_tables(vars(self.module)))
        return [key for key, hook in hooks if getattr(hook, "__self__", None) is self]


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def foreign_hooks(module: nn.Module) -> Iterator[Callable[..., Any]]:
    """The module's hooks, without ours and those with which transformers collects outputs."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return (hook for hook in hooks if _is_foreign(hook))


@contextmanager
def without_foreign_hooks(model: nn.Module) -> Iterator[None]:
    """Mutes other people's hooks in this thread, so that nobody records a probe's activations."""
    thread = threading.get_ident()

    def muted(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: None if threading.get_ident() == thread else hook(*args)

    tables = chain.from_iterable(_hook_tables(vars(module)) for module in model.modules())
    hooks = [(t, key, hook) for t in tables for key, hook in list(t.items()) if _is_foreign(hook)]
    try:
        for table, key, hook in hooks:
            table[key] = muted(hook)
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:  # or its owner has removed it meanwhile
                table[key] = hook


def _is_foreign(hook: Callable[..., Any]) -> bool:
    is_ours = isinstance(getattr(hook, "__self__", None), OptionalHook)
    return not is_ours and getattr(hook, "__name__", None) != "output_capturing_hook"
