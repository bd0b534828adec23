"""MoE routing: `route` chooses each token's top k experts, by the rules of common routers."""

from functools import lru_cache, partial
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ctx2lora_kernels.core.backends import Backend, backend_for_call, needs_grad
from ctx2lora_kernels.core.checks import (
    check_floats,
    check_scale,
    check_tensor,
    check_type,
    describe,
    real_number,
    whole_number,
)
from ctx2lora_kernels.core.dispatch import CudaKernel, RegisteredOp
from ctx2lora_kernels.core.tuning import CUDA_ROUTE_TOKENS, MAX_EXPERTS

Scoring = Literal["softmax", "sigmoid", "topk_softmax"]
GroupScore = Literal["max", "top2"]

SCORINGS: tuple[str, ...] = get_args(Scoring)
SOFTMAX, SIGMOID, TOPK_SOFTMAX = range(3)
MAX_TOP_K = 32


class RouteRule(NamedTuple):
    """The options of `route`, as the registered op takes them."""

    k: int
    scoring: int
    groups: int
    top_groups: int
    group_by_top2: bool
    renormalize: bool
    scale: float


def route(
    logits: Tensor,
    k: int,
    *,
    scoring: Scoring = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_score: GroupScore = "max",
    renormalize: bool = False,
    scale: float = 1.0,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """The fp32 weights and int64 ids of each token's `k` best experts, best first.

    An expert's score is the softmax or the sigmoid of `logits`, [..., experts]; with
    "topk_softmax" it is the logit, and the softmax is over the chosen. `bias` counts for choosing
    only. With `groups`, the choice is among the `top_groups` groups of experts that have the best
    score ("max") or the best sum of two ("top2"). The lower id wins a tie, and NaN ranks as -inf.
    A softmax over logits that are all -inf gives NaN, as PyTorch's does. Scores below 1e-38
    may count as zero, and so tie.
    """
    check_floats("logits", logits)
    if logits.dim() == 0:
        raise ValueError(f"the logits must be [..., experts], not {describe(logits)}")
    if bias is not None:
        check_tensor("bias", bias)
        if bias.shape != logits.shape[-1:] or bias.device != logits.device:
            raise ValueError(
                f"the bias ({describe(bias)}) does not match the logits ({describe(logits)})"
            )
    options = (logits.shape[-1], k, scoring, groups, top_groups, group_score, renormalize, scale)
    may_cache = not torch.compiler.is_compiling() and _IMMUTABLE.issuperset(map(type, options))
    rule = (_cached_rule if may_cache else checked_rule)(*options)
    chosen = backend_for_call(backend, logits, bias)
    # A compiler can trace the reference and its gradient, which the registered op does not have.
    run = route_reference if needs_grad((logits, bias)) else partial(route_op, chosen)
    bias = None if bias is None else bias.float().contiguous()
    if logits.dim() == 2:
        return run(logits, bias, rule)
    weights, ids = run(logits.reshape(-1, logits.shape[-1]), bias, rule)
    return weights.view(*logits.shape[:-1], rule.k), ids.view(*logits.shape[:-1], rule.k)


def checked_rule(
    experts: int,
    k: int,
    scoring: str,
    groups: int,
    top_groups: int | None,
    group_score: str,
    renormalize: bool,
    scale: float,
) -> RouteRule:
    check_type("scoring", scoring, str)
    check_type("group_score", group_score, str)
    k, groups = whole_number("k", k), whole_number("groups", groups)
    top_groups = groups if top_groups is None else whole_number("top_groups", top_groups)
    renormalize = renormalize is not None and real_number("renormalize", renormalize) != 0
    scale = real_number("scale", scale)
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"there are {experts} experts; the limit is 1 to {MAX_EXPERTS}")
    if scoring not in SCORINGS or group_score not in get_args(GroupScore):
        raise ValueError(
            f"scoring must be one of {SCORINGS}, and group_score one of {get_args(GroupScore)}"
        )
    if groups < 1 or experts % groups or not 1 <= top_groups <= groups:
        raise ValueError(
            f"cannot choose {top_groups} of {groups} equal groups of {experts} experts"
        )
    limit = min(MAX_TOP_K, top_groups * experts // groups)
    if not 1 <= k <= limit:
        raise ValueError(f"k is {k}, but must be 1 to {limit} here")
    check_scale(scale)
    if top_groups == groups:
        groups = top_groups = 1
    by_top2 = groups > 1 and group_score == "top2"
    if by_top2 and groups == experts:
        raise ValueError('group_score="top2" needs at least two experts in a group')
    return RouteRule(k, SCORINGS.index(scoring), groups, top_groups, by_top2, renormalize, scale)


# At one token, checking the options would take as long as routing. The cache is typed, since
# it would otherwise take 3.0 for 3.
_cached_rule = lru_cache(64, typed=True)(checked_rule)
_IMMUTABLE = {int, float, bool, str, type(None)}


def route_reference(logits: Tensor, bias: Tensor | None, rule: RouteRule) -> tuple[Tensor, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scores = {SOFTMAX: logits.softmax(-1), SIGMOID: logits.sigmoid()}.get(rule.scoring, logits)
    # Experts are ranked by their logits wherever that gives the order of the scores, because
    # scores can round or saturate into ties.
    keys = scores + bias if bias is not None else scores if rule.group_by_top2 else logits
    keys = _lowest_if_nan(keys).unflatten(1, (rule.groups, -1))

    group_keys = keys.topk(2).values.sum(-1) if rule.group_by_top2 else keys.amax(-1)
    groups = _best(_lowest_if_nan(group_keys), rule.top_groups).sort().values
    size = keys.shape[2]
    candidates = (groups[:, :, None] * size + torch.arange(size, device=keys.device)).flatten(1)
    ids = candidates.gather(1, _best(keys.flatten(1).gather(1, candidates), rule.k))

    weights = scores.gather(1, ids)
    if rule.scoring == TOPK_SOFTMAX:
        weights = weights.softmax(-1)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * rule.scale, ids


def _lowest_if_nan(keys: Tensor) -> Tensor:
    return keys.masked_fill(keys.isnan(), -torch.inf)


def _best(keys: Tensor, count: int) -> Tensor:
    return keys.argsort(descending=True, stable=True)[:, :count]


def _fake(logits: Tensor, bias: Tensor | None, rule: RouteRule) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], rule.k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


route_op = RegisteredOp(
    "route",
    route_reference,
    _fake,
    "moe.triton_routing.route",
    CudaKernel(lambda logits, *_: len(logits) <= CUDA_ROUTE_TOKENS),
)
