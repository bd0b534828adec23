"""Masks, biases, bars and penalties, against transformers' processors in float64."""

import random
from collections import Counter

import pytest
import torch
import transformers as hf
from kernel_cases import TRITON, device_for

from ctx2lora_kernels.layers import LogitRules, RuledRow, RuleTable, apply_masks, apply_rules

pytestmark = pytest.mark.parametrize("backend", ["cpp", *TRITON])
WIDTH = 70
PROMPT, ANSWER = [*range(5, 45), 5, 6], [3, 7, 3, 60, 3, 7, *range(20, 40), 69]
RULES = [
    LogitRules(dict.fromkeys(range(1, 40), 0.3) | {60: -100}),
    LogitRules(suppressed_tokens=[0, 69], end_tokens=[2, 69], min_tokens=3),
    LogitRules(repetition_penalty=1.7),
    LogitRules(frequency_penalty=0.3, presence_penalty=-1.5),
    LogitRules({3: 4.0, 9: -2.5}, range(30, 60), [7], 2, 0.6, -0.2, 0.9),
]


@pytest.fixture(autouse=True)
def _short_blocks(monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.core.tuning.SAMPLE_BLOCK", 64)
    monkeypatch.setattr("ctx2lora_kernels.core.tuning.RULES_BLOCK", 16)


def random_logits(rows, backend):
    logits = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows))
    return logits.to(device_for(backend))


def expected_row(row, rules, answer):
    processors = [
        hf.SuppressTokensLogitsProcessor(list(rules.suppressed_tokens)),
        hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), rules.min_tokens, [*rules.end_tokens]),
        hf.RepetitionPenaltyLogitsProcessor(rules.repetition_penalty),
    ]
    if biases := [[[token], float(bias)] for token, bias in rules.logit_bias.items()]:
        processors.insert(0, hf.SequenceBiasLogitsProcessor(biases))
    ids = torch.tensor([PROMPT + answer])
    row = hf.LogitsProcessorList(processors)(ids, row.cpu().double()[None])[0]
    for token, count in Counter(answer).items():
        row[token] -= rules.frequency_penalty * count + rules.presence_penalty
    return row


@pytest.mark.parametrize("lengths", [(0, 1, 2, 2, 3), (26, 27)], ids=str)
def test_rules_follow_an_answer_that_the_host_has_not_read(backend, lengths):
    """The rows change places, one of them has no rules, and one step is repeated."""
    rows, known = len(RULES) + 1, ANSWER[: max(lengths[0] - 1, 0)]
    tables = [RuleTable(each, PROMPT, known, random_logits(1, backend)) for each in RULES]
    for step, length in enumerate(lengths):
        logits, newest = random_logits(rows, backend), (PROMPT + ANSWER[:length])[-1]
        expected, ruled = logits.cpu().double(), []
        for number, (rules, table) in enumerate(zip(RULES, tables, strict=True)):
            row = (number + step) % rows
            expected[row] = expected_row(logits[row], rules, ANSWER[:length])
            ruled.append(RuledRow(row, table, length, -2 if row % 2 else newest))
        apply_rules(backend, logits, ruled, torch.tensor([0, newest], device=logits.device))
        torch.testing.assert_close(logits.cpu(), expected.float())


def test_barred_tokens_stay_if_no_other_is_allowed(backend):
    logits = torch.full((2, WIDTH), -torch.inf, device=device_for(backend))
    logits[:, [2, 9]] = logits[1, 68] = 1
    table = RuleTable(LogitRules({}, [9], [2, 9, 11], min_tokens=1), PROMPT, [], logits)
    apply_rules(backend, logits, [RuledRow(row, table, 0, 6) for row in range(2)])
    assert logits.isfinite().nonzero().tolist() == [[0, 2], [0, 9], [1, 68]]


def test_ids_without_a_logit_touch_nothing(backend):
    """The first row has failed, and so its pending token is -1."""
    logits = random_logits(3, backend)
    before, rules = logits.clone(), LogitRules({WIDTH: 1}, [-1, WIDTH + 1], repetition_penalty=2)
    rows = [RuledRow(n, RuleTable(rules, [WIDTH + 2], [], logits), 1 - n, -1) for n in range(2)]
    apply_rules(backend, logits, rows[::-1], torch.tensor([-1], device=logits.device))
    assert torch.equal(logits[1:], before[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_masks(backend, dtype):
    """One is longer than the logits, and one is shorter."""
    logits, draw = random_logits(4, backend).to(dtype), random.Random(0)
    masks, expected = {3: draw.randbytes(15), 1: draw.randbytes(5)}, logits.cpu().clone()
    for row, mask in masks.items():
        allowed = int.from_bytes(mask, "little")
        expected[row, [n for n in range(WIDTH) if not allowed >> n & 1]] = -torch.inf
    apply_masks(backend, logits, {})
    apply_masks(backend, logits, masks)
    assert torch.equal(logits.cpu(), expected)
