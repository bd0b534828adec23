"""Recognising a router by what it does.

Its class's forward runs on random weights and inputs of several sizes, beside each rule that its
attributes allow. Only a rule that gives the same logits, experts and weights throughout is used.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora.model.patch.overrides import with_random_tensors
from ctx2lora.model.sites import direct_tensors
from ctx2lora_kernels.moe import RouteRule, checked_rule, route_reference

SELECTION_BIAS = "e_score_correction_bias"
_SETTINGS = (
    "top_k",
    "norm_topk_prob",
    "routed_scaling_factor",
    "num_group",
    "topk_group",
    "topk_method",
)
_TOKENS = 96


@dataclass(frozen=True)
class Router:
    rule: RouteRule
    multiplies_in_fp32: bool
    returns_fp32_logits: bool
    returns_fp32_weights: bool
    returns_ids_first: bool


def routing_settings(module: Any) -> list[Any]:
    attributes = vars(module)
    return [attributes.get(name) for name in _SETTINGS]


def recognise(module: Any) -> Router | None:
    tensors = set(direct_tensors(module))
    if module._modules or not {"weight"} <= tensors <= {"weight", "bias", SELECTION_BIAS}:
        return None
    with suppress(Exception):  # it takes other arguments, or returns something else
        return _match(with_random_tensors(module))
    return None


def _match(twin: Any) -> Router | None:
    twin.training = False
    hidden, generator = twin.weight.shape[1], torch.Generator().manual_seed(1)
    x = torch.randn(_TOKENS, hidden, generator=generator, device="cpu", dtype=torch.float32)
    x *= torch.linspace(0.1, 3, _TOKENS, device="cpu")[:, None] * hidden**-0.5
    uncapped = F.linear(1e3 * x, twin.weight, getattr(twin, "bias", None))
    torch.testing.assert_close(_outputs(twin, 1e3 * x)[0], uncapped, rtol=1e-6, atol=0)
    rules = _agreeing(twin, x, _candidates(twin))
    if (selection_bias := getattr(twin, SELECTION_BIAS, None)) is not None:
        # A large bias picks the same groups under any rule, so we try small ones. A negative one
        # reveals a router that masks groups with 0.
        for other in (0 * selection_bias, 0.1 * selection_bias, selection_bias - 10):
            selection_bias.copy_(other)
            rules = _agreeing(twin, x, rules)
    if not rules:
        return None
    twin._parameters.update({k: v.bfloat16() for k, v in twin._parameters.items() if v is not None})
    logits, weights, _, ids_first = _outputs(twin, x[:4].bfloat16())
    unrounded = not torch.equal(logits.bfloat16().float(), logits.float())
    fp32_logits, fp32_weights = (each.dtype == torch.float32 for each in (logits, weights))
    return Router(rules[0], unrounded, fp32_logits, fp32_weights, ids_first)


def _outputs(twin: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Logits, weights and ids, and whether the router returns them in the opposite order."""
    first, weights, last = type(twin).forward(twin, x)
    if first.is_floating_point():
        return first, weights, last, False
    return last, weights, first, True


def _agreeing(twin: Any, x: Tensor, rules: Iterable[RouteRule]) -> list[RouteRule]:
    logits, weights, ids, _ = _outputs(twin, x)

    def by_expert(weights: Tensor, ids: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter(1, ids, weights)

    def agrees(rule: RouteRule) -> bool:
        ours = route_reference(logits, getattr(twin, SELECTION_BIAS, None), rule)
        same_form = (ours[1].shape, ours[1].dtype) == (ids.shape, ids.dtype)
        return same_form and torch.allclose(by_expert(*ours), by_expert(weights, ids), 1e-5, 1e-12)

    return list(filter(agrees, rules))


def _candidates(module: Any) -> Iterator[RouteRule]:
    k, _, scale, groups, top_groups, _ = routing_settings(module)
    groupings = [(1, 1, "max"), (groups or 1, top_groups, "max"), (groups or 1, top_groups, "top2")]
    scorings, scale = ("topk_softmax", "softmax", "sigmoid"), 1.0 if scale is None else scale
    for scoring, (count, top, score), renormalize in product(scorings, groupings, (False, True)):
        with suppress(ValueError):
            yield checked_rule(
                len(module.weight), k, scoring, count, top, score, renormalize, scale
            )
