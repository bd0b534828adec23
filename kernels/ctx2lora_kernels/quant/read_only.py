"""Floats that stand for a view of a packed weight, and so must not be written."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class ReadOnlyView(Tensor):
    """What a view op on a packed weight returns.

    PyTorch promises that a write to a view reaches its base. These floats are a dequantised copy,
    so a write to them raises. Their views are read-only too, and other results are plain tensors.
    """

    floats: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, floats: Tensor) -> "ReadOnlyView":
        view = Tensor._make_subclass(cls, floats)
        view.floats = floats
        return view

    def __setitem__(self, *_: Any) -> NoReturn:
        refuse_change()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.floats)

    def __format__(self, specification: str) -> str:
        return format(self.floats, specification)

    def __deepcopy__(self, _: Any) -> Tensor:
        return self.floats.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.floats.__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.floats.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.floats.numpy(force=force)
        array.flags.writeable = False
        return array

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        refuse_writes_to(cls, op, args, kwargs)
        # Whether a composite op such as `reshape` returns a view shows only once it is decomposed.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        plain_args, plain_kwargs = tree_map_only(cls, lambda view: view.floats, (args, kwargs))
        with mode_for(op, args):
            return read_only_if_view(op, op(*plain_args, **plain_kwargs))


def read_only_if_view(op: Any, result: Any) -> Any:
    """Wraps the results of a view op. The fake tensors of `torch.compile` stay as they are."""
    if not op.is_view:
        return result
    return tree_map_only(lambda each: type(each) is Tensor, ReadOnlyView, result)


def refuse_writes_to(kind: type[Tensor], op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    for argument in op._schema.arguments:
        if argument.alias_info and argument.alias_info.is_write:
            tree_map_only(kind, refuse_change, given.get(argument.name))


def refuse_change(*_: Any) -> NoReturn:
    raise RuntimeError("a packed weight cannot be changed in place; replace it, or load floats")


def mode_for(op: Any, args: Sequence[Any]) -> AbstractContextManager[None]:
    """The mode in which to run the op. A view may be an inference tensor only if its base is."""
    if op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        return torch.inference_mode(False)
    return nullcontext()
