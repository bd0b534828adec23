"""The networks of a diffusers pipeline on the meta device, for trying an adapter on them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ctx2lora.checkpoints.loading import empty_model
from ctx2lora.errors import Ctx2LoraError, reported_as
from ctx2lora.io.files import read_json
from ctx2lora.io.locations import Location

_INDEX, _CONFIG = "model_index.json", "config.json"
_ADAPTED = ("unet", "transformer", "text_encoder")  # how the names of such components begin


def diffusion_configs(name: str) -> dict[str, Path]:
    """The configs by component, if this is a pipeline or one of diffusers' networks."""
    try:
        location = Location.of(name)
        found = location.find(_INDEX, _CONFIG)
        fields = read_json(found)
        if found.name == _CONFIG:
            return {"": found} if "_diffusers_version" in fields else {}
        components = (key for key in fields if key.isidentifier() and key.startswith(_ADAPTED))
        paths = location.present(f"{each}/{_CONFIG}" for each in components)
    except Ctx2LoraError:
        return {}
    return {file.partition("/")[0]: path for file, path in paths.items()}


def empty_components(configs: dict[str, Path]) -> Iterator[tuple[str, Any]]:
    for component, path in configs.items():
        fields = read_json(path)
        if "_diffusers_version" in fields:
            yield component, _empty_network(fields)
        else:
            yield component, empty_model(str(path.parent), None, None)


def _empty_network(fields: dict[str, Any]) -> Any:
    with reported_as("this is a model of diffusers, so install that", ImportError):
        import diffusers
    name = str(fields.get("_class_name"))
    with reported_as(f"diffusers cannot build a {name}", Exception), torch.device("meta"):
        kind = getattr(diffusers, name)
        if not issubclass(kind, diffusers.ModelMixin):
            raise TypeError("it is no network")
        return kind.from_config(fields)
