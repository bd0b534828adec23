"""Joins an op's back ends under its registered name."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from ctx2lora_kernels.backends import Backend, choose_backend
from ctx2lora_kernels.gpu import choose_kernel
from ctx2lora_kernels.native import ops


class Op:
    """A functional op whose C++ kernel the native library registers for the CPU.

    `triton_kernels.<module>.<name>` and `reference` take the same arguments as the schema. So does
    `cuda_sizes`, which gives the sizes for gpu.py's table, or None if no CUDA kernel fits.
    """

    def __init__(
        self,
        name: str,
        module: str,
        reference: Callable[..., Any],
        fake: Callable[..., Any],
        cuda_sizes: Callable[..., dict[str, int] | None] = lambda *_: None,
    ) -> None:
        self.registered = getattr(ops, name).default
        self._name, self._module, self._reference = name, module, reference
        self._cuda_sizes = cuda_sizes
        torch.library.impl(f"ctx2lora::{name}", "CompositeExplicitAutograd", self._on_any_device)
        torch.library.register_fake(f"ctx2lora::{name}", fake)

    def __call__(self, backend: Backend, *arguments: Any) -> Any:
        # Eager calls on a GPU skip the dispatcher's round trip to Python.
        if backend == "cpp" or torch.compiler.is_compiling():
            return self.registered(*arguments)
        return self._in_python(backend, *arguments)

    def _on_any_device(self, *arguments: Any) -> Any:
        return self._in_python(choose_backend(arguments[0]), *arguments)

    def _in_python(self, backend: Backend, *arguments: Any) -> Any:
        backend = choose_kernel(backend, self._name, self._cuda_sizes(*arguments))
        if backend == "cuda":
            return getattr(ops, f"cuda_{self._name}").default(*arguments)
        if backend == "reference":
            return self._reference(*arguments)
        kernels = import_module(f"ctx2lora_kernels.triton_kernels.{self._module}")
        return getattr(kernels, self._name)(*arguments)
