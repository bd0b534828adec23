"""Checks, when a part starts, that the engine still has what we use and calls what we replace."""

import dis
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import (
    Parameter,
    get_annotations,
    isabstract,
    isfunction,
    isroutine,
    signature,
    unwrap,
)
from pkgutil import resolve_name
from typing import Any

from ctx2lora.errors import Ctx2LoraError

# For each module or class of an engine, by its dotted path, the names of it that we use. One that
# we call is written with the parameters that we fill, as in "get_adapter(adapter_id)".
Uses = Mapping[str, Sequence[str]]

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameter_names(function: Callable[..., Any]) -> list[str]:
    return [each.name for each in _named_parameters(function)]


def check_uses(uses: Uses) -> None:
    for path, entries in uses.items():
        owner = resolve_name(path)
        for entry in entries:
            name, *parameters = re.findall(r"\w+", entry)
            if not hasattr(owner, name) and name not in _instance_attributes(owner):
                raise Ctx2LoraError(f"{path} no longer has {name}")
            if entry.endswith(")"):
                _check_call(getattr(owner, name), parameters, f"{path}.{name}")


def check_parameters(theirs: Callable[..., Any], expected: list[str]) -> None:
    """Refuses a parameter that we do not know: to ignore it could change the answer."""
    if (found := parameter_names(theirs)) != expected[: len(found)]:
        raise Ctx2LoraError(
            f"{theirs.__qualname__} takes ({', '.join(found)}), not ({', '.join(expected)})"
        )


def check_overrides(ours: type, optional: Collection[str] = ()) -> None:
    """Each method that the class defines, private or not, must replace one of the engine's.

    The engine may lack the `optional` ones, which are our own helpers or serve some versions only.
    """
    if isabstract(ours):
        missing = ", ".join(sorted(vars(ours)["__abstractmethods__"]))
        raise Ctx2LoraError(f"the engine also asks for {missing}")
    for name in vars(ours):
        if not isroutine(method := getattr(ours, name)):
            continue
        if (theirs := getattr(super(ours, ours), name, None)) is not None:
            check_parameters(theirs, parameter_names(method))
        elif name not in optional:
            raise Ctx2LoraError(f"the engine no longer has {name}")


def _named_parameters(function: Callable[..., Any]) -> list[Parameter]:
    return [
        each
        for each in signature(function).parameters.values()
        if each.kind not in _VARIADIC and each.name not in ("self", "cls")
    ]


def _check_call(theirs: Callable[..., Any], filled: list[str], path: str) -> None:
    """Our arguments must fill its first parameters, and any further ones must have defaults."""
    parameters, filled = _named_parameters(theirs), [name for name in filled if name != "cls"]
    found = [each.name for each in parameters]
    needs_more = any(each.default is Parameter.empty for each in parameters[len(filled) :])
    if needs_more or found[: len(filled)] != filled:
        raise Ctx2LoraError(f"{path} takes ({', '.join(found)}), not ({', '.join(filled)})")


def _instance_attributes(owner: object) -> set[str]:
    """The attributes that a class declares or its methods assign. No instance exists yet."""
    names: set[str] = set()
    for base in getattr(owner, "__mro__", ()):
        names.update(get_annotations(base))
        for method in filter(isfunction, vars(base).values()):
            code = dis.get_instructions(unwrap(method))
            names.update(each.argval for each in code if each.opname == "STORE_ATTR")
    return names
