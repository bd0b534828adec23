"""The tensors that describe a step, and the cache that it reads and writes.

The cache has one tensor for each of the program's groups of states. That of paged states is
[blocks, layers, key heads, keys and then values, block_size, head_dim]. That of recurrent states is
[blocks, layers, *shape], and a sequence's state lies in the first block of its table.

In each layer all of a step's keys are written before any is read, so one sequence may list blocks
that another fills in the same step.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.attention.paged import Sequences
from ctx2lora_kernels.core.transfers import staged, tensor_of, uploaded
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


class StepShape(NamedTuple):
    """How many tokens, sequences and rows of logits a step has, or is padded to."""

    tokens: int
    sequences: int
    logits: int

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "StepShape":
        tokens = logits = 0
        for each in chunks:
            tokens += len(each.token_ids)
            logits += each.wants_logits + each.scored
        return cls(tokens, len(chunks), logits)

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has one token, whose logits are wanted."""
        return self.tokens == self.sequences == self.logits

    def holds(self, step: "StepShape") -> bool:
        """Whether the step can be padded to this shape."""
        if step.tokens > self.tokens:
            return False
        if self.is_decode:
            return step.is_decode
        return step.sequences < self.sequences and step.logits <= self.logits

    def index_sizes(self, groups: int) -> list[int]:
        """Of a step's tensors, without its block tables."""
        tokens, sequences, logits = self
        return [tokens, tokens, groups * tokens, sequences + 1, sequences, logits]


class FixedPool:
    """A table of adapters and the location of their factors, at addresses that a graph can keep."""

    def __init__(self, factors: Tensor, table: Tensor) -> None:
        self.table, self.location = table, table.new_zeros(2)
        self.factors = factors.new_empty(0)

    def follow(self, factors: Tensor) -> None:
        """From the next step on, the table's offsets refer to this tensor."""
        if factors is not self.factors:
            location = torch.tensor([len(factors), factors.data_ptr()], device="cpu")
            self.location.copy_(staged(location, self.location.device), non_blocking=True)
            self.factors = factors


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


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


def pack_step(chunks: Sequence[Chunk], device: torch.device | None = None) -> Step:
    shape = StepShape.of(chunks)
    indices = tensor_of(*step_indices(chunks, shape), dtype=torch.int32)
    tables = pack_block_tables(chunks)
    if device is not None:
        indices, tables = uploaded(indices, device), uploaded(tables, device)
    return view_step(indices, tables, shape)


def step_indices(chunks: Sequence[Chunk], shape: StepShape) -> list[list[int]]:
    """The values of a step's tensors but the block tables, in order, and padded to `shape`.

    Sequences that pad it have the length 0, so they see no key. The last of them has the tokens
    that pad it, which store none.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    cache_indices: list[list[int]] = [[] for _ in chunks[0].block_tables]
    logit_indices: list[int] = []
    seq_lens, cu_seqlens, groups = [], [0], range(len(cache_indices))
    for ids, start, tables, wants_logits, scored in chunks:
        token_ids += ids
        end, stop = len(token_ids), start + len(ids)
        cu_seqlens.append(end)
        seq_lens.append(stop)
        if stop == start + 1 and wants_logits:  # Most chunks are so, and ranges would cost double.
            positions.append(start)
            logit_indices.append(end - 1)
            for group in groups:
                block = tables[group][start // BLOCK_SIZE]
                cache_indices[group].append(block * BLOCK_SIZE + start % BLOCK_SIZE)
            continue
        positions += range(start, stop)
        logit_indices += range(end - wants_logits - scored, end)
        for indices, table in zip(cache_indices, tables, strict=True):
            indices += _cache_indices(table, start, stop)

    spare_tokens, spare_sequences = shape.tokens - len(token_ids), shape.sequences - len(chunks)
    cu_seqlens += [len(token_ids)] * spare_sequences
    cu_seqlens[-1] = shape.tokens
    seq_lens += [0] * spare_sequences
    logit_indices += [shape.tokens - 1] * (shape.logits - len(logit_indices))
    token_ids += [0] * spare_tokens
    positions += [0] * spare_tokens
    for indices in cache_indices:
        indices += [-1] * spare_tokens
    return [token_ids, positions, *cache_indices, cu_seqlens, seq_lens, logit_indices]


def _cache_indices(table: Sequence[int], start: int, stop: int) -> list[int]:
    """Where the keys of these positions go."""
    indices: list[int] = []
    for block in table[start // BLOCK_SIZE : blocks_for(stop)]:
        indices += range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
    first = start % BLOCK_SIZE
    return indices[first : first + stop - start]


def pack_block_tables(chunks: Sequence[Chunk]) -> Tensor:
    """[groups, chunks, blocks]. A table that is an `array("i")` is copied as a whole."""
    groups = range(len(chunks[0].block_tables))
    tables = [each.block_tables[group] for group in groups for each in chunks]
    rows = [(each if isinstance(each, array) else array("i", each)).tobytes() for each in tables]
    width = max(map(len, rows))
    packed = bytearray().join([row.ljust(width, b"\0") for row in rows])
    return torch.frombuffer(packed, dtype=torch.int32).view(len(groups), len(chunks), -1)


def view_step(indices: Tensor, block_tables: Tensor, shape: StepShape) -> Step:
    """The step's tensors are views of one, since making a tensor costs as much as filling it."""
    groups = len(block_tables)
    sizes = shape.index_sizes(groups)
    token_ids, positions, cache_indices, cu_seqlens, seq_lens, logit_indices = (
        indices.split_with_sizes(sizes)
    )
    cache_indices = cache_indices.view(groups, shape.tokens)
    return Step(
        token_ids, positions, cache_indices, cu_seqlens, seq_lens, block_tables, logit_indices
    )
