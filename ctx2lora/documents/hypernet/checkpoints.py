"""Finding a checkpoint, and our own format: JSON with a version, and safetensors."""

import json
import os
from dataclasses import asdict, fields as dataclass_fields
from pathlib import Path

import torch
from torch import Tensor

from ctx2lora.adapters.sources import read_tensors, write_tensors
from ctx2lora.documents.hypernet.architecture import Architecture
from ctx2lora.documents.hypernet.network import Network
from ctx2lora.errors import Ctx2LoraError, prefixed, require_version
from ctx2lora.io.files import read_json
from ctx2lora.io.locations import Location
from ctx2lora.io.writing import adding_to

CONFIG_FILE, WEIGHTS_FILE = "hypernetwork.json", "hypernetwork.safetensors"
SAKANA_FILE = "pytorch_model.bin"
VERSION = 1


def find_checkpoint(source: str | os.PathLike[str]) -> tuple[Path, Path | None]:
    """The paths of our config and weights, or that of Sakana's checkpoint and None."""
    if os.path.isfile(path := os.path.expanduser(source)):
        if os.path.basename(path) not in (CONFIG_FILE, WEIGHTS_FILE):
            return Path(path), None
        source = Path(path).parent
    location = Location.of(source)
    if location.repository is not None and location.folder.suffix == ".bin":
        return location._replace(folder=location.folder.parent).find(location.folder.name), None
    found = location.find(CONFIG_FILE, SAKANA_FILE)
    return found, location.find(WEIGHTS_FILE) if found.name == CONFIG_FILE else None


def read_architecture(path: Path) -> Architecture:
    fields = read_json(path)
    with prefixed(path.name):
        require_version(fields.pop("version", None), VERSION)
        return Architecture.checked(fields)


def read_network(shape: Architecture, weights: Path | dict[str, Tensor]) -> Network:
    tensors = read_tensors(weights) if isinstance(weights, Path) else weights
    with torch.device("meta"):
        network = Network(shape)
    expected = network.state_dict()
    if odd := expected.keys() ^ tensors.keys():
        key = min(odd)
        raise Ctx2LoraError(f"the tensor {key} is {'missing' if key in expected else 'unknown'}")
    for key, tensor in tensors.items():
        if tensor.shape != expected[key].shape:
            raise Ctx2LoraError(f"{key} is {list(tensor.shape)}, not {list(expected[key].shape)}")
        if not tensor.float().sum().isfinite():
            raise Ctx2LoraError(f"{key} holds NaN or infinity")
    network.load_state_dict({key: tensor.float() for key, tensor in tensors.items()}, assign=True)
    return network


def write_checkpoint(network: Network, folder: Path) -> None:
    fields = {"version": VERSION} | asdict(network.shape)
    for field in dataclass_fields(Architecture):
        if fields[field.name] == field.default:
            del fields[field.name]
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    tensors = {key: value.cpu() for key, value in network.state_dict().items()}
    with adding_to(folder, CONFIG_FILE) as new:
        (new / CONFIG_FILE).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        write_tensors(new / WEIGHTS_FILE, tensors)
