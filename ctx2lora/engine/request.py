"""The state of one answer on its way through the engine, and what a step does with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import torch

from ctx2lora.adapters.pool import Lease
from ctx2lora.adapters.residents import Resident
from ctx2lora.adapters.text_files import TextFiles
from ctx2lora.engine.params import SamplingParams
from ctx2lora.engine.text.detokenizer import Detokenizer
from ctx2lora.engine.text.grammar import Constraint
from ctx2lora.runner.kv_cache import block_key
from ctx2lora.runner.sequence import PagedSequence
from ctx2lora_kernels.core import BLOCK_SIZE
from ctx2lora_kernels.layers import RuleTable
from ctx2lora_kernels.step import Chunk

Logprobs = dict[int, float]  # by token id: the likeliest in order, and then the token itself
_DRAWS_AT_ONCE = 64  # a call of the generator costs more than that many numbers


@dataclass(eq=False)
class Request(PagedSequence):
    params: SamplingParams
    generator: torch.Generator | None = None  # one a request, so that others do not change a draw
    detokenizer: Detokenizer | None = None
    matcher: Constraint | None = None
    parent: "Request | None" = None  # with n > 1, the first answer, which computes the prompt
    num_children: int = 0  # the requests whose parent this is
    cache_salt: str = ""
    is_invariant: bool = False  # whether its logits must have the same bits in any batch
    lease: Lease = field(default_factory=Lease)  # whoever adds the request fills and releases it
    text_files: TextFiles = field(default_factory=dict)  # the adapter's, when the prompt was read

    # The results.
    pieces: list[str] = field(default_factory=list)  # the text that each new token made certain
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # from the second token on
    has_nan_scores: bool = False  # whether one of the prompt's logprobs is NaN
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    error: str | None = None
    cached_tokens: int = 0  # the prompt's tokens that were found in the prefix cache
    admitted_at: float | None = None

    # The engine sets these. A GPU runs a step ahead of the host, so a request's newest token may be
    # pending: it is not in `tokens` yet, but in that row of the sampled ids on the device.
    pending_row: int | None = None
    pending_scores: int = 0  # and so may that many of `prompt_logprobs`
    rule_table: RuleTable | None = None  # its biases and penalties, while it runs
    is_paged: bool = True  # otherwise it runs on the patched layers, and its blocks only count room
    suppressed_tokens: tuple[int, ...] = ()  # the model must never say these
    admitted_length: int = 0  # when it was last admitted
    kept_positions: Sequence[int] = ()  # in its prompt, where it keeps its recurrent states
    answer_state_key: bytes = b""  # of the state that it has last kept in its answer

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._block_keys: list[bytes] = []
        self._is_long = False
        self._draws: list[float] = []

    @property
    def adapter(self) -> Resident | None:
        return self.lease.residents[0] if self.lease.residents else None

    @property
    def load_id(self) -> int:
        """Identifies the adapter's weights: a reload under the same name gets another id."""
        return self.lease.residents[0].load_id if self.lease.residents else 0

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def num_generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def num_scores(self) -> int:
        return len(self.prompt_logprobs) + self.pending_scores

    @property
    def is_scoring(self) -> bool:
        """Whether tokens of the prompt still wait for their logprobs."""
        is_asked = self.params.prompt_logprobs is not None and self.parent is None
        return is_asked and self.num_scores < self.prompt_length - 1

    @property
    def waits_for_parent(self) -> bool:
        """Whether its parent is still computing the prompt that they will share."""
        parent = self.parent
        if parent is None or parent.num_generated or parent.finish_reason:
            return False
        return parent.num_computed < parent.prompt_length

    def set_rope_regime(self, is_long: bool) -> None:
        if is_long != self._is_long:
            self._is_long, self._block_keys = is_long, []

    def block_keys(self, num_tokens: int) -> list[bytes]:
        """The prefix cache's keys for the full blocks among the first `num_tokens`.

        A key covers the block's tokens and the key before it, back to a root that covers all else
        that the keys and values depend on.
        """
        keys, count = self._block_keys, num_tokens // BLOCK_SIZE if self.is_paged else 0
        for start in range(len(keys) * BLOCK_SIZE, count * BLOCK_SIZE, BLOCK_SIZE):
            parent_key = keys[-1] if keys else self._root_key()
            keys.append(block_key(parent_key, self.tokens[start : start + BLOCK_SIZE]))
        return keys[:count]

    def _root_key(self) -> bytes:
        """It is longer than a block's key, so that no salt can pass for a prefix."""
        salt = self.cache_salt.encode(errors="surrogatepass")
        identity = self.load_id.to_bytes(8) + bytes([self.is_invariant, self._is_long]) + salt
        return blake2b(identity, digest_size=32).digest()

    def uniform(self) -> float:
        """Its generator's number for the next token. It stays the same if the step is run again."""
        while len(self._draws) <= (index := self.num_generated):
            draws = torch.empty(_DRAWS_AT_ONCE, dtype=torch.float64, device="cpu")
            self._draws += draws.uniform_(generator=self.generator).tolist()
        return self._draws[index]

    def append(self, token: int, logprobs: Logprobs | None = None) -> None:
        if not self.params.max_new_tokens:
            self.finish_reason = "length"
            return
        self.tokens.append(token)
        if logprobs is not None:
            self.logprobs.append(logprobs)
        count = len(self.tokens) - self.prompt_length
        is_end, is_full = token in self.params.end_tokens, count == self.params.max_new_tokens
        is_whole = self.matcher is not None and not is_end and self.matcher.completes_with(token)
        if self.detokenizer is not None:
            may_stop = count > self.params.min_tokens
            self.pieces.append(self.detokenizer.add(token, is_full or is_whole, is_end, may_stop))
            is_end |= self.detokenizer.is_stopped
        self.finish_reason = "stop" if is_end or is_whole else "length" if is_full else None


class Scheduled(NamedTuple):
    """The tokens of a request that a step computes."""

    request: Request
    start: int
    end: int

    @property
    def wants_logits(self) -> bool:
        """Whether a token is sampled, which is not so for a prompt with more chunks to come."""
        return self.end >= len(self.request.tokens)  # it is past them if the newest is pending

    @property
    def num_scored(self) -> int:
        """How many of the other tokens get logits too, for the prompt's logprobs."""
        if not (request := self.request).is_scoring:
            return 0
        return max(min(self.end, request.prompt_length - 1) - request.num_scores, 0)

    def chunk(self) -> Chunk:
        """The id -1 - n makes a GPU take a pending token from row n of the previous step's."""
        request, start, end = self
        if (row := request.pending_row) is not None:
            return Chunk((-1 - row,), start, request.block_tables, info=request.info)
        return request.chunk(start, end, self.num_scored)


# The token that a step has sampled for a request, or -1 if its logits were not finite.
SampledToken = tuple[Request, int, Logprobs | None]
