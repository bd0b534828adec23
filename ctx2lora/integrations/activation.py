"""Switching on the parts that CTX2LORA_PLUGINS names. Every engine process imports this."""

import logging
import os
from importlib import import_module, metadata

from ctx2lora.errors import Ctx2LoraError

VARIABLE = "CTX2LORA_PLUGINS"
PARTS = ("lora", "experts", "placement")


def chosen_parts() -> list[str]:
    names = os.environ.get(VARIABLE, "").replace(",", " ").split()
    if unknown := [name for name in names if name not in PARTS]:
        raise Ctx2LoraError(f"{VARIABLE} names {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    return [part for part in PARTS if part in names]


def activate(engine: str, versions: str) -> None:
    """Each part is a module whose `install` hooks it in, and says what it has replaced."""
    for part in chosen_parts():
        try:
            what = import_module(f"ctx2lora.integrations.{engine}.{part}").install()
        except Exception as error:
            found = getattr(import_module(engine), "__version__", "")
            raise Ctx2LoraError(
                f"the {part} part of {VARIABLE} cannot start in {engine} {found} (it is written "
                f"for {versions}): {type(error).__name__}: {error}"
            ) from error
        # An engine may not have set up its logging yet, and until then only warnings are printed.
        logging.getLogger(f"{engine}.ctx2lora").warning(f"ctx2lora plug-in active: {part} ({what})")


def build_key() -> str:
    """A key for the engine's compile cache: its graphs depend on our parts and our version."""
    return " ".join([*chosen_parts(), metadata.version("ctx2lora")])


def refusal(part: str, cause: str) -> Ctx2LoraError:
    return Ctx2LoraError(
        f"ctx2lora cannot run the {part} here: {cause}. Take {part} out of {VARIABLE}"
    )
