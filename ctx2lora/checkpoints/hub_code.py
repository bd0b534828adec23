"""Keeping transformers from fetching and running code from the hub that nobody asked for."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest import mock

from transformers.integrations import hub_kernels

# Any other implementation is a kernel on the hub, or falls back to one.
_BUILT_IN = {
    "attn_implementation": (None, "eager", "sdpa", "flex_attention"),
    "experts_implementation": (None, "auto", "eager", "batched_mm", "grouped_mm"),
}
# The patches below affect the whole process, so only one load runs at a time. Two that overlapped
# would undo each other's patches, and could leave them in place for good.
_LOADING = threading.RLock()


def without_hub_code(options: Mapping[str, Any]) -> dict[str, Any]:
    """`from_pretrained`'s options, with our defaults in the place of transformers'.

    Left unset, `trust_remote_code` asks on the terminal, and `use_kernels` replaces the norms and
    the rotary embedding with kernels from the hub.
    """
    defaults = {"trust_remote_code": False, "use_kernels": bool(options.get("kernel_config"))}
    return {**options} | {key: value for key, value in defaults.items() if not options.get(key)}


def overrule_kernel_choices(config: Any) -> dict[str, None]:
    """Undoes config.json's choice of a hub kernel, and returns options that undo it too."""
    parts = [config, *filter(None, (getattr(config, key, None) for key in config.sub_configs))]
    options: dict[str, None] = {}
    for option, built_in in _BUILT_IN.items():
        if any(getattr(part, f"_{option}") not in built_in for part in parts):
            setattr(config, f"_{option}", None)
            options[option] = None
    return options


@contextmanager
def refusing_hub_kernels(options: Mapping[str, Any]) -> Iterator[None]:
    """RWKV's layers, the GGUF loader and some quantisers fetch a kernel whatever `use_kernels` is.

    No option stops them, so they are told that it is not there. Most then use PyTorch.
    """
    choices = {key: getattr(options.get("config"), f"_{key}", None) for key in _BUILT_IN}
    names_a_kernel = any(options.get(key, choices[key]) not in _BUILT_IN[key] for key in choices)
    with _LOADING, ExitStack() as patches:
        if not (options.get("use_kernels") or names_a_kernel):
            # Without the package `kernels`, these names may be absent.
            loaders = (hub_kernels, "get_kernel_hub"), (hub_kernels.LayerRepository, "load")
            for owner, name in loaders:
                patches.enter_context(mock.patch.object(owner, name, _refuse, create=True))
        yield


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise FileNotFoundError(
        "it needs a kernel from the hub; pass use_kernels=True to run that code"
    )
