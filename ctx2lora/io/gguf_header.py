"""The header of a GGUF file: its settings, and where each tensor lies.

The gguf package's reader makes an array view for every element of a list. That takes seconds for a
vocabulary, and hundreds of times the file's size in memory for a long list in a damaged file.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from ctx2lora.errors import Ctx2LoraError, first_line

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_TYPES = gguf.GGUFValueType
_STRUCT_CODES = {
    _TYPES.UINT8: "B", _TYPES.INT8: "b", _TYPES.UINT16: "H", _TYPES.INT16: "h",
    _TYPES.UINT32: "I", _TYPES.INT32: "i", _TYPES.UINT64: "Q", _TYPES.INT64: "q",
    _TYPES.FLOAT32: "f", _TYPES.FLOAT64: "d", _TYPES.BOOL: "?",
}  # fmt: skip


class TensorInfo(NamedTuple):
    offset: int  # from the start of the file
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    kind: gguf.GGMLQuantizationType

    @property
    def nbytes(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return int(math.prod(self.shape) // values * size)


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(data: bytes | mmap.mmap, name: str) -> Header:
    """`data` is the whole file, and `name` is what errors call it."""
    with _parsing(name):
        cursor = _Cursor(data)
        if cursor.take(len(MAGIC)) != MAGIC:
            raise ValueError("it does not begin with GGUF")
        if (version := cursor.number("I")) not in _VERSIONS:
            kind = "big-endian" if version >> 24 in _VERSIONS else f"of GGUF version {version}"
            raise Ctx2LoraError(f"{name} is {kind}, which is not supported")
        tensor_count, field_count = cursor.number("Q"), cursor.number("Q")
        fields = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(field_count)}
        tensors = {cursor.text(): cursor.tensor() for _ in range(tensor_count)}
        if (len(fields), len(tensors)) != (field_count, tensor_count):
            raise ValueError("two keys or two tensors have the same name")
        alignment = fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError("general.alignment is not a positive integer")
        start = cursor.position + -cursor.position % alignment
        tensors = {key: each._replace(offset=start + each.offset) for key, each in tensors.items()}
        _check_layout(tensors, len(data))
    return Header(fields, tensors)


def header_of(path: Path) -> Header:
    """Reads no more of the file than its header."""
    with (
        path.open("rb") as file,
        _parsing(path.name),  # an empty file cannot be mapped
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return read_header(data, path.name)


@contextmanager
def _parsing(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Ctx2LoraError(
            f"{name} is cut short, damaged or not GGUF ({first_line(error)})"
        ) from error


def _check_layout(tensors: dict[str, TensorInfo], size: int) -> None:
    """Tensors that overlapped could together take far more memory than the file has bytes."""
    end = 0
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset < end:
            raise ValueError(f"{key} overlaps another tensor")
        if (end := tensor.offset + tensor.nbytes) > size:
            raise ValueError(f"{key} ends after the file does")


class _Cursor:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        self.position = 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            raise ValueError("it ends inside its header")
        return self._data[start : self.position]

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

    def tensor(self) -> TensorInfo:
        if not 1 <= (dimensions := self.number("I")) <= _MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        shape = self.numbers("Q", dimensions)[::-1]
        kind = gguf.GGMLQuantizationType(self.number("I"))
        if 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"a tensor of {list(shape)} cannot be made of {kind.name} blocks")
        return TensorInfo(self.number("Q"), shape, kind)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _TYPES.STRING:
            return [self.text() for _ in range(count)]
        if kind not in _STRUCT_CODES:
            raise ValueError(f"a value has the type {kind}")
        return list(self.numbers(_STRUCT_CODES[_TYPES(kind)], count))
