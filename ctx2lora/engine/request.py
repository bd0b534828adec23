"""One answer on its way through the engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ctx2lora.adapters.pool import Lease
from ctx2lora.adapters.residents import Resident
from ctx2lora.adapters.text_files import TextFiles
from ctx2lora.engine.params import SamplingParams
from ctx2lora.engine.text.detokenizer import Detokenizer
from ctx2lora.engine.text.grammar import Constraint

Logprobs = dict[int, float]  # by token id: the likeliest in order, and then the token itself


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    params: SamplingParams
    generator: torch.Generator | None = None  # its own, so that neighbours do not change a draw
    detokenizer: Detokenizer | None = None
    matcher: Constraint | None = None
    original: "Request | None" = None  # the first answer to the same prompt, which computes it
    copies: int = 0  # the requests whose original this is
    cache_salt: str = ""
    is_invariant: bool = False  # its logits must not differ by a rounding with the batch
    lease: Lease = field(default_factory=Lease)  # whoever adds the request fills and releases it
    text_files: TextFiles = field(default_factory=dict)  # the adapter's, when the prompt was read

    pieces: list[str] = field(default_factory=list)  # the text that each new token made certain
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # from the second token on
    has_nan_scores: bool = False
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    error: str | None = None
    cached_tokens: int = 0  # of the prompt, that were found in the prefix cache
    admitted_at: float | None = None

    computed: int = 0  # tokens whose keys and values are stored
    pending: int | None = None  # the row, in the step that a GPU is running, of its next token
    blocks: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)
    shares_blocks: bool = True
    suppressed_tokens: tuple[int, ...] = ()  # the model must never say these

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._drawn = -1, 0.0

    @property
    def adapter(self) -> Resident | None:
        return self.lease.residents[0] if self.lease.residents else None

    @property
    def load_id(self) -> int:
        return self.adapter.load_id if self.adapter else 0

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending is not None)

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def is_scoring(self) -> bool:
        """Whether tokens of the prompt still wait for their logprobs."""
        is_asked = self.params.prompt_logprobs is not None and self.original is None
        return is_asked and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def is_plain(self) -> bool:
        is_free = self.matcher is None and self.generated >= self.params.min_tokens
        return is_free and not self.suppressed_tokens and self.params.is_plain

    def uniform(self) -> float:
        """One draw for each token, even if its step is run twice."""
        if self._drawn[0] != self.length:
            draw = torch.rand((), dtype=torch.float64, generator=self.generator, device="cpu")
            self._drawn = self.length, float(draw)
        return self._drawn[1]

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
        """For a new token. Not so for a prompt that has more chunks to come."""
        return self.end == self.request.length

    @property
    def scored(self) -> int:
        """How many logits before those give logprobs of the prompt."""
        if not (request := self.request).is_scoring:
            return 0
        return max(min(self.end, request.prompt_length - 1) - len(request.prompt_logprobs), 0)


class Choice(NamedTuple):
    request: Request
    token: int  # -1 stands for logits that are not finite
    logprobs: Logprobs | None = None
