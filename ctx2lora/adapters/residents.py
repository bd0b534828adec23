"""An adapter that is fitted to a model, and how it lies in the pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora.adapters.arena import Arena, Block
from ctx2lora.adapters.text_files import TextFiles
from ctx2lora_kernels.lora.pool import (
    Entry,
    LoraWeights,
    aligned,
    empty_table,
    packed_size,
    read_entry,
    write_entries,
)

_IS_OFFSET = torch.tensor([name in ("a", "b", "gain", "bias") for name in Entry._fields])
# Among an Extra's tensors: both factors, transposed, and the scale.
EXTRA_LORA = ("lora.down", "lora.up", "lora.scale")


class Extra(NamedTuple):
    """Tensors for a module that the LoRA op cannot adapt. They keep their dtypes."""

    device: torch.device
    tensors: dict[str, Tensor]


class Fitted(NamedTuple):
    sites: Sequence[LoraWeights | None]
    extras: Mapping[str, Extra]  # by module path
    vocabulary: int | None = None  # its number of tokens, if that is not the model's
    base_tensors: Sequence[str] = ()  # the names of the model's tensors that went into it


class _Placed(NamedTuple):
    home: int
    offset: int
    shape: torch.Size
    dtype: torch.dtype


@dataclass(eq=False)
class Resident:
    """Offsets count from the start of a block, so that the block can move."""

    entries: Tensor  # [sites, fields]
    max_rank: int
    blocks: dict[int, Block]  # by home
    extras: dict[str, dict[str, _Placed]] = field(default_factory=dict)
    load_id: int = 0  # the same after an eviction, and another after a new load under its name
    leases: set[object] = field(default_factory=set)
    vocabulary: int | None = None
    text_files: TextFiles = field(default_factory=dict)
    shapes: Sequence[tuple[int, ...] | None] = ()  # by site, of those that it adapts

    def extra(self, path: str, factors: Sequence[Tensor]) -> dict[str, Tensor]:
        return {
            name: _view(factors[placed.home], self.blocks[placed.home].start, placed)
            for name, placed in self.extras[path].items()
        }

    def read_back(self, factors: Sequence[Tensor], homes: Sequence[int]) -> Fitted:
        """Good for as long as nothing writes to the pool."""
        own = {home: factors[home][block.start :] for home, block in self.blocks.items()}
        sites = [
            None if shape is None else read_entry(own[home], Entry(*entry), shape)
            for shape, home, entry in zip(self.shapes, homes, self.entries.tolist(), strict=True)
        ]
        extras = {path: self.extra(path, factors) for path in self.extras}
        placed = {path: Extra(next(iter(t.values())).device, t) for path, t in extras.items()}
        return Fitted(sites, placed, self.vocabulary)

    def taken_out(self, arenas: Sequence[Arena]) -> "tuple[Resident, dict[int, Tensor]]":
        """A twin that lies in no arena, and the contents of its blocks."""
        contents = {
            home: arenas[home].factors[block.start :][: block.size].clone()
            for home, block in self.blocks.items()
        }
        leases: set[object] = set()
        blocks = {home: Block(block.size, leases) for home, block in self.blocks.items()}
        return replace(self, blocks=blocks, leases=leases), contents

    def put_back(self, arenas: Sequence[Arena], contents: Mapping[int, Tensor]) -> None:
        for home, block in self.blocks.items():
            arenas[home].place(block)
            arenas[home].factors[block.start :][: block.size] = contents[home]


class Packing:
    """Splits a fitted adapter among the arenas. `homes[site]` is the arena of a site."""

    def __init__(self, fitted: Fitted, homes: Sequence[int], arenas: Sequence[Arena]) -> None:
        self._fitted, self._arenas = fitted, arenas
        self._sites: dict[int, list[int]] = {}
        for site, weights in enumerate(fitted.sites):
            if weights is not None:
                self._sites.setdefault(homes[site], []).append(site)
        self.sizes = {home: packed_size(self._weights(home)) for home in self._sites}
        self._extras: dict[str, dict[str, _Placed]] = {path: {} for path in fitted.extras}
        devices = [arena.factors.device for arena in arenas]
        for path, (device, tensors) in fitted.extras.items():
            home = devices.index(device) if device in devices else 0
            for name, tensor in tensors.items():
                offset = self.sizes.get(home, 0)
                self._extras[path][name] = _Placed(home, offset, tensor.shape, tensor.dtype)
                elements = -(-tensor.nbytes // arenas[home].factors.itemsize)
                self.sizes[home] = offset + aligned(elements)

    def resident(self, load_id: int, text_files: TextFiles) -> Resident:
        """Its blocks are not yet placed."""
        ranks = [weights.rank for weights in self._fitted.sites if weights is not None]
        entries = empty_table(1, len(self._fitted.sites))[0]
        resident = Resident(entries, max(ranks, default=0), {}, self._extras, load_id)
        resident.vocabulary, resident.text_files = self._fitted.vocabulary, text_files
        resident.shapes = [None if each is None else each.shape for each in self._fitted.sites]
        for home, size in self.sizes.items():
            resident.blocks[home] = Block(size, resident.leases)
        return resident

    def write(self, resident: Resident) -> None:
        for home, block in resident.blocks.items():
            with self._arenas[home].filling(block) as memory:
                if home in self._sites:
                    resident.entries[self._sites[home]] = write_entries(memory, self._weights(home))
                for path, places in self._extras.items():
                    for name in (name for name, placed in places.items() if placed.home == home):
                        _view(memory, 0, places[name]).copy_(
                            self._fitted.extras[path].tensors[name]
                        )

    def _weights(self, home: int) -> list[LoraWeights | None]:
        return [self._fitted.sites[site] for site in self._sites[home]]


def table_of(residents: Sequence[Resident], homes: Tensor, arenas: int) -> Tensor:
    """[residents, sites, fields], with offsets from the start of the arenas."""
    if not residents:
        return empty_table(0, len(homes))
    table = torch.stack([resident.entries for resident in residents])
    starts = [[r.blocks[h].start if h in r.blocks else 0 for h in range(arenas)] for r in residents]
    shifts = torch.tensor(starts, device="cpu")[:, homes, None]
    return table + shifts * (_IS_OFFSET & (table >= 0))


def _view(factors: Tensor, start: int, placed: _Placed) -> Tensor:
    first = (start + placed.offset) * factors.itemsize
    data = factors.view(torch.uint8)[first : first + placed.shape.numel() * placed.dtype.itemsize]
    return data.view(placed.dtype).view(placed.shape)
