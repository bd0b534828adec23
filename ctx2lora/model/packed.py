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
    """`ids` has each request's slot, and a layout the number of tokens that each request has.

    Most layers see the first layout. The head sees only the last tokens, and latent attention
    expands the whole cache. One layout lies within another, so equal totals mean equal ones.
    """

    def __init__(self, pinned: Pinned, ids: list[int], layouts: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self._pinned, self._ids, self._usual = pinned, ids, sum(layouts[0])
        self._layouts = {sum(layout): layout for layout in layouts}
        self._batches: dict[int, AdaptedBatch] = {}

    def lora_for(self, sites: Sequence[Site], x: Tensor) -> LoraArgs | None:
        return self._of(x.shape[:-1].numel()).lora_for(sites, x)

    def has_extras(self, path: str) -> bool:
        return self._of(self._usual).has_extras(path)

    def extras_for(self, site: Site, x: Tensor) -> list[tuple[Index, dict[str, Tensor]]]:
        if x.dim() == 2 and x.is_floating_point():  # flattened, as experts and routers get them
            axis = 0
        else:  # heads may have been swapped in front of the tokens
            axis = 2 if x.dim() == 4 and (x.shape[1] == 1 or x.stride(2) > x.stride(1)) else 1
        parts = self._of(x.shape[axis]).extras_for(site, x.new_empty(x.shape[axis], 0))
        return [((*[slice(None)] * axis, *index) if index else (), each) for index, each in parts]

    def _of(self, tokens: int) -> AdaptedBatch:
        tokens = tokens if tokens in self._layouts else self._usual
        if tokens not in self._batches:
            pairs = zip(self._ids, self._layouts[tokens], strict=True)
            ids = [slot for slot, count in pairs for _ in range(count)]
            self._batches[tokens] = _TokensAsRows(self._pinned, ids, 1, may_compile=False)
        return self._batches[tokens]
