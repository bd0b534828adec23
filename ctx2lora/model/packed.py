"""A batch whose requests lie one after the other in a single row, as in continuous batching."""

from collections.abc import Sequence

from torch import Tensor

from ctx2lora.adapters.pool import Pinned
from ctx2lora.model.batch import AdaptedBatch, Batch, Index
from ctx2lora.model.sites import Site
from ctx2lora_kernels.rows import LoraArgs


class _TokensAsRows(AdaptedBatch):
    def _follow_rows(self, site: Site, x: Tensor) -> bool:
        return site.sees_rows_in_order and x.shape[:-1].numel() == len(self._ids)


class PackedBatch(Batch):
    """`ids` has each token's slot. The output head sees only the tokens at `kept`."""

    def __init__(self, pinned: Pinned, ids: list[int], kept: Sequence[int]) -> None:
        super().__init__()
        self._by_count = {
            len(each): _TokensAsRows(pinned, each, 1, may_compile=False)
            for each in {len(kept): [ids[place] for place in kept], len(ids): ids}.values()
        }
        self._all = self._by_count[len(ids)]

    def lora_for(self, sites: Sequence[Site], x: Tensor) -> LoraArgs | None:
        return self._by_count.get(x.shape[:-1].numel(), self._all).lora_for(sites, x)

    def has_extras(self, path: str) -> bool:
        return self._all.has_extras(path)

    def extras_for(self, site: Site, x: Tensor) -> list[tuple[Index, dict[str, Tensor]]]:
        if x.dim() == 2 and x.is_floating_point():  # flattened, as experts and routers get them
            axis = 0
        else:  # heads may have been swapped in front of the tokens
            axis = 2 if x.dim() == 4 and x.stride(2) > x.stride(1) else 1
        tokens = x.new_empty(x.shape[axis], 0)
        parts = self._by_count.get(len(tokens), self._all).extras_for(site, tokens)
        return [((*[slice(None)] * axis, *index) if index else (), each) for index, each in parts]
