"""How the next token is chosen, and where an answer ends."""

import math
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from numbers import Real
from typing import ClassVar, Literal, get_args

from ctx2lora.errors import Ctx2LoraError, require_choice, require_whole
from ctx2lora_kernels.layers import LogitRules, Sampling

MAX_LOGPROBS, MAX_CHOICES = 20, 128
RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
MAX_BIAS = 100
LogprobsMode = Literal["raw", "processed"]


class BadOption(Ctx2LoraError):
    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    _: KW_ONLY
    end_tokens: Collection[int] = ()
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are off
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    logprobs: int | None = None  # how many of the likeliest to give, beside the token itself
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode = "raw"  # "processed" are those that the token was drawn with
    most_logprobs: ClassVar[float] = MAX_LOGPROBS

    def __post_init__(self) -> None:
        for name, (least, most) in RANGES.items():
            _require_number(name, getattr(self, name), least, most)
        require_whole("max_new_tokens", self.max_new_tokens, 0)
        require_whole("top_k", self.top_k, -1)
        if require_whole("min_tokens", self.min_tokens, 0) > self.max_new_tokens:
            raise BadOption("min_tokens", f"min_tokens is over the {self.max_new_tokens} allowed")
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                _require_number(name, require_whole(name, count, 0), 0, self.most_logprobs)
        require_choice("logprobs_mode", self.logprobs_mode, get_args(LogprobsMode))
        if not isinstance(self.logit_bias, Mapping):
            raise Ctx2LoraError("logit_bias must map token ids to numbers")
        for token, bias in self.logit_bias.items():
            require_whole("a token id in logit_bias", token, 0)
            _require_number("logit_bias", bias, -MAX_BIAS, MAX_BIAS)
        if not isinstance(self.end_tokens, Collection):
            raise Ctx2LoraError("stop_token_ids must list token ids")
        for token in self.end_tokens:
            require_whole("a token id in stop_token_ids", token, 0)

    @cached_property
    def sampling(self) -> Sampling:
        top_k = min(max(self.top_k, 0), 2**31)  # which is more than any vocabulary
        return Sampling(float(self.temperature), float(self.min_p), top_k, float(self.top_p))

    @cached_property
    def edits_logits(self) -> bool:
        """Whether it has a bias or a penalty."""
        penalties = self.repetition_penalty, self.frequency_penalty, self.presence_penalty
        return bool(self.logit_bias) or penalties != (1, 0, 0)

    @cached_property
    def is_plain(self) -> bool:
        """Whether `sampling` is all that it asks of the logits."""
        return not (self.edits_logits or self.min_tokens) and self.logprobs is None

    def logit_rules(self, suppressed_tokens: Collection[int]) -> LogitRules:
        return LogitRules(
            self.logit_bias,
            suppressed_tokens,
            self.end_tokens,
            self.min_tokens,
            self.repetition_penalty,
            self.frequency_penalty,
            self.presence_penalty,
        )


def _require_number(name: str, value: object, least: float, most: float) -> None:
    if not isinstance(value, Real) or not least <= float(value) <= most or value == math.inf:
        limit = "or more" if most == math.inf else f"to {most}"
        raise BadOption(name, f"{name} must be a number, {least} {limit}, not {value!r:.40}")
