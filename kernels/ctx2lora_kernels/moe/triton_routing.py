"""MoE routing in Triton. `routing.py` has the reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_chain import await_input, chaining
from ctx2lora_kernels.core.triton_common import as_matrix, on_device_of
from ctx2lora_kernels.moe import routing

SOFTMAX = tl.constexpr(routing.SOFTMAX)
SIGMOID = tl.constexpr(routing.SIGMOID)
TOPK_SOFTMAX = tl.constexpr(routing.TOPK_SOFTMAX)
MAX_TOP_K = tl.constexpr(routing.MAX_TOP_K)
NO_ID = tl.constexpr(2**30)


def route(
    logits: Tensor,
    bias: Tensor | None,
    rule: routing.RouteRule,
    expert_scale: Tensor | None = None,
    is_chained: bool = False,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    logits = as_matrix(logits)
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, rule.k, dtype=torch.float32)
    ids = logits.new_empty(tokens, rule.k, dtype=torch.int64)
    group_size = experts // rule.groups
    block_g, block_e = tuning.next_power_of_2(rule.groups), tuning.next_power_of_2(group_size)
    with on_device_of(logits):
        route_kernel[(tokens,)](
            logits_ptr=logits, logits_row_stride=logits.stride(0),
            bias_ptr=None if bias is None else bias.contiguous(), weights_ptr=weights, ids_ptr=ids,
            expert_scale_ptr=None if expert_scale is None else expert_scale.contiguous(),
            is_padding_ptr=is_padding,
            k=rule.k, num_groups=rule.groups, group_size=group_size, top_groups=rule.top_groups,
            scale=rule.scale, SCORING=rule.scoring, GROUP_BY_TOP2=rule.group_by_top2,
            RENORMALIZE=rule.renormalize, BLOCK_G=block_g, BLOCK_E=block_e,
            num_warps=tuning.route_warps(block_g * block_e), **chaining(is_chained),
        )  # fmt: skip
    return weights, ids


@triton.jit
def _lowest_if_nan(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys == keys, keys, -float("inf"))


@triton.jit
def _argmax(keys: tl.tensor, ids: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The lowest id that has the highest key, within the mask.

    Setting a key to -inf could not replace the mask, because -inf is a valid key.
    """
    top = tl.max(tl.where(mask, keys, -float("inf")))
    return tl.min(tl.where(mask & (keys == top), ids, NO_ID))


@triton.jit
def _softmax(logits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    peak = tl.max(tl.where(mask, _lowest_if_nan(logits), -float("inf")))
    powers = tl.where(mask, tl.exp(logits - peak), 0)
    return powers / tl.sum(powers)


@triton.jit(do_not_specialize=["k", "num_groups", "top_groups"])
def route_kernel(
    logits_ptr: tl.tensor, logits_row_stride: tl.tensor, bias_ptr: tl.tensor,
    expert_scale_ptr: tl.tensor, is_padding_ptr: tl.tensor,
    weights_ptr: tl.tensor, ids_ptr: tl.tensor, k: tl.tensor,
    num_groups: tl.tensor, group_size: tl.tensor, top_groups: tl.tensor, scale: tl.tensor,
    SCORING: tl.constexpr, GROUP_BY_TOP2: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_E: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """ids = top_k(scores + bias) within the best groups
    weights = scale * scores[ids] * expert_scale[ids]

    The scores are the softmax or the sigmoid of the logits, and the weights may be renormalised.

    logits: [num_tokens, num_groups * group_size]
    bias, expert_scale: [num_groups * group_size], or None
    is_padding: [num_tokens], or None. Such a token gets the ids -1, so no expert is read for it
    weights, ids: [num_tokens, k]
    Grid: (tokens,)

    A program holds its token's experts as [BLOCK_G groups, BLOCK_E experts of a group]. It ranks
    them by `keys`, which are the logits wherever those rank as the scores do.
    """
    await_input(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_E)[None, :]
    expert = group[:, None] * group_size + member
    mask = (group[:, None] < num_groups) & (member < group_size)  # the experts that can be chosen
    logits_ptr += token * logits_row_stride
    keys = tl.load(logits_ptr + expert, mask=mask, other=0).to(tl.float32)
    scores = keys
    if SCORING == SOFTMAX:
        scores = _softmax(keys, mask)
    elif SCORING == SIGMOID:
        scores = tl.sigmoid(keys)
    if bias_ptr is not None:
        keys = scores + tl.load(bias_ptr + expert, mask=mask, other=0).to(tl.float32)
    elif GROUP_BY_TOP2:
        keys = scores
    keys = tl.where(mask, _lowest_if_nan(keys), -float("inf"))

    if BLOCK_G > 1:
        group_keys = tl.max(keys, axis=1)
        if GROUP_BY_TOP2:
            first = tl.min(tl.where(keys == group_keys[:, None], member, NO_ID), axis=1)
            others = tl.where(member == first[:, None], -float("inf"), keys)
            group_keys = _lowest_if_nan(group_keys + tl.max(others, axis=1))
        is_unchosen = group < num_groups
        for _ in range(top_groups):
            is_unchosen &= group != _argmax(group_keys, group, is_unchosen)
        mask &= ~is_unchosen[:, None]

    choice = tl.arange(0, MAX_TOP_K)
    ids, weights = tl.zeros((MAX_TOP_K,), tl.int32), tl.zeros((MAX_TOP_K,), tl.float32)
    for i in range(k):
        best = _argmax(keys, expert, mask)
        is_best = mask & (expert == best)
        weights = tl.where(choice == i, tl.sum(tl.where(is_best, scores, 0)), weights)
        ids = tl.where(choice == i, best, ids)
        mask &= ~is_best
    if SCORING == TOPK_SOFTMAX:
        weights = _softmax(weights, choice < k)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    weights *= scale
    if expert_scale_ptr is not None:
        weights *= tl.load(expert_scale_ptr + ids).to(tl.float32)
    if is_padding_ptr is not None:
        ids = tl.where(tl.load(is_padding_ptr + token), -1, ids)
    tl.store(weights_ptr + token * k + choice, weights, mask=choice < k)
    tl.store(ids_ptr + token * k + choice, ids, mask=choice < k)
