import math

import numpy as np
import pytest
import torch
from kernel_cases import (
    BACKENDS,
    DTYPES,
    ROUTE_CASES,
    SORT_CASES,
    device_for,
    route_problem,
    sort_problem,
    with_non_finite_values,
)

from ctx2lora_kernels import route, sort_by_expert
from ctx2lora_kernels.core.native import ops


def softmax(values):
    powers = [math.exp(value - max(values)) for value in values]
    return [power / sum(powers) for power in powers]


def route_in_python(
    logits,
    k,
    scoring="softmax",
    bias=None,
    groups=1,
    top_groups=1,
    group_score="max",
    renormalize=False,
    scale=1.0,
):
    scores = {
        "softmax": softmax(logits),
        "sigmoid": [1 / (1 + math.exp(-v)) for v in logits],
        "topk_softmax": logits,
    }[scoring]
    keys = [score + (0 if bias is None else float(bias[e])) for e, score in enumerate(scores)]
    size, counted = len(keys) // groups, 2 if group_score == "top2" else 1
    group_keys = [sum(sorted(keys[g * size : (g + 1) * size])[-counted:]) for g in range(groups)]
    allowed = sorted(range(groups), key=lambda g: -group_keys[g])[:top_groups]
    ids = sorted((e for e in range(len(keys)) if e // size in allowed), key=lambda e: -keys[e])[:k]
    weights = [scores[e] for e in ids]
    weights = softmax(weights) if scoring == "topk_softmax" else weights
    return [weight * scale / (sum(weights) if renormalize else 1) for weight in weights], ids


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", ROUTE_CASES)
def test_route_matches_float64(case, dtype, backend):
    logits, k, options = route_problem(case, 3 if backend == "triton" else 40, dtype, backend)
    weights, ids = route(logits, k, **options, backend=backend)
    expected = [route_in_python(row, k, **options) for row in logits.tolist()]
    assert (ids.dtype, ids.tolist()) == (torch.int64, [row for _, row in expected])
    torch.testing.assert_close(
        weights.cpu(), torch.tensor([row for row, _ in expected]), rtol=1e-5, atol=0
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ROUTE_CASES)
def test_any_input_gives_distinct_ids_in_range_and_the_references_weights(case, backend):
    logits, k, options = with_non_finite_values(*route_problem(case, 6, torch.float32, backend))
    weights, ids = route(logits, k, **options, backend=backend)
    for row in ids.tolist():
        assert len(set(row)) == k
        assert 0 <= min(row) <= max(row) < logits.shape[1]
    expected = route(logits, k, **options, backend="reference")
    torch.testing.assert_close((weights, ids), expected, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", BACKENDS)
def test_ties_nan_and_saturation(backend):
    rows = [
        [1, 2, 2, 1, 2, 2],
        [0.0, -0.0, 0.0, -1, 0, 0],
        [torch.nan, -5, torch.nan, -9, -torch.inf, torch.nan],
        [20, 30, 40, 25, 0, 0],
    ]
    logits = torch.tensor(rows, device=device_for(backend))
    assert route(logits, 3, scoring="sigmoid", backend=backend)[1].tolist() == [
        [1, 2, 4],
        [0, 1, 2],
        [1, 3, 0],
        [2, 1, 3],
    ]
    assert route(logits[:1], 2, groups=3, top_groups=1, backend=backend)[1].tolist() == [[1, 0]]
    assert route(logits[2:3], 2, backend=backend)[0].isnan().all()
    for scoring in ("softmax", "topk_softmax"):
        assert route(logits[:1] - torch.inf, 2, scoring=scoring, backend=backend)[0].isnan().all()
    assert route(logits[:0], 2, backend=backend)[1].shape == (0, 2)


@pytest.mark.parametrize(
    ("experts", "k", "options", "message"),
    [
        (1025, 1, {}, "limit is 1 to 1024"),
        (64, 33, {}, "must be 1 to 32"),
        (8, 0, {}, "k is 0"),
        (8, 3, {"groups": 4, "top_groups": 1}, "must be 1 to 2"),
        (8, 1, {"groups": 3}, "equal groups"),
        (8, 1, {"groups": 8, "top_groups": 2, "group_score": "top2"}, "at least two"),
        (8, 1, {"scoring": "tanh"}, "scoring must be"),
        (8, 1, {"bias": torch.zeros(7)}, "does not match"),
    ],
)
def test_bad_rules(experts, k, options, message):
    with pytest.raises(ValueError, match=message):
        route(torch.zeros(2, experts), k, **options)


def test_no_call_spoils_a_later_one():
    logits, scale = torch.zeros(1, 10), torch.tensor(2.0)
    with pytest.raises(ValueError, match="k must be a whole number"):
        route(logits, 5.0)
    assert route(logits, np.int64(5), scale=scale)[0].sum() == pytest.approx(1)
    assert route(logits, 5, scale=scale.mul_(3))[0].sum() == pytest.approx(3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", SORT_CASES)
def test_sort_is_stable_and_skips_placeholders(case, backend):
    ids, experts = sort_problem(case, backend)
    order, counts, offsets = (t.tolist() for t in sort_by_expert(ids, experts, backend=backend))
    flat = ids.flatten().tolist()
    pairs = [[pair for pair, e in enumerate(flat) if e == expert] for expert in range(experts)]
    assert [order[offsets[e] : offsets[e + 1]] for e in range(experts)] == pairs
    assert counts == [len(each) for each in pairs]
    assert order[offsets[-1] :] == [pair for pair, e in enumerate(flat) if not 0 <= e < experts]


def test_opcheck():
    torch.library.opcheck(
        ops.route.default, (torch.randn(5, 8), torch.randn(8), 2, 1, 4, 2, True, True, 2.0)
    )
    torch.library.opcheck(ops.sort_by_expert.default, (torch.randint(-1, 5, (6, 2)), 4))
