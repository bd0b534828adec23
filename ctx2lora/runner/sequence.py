"""A sequence in the paged cache, and chunked prefill. The engine and `generate` share both."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import TypeVar

from ctx2lora.runner.kv_cache import BlockTables
from ctx2lora_kernels.step import Chunk


@dataclass(eq=False)
class PagedSequence:
    tokens: list[int]  # the prompt, and then what has been generated
    _: KW_ONLY
    num_computed: int = 0  # the tokens whose keys and values are stored, or scheduled to be
    block_tables: BlockTables = field(default_factory=list)  # empty while it holds no blocks

    @property
    def length(self) -> int:
        return len(self.tokens)

    def chunk(self, start: int, end: int, num_scored: int = 0) -> Chunk:
        """The runner's input for these tokens. Only the sequence's last token gets sampled from."""
        wants_logits = end == self.length
        return Chunk(self.tokens[start:end], start, self.block_tables, wants_logits, num_scored)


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
        sequence.num_computed = end = min(sequence.length, start + max(budget // cost, 1))
        budget -= (end - start) * cost
        yield sequence, start, end
