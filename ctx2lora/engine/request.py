"""One prompt on its way through the engine."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ctx2lora.adapters.pool import Lease
from ctx2lora.adapters.residents import Resident
from ctx2lora.adapters.text_files import TextFiles
from ctx2lora.engine.detokenizer import Detokenizer


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    end_tokens: Collection[int] = ()
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    params: SamplingParams
    generator: torch.Generator | None = None  # its own, so that neighbours do not change a draw
    detokenizer: Detokenizer | None = None
    lease: Lease = field(default_factory=Lease)  # whoever adds the request fills and releases it
    text_files: TextFiles = field(default_factory=dict)  # the adapter's, when the prompt was read

    pieces: list[str] = field(default_factory=list)  # the text that each new token made certain
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    error: str | None = None
    cached_tokens: int = 0  # of the prompt, that were found in the prefix cache

    computed: int = 0  # tokens whose keys and values are stored
    pending: int | None = None  # the row, in the step that a GPU is running, of its next token
    blocks: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)
    shares_blocks: bool = True

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def adapter(self) -> Resident | None:
        return self.lease.residents[0] if self.lease.residents else None

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending is not None)

    @property
    def awaits_its_last_token(self) -> bool:
        return self.length - self.prompt_length == self.params.max_new_tokens

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def append(self, token: int) -> None:
        self.tokens.append(token)
        is_end = token in self.params.end_tokens
        is_full = len(self.tokens) - self.prompt_length == self.params.max_new_tokens
        if self.detokenizer is not None:
            self.pieces.append(self.detokenizer.add(token, is_full, is_end))
            is_end |= self.detokenizer.is_stopped
        self.finish_reason = "stop" if is_end else "length" if is_full else None


class Scheduled(NamedTuple):
    """The tokens of a request that a step computes."""

    request: Request
    start: int
    end: int

    @property
    def wants_logits(self) -> bool:
        """Not so for a prompt that has more chunks to come."""
        return self.end == self.request.length
