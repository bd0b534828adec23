"""SGLang's hooks. It only logs one that fails to apply, so each is checked first."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ctx2lora.integrations.seams import check_parameters, parameter_names


def replace(target: str, function: Callable[..., Any]) -> None:
    check_parameters(resolve_name(f"sglang.srt.{target}"), parameter_names(function))
    HookRegistry.register(f"sglang.srt.{target}", function, HookType.REPLACE)


def follow(target: str, function: Callable[..., None]) -> None:
    """Calls `function` after the target, with the target's result and then its arguments."""
    resolve_name(f"sglang.srt.{target}")
    HookRegistry.register(f"sglang.srt.{target}", function, HookType.AFTER)
