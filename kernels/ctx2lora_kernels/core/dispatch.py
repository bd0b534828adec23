"""`RegisteredOp`, which joins an op's reference, C++, Triton and CUDA back ends under one name."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from inspect import signature
from types import ModuleType
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from ctx2lora_kernels.core.autocast import without_autocast
from ctx2lora_kernels.core.backends import HAS_TRITON, Backend, choose_backend
from ctx2lora_kernels.core.native import cuda_problem, ops


class CudaKernel(NamedTuple):
    """An op's kernel `cuda_<name>` in the CUDA library. Both functions take the op's arguments."""

    is_faster: Callable[..., bool | None]  # whether it beats Triton; None if it cannot run
    options: Callable[..., tuple[Any, ...]] = lambda *_: ()  # arguments that only it takes


class RegisteredOp:
    """An op whose schema and C++ kernel the native library registers.

    `reference` defines the op and its parameters. `fake` and the function that `triton` names, as
    "folder.module.name", take the same. Without `triton`, the reference runs on other devices.

    A schema cannot hold a record. So a NamedTuple parameter appears there as one parameter for each
    field, and all of them are None if the record is. A field may itself be a record.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        fake: Callable[..., Any],
        triton: str | None = None,
        cuda: CudaKernel | None = None,
    ) -> None:
        self.registered = getattr(ops, name).default
        self._name, self._reference, self._triton, self._cuda = name, reference, triton, cuda
        parameters = signature(reference).parameters
        self._layouts = [_Layout(each.annotation) for each in parameters.values()]
        written = [each.name for each in self.registered._schema.arguments if each.is_write]
        self._written = [index for index, each in enumerate(parameters) if each in written]
        torch.library.impl(f"ctx2lora::{name}", "CompositeExplicitAutograd", self._on_any_device)
        torch.library.register_fake(f"ctx2lora::{name}", lambda *flat: fake(*self._grouped(flat)))

    def __call__(self, backend: Backend, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.registered(*self.flatten(*arguments))
        # A compiled graph learns from the schema what an op writes. Eager autograd must be told,
        # or it would not notice that a tensor which it has saved is overwritten.
        for index in self._written:
            torch.autograd.graph.increment_version(arguments[index])
        if backend == "cpp":
            return self.registered(*self.flatten(*arguments))
        # Eager calls on a GPU skip the dispatcher's round trip to Python.
        if torch.autograd._profiler_enabled():
            with torch.profiler.record_function(f"ctx2lora::{self._name}"):
                return self._in_python(backend, *arguments)
        return self._in_python(backend, *arguments)

    def flatten(self, *arguments: Any) -> tuple[Any, ...]:
        """The arguments as the schema has them."""
        return _flattened(self._layouts, arguments)

    def _grouped(self, flat: Sequence[Any]) -> list[Any]:
        values = iter(flat)
        return [layout.take(values) for layout in self._layouts]

    def _on_any_device(self, *flat: Any) -> Any:
        x = next(each for each in flat if isinstance(each, Tensor))
        return self._in_python(choose_backend(x), *self._grouped(flat))

    def _in_python(self, backend: Backend, *arguments: Any) -> Any:
        if self._triton is not None:
            backend = choose_kernel(
                backend, self._name, self._cuda and self._cuda.is_faster(*arguments)
            )
            if backend == "cuda" and self._cuda:
                kernel = getattr(ops, f"cuda_{self._name}").default
                return kernel(*self.flatten(*arguments), *self._cuda.options(*arguments))
            if backend == "triton":
                return on_triton(self._triton)(*arguments)
        x = next((each for each in arguments if isinstance(each, Tensor)), None)
        with nullcontext() if x is None else without_autocast(x):
            if self._written:
                # In this mode the reference may write to any tensor, as the kernels do.
                with torch.inference_mode():
                    return self._reference(*arguments)
            return self._reference(*arguments)


def on_triton(function: str) -> Any:
    """The function "folder.module.name". It is imported late, since triton may be missing."""
    module, name = function.rsplit(".", 1)
    return getattr(_imported(module), name)


@cache
def _imported(module: str) -> ModuleType:
    return import_module(f"ctx2lora_kernels.{module}")


def choose_kernel(backend: Backend, op: str, cuda_is_faster: bool | None) -> Backend:
    """Resolves "gpu" and "cuda" to the back end that runs this call.

    `cuda_is_faster` is None if no CUDA kernel takes the call.
    """
    if backend not in ("gpu", "cuda"):
        return backend
    has_kernel = cuda_is_faster is not None and not cuda_problem()
    if has_kernel and (backend == "cuda" or not HAS_TRITON or cuda_is_faster):
        return "cuda"
    if HAS_TRITON:
        return "triton"
    warnings.warn(f"{op} needs triton here; the slow PyTorch reference runs", stacklevel=1)
    return "reference"


class _Layout:
    """How a parameter stands in a schema: as itself, or as the fields of its record."""

    def __init__(self, annotation: Any) -> None:
        kinds = (annotation, *get_args(annotation))
        self.record = next((kind for kind in kinds if hasattr(kind, "_fields")), None)
        self.fields = [*map(_Layout, self.record.__annotations__.values())] if self.record else []
        self.width: int = sum(field.width for field in self.fields) or 1
        self.is_nested = any(field.fields for field in self.fields)

    def take(self, values: Iterator[Any]) -> Any:
        """Builds the argument from the next of the schema's values."""
        if self.record is None:
            return next(values)
        first, *others = (field.take(values) for field in self.fields)
        return None if first is None else self.record(first, *others)


def _flattened(layouts: list[_Layout], arguments: Sequence[Any]) -> tuple[Any, ...]:
    flat: tuple[Any, ...] = ()
    for layout, argument in zip(layouts, arguments, strict=True):
        if not layout.fields or argument is None:
            flat += (argument,) * layout.width
        else:
            flat += _flattened(layout.fields, argument) if layout.is_nested else (*argument,)
    return flat
