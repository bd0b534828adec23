"""The masks and rules of logit_rules.py in Triton."""

from collections.abc import Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.transfers import tensor_of, uploaded
from ctx2lora_kernels.core.triton_common import on_device_of
from ctx2lora_kernels.layers.logit_rules import RuledRow, TableHeader
from ctx2lora_kernels.layers.sampling import scratch_like

HEADER_WORDS = tl.constexpr(len(TableHeader._fields))
(
    NUM_BIASES, NUM_SUPPRESSED, NUM_BARRED, MIN_TOKENS, NUM_PROMPT_IDS, ANSWER_ROOM,
    REPETITION_PENALTY, FREQUENCY_PENALTY, PRESENCE_PENALTY,
) = map(tl.constexpr, range(HEADER_WORDS))  # fmt: skip


def apply_masks(logits: Tensor, masks: Mapping[int, bytes]) -> None:
    _check_logits(logits)
    vocab_size = logits.shape[1]
    data = bytearray().join(row.to_bytes(4, "little") + mask for row, mask in masks.items())
    table = uploaded(torch.frombuffer(data, dtype=torch.int32), logits.device)
    with on_device_of(logits):
        mask_kernel[len(masks), triton.cdiv(vocab_size, tuning.SAMPLE_BLOCK)](
            logits_ptr=logits, logits_row_stride=logits.stride(0), vocab_size=vocab_size,
            masks_ptr=table, BLOCK=tuning.SAMPLE_BLOCK, num_warps=tuning.SAMPLE_WARPS,
        )  # fmt: skip


def apply_rules(logits: Tensor, rows: Sequence[RuledRow], prev_sampled_ids: Tensor | None) -> None:
    _check_logits(logits)
    numbers: list[int] = []
    for row, table, answer_length, token in rows:
        numbers += row, table.address, answer_length, token
    ruled = uploaded(tensor_of(numbers, dtype=torch.int64), logits.device)
    with on_device_of(logits):
        rules_kernel[(len(rows),)](
            logits_ptr=logits, logits_row_stride=logits.stride(0), vocab_size=logits.shape[1],
            rows_ptr=ruled, prev_sampled_ids_ptr=prev_sampled_ids,
            tallies_ptr=scratch_like(logits).view(torch.int32),
            BLOCK=tuning.RULES_BLOCK, num_warps=tuning.RULES_WARPS,
        )  # fmt: skip


def _check_logits(logits: Tensor) -> None:
    if logits.dim() != 2 or (logits.stride(1) != 1 and logits.shape[1] > 1):
        raise ValueError("the logits must be [rows, vocabulary], with contiguous rows")


