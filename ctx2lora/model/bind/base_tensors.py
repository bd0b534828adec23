"""What fitting an adapter needs to know about the base model's own tensors."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ctx2lora_kernels.quant import PackedTensor

READABLE = (Tensor, nn.Parameter, PackedTensor)


def is_plain(tensor: Tensor | None) -> bool:
    """Whether its values can be read: not sharded, offloaded or in another library's layout."""
    if tensor is None or type(tensor) not in READABLE or tensor.is_meta:
        return False
    return tensor.is_floating_point() and tensor.itemsize > 1


def is_same(saved: Tensor, base: Tensor) -> bool:
    """Whether the tensors are equal once either is rounded to the other's dtype."""
    if base.is_meta or saved.shape != base.shape:
        return False
    base = base.detach().cpu()
    return torch.equal(saved.to(base.dtype), base) or torch.equal(base.to(saved.dtype), saved)


def direct_reader(modules: Mapping[str, nn.Module], path: str, name: str) -> str | None:
    """The class, if any, that computes with a module's tensor without calling the module.

    Replacing the tensor would not reach it, and a call would give no sign of that. Running the
    model would show one branch only, and needs weights, so the syntax tree decides.
    """
    names = path.split(".")
    for depth in range(len(names)):
        parent: Any = type(modules[".".join(names[:depth])])
        if ".".join(["self", *names[depth:], name]) in _values_read_by(parent):
            return str(parent.__name__)
    return None


@cache
def _values_read_by(kind: type[nn.Module]) -> set[str]:
    """The attributes, such as `self.proj.weight`, whose values a forward pass may use."""
    read: set[str] = set()
    methods = ["forward"]
    for method in methods:  # the list grows by the methods that these mention
        for node in _syntax_nodes(kind, method):
            for child in ast.iter_child_nodes(node):
                if isinstance(child, ast.Attribute) and _uses_value(node, child):
                    read.add(ast.unparse(child))
                    is_member = ast.unparse(child.value) in ("self", "super()")
                    if is_member and child.attr not in methods:
                        methods.append(child.attr)
    return read


def _syntax_nodes(kind: type[nn.Module], method: str) -> Iterator[ast.AST]:
    for base in kind.__mro__:
        function = vars(base).get(method)
        if base not in (nn.Module, PreTrainedModel) and inspect.isfunction(function):
            with suppress(OSError, SyntaxError):  # there is no source, or it is a lambda's
                source = inspect.getsource(function)
                # Dedenting fails on a method whose strings reach further left.
                yield from ast.walk(ast.parse("if 1:\n" * source[0].isspace() + source))


def _uses_value(parent: ast.AST, attribute: ast.Attribute) -> bool:
    """False where the attribute is assigned, or only its dtype, shape or the like is read."""
    match parent:
        case ast.Attribute(attr=asked):
            return asked not in ("dtype", "device", "shape", "size") and not asked.startswith("is_")
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]) | ast.Call(func=ast.Name("isinstance")):
            return False
    return isinstance(attribute.ctx, ast.Load)
