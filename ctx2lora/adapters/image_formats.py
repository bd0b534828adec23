"""Recognising diffusers' and kohya's LoRA files, in order to refuse them by name.

Their keys differ for every image model, and diffusers keeps the converters for all of them.
"""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ctx2lora.errors import Ctx2LoraError

CONVERT = (
    "let diffusers convert it: pipe.load_lora_weights(file, adapter_name='x'), then "
    "Adapter.from_state_dict(peft.get_peft_model_state_dict(pipe.unet, adapter_name='x'), "
    "pipe.unet.peft_config['x']), then pipe.unload_lora_weights()"
)
# The first match counts.
_FORMATS = {
    "kohya's": re.compile(r"^lora_(unet|te\d?|transformer)_|\.lora_(down|up)\.weight$"),
    "diffusers'": re.compile(r"lora(_linear_layer)?\.(down|up)\.weight$"),
}
# diffusers also saves PEFT's keys, after the name of a pipeline's component. PEFT's own files for
# GPT-2 may begin with "transformer" too, so this counts only where there is no config.
_COMPONENT = re.compile(r"(unet|transformer|text_encoder(_\d)?)\..*\.lora_[AB]\.weight$")
_MOST_FILES = 16


def refuse_image_keys(keys: Collection[str], subject: str = "it") -> None:
    for name, pattern in _FORMATS.items():
        if any(map(pattern.search, keys)):
            raise _refusal(subject, name)


def refuse_image_files(files: Iterable[Path]) -> None:
    """For files that have no PEFT config beside them. Only their headers are read."""
    for path in sorted(each for each in files if each.suffix == ".safetensors")[:_MOST_FILES]:
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            refuse_image_keys(keys := file.keys(), path.name)
            if not path.name.startswith("adapter_model") and any(map(_COMPONENT.match, keys)):
                raise _refusal(path.name, "diffusers'")


def _refusal(subject: str, name: str) -> Ctx2LoraError:
    return Ctx2LoraError(f"{subject} is a LoRA in {name} format, not PEFT's; {CONVERT}")
