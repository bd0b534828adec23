"""Stamps of tensors, which tell whether the model's weights have changed since an earlier call.

PyTorch's version counter is not enough. It misses writes through `.data`, as in PEFT's merge, and
those of fused optimisers, and tensors that were made in inference mode have none. So a stamp also
has a checksum of the values.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ctx2lora_kernels.core import checksums


class Stamp(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    checksum: int
    # Only a sampled stamp has these two. They show changes that fall between the samples.
    version: int = 0
    address: int = 0


def take_stamps(groups: Sequence[Iterable[Tensor]], *, sampled: bool = True) -> list[list[Stamp]]:
    """The stamps of each group. A tensor that is in several is read once.

    A sampled stamp costs little, and also differs once a tensor has moved or has been written with
    the same values. The other kind reads every value, and depends on nothing else.
    """
    parts = [[part for tensor in group for part in _stored_parts(tensor)] for group in groups]
    distinct = list({id(part): part for group in parts for part in group}.values())
    stamps = {}
    for part, checksum in zip(distinct, checksums(distinct, sampled=sampled), strict=True):
        record = (0 if part.is_inference() else part._version, part.data_ptr()) if sampled else ()
        stamps[id(part)] = Stamp(part.shape, part.dtype, checksum, *record)
    return [[stamps[id(part)] for part in group] for group in parts]


def _stored_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that hold its data: a packed tensor's codes and scales, and none if offloaded."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _stored_parts(getattr(tensor, name))
    elif not tensor.is_meta:
        yield tensor


class Basis:
    """The model's tensors from which part of an adapter was computed, with their stamps then."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        paths = (name.rpartition(".") for name in names)
        self._holders = [(model.get_submodule(path), name) for path, _, name in paths]
        self.renew()

    def renew(self) -> None:
        """Accepts the tensors' present values as those that the adapter was computed from."""
        (self._sampled,) = take_stamps([self._tensors()])
        (self._whole,) = take_stamps([self._tensors()], sampled=False)

    @staticmethod
    def have_changed(bases: "Sequence[Basis]") -> list[bool]:
        """Whether each basis has other values now. A move, a copy or a reload is no change."""
        sampled = dict(zip(bases, take_stamps([each._tensors() for each in bases]), strict=True))
        doubtful = [each for each in bases if sampled[each] != each._sampled]
        whole = take_stamps([each._tensors() for each in doubtful], sampled=False)
        for basis, stamps in zip(doubtful, whole, strict=True):
            if stamps == basis._whole:
                basis._sampled = sampled[basis]
        return [sampled[each] != each._sampled for each in bases]

    def _tensors(self) -> list[Tensor]:
        """They are looked up each time, since a parameter may have been replaced."""
        found = (getattr(module, name, None) for module, name in self._holders)
        return [tensor for tensor in found if tensor is not None]
