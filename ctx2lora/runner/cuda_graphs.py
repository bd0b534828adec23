"""Decode steps on a GPU as captured graphs: for each size of batch, one that takes any adapters.

All that varies lies in buffers that never move: the tokens, the block table, the adapters' table,
and even the address of the pool. Without a card, a replay calls the step on those same buffers.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora.adapters.pool import Pinned
from ctx2lora.runner.capture import CudaCapture, Replay
from ctx2lora.runner.runner import Runner
from ctx2lora_kernels.core import GRAPH_RANK_HINT, Segments, adapter_counts, graph_sizes
from ctx2lora_kernels.lora import ALIGNMENT, LoraArgs, empty_table
from ctx2lora_kernels.step import Cache, Chunk, Project, Step, cache_index, gpu, staged

_FIELDS = 4  # a row's token id, position, adapter's slot and length


class _Inputs(NamedTuple):
    """Views of one int32 buffer, so that a step takes one copy."""

    fields: Tensor  # [_FIELDS + a cache index for each group, rows]
    # [blocks, groups, rows]. This way round, short contexts fill only the buffer's beginning.
    block_tables: Tensor

    @staticmethod
    def size(rows: int, groups: int, blocks: int) -> int:
        return (_FIELDS + groups + blocks * groups) * rows

    @classmethod
    def from_buffer(cls, buffer: Tensor, rows: int, groups: int, blocks: int) -> "_Inputs":
        used = buffer[: cls.size(rows, groups, blocks)].view(-1, rows)
        fields, tables = used.split([_FIELDS + groups, blocks * groups])
        return cls(fields, tables.view(blocks, groups, rows))


class DecodeGraphs:
    """The graphs end at the logits. They read the token id -1 - n as `sampled[n]`."""

    def __init__(
        self, runner: Runner, cache: Cache, pool: Pinned, batch_size: int, context_blocks: int
    ) -> None:
        assert isinstance(runner.executable, gpu.GpuProgram)
        self._program, self._cache, self._blocks = runner.executable, cache, context_blocks
        self._sizes, device = graph_sizes(batch_size), cache[0].device
        size = _Inputs.size(batch_size, len(cache), context_blocks)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self._table = empty_table(batch_size, len(pool.homes)).to(device)
        self._location = torch.zeros(2, dtype=torch.int64, device=device)
        self._like_factors = pool.factors[0].new_empty(ALIGNMENT)
        self._adapters: Pinned | None = None  # whose table is on the device
        self.sampled = torch.zeros(batch_size, dtype=torch.int64, device=device)
        self._capture = CudaCapture(device) if cache[0].is_cuda else lambda call: call
        self._side_stream = torch.cuda.Stream(device) if cache[0].is_cuda else None
        self._replays: dict[tuple[int, int], Replay] = {}  # by rows and most adapters
        head, dtype = runner.program.logits, runner.program.dtype
        is_rounded = isinstance(head.source, Project) and not head.source.in_fp32
        dtype = dtype if is_rounded else torch.float32
        self._logits = torch.empty(batch_size, head.width, dtype=dtype, device=device)
        for rows in reversed(self._sizes):  # the largest first, so that the others reuse its memory
            self._fill(rows, [], [])
            for adapters in reversed(adapter_counts(rows)):
                self._replays[rows, adapters] = self._capture(self._call(rows, adapters))

    def logits(self, chunks: Sequence[Chunk], pinned: Pinned, slots: Sequence[int]) -> Tensor:
        """Each chunk has one token. The next replay overwrites the result."""
        self._replays[self._prepare(chunks, pinned, slots)]()
        return self._logits[: len(chunks)]

    def _prepare(
        self, chunks: Sequence[Chunk], pinned: Pinned, slots: Sequence[int]
    ) -> tuple[int, int]:
        rows = next(size for size in self._sizes if size >= len(chunks))
        if pinned.residents and pinned is not self._adapters:
            factors, device = pinned.factors[0], self._table.device
            location = torch.tensor([len(factors), factors.data_ptr()], device="cpu")
            self._table[: len(pinned.table)].copy_(staged(pinned.table, device), non_blocking=True)
            self._location.copy_(staged(location, device), non_blocking=True)
            self._adapters = pinned
        self._fill(rows, chunks, slots)
        return rows, next(most for most in adapter_counts(rows) if most >= len(pinned.residents))

    def _fill(self, rows: int, chunks: Sequence[Chunk], slots: Sequence[int]) -> None:
        groups = len(self._cache)
        blocks = max((len(table) for each in chunks for table in each.block_tables), default=0)
        size, is_pinned = _Inputs.size(rows, groups, blocks), self._buffer.is_cuda
        host = torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=is_pinned)
        inputs = _Inputs.from_buffer(host, rows, groups, blocks)
        fields, tables = inputs.fields.numpy().T, inputs.block_tables.numpy().T
        # A row of padding has no adapter, sees no key and stores none.
        fields[len(chunks) :] = 0, 0, -1, 0, *[-1] * groups
        for row, ((token,), start, block_tables, *_) in enumerate(chunks):
            indices = [cache_index(table, start) for table in block_tables]
            fields[row] = token, start, slots[row], start + 1, *indices
            for group, table in enumerate(block_tables):
                tables[row, group, : len(table)] = table
        self._buffer[:size].copy_(host, non_blocking=True)

    def _call(self, rows: int, adapters: int) -> Replay:
        inputs = _Inputs.from_buffer(self._buffer, rows, len(self._cache), self._blocks)
        token_ids, positions, slots, seq_lens = inputs.fields[:_FIELDS]
        count = torch.arange(rows + 1, dtype=torch.int32, device=slots.device)
        step = Step(
            token_ids,
            positions,
            cache_indices=inputs.fields[_FIELDS:],
            cu_seqlens=count,
            seq_lens=seq_lens,
            block_tables=inputs.block_tables.permute(1, 2, 0),
            logit_indices=count[:-1],
        )
        lora = None
        if adapters:
            table = self._table[:adapters]
            lora = LoraArgs(self._like_factors, table, 0, Segments(slots), GRAPH_RANK_HINT)
        options = gpu.Options(True, self.sampled, self._location, side_stream=self._side_stream)
        logits = partial(self._program.run, self._cache, step, lora, options)
        out = self._logits[:rows]
        return lambda: out.copy_(logits())
