"""Checks that an engine still calls what we replace in the way that we expect."""

from collections.abc import Callable
from inspect import Parameter, isabstract, isroutine, signature
from typing import Any

from ctx2lora.errors import Ctx2LoraError

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(function: Callable[..., Any]) -> list[str]:
    named = (each for each in signature(function).parameters.values() if each.kind not in _VARIADIC)
    return [each.name for each in named if each.name not in ("self", "cls")]


def check_parameters(theirs: Callable[..., Any], expected: list[str]) -> None:
    """A parameter that we do not know would be ignored, and so change the answer."""
    if (found := parameters_of(theirs)) != expected[: len(found)]:
        raise Ctx2LoraError(
            f"{theirs.__qualname__} takes ({', '.join(found)}), not ({', '.join(expected)})"
        )


def check_overrides(ours: type) -> None:
    """Each public method that the class defines must replace one of the engine's."""
    if isabstract(ours):
        missing = ", ".join(sorted(vars(ours)["__abstractmethods__"]))
        raise Ctx2LoraError(f"the engine also asks for {missing}")
    for name in vars(ours):
        if name[0] != "_" and isroutine(method := getattr(ours, name)):
            if (theirs := getattr(super(ours, ours), name, None)) is None:
                raise Ctx2LoraError(f"the engine no longer has {name}")
            check_parameters(theirs, parameters_of(method))
