"""Routing in Triton: a program holds one token's experts as [groups, experts in a group]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import as_matrix, on_device_of
from ctx2lora_kernels.moe import routing

SOFTMAX = tl.constexpr(routing.SOFTMAX)
SIGMOID = tl.constexpr(routing.SIGMOID)
TOPK_SOFTMAX = tl.constexpr(routing.TOPK_SOFTMAX)
MAX_TOP_K = tl.constexpr(routing.MAX_TOP_K)
NO_ID = tl.constexpr(2**30)


def route(logits: Tensor, bias: Tensor | None, rule: routing.RouteRule) -> tuple[Tensor, Tensor]:
    logits = as_matrix(logits)
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, rule.k, dtype=torch.float32)
    ids = logits.new_empty(tokens, rule.k, dtype=torch.int64)
    size = experts // rule.groups
    block = triton.next_power_of_2(rule.groups), triton.next_power_of_2(size)
    with on_device_of(logits):
        route_kernel[(tokens,)](
            logits, logits.stride(0), None if bias is None else bias.contiguous(),
            weights, ids,
            rule.k, rule.groups, size, rule.top_groups, rule.scale,
            rule.scoring, rule.group_by_top2, rule.renormalize, *block,
            num_warps=tuning.route_warps(block[0] * block[1]),
        )  # fmt: skip
    return weights, ids


@triton.jit
def _lowest_if_nan(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys == keys, keys, -float("inf"))


@triton.jit
def _best(keys: tl.tensor, ids: tl.tensor, is_open: tl.tensor) -> tl.tensor:
    """The lowest open id with the highest key. Keys cannot mark what is closed: -inf is valid."""
    top = tl.max(tl.where(is_open, keys, -float("inf")))
    return tl.min(tl.where(is_open & (keys == top), ids, NO_ID))


@triton.jit
def _softmax(logits: tl.tensor, exists: tl.tensor) -> tl.tensor:
    peak = tl.max(tl.where(exists, _lowest_if_nan(logits), -float("inf")))
    powers = tl.where(exists, tl.exp(logits - peak), 0)
    return powers / tl.sum(powers)


@triton.jit(do_not_specialize=["k", "groups", "top_groups"])
def route_kernel(
    logits: tl.tensor, logits_stride: tl.tensor, bias: tl.tensor,
    weights: tl.tensor, ids: tl.tensor,
    k: tl.tensor, groups: tl.tensor, size: tl.tensor, top_groups: tl.tensor, scale: tl.tensor,
    SCORING: tl.constexpr, GROUP_BY_TOP2: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUPS), tl.arange(0, SIZE)[None, :]
    expert = group[:, None] * size + member
    is_open = (group[:, None] < groups) & (member < size)
    keys = tl.load(logits + token * logits_stride + expert, mask=is_open, other=0).to(tl.float32)
    scores = keys
    if SCORING == SOFTMAX:
        scores = _softmax(keys, is_open)
    elif SCORING == SIGMOID:
        scores = tl.sigmoid(keys)
    if bias is not None:
        keys = scores + tl.load(bias + expert, mask=is_open, other=0).to(tl.float32)
    elif GROUP_BY_TOP2:
        keys = scores
    keys = tl.where(is_open, _lowest_if_nan(keys), -float("inf"))

    if GROUPS > 1:
        group_keys = tl.max(keys, axis=1)
        if GROUP_BY_TOP2:
            first = tl.min(tl.where(keys == group_keys[:, None], member, NO_ID), axis=1)
            others = tl.where(member == first[:, None], -float("inf"), keys)
            group_keys = _lowest_if_nan(group_keys + tl.max(others, axis=1))
        is_left = group < groups
        for _ in range(top_groups):
            is_left &= group != _best(group_keys, group, is_left)
        is_open &= ~is_left[:, None]

    choice = tl.arange(0, MAX_TOP_K)
    chosen_ids, chosen = tl.zeros((MAX_TOP_K,), tl.int32), tl.zeros((MAX_TOP_K,), tl.float32)
    for turn in range(k):
        best = _best(keys, expert, is_open)
        is_best = is_open & (expert == best)
        chosen = tl.where(choice == turn, tl.sum(tl.where(is_best, scores, 0)), chosen)
        chosen_ids = tl.where(choice == turn, best, chosen_ids)
        is_open &= ~is_best
    if SCORING == TOPK_SOFTMAX:
        chosen = _softmax(chosen, choice < k)
    if RENORMALIZE:
        chosen /= tl.sum(chosen) + 1e-20
    tl.store(weights + token * k + choice, chosen * scale, mask=choice < k)
    tl.store(ids + token * k + choice, chosen_ids, mask=choice < k)
