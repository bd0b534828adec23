"""A GGUF file's header, and its tensors."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.model.weights.gguf_blocks import BLOCK_TYPES
from ctx2lora.model.weights.rounding import in_pieces

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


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
        self.fields: dict[str, Any] = {}
        self.tensors: dict[str, GgufTensor] = {}
        self.name = name
        if part := _PART.search(name):
            for number in range(1, int(part[1]) + 1):
                self._add(find(f"{name[: part.start()]}-{number:05}-of-{part[1]}.gguf"))
        else:
            self._add(find(name))

    def _add(self, path: Path) -> None:
        try:
            reader = gguf.GGUFReader(path)
        except (ValueError, IndexError, KeyError, OverflowError) as error:
            raise Ctx2LoraError(
                f"{path.name} is cut short, damaged or not GGUF ({first_line(error)})"
            ) from error
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise Ctx2LoraError(f"{path.name} is big-endian, which is not supported")
        for key, field in reader.fields.items():
            if len(field.data) == 1 or not key.startswith("tokenizer."):  # those lists are long
                self.fields.setdefault(key, field.contents())
        for each in reader.tensors:
            shape = tuple(map(int, reversed(each.shape)))
            self.tensors[each.name] = GgufTensor(path, each.data_offset, shape, each.tensor_type)
