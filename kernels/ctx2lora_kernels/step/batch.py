"""The tensors that describe a step, and the cache that it reads and writes.

The cache has one tensor for each of the program's groups of states. That of paged states is
[blocks, layers, key heads, keys and then values, block_size, head_dim]. That of recurrent states is
[places, layers, *shape], and a sequence has the same place in each such group.

In each layer all of a step's keys are written before any is read, so one sequence may list blocks
that another fills in the same step.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.attention.paged import Sequences
from ctx2lora_kernels.core.transfers import staged, tensor_of, uploaded
from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.step.program import PagedState, Program, State

Cache = list[Tensor]


class SequenceInfo(NamedTuple):
    """What a program with recurrent states or with LongRoPE needs to know of a sequence.

    A copy of the states at the start of a block is a prefix that another sequence can resume from:

        tokens    |      block      |      block      |      block      |
        chunk             [========================================]
        states            source                      kept         place

    No other sequence of the step may write to `source`, or use `place` or `kept`.
    """

    place: int = 0  # where its states go after the chunk
    source: int = 0  # where they are before it. They are zeros at the start of a sequence
    kept: int = -1  # where a copy goes, or -1
    kept_position: int = 0  # the copy is made before this token of the chunk, which starts a block
    is_long: bool = False


class Chunk(NamedTuple):
    """The tokens that a step adds to one sequence."""

    token_ids: Sequence[int]
    start: int  # how many tokens the sequence has before them
    block_tables: Sequence[Sequence[int]]  # one for each group of paged states
    wants_logits: bool = True  # of the last token
    scored: int = 0  # how many more tokens at its end get logits
    info: SequenceInfo | None = None  # all chunks of a step have one, or none


class Step(NamedTuple):
    """The chunks of a step, packed one after the other. Every tensor is int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    cache_indices: Tensor  # [groups, tokens]: where a key goes, as block * block_size + offset
    cu_seqlens: Tensor  # where each sequence's tokens begin, and where the last one's end
    seq_lens: Tensor  # with the tokens that were cached before
    block_tables: Tensor  # [groups, sequences, blocks], padded with any block
    logit_indices: Tensor  # the tokens whose logits are wanted, ascending
    sequence_info: Tensor | None = None  # [sequences, fields of SequenceInfo]

    def by_token(self, values: Tensor) -> Tensor:
        """Repeats each sequence's value for its tokens, without waiting for a device."""
        return values.repeat_interleave(self.cu_seqlens.diff(), output_size=len(self.token_ids))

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

    def index_sizes(self, groups: int, has_info: bool) -> list[int]:
        """Of a step's tensors, without its block tables."""
        tokens, sequences, logits = self
        sizes = [tokens, tokens, groups * tokens, sequences + 1, sequences, logits]
        return [*sizes, sequences * len(SequenceInfo._fields)] if has_info else sizes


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
def new_cache(program: Program, sizes: int | Sequence[int], is_by_layer: bool = False) -> Cache:
    """`sizes` is the number of blocks or places, of each group or of all.

    On a CPU a block is contiguous, so that it takes no memory until it is first written. On a GPU a
    layer is (`is_by_layer`), so that its attention touches few pages.
    """
    cache, sizes = [], [sizes] * len(program.groups) if isinstance(sizes, int) else sizes
    for group, blocks in zip(program.groups, sizes, strict=True):
        shape, dtype = _block_layout(group[0], program.dtype)
        outer = (len(group), blocks) if is_by_layer else (blocks, len(group))
        tensor = torch.empty(*outer, *shape, dtype=dtype, device=program.device)
        cache.append(tensor.transpose(0, 1) if is_by_layer else tensor)
    return cache


def block_bytes(program: Program) -> list[int]:
    """For each group, the size of one block or place, with all of its layers."""
    layouts = ((len(group), *_block_layout(group[0], program.dtype)) for group in program.groups)
    return [layers * math.prod(shape) * dtype.itemsize for layers, shape, dtype in layouts]


def _block_layout(state: State, dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
    if isinstance(state, PagedState):
        return (state.heads, 2, BLOCK_SIZE, state.head_dim), dtype
    return state.shape, torch.promote_types(dtype, torch.float32)


def empty_chunk(program: Program) -> Chunk:
    """A step of only this chunk reads and writes nothing."""
    info = SequenceInfo() if program.needs_sequence_info else None
    return Chunk([], 0, [[0]] * len(program.windows), wants_logits=False, info=info)


def pack_step(chunks: Sequence[Chunk], device: torch.device | None = None) -> Step:
    shape = StepShape.of(chunks)
    indices = tensor_of(*step_indices(chunks, shape), dtype=torch.int32)
    tables = pack_block_tables(chunks)
    if device is not None:
        indices, tables = uploaded(indices, device), uploaded(tables, device)
    return view_step(indices, tables, shape, chunks[0].info is not None)


def step_indices(chunks: Sequence[Chunk], shape: StepShape) -> list[list[int]]:
    """The values of a step's tensors but the block tables, in order, and padded to `shape`.

    Sequences that pad it have the length 0, so they see no key and store no state. The last of
    them has the tokens that pad it.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    cache_indices: list[list[int]] = [[] for _ in chunks[0].block_tables]
    logit_indices: list[int] = []
    seq_lens, cu_seqlens, groups = [], [0], range(len(cache_indices))
    for ids, start, tables, wants_logits, scored, _ in chunks:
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
    values = [token_ids, positions, *cache_indices, cu_seqlens, seq_lens, logit_indices]
    if chunks[0].info is not None:
        infos = [each.info or () for each in chunks] + [SequenceInfo()] * spare_sequences
        values.append([value for info in infos for value in info])
    return values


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


def view_step(indices: Tensor, block_tables: Tensor, shape: StepShape, has_info: bool) -> Step:
    """The step's tensors are views of one, since making a tensor costs as much as filling it."""
    groups = len(block_tables)
    sizes = shape.index_sizes(groups, has_info)
    token_ids, positions, cache_indices, cu_seqlens, seq_lens, logit_indices, *info = (
        indices.split_with_sizes(sizes)
    )
    cache_indices = cache_indices.view(groups, shape.tokens)
    return Step(
        token_ids, positions, cache_indices, cu_seqlens, seq_lens, block_tables, logit_indices,
        info[0].view(shape.sequences, -1) if info else None,
    )  # fmt: skip