@triton.jit
def mask_kernel(
    logits_ptr: tl.tensor, logits_row_stride: tl.tensor, vocab_size: tl.tensor,
    masks_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """logits[row, id] = -inf where bit `id` of the row's mask is 0.

    logits: [rows, vocab_size]
    masks:  [masks, 1 + cdiv(vocab_size, 32)], each a row's number and then its bits
    Grid: (mask, block of the vocabulary)
    """
    mask_ptr = masks_ptr + tl.program_id(0).to(tl.int64) * (1 + (vocab_size + 31) // 32)
    words, bits = tl.program_id(1) * (BLOCK // 32) + tl.arange(0, BLOCK // 32), tl.arange(0, 32)
    allowed = tl.load(mask_ptr + 1 + words, mask=words * 32 < vocab_size, other=0)
    is_barred = ((allowed[:, None] >> bits[None, :]) & 1) == 0
    ids = words[:, None] * 32 + bits[None, :]
    ptrs = logits_ptr + tl.load(mask_ptr).to(tl.int64) * logits_row_stride + ids
    logits = tl.load(ptrs, mask=ids < vocab_size).to(tl.float32)
    tl.store(ptrs, tl.where(is_barred, -float("inf"), logits), mask=ids < vocab_size)


@triton.jit
def _load_ids(
    ids_ptr: tl.tensor, first: tl.tensor, count: tl.tensor, vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block of a list of ids, and which of them have a logit. A failed row has sampled -1."""
    places = first + tl.arange(0, BLOCK)
    ids = tl.load(ids_ptr + places, mask=places < count, other=-1)
    return ids, (ids >= 0) & (ids < vocab_size)


@triton.jit
def _add_biases(
    logits_ptr: tl.tensor, vocab_size: tl.tensor, ids_ptr: tl.tensor, count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    biases_ptr = (ids_ptr + count).to(tl.pointer_type(tl.float64))
    for first in range(0, count, BLOCK):
        ids, mask = _load_ids(ids_ptr, first, count, vocab_size, BLOCK)
        biases = tl.load(biases_ptr + first + tl.arange(0, BLOCK), mask=mask).to(tl.float32)
        tl.store(logits_ptr + ids, tl.load(logits_ptr + ids, mask=mask) + biases, mask=mask)


@triton.jit
def _count_allowed(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    is_barred = tl.load(ptrs, mask=mask, other=-float("inf")) == -float("inf")
    return tl.sum(tl.where(is_barred, 0, 1))


@triton.jit
def _bar(
    logits_ptr: tl.tensor, vocab_size: tl.tensor, ids_ptr: tl.tensor, count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Bars the ids if any other is allowed. Without a grammar, the first block shows that."""
    others = 0
    for first in range(0, count, BLOCK):
        ids, mask = _load_ids(ids_ptr, first, count, vocab_size, BLOCK)
        others -= _count_allowed(logits_ptr + ids, mask)
    start = 0
    while (others <= 0) & (start < vocab_size):
        columns = start + tl.arange(0, BLOCK)
        others += _count_allowed(logits_ptr + columns, columns < vocab_size)
        start += BLOCK
    if others > 0:
        for first in range(0, count, BLOCK):
            ids, mask = _load_ids(ids_ptr, first, count, vocab_size, BLOCK)
            tl.store(logits_ptr + ids, -float("inf"), mask=mask)


@triton.jit
def _penalise(
    logits_ptr: tl.tensor, vocab_size: tl.tensor, tallies_ptr: tl.tensor, header_ptr: tl.tensor,
    seen_ptr: tl.tensor, num_prompt_ids: tl.tensor, num_seen: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """An id's tally is 1, plus its count in the answer.

    Of the threads that hold the same id, one takes the tally and leaves 0, and only that one
    changes the logit.
    """
    for first in range(0, num_seen, BLOCK):
        ids, mask = _load_ids(seen_ptr, first, num_seen, vocab_size, BLOCK)
        tl.store(tallies_ptr + ids, 1, mask=mask)
    tl.debug_barrier()
    for first in range(num_prompt_ids, num_seen, BLOCK):
        ids, mask = _load_ids(seen_ptr, first, num_seen, vocab_size, BLOCK)
        tl.atomic_add(tallies_ptr + ids, 1, mask=mask, sem="relaxed")
    tl.debug_barrier()
    repetition = tl.load(header_ptr + REPETITION_PENALTY).to(tl.float32)
    frequency = tl.load(header_ptr + FREQUENCY_PENALTY).to(tl.float32)
    presence = tl.load(header_ptr + PRESENCE_PENALTY).to(tl.float32)
    for first in range(0, num_seen, BLOCK):
        ids, mask = _load_ids(seen_ptr, first, num_seen, vocab_size, BLOCK)
        tallies = tl.atomic_xchg(tallies_ptr + ids, 0, mask=mask, sem="relaxed")
        mask &= tallies > 0
        logits = tl.load(logits_ptr + ids, mask=mask, other=0)
        logits = tl.where(logits > 0, tl.div_rn(logits, repetition), logits * repetition)
        logits -= tl.where(tallies > 1, frequency * (tallies - 1) + presence, 0)
        tl.store(logits_ptr + ids, logits, mask=mask)


@triton.jit
def rules_kernel(
    logits_ptr: tl.tensor, logits_row_stride: tl.tensor, vocab_size: tl.tensor,
    rows_ptr: tl.tensor, prev_sampled_ids_ptr: tl.tensor, tallies_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Applies a `RuleTable` to a row of logits, and adds the newest token to the table.

    Barriers separate the stages, since each may give an id to another thread.

    logits:  [rows, vocab_size], in fp32
    rows:    [ruled rows, fields of RuledRow], with the table's address
    tallies: [rows, vocab_size], working memory
    Grid: (ruled row,)
    """
    rows_ptr += tl.program_id(0).to(tl.int64) * 4
    row, address = tl.load(rows_ptr), tl.load(rows_ptr + 1)
    answer_length, token = tl.load(rows_ptr + 2).to(tl.int32), tl.load(rows_ptr + 3)
    if prev_sampled_ids_ptr is not None:
        pending = tl.load(prev_sampled_ids_ptr - 1 - token, mask=token < 0, other=0)
        token = tl.where(token < 0, pending, token)
    logits_ptr += row * logits_row_stride
    header_ptr = address.to(tl.pointer_type(tl.float64))
    num_biases = tl.load(header_ptr + NUM_BIASES).to(tl.int32)
    num_suppressed = tl.load(header_ptr + NUM_SUPPRESSED).to(tl.int32)
    num_barred = tl.load(header_ptr + NUM_BARRED).to(tl.int32)
    biased_ptr = address.to(tl.pointer_type(tl.int64)) + HEADER_WORDS
    barred_ptr = biased_ptr + 2 * num_biases

    _add_biases(logits_ptr, vocab_size, biased_ptr, num_biases, BLOCK)
    is_too_short = answer_length < tl.load(header_ptr + MIN_TOKENS).to(tl.int32)
    count = tl.where(is_too_short, num_barred, num_suppressed)
    if count > 0:
        tl.debug_barrier()
        _bar(logits_ptr, vocab_size, barred_ptr, count, BLOCK)
    if tl.load(header_ptr + ANSWER_ROOM) > 0:
        num_prompt_ids = tl.load(header_ptr + NUM_PROMPT_IDS).to(tl.int32)
        seen_ptr, num_seen = barred_ptr + num_barred, num_prompt_ids + answer_length
        tl.store(seen_ptr + num_seen - 1, token, mask=answer_length > 0)
        tl.debug_barrier()
        _penalise(
            logits_ptr, vocab_size, tallies_ptr + row * vocab_size, header_ptr,
            seen_ptr, num_prompt_ids, num_seen, BLOCK,
        )  # fmt: skip
