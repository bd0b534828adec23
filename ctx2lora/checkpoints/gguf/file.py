"""A model's GGUF file, or all the parts of one, and its tensors."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from ctx2lora.checkpoints.formats.rounding import in_pieces
from ctx2lora.checkpoints.gguf.blocks import BLOCK_TYPES
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.gguf_header import FLOAT_TYPES, header_of

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.(?i:gguf))")


class GgufTensor(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]  # in PyTorch's order
    kind: Any  # gguf's type

    def read(self, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """`dtype` is for a quantised one. `rows` puts them in another order."""
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        count = math.prod(self.shape) // values * size
        data = torch.from_numpy(np.fromfile(self.path, np.uint8, count, offset=self.offset))
        data = data.view(*self.shape[:-1], -1, size)
        data = data if rows is None else data[rows]
        if stored := FLOAT_TYPES.get(self.kind.name):
            return data.view(stored)[..., 0]
        if (codes_of := BLOCK_TYPES.get(self.kind.name)) and len(self.shape) > 1:
            blocks = data.shape[-2:]
            return in_pieces(
                data.flatten(-2), self.shape[-1], lambda p: codes_of(p.unflatten(1, blocks)), dtype
            )
        return torch.from_numpy(gguf.dequantize(data.flatten(-2).numpy(), self.kind)).to(dtype)


class GgufFile:
    """`find` gives the path of a file by its name, for a model that is split into several."""

    def __init__(self, name: str, find: Callable[[str], Path]) -> None:
        self.name, self.parts = name, [find(each) for each in part_names(name)]
        self.fields: dict[str, Any] = {}
        self.tensors: dict[str, GgufTensor] = {}
        for number, path in enumerate(self.parts):
            self._add(path, number)
        if (wanted := self.fields.get("split.tensors.count", 0)) > len(self.tensors):
            raise Ctx2LoraError(f"it has {len(self.tensors)} of the model's {wanted} tensors")

    def tensor(self, name: str) -> GgufTensor:
        if name not in self.tensors:
            raise Ctx2LoraError(f"{name} is missing")
        return self.tensors[name]

    def _add(self, path: Path, number: int) -> None:
        header = header_of(path)
        # A file that was joined from parts keeps these keys, with a count of 0.
        own, count = header.fields.get("split.no", 0), header.fields.get("split.count") or 1
        if (own, count) != (number, len(self.parts)):
            raise Ctx2LoraError(
                f"{path.name} says that it is part {own + 1} of {count}; keep every part in one "
                "folder under its own name, such as model-00001-of-00002.gguf"
            )
        if repeated := self.tensors.keys() & header.tensors.keys():
            raise Ctx2LoraError(f"{min(repeated)} is in {path.name} and in an earlier part too")
        self.fields = header.fields | self.fields
        self.tensors |= {key: GgufTensor(path, *info) for key, info in header.tensors.items()}


def part_names(name: str) -> list[str]:
    """All the parts of a split file, from the name of any one."""
    if (part := _PART.fullmatch(name)) is None:
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]
