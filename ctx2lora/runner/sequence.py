"""A sequence in the paged cache, and chunked prefill. The engine and `generate` share both."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TypeVar

from ctx2lora_kernels.step import Chunk, SequenceInfo


class BlockTable(array):  # type: ignore[type-arg]
    """A sequence's block ids in one group. It is an array, which a step copies as a whole."""

    first = 0  # it does not hold the blocks before this position, and their ids mean nothing

    @classmethod
    def of(cls, blocks: Sequence[int], first: int = 0) -> "BlockTable":
        table = cls("i", [*[0] * first, *blocks])
        table.first = first
        return table

    @property
    def held(self) -> Sequence[int]:
        return self[self.first :]


@dataclass(eq=False)
class PagedSequence:
    tokens: list[int]  # the prompt, and then what has been generated
    _: KW_ONLY
    num_computed: int = 0  # the tokens whose keys and values are stored, or scheduled to be
    block_tables: list[BlockTable] = field(default_factory=list)  # empty while it holds no blocks
    info: SequenceInfo | None = None  # for its next step, if the model needs one
    chunk_end: int = 0  # a chunk that starts before this token ends there at the latest
    forks: tuple[int, ...] = ()  # the positions at which other prompts are likely to part from it

    @property
    def length(self) -> int:
        return len(self.tokens)

    def forget_cache(self) -> None:
        self.block_tables, self.info, self.num_computed, self.chunk_end = [], None, 0, 0

    def chunk(self, start: int, end: int, num_scored: int = 0) -> Chunk:
        """The runner's input for these tokens. Only the sequence's last token gets sampled from."""
        tokens, wants_logits = self.tokens[start:end], end == self.length
        return Chunk(tokens, start, self.block_tables, wants_logits, num_scored, self.info)


S = TypeVar("S", bound=PagedSequence)


def fill_step(
    sequences: Iterator[S], budget: int, token_cost: Callable[[S], int] = lambda _: 1
) -> Iterator[tuple[S, int, int]]:
    """Yields (sequence, start, end) until the token budget is spent, and cuts the last one short.

    The tokens count as computed once they are yielded. A sequence is drawn from `sequences` only
    when there is room for it, so that the scheduler can admit requests on demand.
    """
    while budget > 0 and (sequence := next(sequences, None)) is not None:
        start, cost = sequence.num_computed, token_cost(sequence)
        limit = sequence.chunk_end if start < sequence.chunk_end else sequence.length
        sequence.num_computed = end = min(limit, start + max(budget // cost, 1))
        budget -= (end - start) * cost
        yield sequence, start, end
