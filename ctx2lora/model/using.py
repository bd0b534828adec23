"""The adapters of a `using` block, which is this thread's batch between the model's calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.adapters.mixture import Name
from ctx2lora.adapters.pool import Pinned
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import AdaptedBatch, Batch, CurrentBatch
from ctx2lora.model.changes import single_names
from ctx2lora.model.patch.entry_points import Method, Receiver
from ctx2lora.model.runtime import LoraRuntime
from ctx2lora.model.sites import Site
from ctx2lora.model.training.parameters import TrainableAdapter
from ctx2lora_kernels.lora import LoraArgs

Run = Callable[[Method, Sequence[Any], dict[str, Any]], Any]

# A block is its thread's batch, but asyncio's tasks share a thread. These are the running task's.
_own_blocks: ContextVar[frozenset[object]] = ContextVar("own_blocks", default=frozenset())


class Held(NamedTuple):
    """Adapters that stay in the pool, with each row's name and its slot among them, or -1."""

    pinned: Pinned
    names: list[Name | None]
    ids: list[int]
    by_slot: list[Name]
    trainables: dict[str, TrainableAdapter]  # those among the names, alone or in mixtures


class UsingBlock(Receiver):
    """`held` has a row for each name if the block `is_by_row`, and otherwise one row for all.

    A call of an entry point goes to `run`, which treats it as a call of the wrapper. Layers that
    are reached in another way ask this batch. Nobody has seen their rows, so only one name will do.
    """

    def __init__(self, held: Held, is_by_row: bool, run: Run) -> None:
        super().__init__(AdaptedBatch(held.pinned, [max(held.ids, default=-1)], 1, False))
        self._held, self._is_by_row, self._run = held, is_by_row, run
        self.computes_ahead = False  # the caller may change an input between two layers' calls
        self._key, self._is_open = object(), False
        self._outer: Batch | None = None

    @contextmanager
    def opened(self, current: CurrentBatch) -> Iterator[None]:
        """Makes it this thread's batch. Blocks in generators may end in any order."""
        if isinstance(current.batch, UsingBlock):
            current.batch._check_task()
        _own_blocks.set(_own_blocks.get() | {self._key})
        self._outer, self._is_open, current.batch = current.batch, True, self
        try:
            yield
        finally:
            self._is_open = False
            _own_blocks.set(_own_blocks.get() - {self._key})
            while isinstance(current.batch, UsingBlock) and not current.batch._is_open:
                current.batch = current.batch._outer

    def for_rows(self, rows: int | None) -> Held:
        """The adapters of a call. `rows` is None if its arguments do not show their number."""
        self._check_task()
        names, ids = self._held.names, self._held.ids
        if not self._is_by_row:
            count = 1 if rows is None else rows
            return self._held._replace(names=names * count, ids=ids * count)
        if rows is None:
            raise Ctx2LoraError(
                "`using` was given a list, but this call has no tensor of [rows, ...], "
                "so its rows cannot be counted; give one name for all"
            )
        if rows != len(ids):
            raise Ctx2LoraError(
                f"`using` was given {len(ids)} names, but the model was called with {rows} rows; "
                "give one name for all, or one for each row of every call, in the model's order. "
                "A pipeline may split its inputs into batches, sort them, or repeat them"
            )
        return self._held

    @torch.compiler.disable
    def receive(self, method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.whole.pinned.residents:
            _refuse_lora_scale(kwargs)
        return self._run(method, args, kwargs)

    def lora_for(self, sites: Sequence[Site], x: Tensor) -> LoraArgs | None:
        """Only a call of the model follows the optimiser, and gives the adapters gradients."""
        for name, trainable in self._held.trainables.items():
            if any(site.index in trainable.sites for site in sites):
                raise Ctx2LoraError(
                    f"{sites[0].path} was not called through the model's forward, which the "
                    f"trainable adapter {name!r} needs; call the model"
                )
        return super().lora_for(sites, x)

    def batch_for(self, path: str, x: Tensor | None) -> Batch:
        self._check_task()
        if self._is_by_row and x is not None and self.whole.pinned.residents:
            raise Ctx2LoraError(
                f"{path} was not called through the model's forward, so the rows of its input are "
                "not known; give `using` one name, or call the model"
            )
        return self.whole

    def _check_task(self) -> None:
        if self._key not in _own_blocks.get():
            raise Ctx2LoraError(
                "another task of this thread has a `using` block open; do not `await` inside a "
                "block, or give each task's block a thread, as with asyncio.to_thread"
            )


@contextmanager
def brought_up_to_date(held: Held, runtime: LoraRuntime) -> Iterator[Held]:
    """An optimiser may have stepped since the block began. Frozen adapters stay as they were."""
    for name, trainable in held.trainables.items():
        if runtime.trainables.get(name) is not trainable:
            raise Ctx2LoraError(
                f"the trainable adapter {name!r} was deleted or replaced inside a `using` block"
            )
    changing = [name for name in held.by_slot if single_names([name]) & held.trainables.keys()]
    runtime.follow_weights(changing)
    with runtime.pool.pin(changing) as pinned:
        residents = dict(zip(held.by_slot, held.pinned.residents, strict=True))
        residents |= zip(changing, pinned.residents, strict=True)
        yield held._replace(pinned=runtime.pool.view(list(residents.values())))


def _refuse_lora_scale(kwargs: Mapping[str, Any]) -> None:
    """diffusers passes this strength to PEFT's layers only, so ours would ignore it."""
    for name, options in kwargs.items():
        is_for_attention = name.endswith("attention_kwargs") and isinstance(options, Mapping)
        if is_for_attention and (scale := options.get("scale", 1)) != 1:
            raise Ctx2LoraError(
                f"the scale in {name} does not reach these adapters; leave it out, and give "
                f'`using` a mixture, such as {{"name": {scale}}}'
            )
