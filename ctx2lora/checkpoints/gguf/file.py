"""A model's GGUF file, or all the parts of one, and its tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctx2lora.checkpoints.formats.rounding import in_pieces
from ctx2lora.checkpoints.gguf.blocks import BLOCK_TYPES, in_common_form
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.gguf_header import FLOAT_TYPES, GgufTensor, read_header
from ctx2lora.io.locations import gguf_part_names
from ctx2lora_kernels.quant import Codes


def read_tensor(tensor: GgufTensor, dtype: torch.dtype, joins_others: bool = False) -> Tensor:
    """Packed where the kernels allow. `dtype` is for a quantised tensor.

    If it `joins_others`, it is packed as a tensor of any other type then is.
    """
    blocks = tensor.read_blocks()
    if tensor.kind.name in FLOAT_TYPES:
        return tensor.floats(blocks)
    if (decode := BLOCK_TYPES.get(tensor.kind.name)) and len(tensor.shape) > 1:
        inputs, row = tensor.shape[-1], blocks.shape[-2:]

        def to_codes(piece: Tensor) -> Codes:
            codes = decode(piece.unflatten(1, row))
            return in_common_form(codes) if joins_others else codes

        return in_pieces(blocks.flatten(-2), inputs, to_codes, dtype)
    return tensor.floats(blocks).to(dtype)


class GgufFile:
    """`find` gives the path of a file by its name, for a model that is split into several."""

    def __init__(self, name: str, find: Callable[[str], Path]) -> None:
        self.name, self.parts = name, [find(each) for each in gguf_part_names(name)]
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
        header = read_header(path)
        # A file that was joined from parts keeps these keys, with a count of 0.
        stated, count = header.fields.get("split.no", 0), header.fields.get("split.count") or 1
        if (stated, count) != (number, len(self.parts)):
            raise Ctx2LoraError(
                f"{path.name} says that it is part {stated + 1} of {count}; keep every part in one "
                "folder under its own name, such as model-00001-of-00002.gguf"
            )
        if repeated := self.tensors.keys() & header.tensors.keys():
            raise Ctx2LoraError(f"{min(repeated)} is in {path.name} and in an earlier part too")
        self.fields = header.fields | self.fields
        self.tensors |= header.tensors
