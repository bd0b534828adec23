"""Steps padded to a few shapes, in buffers that never move, so that graphs can replay them.

All that varies is data in those buffers: the tokens, how they form sequences, the block tables, the
adapters' table, and even the address of the pool.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.transfers import staged, tensor_of, uploaded
from ctx2lora_kernels.lora.entries import ALIGNMENT
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.step import batch, gpu
from ctx2lora_kernels.step.batch import Cache, Chunk, FixedPool, StepShape


def graph_shapes(batch_size: int, batch_tokens: int) -> list[StepShape]:
    """The shapes for decode, and then those for any mix, which have a sequence for the padding."""
    return [StepShape(rows, rows, rows) for rows in tuning.decode_graph_rows(batch_size)] + [
        StepShape(tokens, min(tokens, batch_size) + 1, min(tokens, batch_size))
        for tokens in tuning.mixed_graph_tokens(batch_size, batch_tokens)
    ]


class PaddedSteps:
    """`fill` writes a step into the buffers, and `run` launches whatever they hold.

    The token id -1 - n stands for `sampled[n]`.
    """

    def __init__(
        self,
        program: gpu.GpuProgram,
        cache: Cache,
        pool: FixedPool,
        shapes: Sequence[StepShape],
        context_blocks: int,
    ) -> None:
        self._program, self._cache, self._pool = program, cache, pool
        self._groups = groups = len(program.program.windows)
        self._has_info = program.program.needs_sequence_info
        largest = StepShape(*map(max, zip(*shapes, strict=True)))
        size = largest.sequences + sum(largest.index_sizes(groups, self._has_info))
        self._indices = cache[0].new_zeros(size, dtype=torch.int32)  # the slots come first
        self._block_tables = self._indices.new_zeros(groups, largest.sequences, context_blocks)
        self.sampled = cache[0].new_zeros(largest.logits, dtype=torch.int64)
        self._like_factors = pool.factors.new_empty(ALIGNMENT)
        # PyTorch hands out the same 32 streams in turn, so one of these may be the capture's own.
        self._streams = [torch.cuda.Stream(cache[0].device) for _ in range(2 * cache[0].is_cuda)]

    def fill(self, shape: StepShape, chunks: Sequence[Chunk], slots: Sequence[int]) -> None:
        """With no chunks, the step is all padding. Slots must be below the number of sequences."""
        chunks = chunks or [batch.empty_chunk(self._program.program)]
        no_slots, device = [-1] * (shape.sequences - len(slots)), self._indices.device
        indices = tensor_of(slots, no_slots, *batch.step_indices(chunks, shape), dtype=torch.int32)
        self._indices[: len(indices)].copy_(staged(indices, device), non_blocking=True)
        tables = uploaded(batch.pack_block_tables(chunks), device)
        self._block_tables[:, : tables.shape[1], : tables.shape[2]] = tables

    def run(self, shape: StepShape, has_adapters: bool) -> Tensor:
        """The logits. What it launches does not depend on what the buffers hold."""
        size = sum(shape.index_sizes(self._groups, self._has_info))
        slots, indices = self._indices[: shape.sequences + size].split([shape.sequences, size])
        block_tables = self._block_tables[:, : shape.sequences]
        step = batch.view_step(indices, block_tables, shape, self._has_info)
        table, lora = self._pool.table[: shape.sequences], None
        if has_adapters:
            lora = LoraArgs(self._like_factors, table, 0, Segments(slots), tuning.GRAPH_RANK_HINT)
        side = next((s for s in self._streams if s != torch.cuda.current_stream(s.device)), None)
        options = gpu.Options(shape.is_decode, self.sampled, self._pool.location, side_stream=side)
        return self._program.run(self._cache, step, lora, options)
