"""Decode steps on a GPU as captured graphs: for each size of batch, one that takes any adapters.

All that varies lies in buffers that never move: the tokens, the block table, the adapters' table,
and even the address of the pool. Without a card, a replay calls the step on those same buffers.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora.adapters.pool import Pinned
from ctx2lora.runner.capture import CudaCapture, Replay
from ctx2lora.runner.runner import Runner
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.tuning import BLOCK_SIZE, GRAPH_RANK_HINT, adapter_counts, graph_sizes
from ctx2lora_kernels.layers import triton_sampling
from ctx2lora_kernels.layers.sampling import Sampling
from ctx2lora_kernels.lora.pool import ALIGNMENT, empty_table
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.step import gpu
from ctx2lora_kernels.step.batch import Chunk, staged
from ctx2lora_kernels.step.decoder import Step

_SETTINGS, _NUMBERS = 6, 5  # the int32 places of a row: three float64, and then five int32


class _Inputs(NamedTuple):
    """Views of one buffer, so that a step takes one copy."""

    settings: Tensor  # [fields of Sampling, rows]
    # [token id, position, adapter's slot, cache index, length; rows]. In third place the slots are
    # aligned to 16 bytes for any number of rows, which spares Triton a second compilation.
    numbers: Tensor
    block_table: Tensor  # [blocks, rows]: this way round, short contexts fill only its beginning

    @classmethod
    def of(cls, buffer: Tensor, rows: int, blocks: int) -> "_Inputs":
        settings, numbers, table = (
            buffer[: (_SETTINGS + _NUMBERS + blocks) * rows]
            .view(-1, rows)
            .split([_SETTINGS, _NUMBERS, blocks])
        )
        return cls(settings.view(-1).view(torch.float64).view(-1, rows), numbers, table)


class DecodeGraphs:
    """A replay writes each row's next token to `sampled`, where the next step can find it."""

    def __init__(
        self, runner: Runner, cache: Tensor, pool: Pinned, batch_size: int, context_blocks: int
    ) -> None:
        self._runner, self._cache, self._blocks = runner, cache, context_blocks
        self._sizes, device = graph_sizes(batch_size), cache.device
        size = (_SETTINGS + _NUMBERS + context_blocks) * batch_size
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self._table = empty_table(batch_size, len(pool.homes)).to(device)
        self._location = torch.zeros(2, dtype=torch.int64, device=device)
        self._like_factors = pool.factors[0].new_empty(ALIGNMENT)
        self._adapters: Pinned | None = None  # whose table is on the device
        self.sampled = torch.zeros(batch_size, dtype=torch.int64, device=device)
        self._capture = CudaCapture(device) if cache.is_cuda else lambda call: call
        self._side_stream = torch.cuda.Stream(device) if cache.is_cuda else None
        self._replays: dict[tuple[int, int], Replay] = {}  # by rows and most adapters
        self._unsampled: dict[tuple[int, int], tuple[Replay, list[Tensor]]] = {}
        for rows in reversed(self._sizes):  # the largest first, so that the others reuse its memory
            self._fill(rows, [], [], torch.empty(3, 0))
            for adapters in reversed(adapter_counts(rows)):
                self._replays[rows, adapters] = self._capture(self._call(rows, adapters))

    def run(
        self, chunks: Sequence[Chunk], pinned: Pinned, slots: Sequence[int], settings: Tensor
    ) -> None:
        """Each chunk has one token. `settings` is [fields of Sampling, chunks]."""
        self._replays[self._prepare(chunks, pinned, slots, settings)]()

    def logits(self, chunks: Sequence[Chunk], pinned: Pinned, slots: Sequence[int]) -> Tensor:
        """A step that does not sample. Its graph holds on to logits, so it is made on demand."""
        size = self._prepare(chunks, pinned, slots, torch.zeros(3, len(chunks), device="cpu"))
        if size not in self._unsampled:
            kept: list[Tensor] = []
            self._unsampled[size] = self._capture(self._call(*size, kept)), kept
        replay, kept = self._unsampled[size]
        replay()
        return kept[0][: len(chunks)].to(torch.float32, copy=True)

    def _prepare(
        self, chunks: Sequence[Chunk], pinned: Pinned, slots: Sequence[int], settings: Tensor
    ) -> tuple[int, int]:
        rows = next(size for size in self._sizes if size >= len(chunks))
        if pinned.residents and pinned is not self._adapters:
            factors, device = pinned.factors[0], self._table.device
            location = torch.tensor([len(factors), factors.data_ptr()], device="cpu")
            self._table[: len(pinned.table)].copy_(staged(pinned.table, device), non_blocking=True)
            self._location.copy_(staged(location, device), non_blocking=True)
            self._adapters = pinned
        self._fill(rows, chunks, slots, settings)
        return rows, next(most for most in adapter_counts(rows) if most >= len(pinned.residents))

    def _fill(
        self, rows: int, chunks: Sequence[Chunk], slots: Sequence[int], settings: Tensor
    ) -> None:
        blocks = max((len(chunk.blocks) for chunk in chunks), default=0)
        size, is_pinned = (_SETTINGS + _NUMBERS + blocks) * rows, self._buffer.is_cuda
        host = torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=is_pinned)
        inputs = _Inputs.of(host, rows, blocks)
        inputs.settings[:, : len(chunks)] = settings
        numbers, table = inputs.numbers.numpy().T, inputs.block_table.numpy().T
        numbers[len(chunks) :] = 0, 0, -1, -1, 0  # padding has no adapter, stores no key, sees none
        for row, ((token,), start, own, *_) in enumerate(chunks):
            place = own[start // BLOCK_SIZE] * BLOCK_SIZE + start % BLOCK_SIZE
            numbers[row], table[row, : len(own)] = (token, start, slots[row], place, start + 1), own
        self._buffer[:size].copy_(host, non_blocking=True)

    def _call(self, rows: int, adapters: int, kept: list[Tensor] | None = None) -> Replay:
        inputs = _Inputs.of(self._buffer, rows, self._blocks)
        token_ids, positions, slots, slot_mapping, seq_lens = inputs.numbers
        count = torch.arange(rows + 1, dtype=torch.int32, device=slots.device)
        step = Step(
            token_ids, positions, slot_mapping, count, seq_lens, inputs.block_table.T, count[:-1]
        )
        lora = None
        if adapters:
            table = self._table[:adapters]
            lora = LoraArgs(self._like_factors, table, 0, Segments(slots), GRAPH_RANK_HINT)
        options = gpu.Options(True, self.sampled, self._location, side_stream=self._side_stream)
        logits = partial(gpu.run, self._cache, self._runner.decoder, step, lora, options)
        if kept is not None:
            return lambda: operator.setitem(kept, slice(None), [logits()])
        settings, sampled = Sampling(*inputs.settings), self.sampled
        return lambda: triton_sampling.sample(logits(), settings, sampled)
