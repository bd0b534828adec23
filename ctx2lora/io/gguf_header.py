"""Reading a GGUF file: its settings, where each tensor lies, and a tensor's bytes.

The gguf package's reader makes an array view for every element of a list. That takes seconds for a
vocabulary, and hundreds of times the file's size in memory for a long list in a damaged file.
"""

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.files import opened
from ctx2lora.io.locations import check_not_lfs_pointer

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_TYPES = gguf.GGUFValueType
_STRUCT_CODES = {
    _TYPES.UINT8: "B", _TYPES.INT8: "b", _TYPES.UINT16: "H", _TYPES.INT16: "h",
    _TYPES.UINT32: "I", _TYPES.INT32: "i", _TYPES.UINT64: "Q", _TYPES.INT64: "q",
    _TYPES.FLOAT32: "f", _TYPES.FLOAT64: "d", _TYPES.BOOL: "?",
}  # fmt: skip


class GgufTensor(NamedTuple):
    name: str
    path: Path
    offset: int  # from the start of the file
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    kind: gguf.GGMLQuantizationType

    @property
    def nbytes(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return int(math.prod(self.shape) // values * size)

    def split(self, rows: dict[str, int]) -> dict[str, "GgufTensor"]:
        """Consecutive rows as tensors of their own, given the name and the row count of each."""
        if sum(rows.values()) != self.shape[0]:
            raise Ctx2LoraError(f"{self.name} has {self.shape[0]} rows, not {sum(rows.values())}")
        parts, offset = {}, self.offset
        for name, count in rows.items():
            parts[name] = self._replace(name=name, offset=offset, shape=(count, *self.shape[1:]))
            offset += parts[name].nbytes
        return parts

    def read_blocks(self) -> Tensor:
        """The stored bytes, as [..., blocks, bytes of a block]. A float is a block by itself."""
        with opened(self.path) as file:
            data = torch.from_numpy(np.fromfile(file, np.uint8, self.nbytes, offset=self.offset))
        if len(data) < self.nbytes:
            raise Ctx2LoraError("its file changed while it was being read")
        return data.view(*self.shape[:-1], -1, gguf.GGML_QUANT_SIZES[self.kind][1])

    def floats(self, blocks: Tensor) -> Tensor:
        """The values of the blocks: in the stored dtype, or in fp32 if they are quantised."""
        if dtype := FLOAT_TYPES.get(self.kind.name):
            return blocks.view(dtype)[..., 0]
        try:
            return torch.from_numpy(gguf.dequantize(blocks.flatten(-2).numpy(), self.kind))
        except NotImplementedError as error:
            message = f"{self.name!r:.80} is {self.kind.name}, which is not supported"
            raise Ctx2LoraError(message) from error


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_header(path: Path, max_bytes: int | None = None) -> Header:
    """Reads no more of the file than its header. `max_bytes` limits the header of an adapter."""
    with opened(path) as file:
        return _parse_header(file, path, max_bytes)


def _parse_header(file: BinaryIO, path: Path, max_bytes: int | None) -> Header:
    name, size = path.name, os.fstat(file.fileno()).st_size
    cursor = _Cursor(file, size, max_bytes)
    try:
        if cursor.take(len(_MAGIC)) != _MAGIC:
            check_not_lfs_pointer(path)
            raise ValueError("it does not begin with GGUF")
        if (version := cursor.number("I")) not in _VERSIONS:
            kind = "big-endian" if version >> 24 in _VERSIONS else f"of GGUF version {version}"
            raise Ctx2LoraError(f"{name} is {kind}, which is not supported")
        tensor_count, field_count = cursor.number("Q"), cursor.number("Q")
        fields = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(field_count)}
        tensors = {t.name: t for t in (cursor.tensor(path) for _ in range(tensor_count))}
        if (len(fields), len(tensors)) != (field_count, tensor_count):
            raise ValueError("two keys or two tensors have the same name")
        alignment = fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError("general.alignment is not a positive integer")
        start = cursor.position + -cursor.position % alignment
        tensors = {key: each._replace(offset=start + each.offset) for key, each in tensors.items()}
        _check_layout(tensors, size)
    except ValueError as error:
        raise Ctx2LoraError(
            f"{name} is cut short, damaged or not GGUF ({first_line(error):.120})"
        ) from error
    return Header(fields, tensors)


def _check_layout(tensors: dict[str, GgufTensor], size: int) -> None:
    """Refuses overlapping tensors, which could take far more memory than the file has bytes."""
    end = 0
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset < end:
            raise ValueError(f"{key!r:.60} overlaps another tensor")
        if (end := tensor.offset + tensor.nbytes) > size:
            raise ValueError(f"{key!r:.60} ends after the file does")


class _Cursor:
    def __init__(self, file: BinaryIO, size: int, max_bytes: int | None) -> None:
        self._file, self._size, self._max_bytes = file, size, max_bytes
        self.position = 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._size:
            raise ValueError("it ends inside its header")
        if self._max_bytes is not None and self.position > self._max_bytes:
            raise Ctx2LoraError(
                f"its header has over {self._max_bytes:,} bytes, so it is a model and no adapter"
            )
        if len(data := self._file.read(size)) < size:
            raise ValueError("it was cut while it was being read")
        return data

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        """Some vocabularies hold bytes that are not UTF-8, which come back as surrogates."""
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="surrogateescape")

    def value(self, kind: int) -> Any:
        if kind == _TYPES.ARRAY:
            return self._values(self.number("I"), self.number("Q"))
        return self._values(kind, 1)[0]

    def tensor(self, path: Path) -> GgufTensor:
        name = self.text()
        if not 1 <= (dimensions := self.number("I")) <= _MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        shape = self.numbers("Q", dimensions)[::-1]
        kind = gguf.GGMLQuantizationType(self.number("I"))
        if 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"a tensor of {list(shape)} cannot be made of {kind.name} blocks")
        return GgufTensor(name, path, self.number("Q"), shape, kind)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _TYPES.STRING:
            return [self.text() for _ in range(count)]
        if kind not in _STRUCT_CODES:
            raise ValueError(f"a value has the type {kind}")
        return list(self.numbers(_STRUCT_CODES[_TYPES(kind)], count))
