"""An adapter that is fitted to a model, and where its tensors lie in the pool."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctx2lora.adapters.text_files import TextFiles
from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.lora import (
    OFFSET_FIELDS,
    Arena,
    Block,
    Entry,
    LoraWeights,
    aligned,
    empty_table,
    packed_size,
    read_entry,
    write_entries,
)

_IS_OFFSET = np.array(OFFSET_FIELDS)
# The keys of LoRA among an Extra's tensors: both factors, transposed, and the scale.
EXTRA_LORA = ("lora.down", "lora.up", "lora.scale")


class Extra(NamedTuple):
    """Tensors for a module that the LoRA op cannot adapt. They keep their dtypes."""

    device: torch.device
    tensors: dict[str, Tensor]


class Fitted(NamedTuple):
    """An adapter in the terms of one model: weights for each of its sites, and the rest."""

    sites: Sequence[LoraWeights | None]
    extras: Mapping[str, Extra]  # by module path
    vocabulary: int | None = None  # its number of tokens, if that is not the model's
    base_tensors: Sequence[str] = ()  # the model's tensors that it was computed from, by name


def check_finite(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if not tensor.numel() or not dtype.is_floating_point:
        return
    lowest, highest = map(float, (tensor.float() if tensor.itemsize == 1 else tensor).aminmax())
    if not -torch.inf < lowest <= highest < torch.inf:
        raise Ctx2LoraError(f"{name} holds NaN or infinity; use an earlier checkpoint")
    if max(-lowest, highest) > torch.finfo(dtype).max:
        raise Ctx2LoraError(f"{name} overflows {dtype}; pass adapter_dtype=torch.float32")


class _Placed(NamedTuple):
    home: int
    offset: int
    shape: torch.Size
    dtype: torch.dtype


class Resident:
    """Where one adapter's tensors lie in the pool: it has a block in each arena that it uses.

    An arena's index is a *home*, and `homes[site]` holds the factors of a site. Offsets count from
    the start of a block, so that the block can move. The caller places the blocks, and then writes.
    """

    def __init__(self, fitted: Fitted, homes: Sequence[int], arenas: Sequence[Arena]) -> None:
        self.load_id = 0  # the same after an eviction, and another after a new load under its name
        self.text_files: TextFiles = {}
        self.leases: set[object] = set()
        self.vocabulary = fitted.vocabulary
        # [sites, fields]. Every call reads this, and NumPy is faster than PyTorch at that size.
        self.entries = empty_table(1, len(fitted.sites))[0].numpy()
        self._last_placed: tuple[list[int] | None, np.ndarray] = None, self.entries
        self.shapes = [None if each is None else each.shape for each in fitted.sites]
        self.max_rank = max((each.rank for each in filter(None, fitted.sites)), default=0)
        # By site. A gain or a bias counts as a rank of at least 1, so that the op runs there.
        self.ranks = tuple(0 if each is None else max(each.rank, 1) for each in fitted.sites)
        by_home = _weights_by_home(fitted, homes)
        self.sizes = {home: packed_size([*each.values()]) for home, each in by_home.items()}
        self.extras: dict[str, dict[str, _Placed]] = {path: {} for path in fitted.extras}
        devices = [arena.factors.device for arena in arenas]
        for path, (device, tensors) in fitted.extras.items():
            home = devices.index(device) if device in devices else 0
            for name, tensor in tensors.items():
                offset = self.sizes.get(home, 0)
                self.extras[path][name] = _Placed(home, offset, tensor.shape, tensor.dtype)
                elements = -(-tensor.nbytes // arenas[home].factors.itemsize)
                self.sizes[home] = offset + aligned(elements)
        self.blocks = {home: Block(size, self.leases) for home, size in self.sizes.items()}

    def write(self, fitted: Fitted, homes: Sequence[int], arenas: Sequence[Arena]) -> None:
        by_home = _weights_by_home(fitted, homes)
        for home, block in self.blocks.items():
            with arenas[home].filling(block) as memory:
                if weights := by_home.get(home):
                    entries = write_entries(memory, list(weights.values()))
                    self.entries[list(weights)] = entries.numpy()
                for path, (_, tensors) in fitted.extras.items():
                    for name, placed in self.extras[path].items():
                        if placed.home == home:
                            _view(memory, 0, placed).copy_(tensors[name])

    def placed_entries(self, homes: Sequence[int]) -> np.ndarray:
        """The entries with offsets from the start of an arena, kept until a block moves."""
        starts, (known_starts, placed) = [b.start for b in self.blocks.values()], self._last_placed
        if starts != known_starts:
            by_site = [self.blocks[home].start if home in self.blocks else 0 for home in homes]
            is_offset = _IS_OFFSET & (self.entries >= 0)
            placed = self.entries + np.array(by_site, np.int64)[:, None] * is_offset
            self._last_placed = starts, placed
        return placed

    def extra(self, path: str, factors: Sequence[Tensor]) -> dict[str, Tensor]:
        return {
            name: _view(factors[placed.home], self.blocks[placed.home].start, placed)
            for name, placed in self.extras[path].items()
        }

    def read_back(self, factors: Sequence[Tensor], homes: Sequence[int]) -> Fitted:
        """The adapter's tensors. They may be views, which a write to the pool invalidates."""
        memory = {home: factors[home][block.start :] for home, block in self.blocks.items()}
        sites = [
            None if shape is None else read_entry(memory[home], Entry(*entry), shape)
            for shape, home, entry in zip(self.shapes, homes, self.entries.tolist(), strict=True)
        ]
        extras = {path: self.extra(path, factors) for path in self.extras}
        placed = {path: Extra(next(iter(t.values())).device, t) for path, t in extras.items()}
        return Fitted(sites, placed, self.vocabulary)

    def taken_out(self, arenas: Sequence[Arena]) -> "tuple[Resident, dict[int, Tensor]]":
        """For pickling: a copy that lies in no arena, and the contents of its blocks."""
        contents = {
            home: arenas[home].factors[block.start :][: block.size].clone()
            for home, block in self.blocks.items()
        }
        unplaced = copy.copy(self)
        unplaced.leases = set()
        unplaced.blocks = {home: Block(size, unplaced.leases) for home, size in self.sizes.items()}
        return unplaced, contents

    def put_back(self, arenas: Sequence[Arena], contents: Mapping[int, Tensor]) -> None:
        for home, block in self.blocks.items():
            arenas[home].place(block)
            arenas[home].factors[block.start :][: block.size] = contents[home]


def _weights_by_home(fitted: Fitted, homes: Sequence[int]) -> dict[int, dict[int, LoraWeights]]:
    """The weights by arena, and then by site."""
    by_home: dict[int, dict[int, LoraWeights]] = {}
    for site, weights in enumerate(fitted.sites):
        if weights is not None:
            by_home.setdefault(homes[site], {})[site] = weights
    return by_home


def stacked_table(residents: Sequence[Resident], homes: Sequence[int]) -> Tensor:
    """The kernels' table, [residents, sites, fields]."""
    if not residents:
        return empty_table(0, len(homes))
    return torch.from_numpy(np.array([resident.placed_entries(homes) for resident in residents]))


def _view(factors: Tensor, start: int, placed: _Placed) -> Tensor:
    first = (start + placed.offset) * factors.itemsize
    data = factors.view(torch.uint8)[first : first + placed.shape.numel() * placed.dtype.itemsize]
    return data.view(placed.dtype).view(placed.shape)
