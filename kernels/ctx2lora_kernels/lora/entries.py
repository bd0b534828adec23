"""An adapter's factors, and the entries of the table that finds them in a flat tensor.

Factors are stored at their true rank, so an adapter of rank 256 costs its neighbour of rank 8
neither memory nor time.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.checks import check_tensor, real_number

MAX_RANK = 512
ALIGNMENT = 16  # in elements; the GPU's 16-byte loads rely on it


class Entry(NamedTuple):
    """One adapter at one site: a row of the table, laid out as `LoraEntry` in csrc/lora_table.h.

    `a`, `b`, `gain` and `bias` are offsets in the pool, and -1 stands for no gain or no bias. B is
    stored transposed, as [rank, out]. `scale_bits` are those of a float64.
    """

    rank: int = 0
    a: int = 0
    b: int = 0
    gain: int = -1
    bias: int = -1
    scale_bits: int = 0

    @property
    def scale(self) -> float:
        return float(struct.unpack("d", struct.pack("q", self.scale_bits))[0])


OFFSET_FIELDS = tuple(name in ("a", "b", "gain", "bias") for name in Entry._fields)


@dataclass(frozen=True, eq=False)
class LoraWeights:
    """One adapter on one projection: `y = gain * (base(x) + scale * b @ a @ x) + bias`.

    `a` is [rank, in] and `b` is [out, rank], as PEFT keeps them. `gain` and `bias` are [out].
    On experts, `a` and `b` are stacks with one member for each, and there is no gain or bias.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0
    gain: Tensor | None = None
    bias: Tensor | None = None

    def __post_init__(self) -> None:
        check_tensor("a", self.a)
        check_tensor("b", self.b)
        real_number("scale", self.scale)
        a, b = self.a.shape, self.b.shape
        if len(a) not in (2, 3) or len(b) != len(a) or a[:-1] != (*b[:-2], b[-1]):
            raise ValueError(f"a {list(a)} and b {list(b)} are not [rank, in] and [out, rank]")
        if self.rank > MAX_RANK:
            raise ValueError(f"rank {self.rank} is above the limit of {MAX_RANK}")
        for name, vector in (("gain", self.gain), ("bias", self.bias)):
            if vector is None:
                continue
            check_tensor(name, vector)
            if len(b) == 3:
                raise ValueError(f"an adapter on experts takes no {name}")
            if vector.shape != b[:-1]:
                raise ValueError(f"{name} is {list(vector.shape)}, but b has {b[-2]} outputs")

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that this adapts: [out, in] or [experts, out, in]."""
        return (*self.b.shape[:-1], self.a.shape[-1])


def empty_table(slots: int, sites: int) -> Tensor:
    return torch.tensor(Entry(), device="cpu").repeat(slots, sites, 1)


def packed_size(sites: Sequence[LoraWeights | None]) -> int:
    """How many pool elements `write_entries` fills."""
    parts = (part for w in sites if w is not None for part in (w.a, w.b, w.gain, w.bias))
    return sum(aligned(part.numel()) for part in parts if part is not None)


def write_entries(factors: Tensor, sites: Sequence[LoraWeights | None]) -> Tensor:
    """Copy the weights into `factors`, and return their rows of the table."""
    entries, parts = lay_out(sites)
    write_parts(factors, parts)
    return entries


def write_parts(factors: Tensor, parts: Mapping[int, Tensor]) -> None:
    for start, part in parts.items():
        factors[start : start + part.numel()].view(part.shape).copy_(part)


def lay_out(sites: Sequence[LoraWeights | None]) -> tuple[Tensor, dict[int, Tensor]]:
    """Returns the rows of the table, and the tensors to be stored, by their offsets from 0."""
    parts: dict[int, Tensor] = {}
    offset = 0

    def place(part: Tensor | None) -> int:
        nonlocal offset
        if part is None:
            return -1
        start, offset = offset, offset + aligned(part.numel())
        parts[start] = part  # the next part replaces an empty one, which has its offset
        return start

    def entry(w: LoraWeights) -> Entry:
        # A gain is near 1, so its distance from 1 loses far less to a half-precision pool.
        gain = None if w.gain is None else w.gain - 1
        (scale_bits,) = struct.unpack("q", struct.pack("d", w.scale))
        return Entry(w.rank, place(w.a), place(w.b.mT), place(gain), place(w.bias), scale_bits)

    empty = Entry()
    entries = [empty if weights is None else entry(weights) for weights in sites]
    return torch.tensor(entries, dtype=torch.int64, device="cpu"), parts


def read_entry(factors: Tensor, entry: Entry, shape: Sequence[int]) -> LoraWeights:
    """The inverse of `write_entries` for one weight of `shape`, in at least fp32."""
    *stack, outputs, inputs = shape
    dtype = torch.promote_types(factors.dtype, torch.float32)

    def part(offset: int, *sizes: int) -> Tensor:
        return factors[offset : offset + torch.Size(sizes).numel()].view(sizes).to(dtype)

    return LoraWeights(
        part(entry.a, *stack, entry.rank, inputs),
        part(entry.b, *stack, entry.rank, outputs).mT,
        entry.scale,
        gain=1 + part(entry.gain, outputs) if entry.gain >= 0 else None,
        bias=part(entry.bias, outputs) if entry.bias >= 0 else None,
    )


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
