"""The base class of the formats' readers, and the bit operations that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ctx2lora.checkpoints.checkpoint import Stored, StoredLayer
from ctx2lora.checkpoints.formats.ignored_settings import check_settings
from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.quant import ZERO_POINTS, Codes, Form, PackedTensor, pack

_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E2M1 = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], device="cpu")
FP8 = (torch.float8_e4m3fn,)
INTEGER_FORMS = {4: Form.INT4, 8: Form.INT8}


class LeftToTransformers(Ctx2LoraError):
    """A scheme that we do not read, and that transformers may."""


class QuantFormat(ABC):
    MARKERS: tuple[str, ...]  # a quantised layer has one of these parts
    # The keys of the config that the reader honours, or that only repeat what the tensors show.
    SETTINGS: tuple[str, ...] = ()

    def __init__(self, config: Mapping[str, Any]) -> None:
        check_settings(config, self.SETTINGS)
        self.config = config

    def layer_prefix(self, name: str, stored: Stored) -> str | None:
        """The prefix of a quantised layer's keys, if this tensor marks such a layer."""
        return next((name.removesuffix(m) for m in self.MARKERS if name.endswith(f".{m}")), None)

    @abstractmethod
    def read(self, layer: StoredLayer) -> Iterable[Codes]:
        """The layer's matrix as [out, in], or each matrix of a stack of experts."""


def as_tensor(matrix: Codes, dtype: torch.dtype) -> Tensor:
    """A `PackedTensor`, or floats if the groups are too irregular for the kernels."""
    return PackedTensor(pack(matrix), dtype) if matrix.can_be_packed else matrix.floats().to(dtype)


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    """Splits the last axis into unsigned fields of `bits`, low bits first, and a byte each."""
    data = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def signed_codes(values: Tensor) -> Tensor:
    return values.view(torch.uint8) ^ 0x80


def fp8_codes(layer: StoredLayer) -> Tensor:
    codes = layer.read("weight", FP8).view(torch.uint8)
    if (codes & 0x7F).max() == 0x7F:
        raise layer.error("weight", "holds NaN")
    return codes


def zero_offsets(form: Form, zeros: Tensor, scales: Tensor, is_symmetric: bool) -> Tensor | None:
    """Each group's offset, `-zero * scale`, or None if the zero points are the form's default.

    The offsets are fp32, because that product is not exact in 16 bits.
    """
    if is_symmetric and bool((zeros == ZERO_POINTS[form]).all()):
        return None
    return -zeros.float() * scales.float()


def by_group_index(matrix: Codes, layer: StoredLayer, part: str) -> Codes:
    """Reorders the columns so that each group's are adjacent, as `g_idx` calls for.

    The kernels gather the input in the same order. If the groups differ in size, each column gets a
    scale.
    """
    inputs, groups = matrix.codes.shape[1], matrix.scales.shape[1]
    index = layer.read(part, (torch.int32, torch.int64), inputs).long()
    if not 0 <= index.min() <= index.max() < groups:
        raise layer.error(part, f"names a group that is not among the {groups}")
    usual = torch.arange(inputs, device=index.device) // matrix.group
    ascending, order = index.sort(stable=True)
    if torch.equal(index, usual):
        return matrix
    if torch.equal(ascending, usual):
        return matrix._replace(codes=matrix.codes[:, order], order=order)
    offsets = None if matrix.offsets is None else matrix.offsets[:, index]
    return matrix._replace(group=1, scales=matrix.scales[:, index], offsets=offsets)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)
