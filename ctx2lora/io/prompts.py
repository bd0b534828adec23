"""Reading a file of prompts, each with the adapter that is to answer it."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.tables import checked_text, read_rows

BASE_NAME = "__base__"  # PEFT's name for no adapter


class Prompt(NamedTuple):
    text: str
    adapter: str


def checked_prompt(text: object, adapter: object, adapters: Collection[str]) -> Prompt:
    text = checked_text(text, "the prompt")
    adapter = BASE_NAME if adapter is None else adapter
    if not isinstance(adapter, str) or (adapter != BASE_NAME and adapter not in adapters):
        raise Ctx2LoraError(f"no adapter is named {adapter!r}; add it with --adapter NAME=SOURCE")
    return Prompt(text, adapter)


def read_prompts(path: Path, adapters: Collection[str]) -> list[Prompt]:
    """Rows with a "prompt", and an "adapter" that is null or empty for none."""
    prompts = []
    for place, record in read_rows(path, ["prompt"], ["adapter"]):
        with prefixed(place):
            if "prompt" not in record:
                raise Ctx2LoraError('the key "prompt" is missing')
            # Otherwise a misspelt key would quietly get the base model's answer.
            if adapters and "adapter" not in record:
                raise Ctx2LoraError(
                    'the key or column "adapter" is missing; for the base model, leave its value '
                    "null or empty"
                )
            prompts.append(checked_prompt(record["prompt"], record.get("adapter"), adapters))
    if not prompts:
        raise Ctx2LoraError(f"{path} holds no prompts")
    return prompts
