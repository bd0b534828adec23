"""What changes single logits before sampling: a grammar's mask, biases, bars and penalties."""

import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import Backend
from ctx2lora_kernels.core.dispatch import choose_kernel, on_triton
from ctx2lora_kernels.core.transfers import uploaded
from ctx2lora_kernels.core.tuning import cdiv

SPARE_TOKENS = 256  # a table has room for an answer to double, and for this many tokens more
# For each value of a mask's byte, the eight bools that say which tokens it bars, as one word.
_BARRED_BY_BYTE = torch.tensor(
    [[not byte >> bit & 1 for bit in range(8)] for byte in range(256)], device="cpu"
).view(torch.int64)[:, 0]


class LogitRules(NamedTuple):
    """One sequence's rules, in the order in which they apply. Ids past the logits are ignored."""

    logit_bias: Mapping[int, float] = {}
    suppressed_tokens: Collection[int] = ()  # these are barred
    end_tokens: Collection[int] = ()  # and so are these, until the answer has `min_tokens`
    min_tokens: int = 0
    repetition_penalty: float = 1.0  # for the tokens of the prompt and of the answer
    frequency_penalty: float = 0.0  # these two are for those of the answer
    presence_penalty: float = 0.0


class TableHeader(NamedTuple):
    num_biases: int
    num_suppressed: int
    num_barred: int  # with the end tokens
    min_tokens: int
    num_prompt_ids: int
    answer_room: int  # 0 if there is no penalty
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


class RuleTable:
    """A sequence's rules and tokens on the logits' device, in one tensor of 8-byte words:

        | header | biased ids | biases | suppressed ids, end ids | the prompt's ids, the answer |

    The header and the biases are float64. Only the answer may list an id twice. Each step writes
    the answer's newest token to its place, so that a step may be repeated, and need not know that
    token on the host.
    """

    def __init__(
        self, rules: LogitRules, prompt: Sequence[int], answer: Sequence[int], logits: Tensor
    ) -> None:
        self._width = logits.shape[1]
        biased, suppressed = self._ids(rules.logit_bias), self._ids(rules.suppressed_tokens)
        ends = self._ids({*rules.end_tokens} - {*suppressed} if rules.min_tokens else ())
        penalties = rules.repetition_penalty, rules.frequency_penalty, rules.presence_penalty
        seen = self._ids(prompt if rules.repetition_penalty != 1 else ())
        room = 0 if penalties == (1, 0, 0) else 2 * len(answer) + SPARE_TOKENS
        self.header = TableHeader(
            len(biased), len(suppressed), len(suppressed) + len(ends), rules.min_tokens,
            len(seen), room, *map(float, penalties),
        )  # fmt: skip
        biases = [rules.logit_bias[each] for each in biased]
        tokens = [*seen, *answer, *[0] * (room - len(answer))] if room else []
        parts: list[Sequence[float]] = [self.header, biased, biases, suppressed + ends, tokens]
        sizes = [*map(len, parts)]
        packed = struct.pack("{}d{}q{}d{}q{}q".format(*sizes), *chain(*parts))
        words = uploaded(torch.frombuffer(bytearray(packed), dtype=torch.int64), logits.device)
        self.address = words.data_ptr()
        _, self.biased_ids, bias_words, self.barred_ids, self.tokens = words.split_with_sizes(sizes)
        self.biases = bias_words.view(torch.float64)

    def fits(self, width: int, answer_length: int) -> bool:
        """Whether it still serves. If not, make a new one."""
        return width == self._width and not 0 < self.header.answer_room < answer_length

    def _ids(self, tokens: Iterable[int]) -> list[int]:
        return [each for each in set(tokens) if 0 <= each < self._width]


class RuledRow(NamedTuple):
    """A row of a step's logits that has rules."""

    row: int
    table: RuleTable
    answer_length: int
    newest_token: int  # the id -1 - n stands for `prev_sampled_ids[n]`


def apply_masks(backend: Backend, logits: Tensor, masks: Mapping[int, bytes]) -> None:
    """In each row that has a mask, bars all tokens but those whose bit is set.

    Token n has bit n % 8 of byte n // 8, as in llguidance. A mask may have any length.
    """
    width = logits.shape[1]
    size = 4 * cdiv(width, 32)
    masks = {row: mask[:size].ljust(size, b"\0") for row, mask in masks.items()}
    if masks and choose_kernel(backend, "sample", None) == "triton":
        on_triton("layers.triton_logit_rules.apply_masks")(logits, masks)
        return
    for row, mask in masks.items():
        codes = torch.frombuffer(bytearray(mask), dtype=torch.uint8).int()
        barred = _BARRED_BY_BYTE.index_select(0, codes).view(torch.bool)[:width]
        logits[row].masked_fill_(barred.to(logits.device), -torch.inf)


def apply_rules(
    backend: Backend,
    logits: Tensor,
    rows: Sequence[RuledRow],
    prev_sampled_ids: Tensor | None = None,
) -> None:
    """Changes fp32 logits in place. Call it for each token of an answer, so that none is missed."""
    if choose_kernel(backend, "sample", None) == "triton":
        on_triton("layers.triton_logit_rules.apply_rules")(logits, rows, prev_sampled_ids)
        return
    for row, table, answer_length, token in rows:
        if table.header.num_biases:
            logits[row][table.biased_ids] += table.biases.float()
        if table.header.num_barred:
            _bar(logits[row], table, answer_length)
        if table.header.answer_room:
            if token < 0 and prev_sampled_ids is not None:
                token = int(prev_sampled_ids[-1 - token])
            _penalise(logits[row], table, answer_length, token)


def _bar(logits: Tensor, table: RuleTable, answer_length: int) -> None:
    header = table.header
    if count := header.num_barred if answer_length < header.min_tokens else header.num_suppressed:
        barred = logits.index_fill(0, table.barred_ids[:count], -torch.inf)
        # A grammar may allow only these tokens, and then they stay.
        logits.copy_(torch.where(barred.max() > -torch.inf, barred, logits))


def _penalise(logits: Tensor, table: RuleTable, answer_length: int, newest_token: int) -> None:
    header = table.header
    seen = table.tokens[: header.num_prompt_ids + answer_length]
    if answer_length:
        seen[-1] = newest_token
    if (penalty := header.repetition_penalty) != 1:
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if answer_length and (header.frequency_penalty or header.presence_penalty):
        generated, counts = seen[header.num_prompt_ids :].unique(return_counts=True)
        logits[generated] -= header.frequency_penalty * counts + header.presence_penalty
