"""The pool: adapters' factors in one flat tensor, and the table that finds them.

A *slot* holds one adapter, and a *site* is a weight that adapters can change. A slot's factors lie
together in one block, so changing it takes one copy and one row of the table:

    table     slot 0: (rank, offsets, scale) for each site    slot 1: empty    slot 2: ...
                              |                                                  |
    factors   | A B  A B  A B |            free             | A B  A B  A B |    free
"""

import copy
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.core.checks import (
    FLOAT_DTYPES,
    as_list,
    check_device,
    check_scale,
    check_type,
    whole_number,
)
from ctx2lora_kernels.lora.arena import Arena, Block, at_a_fixed_address
from ctx2lora_kernels.lora.entries import (
    ALIGNMENT,
    OFFSET_FIELDS,
    LoraWeights,
    empty_table,
    lay_out,
    packed_size,
    write_parts,
)
from ctx2lora_kernels.lora.site_shapes import OpenShapes, SiteShapes
from ctx2lora_kernels.lora.trainable import Trainable, trainable_site

Sites = Sequence[LoraWeights | None]


class LoraPool:
    """Adapters, each in a *slot*, for one or more projections, each a *site*.

    `pack` makes one that is just large enough for its adapters, and `reserve` an empty one.
    """

    def __init__(self, arena: Arena, table: Tensor, shapes: SiteShapes) -> None:
        self.factors = arena.factors  # flat
        self.table = table  # [slots, sites, fields of Entry]
        self.shapes = shapes
        self.max_rank = 0  # the highest that it has ever held
        self.trainable: dict[int, Trainable] = {}  # by site, if gradients flow to what was packed
        self._arena = arena
        self._blocks: dict[int, Block] = {}  # by slot
        # For each block, its slot and that slot's entries with offsets from the block's start.
        self._contents: dict[Block, tuple[int, Tensor]] = {}

    @classmethod
    def pack(
        cls,
        adapters: Sequence[Sites],
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "LoraPool":
        """Copy in `adapters[slot][site]`; None leaves a site alone.

        The dtype and device default to those of the first factor.
        """
        listed = as_list("adapters", adapters, "a list with a list of sites for each slot")
        adapters = [_checked_sites(f"adapters[{n}]", sites) for n, sites in enumerate(listed)]
        present = [weights for sites in adapters for weights in sites if weights is not None]
        if not present:
            raise ValueError("a pool needs at least one LoraWeights")
        if len({len(sites) for sites in adapters}) > 1:
            raise ValueError("every adapter must list the same sites; use None to skip one")
        shapes = [_common_shape(*each) for each in enumerate(zip(*adapters, strict=True))]
        dtype = _checked_dtype(present[0].a.dtype if dtype is None else dtype)
        check_device(device)
        like = present[0].a.new_empty(0, dtype=dtype, device=device)
        entries, parts = zip(*map(lay_out, adapters), strict=True)
        stored = (part.detach() for each in parts for part in each.values())
        flat = (_converted(part, like).flatten() for part in stored)
        factors = torch.cat([like, *(F.pad(part, (0, -len(part) % ALIGNMENT)) for part in flat)])
        sizes = list(map(packed_size, adapters))
        starts = accumulate(sizes, initial=0)
        blocks = [Block(size, start=start) for size, start in zip(sizes, starts, strict=False)]
        table = torch.stack(list(map(_in_block, entries, blocks))).to(factors.device)
        pool = cls(
            Arena(factors, [each for each in blocks if each.size]), table, SiteShapes(shapes)
        )
        for slot, sites in enumerate(adapters):
            pool._note(slot, sites, blocks[slot], entries[slot])
        for site, by_slot in enumerate(zip(*adapters, strict=True)):
            if (trainable := trainable_site(by_slot, factors)) is not None:
                pool.trainable[site] = trainable
        return pool

    @classmethod
    def reserve(
        cls,
        num_slots: int,
        num_sites: int,
        nbytes: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "LoraPool":
        """An empty pool with `nbytes` for factors, whose tensors never move or change their size.

        The dtype and device default to PyTorch's.
        """
        num_slots = whole_number("num_slots", num_slots)
        num_sites = whole_number("num_sites", num_sites)
        nbytes = whole_number("nbytes", nbytes, bits=64)
        if min(num_slots, num_sites, nbytes) < 1:
            raise ValueError(
                f"a pool needs slots, sites and bytes, not {num_slots}, {num_sites} and {nbytes}"
            )
        dtype = _checked_dtype(torch.get_default_dtype() if dtype is None else dtype)
        check_device(device)
        with torch.inference_mode(False):  # or autograd could not save the factors
            arena = Arena.empty(nbytes, dtype, device)
            table = empty_table(num_slots, num_sites).to(arena.factors.device)
        for tensor in (arena.factors, table):  # or a graph may tie their sizes to a batch's
            torch._dynamo.mark_static(tensor)
        return cls(arena, at_a_fixed_address(table), OpenShapes([None] * num_sites))

    @property
    def num_slots(self) -> int:
        return self.table.shape[0]

    def trainable_at(self, site: int, count: int) -> list[Trainable | None]:
        """For consecutive sites. Nothing is trainable while gradients are disabled."""
        by_site = self.trainable if torch.is_grad_enabled() else {}
        return [by_site.get(site + index) for index in range(count)]

    def with_table(self, table: Tensor, rank_hint: int) -> "LoraPool":
        """The same factors behind another table, for checks and timings. It must not be changed."""
        view = copy.copy(self)
        view.table, view.max_rank = table, rank_hint
        return view

    def store(self, slot: int, factors: Sites) -> None:
        """Copy `factors[site]` into the slot, in place of what it held. An error changes nothing.

        Like any write in place, this must not overlap with a call that reads the pool.
        """
        slot, sites = self._checked_slot(slot), _checked_sites("factors", factors)
        self.shapes.check_adapter(sites)
        # In this mode we may write to the pool wherever it was made, and no gradient is recorded.
        with torch.inference_mode():
            entries, parts = lay_out(sites)
            parts = {offset: _converted(part, self.factors) for offset, part in parts.items()}
            block = Block(packed_size(sites))
            self._require_room(slot, block.size)
            self.clear(slot)
            for moved in self._arena.place(block) if block.size else ():
                self._write_entries(*self._contents[moved], moved)
            self._note(slot, sites, block, entries)
            write_parts(self.factors[block.start :], parts)
            self._write_entries(slot, entries, block)

    def clear(self, slot: int) -> None:
        """Free the slot's memory. Its rows then have no adapter."""
        slot = self._checked_slot(slot)
        with torch.inference_mode():
            self.table[slot] = empty_table(1, self.table.shape[1])[0]
        # A backward pass that is still to come reads the table, and watches only the factors.
        torch.autograd.graph.increment_version(self.factors)
        if (block := self._blocks.pop(slot, None)) is not None:
            self._arena.free(block)
            del self._contents[block]

    def _checked_slot(self, slot: int) -> int:
        """Checks that this slot can be changed."""
        slot = whole_number("slot", slot)
        if not 0 <= slot < self.num_slots:
            raise ValueError(f"slot {slot} is out of range: there are {self.num_slots} slots")
        if self.trainable:
            raise ValueError("a pool that passes gradients on cannot be changed: pack it again")
        return slot

    def _require_room(self, slot: int, size: int) -> None:
        replaced = [self._blocks[slot]] if slot in self._blocks else []
        if size and not self._arena.has_room(size, without=replaced):
            itemsize = self.factors.itemsize
            free = self._arena.free_bytes + sum(block.size for block in replaced) * itemsize
            raise ValueError(
                f"the pool is full: the adapter needs {size * itemsize:,} bytes, and {free:,} of "
                f"{self.factors.nbytes:,} are free for it; clear a slot, or reserve more"
            )

    def _note(self, slot: int, sites: Sites, block: Block, entries: Tensor) -> None:
        self._blocks[slot], self._contents[block] = block, (slot, entries)
        self.shapes.learn([None if weights is None else weights.shape for weights in sites])
        self.max_rank = max([self.max_rank, *(weights.rank for weights in filter(None, sites))])

    def _write_entries(self, slot: int, entries: Tensor, block: Block) -> None:
        self.table[slot] = _in_block(entries, block)


def _in_block(entries: Tensor, block: Block) -> Tensor:
    """The entries, with offsets from the start of the pool and not from that of the block."""
    is_offset = torch.tensor(OFFSET_FIELDS, device="cpu") & (entries >= 0)
    return entries + block.start * is_offset


def _checked_sites(name: str, sites: object) -> list[LoraWeights | None]:
    listed = as_list(name, sites, "a list with a LoraWeights or None for each site")
    for site, weights in enumerate(listed):
        if weights is not None:
            check_type(f"{name}[{site}]", weights, LoraWeights)
            check_scale(float(weights.scale))
    return listed


def _checked_dtype(dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        raise ValueError(f"a pool holds floats of 16 bits or more, not {dtype!r:.40}")
    return dtype


def _converted(part: Tensor, like: Tensor) -> Tensor:
    if part.is_meta and not like.is_meta:
        raise ValueError(f"a factor on the meta device has no values for a pool on {like.device}")
    converted = part.to(like.dtype)
    # Looking at the values waits for the GPU, so it is done only for a dtype of smaller range.
    limits = torch.finfo if part.is_floating_point() else torch.iinfo
    may_overflow = part.itemsize > 1 and limits(part.dtype).max > torch.finfo(like.dtype).max
    if may_overflow and not part.is_meta and (converted.isinf() & part.isfinite()).any():
        raise ValueError(f"a factor overflows {like.dtype}; pass a wider dtype")
    return converted.to(like.device)


def _common_shape(site: int, slots: Sites) -> tuple[int, ...] | None:
    shapes = {weights.shape for weights in slots if weights is not None}
    if len(shapes) > 1:
        raise ValueError(f"the adapters disagree on the shape of site {site}: {sorted(shapes)}")
    return next(iter(shapes), None)
