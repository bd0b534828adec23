import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.optimize import linprog
from traces import has_repeats, shared_file

from ctx2lora.placement import Plan, Trace, plan, score
from ctx2lora.placement.cost.batches import cut_batches
from ctx2lora.placement.cost.dispatch import dispatch_choices
from ctx2lora.placement.cost.lp_dispatch import best_loads
from ctx2lora.placement.layouts import count_in_rows


def least_peak(counts, layer):
    """The unknowns are each slot's tokens, and the peak."""
    gpus, width = layer.shape
    on_gpu = np.hstack([np.eye(gpus).repeat(width, 1), -np.ones((gpus, 1))])
    of_expert = np.append(layer, -1) == np.arange(len(counts))[:, None]
    return linprog(np.eye(layer.size + 1)[-1], on_gpu, np.zeros(gpus), of_expert, counts).fun


@settings(max_examples=40, deadline=None)
@given(st.integers(0, 1 << 30), st.integers(2, 12), st.integers(2, 4), st.floats(0, 0.5))
def test_the_split_is_the_linear_programs(seed, gpus, width, spare):
    random, experts = np.random.default_rng(seed), round(gpus * width * (1 - spare))
    ids = np.append(np.arange(experts), random.integers(experts, size=gpus * width - experts))
    layer = random.permutation(ids).reshape(gpus, width)
    counts = np.floor(random.lognormal(1, 2, (3, experts)))
    loads = best_loads(counts, layer)
    np.testing.assert_allclose(loads.sum(1), counts.sum(1))
    np.testing.assert_allclose(loads.max(1), [least_peak(c, layer) for c in counts], rtol=2e-4)


@pytest.mark.filterwarnings("error")
def test_an_empty_batch_is_split_without_a_warning():
    loads = best_loads(np.array([[0.0, 0, 0], [3, 4, 1]]), np.array([[0, 1], [1, 2]]))
    np.testing.assert_allclose(loads, [[0, 0], [4, 4]], rtol=2e-4)


def test_a_score_splits_each_batch_anew(train, test):
    made = plan(train, 4, slots=16, dispatch="lp")
    peaks = [
        least_peak(np.bincount(ids.ravel(), minlength=12), layer) / (ids.size / 4)
        for batch in cut_batches(test, "decode", 24, False)
        for ids, layer in zip(batch.swapaxes(0, 1), made.by_gpu, strict=True)
    ]
    result = score(made, test, batch_size=24, dispatch="lp")
    assert result.imbalance == pytest.approx(np.mean(peaks), rel=2e-4)
    assert result.imbalance < score(made, test, batch_size=24).imbalance


def test_tokens_draw_their_copies_from_the_split():
    layer, ids = np.array([[0, 1], [1, 2]]), np.repeat([0, 1], [3000, 7000]).reshape(1, -1, 1)
    slots = dispatch_choices(ids, layer, "lp", 1)
    assert (layer.ravel()[slots] == ids).all()
    assert count_in_rows(slots, 4)[0] == pytest.approx([3000, 2000, 5000, 0], abs=150)


def test_a_plan_for_the_split_bears_drift():
    random = np.random.default_rng(0)
    load = random.lognormal(6, 1, (6, 64)).round()
    drifted = Trace.from_counts((load * random.lognormal(0, 0.25, (16, 6, 64))).round())
    ours, even, eplb = (
        plan(Trace.from_counts(load), 8, slots=72, **options)
        for options in ({"dispatch": "lp"}, {}, {"method": "eplb"})
    )
    excess = [score(each, drifted, dispatch="lp").imbalance - 1 for each in (ours, even, eplb)]
    assert excess[0] < 0.6 * min(excess[1:])
    assert not has_repeats(ours)


def test_steps_part_the_experts_that_rise_together():
    """Their sum is flat, and says nothing."""
    steps = Trace.from_counts([[[9, 1] * 4], [[1, 9] * 4]] * 4)
    assert score(plan(steps, 4), steps, held_out=False).imbalance == 1
    assert score(Plan([[0, 2, 1, 3, 4, 6, 5, 7]], 4), steps).imbalance == pytest.approx(1.8)


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "cut"), [(32, 0.6), (48, 0)])
@pytest.mark.real_data
def test_the_targets_on_two_real_workloads(gpus, cut):
    one, other = (Trace.load(shared_file(f"routing/deepseek-{n}k1k.json")) for n in (1, 8))
    ours, eplb = (
        score(plan(one, gpus, slots=288, dispatch="lp", method=method), other, dispatch="lp")
        for method in ("ctx2lora", "eplb")
    )
    assert ours.imbalance - 1 < (1 - cut) * (eplb.imbalance - 1)
