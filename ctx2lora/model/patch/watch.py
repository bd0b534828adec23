"""Our hooks on modules, and noticing other people's.

A fused layer does the work of its children without calling them, so it must stand back when someone
hooks or changes one.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from operator import attrgetter, itemgetter
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_hook_tables = itemgetter("_forward_hooks", "_forward_pre_hooks")
class_forward = attrgetter("__class__.forward")


class OptionalHook(ABC):
    """A hook of ours. While it `is_idle`, a fused layer may skip the call of its module."""

    module: nn.Module

    @abstractmethod
    def is_idle(self) -> bool: ...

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


class Watch:
    """Notices changes in a module and all below it.

    In a module with children, every public attribute counts. It is asked at every step, so its
    loops are left to `map` for speed.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        self._parents = [each for each in self._modules if each._modules]
        self._settings = [[n for n in vars(each) if _is_setting(n)] for each in self._parents]
        self._state = list(self._current_state(list(map(vars, self._modules))))

    def is_quiet(self) -> bool:
        """Whether it is in eval mode, and nothing has been hooked, replaced or changed."""
        if has_global_hooks():
            return False
        fields = list(map(vars, self._modules))
        tables = filter(None, chain.from_iterable(map(_hook_tables, fields)))
        try:
            return (
                all(_can_be_skipped(hook) for table in tables for hook in table.values())
                and not any(each.training for each in self._parents)
                and list(self._current_state(fields)) == self._state
            )
        except (RuntimeError, ValueError):  # a setting is another array, so == has no one answer
            return False

    def _current_state(self, fields: list[Any]) -> Iterator[Any]:
        pairs = zip(self._parents, self._settings, strict=True)
        return chain(
            *(each._modules.values() for each in self._parents),
            *(map(vars(parent).get, names) for parent, names in pairs),
            map(dict.get, fields, repeat("forward")),
            map(class_forward, self._modules),
        )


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


def _is_setting(name: str) -> bool:
    return not name.startswith("_") and name != "training"


def _can_be_skipped(hook: Callable[..., Any]) -> bool:
    return isinstance(owner := getattr(hook, "__self__", None), OptionalHook) and owner.is_idle()
