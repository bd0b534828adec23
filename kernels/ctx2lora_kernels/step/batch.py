"""The tensors that describe a step, and the cache that it reads and writes.

The cache has one tensor for each of the program's groups of states. That of paged states is
[blocks, layers, key heads, keys and then values, block_size, head_dim]. That of recurrent states is
[blocks, layers, *shape], and a sequence's state lies in the first block of its table.

In each layer all of a step's keys are written before any is read, so one sequence may list blocks
that another fills in the same step.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.attention.paged import Sequences
from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.step.program import PagedState, Program

Cache = list[Tensor]


class Chunk(NamedTuple):
    """The tokens that a step adds to one sequence."""

    token_ids: Sequence[int]
    start: int  # how many tokens the sequence has before them
    block_tables: Sequence[Sequence[int]]  # one for each group of states
    wants_logits: bool = True  # of the last token
    scored: int = 0  # how many more tokens at its end get logits


class Step(NamedTuple):
    """The chunks of a step, packed one after the other. Every tensor is int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    cache_indices: Tensor  # [groups, tokens]: where a key goes, as block * block_size + offset
    cu_seqlens: Tensor  # where each sequence's tokens begin, and where the last one's end
    seq_lens: Tensor  # with the tokens that were cached before
    block_tables: Tensor  # [groups, sequences, blocks], padded with any block
    logit_indices: Tensor  # the tokens whose logits are wanted, ascending

    def sequences(self, group: int) -> Sequences:
        return Sequences(self.seq_lens, self.block_tables[group], self.cu_seqlens)


def is_decode(chunks: Sequence[Chunk]) -> bool:
    return all(len(each.token_ids) == 1 and each.wants_logits for each in chunks)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def cache_index(block_table: Sequence[int], position: int) -> int:
    return block_table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


@torch.inference_mode(False)
def new_cache(program: Program, blocks: int, is_by_layer: bool = False) -> Cache:
    """On a CPU a block is contiguous, so that it takes no memory until it is first written.

    On a GPU a layer is (`is_by_layer`), so that its attention touches few pages.
    """
    cache = []
    for group in program.groups:
        state, dtype = group[0], program.dtype
        if isinstance(state, PagedState):
            shape: tuple[int, ...] = (state.heads, 2, BLOCK_SIZE, state.head_dim)
        else:
            shape, dtype = state.shape, torch.promote_types(dtype, torch.float32)
        outer = (len(group), blocks) if is_by_layer else (blocks, len(group))
        tensor = torch.empty(*outer, *shape, dtype=dtype, device=program.device)
        cache.append(tensor.transpose(0, 1) if is_by_layer else tensor)
    return cache


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU goes on without the host only if it starts from pinned memory."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    return staged(tensor, device).to(device, non_blocking=True)


def pack_step(chunks: Sequence[Chunk], device: torch.device | None = None) -> Step:
    """The step's tensors are views of one, since making a tensor costs as much as filling it."""
    spans = [range(chunk.start, chunk.start + len(chunk.token_ids)) for chunk in chunks]
    cu_seqlens = [0, *accumulate(map(len, spans))]
    groups = list(zip(*(chunk.block_tables for chunk in chunks), strict=True))
    tables = list(chain.from_iterable(groups))
    width = max(map(len, tables))
    parts = (
        [*chain.from_iterable(chunk.token_ids for chunk in chunks)],
        [*chain.from_iterable(spans)],
        [
            cache_index(table, position)
            for table, span in zip(tables, spans * len(groups), strict=True)
            for position in span
        ],
        cu_seqlens,
        [span.stop for span in spans],
        [*chain.from_iterable([*table, *[0] * (width - len(table))] for table in tables)],
        [
            index
            for end, chunk in zip(cu_seqlens[1:], chunks, strict=True)
            for index in range(end - chunk.wants_logits - chunk.scored, end)
        ],
    )
    joined = torch.frombuffer(array("i", [*chain.from_iterable(parts)]), dtype=torch.int32)
    joined = joined if device is None else uploaded(joined, device)
    step = Step(*joined.split_with_sizes([*map(len, parts)]))
    return step._replace(
        cache_indices=step.cache_indices.view(len(groups), cu_seqlens[-1]),
        block_tables=step.block_tables.view(len(groups), len(chunks), width),
    )
