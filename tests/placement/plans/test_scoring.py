import itertools

import numpy as np
import pytest
from traces import candidates, records, write_archive

from ctx2lora import Ctx2LoraError
from ctx2lora.placement import Plan, Trace, plan, score
from ctx2lora.placement.cost.batches import cut_batches
from ctx2lora.placement.cost.dispatch import least_peak
from ctx2lora.placement.layouts import by_gpu, traffic_split

WITH_REPEATS = [0, 0, 1, 2, 3, 4, 5, 0, 6, 7, 8, 3, 9, 10, 11, 3]


@pytest.mark.parametrize("nodes", [1, 2, 4])
@pytest.mark.parametrize("dispatch", ["even", "nearest"])
def test_imbalance_equals_a_plain_loop(test, dispatch, nodes):
    made = Plan([WITH_REPEATS, WITH_REPEATS[::-1]], 4, nodes=nodes)
    batches = cut_batches(test, "decode", 5, by_label=False)
    loads = np.zeros((len(batches), 2, 4))
    for (batch, place, layer, _), expert in np.ndenumerate(batches):
        targets = candidates(made.layout[layer], expert, (batch + place) % 4, 4, nodes, dispatch)
        np.add.at(loads[batch, layer], targets, 1 / len(targets))
    expected = (loads.max(2) / loads.mean(2)).mean(1)
    result = score(made, test, batch_size=5, dispatch=dispatch)
    assert result.imbalance == pytest.approx(expected.mean())
    assert result.imbalance_p99 == pytest.approx(np.percentile(expected, 99))
    assert 1 <= result.lower_bound <= result.imbalance

    expected_fractions = np.zeros((4, 12))
    for expert, home in itertools.product(range(12), range(4)):
        targets = candidates(WITH_REPEATS, expert, home, 4, nodes, dispatch)
        np.add.at(expected_fractions[:, expert], targets, 1 / len(targets) / 4)
    layout = made.by_gpu[:1]
    actual = by_gpu(layout, 12, traffic_split(layout, 12, dispatch, nodes))[0]
    np.testing.assert_allclose(actual, expected_fractions)


def test_a_token_crosses_once_to_each_gpu_and_node(test):
    batches, gpus, nodes = cut_batches(test, "decode", 5, by_label=False), [], []
    for batch, place, layer in np.ndindex(batches.shape[:3]):
        home, targets = (batch + place) % 4, batches[batch, place, layer] // 3
        gpus.append(len(set(targets) - {home}))
        nodes.append(len(set(targets // 2) - {home // 2}))
    result = score(plan(test, 4, nodes=2, method="contiguous"), test, batch_size=5)
    assert (result.gpu_copies, result.node_copies) == pytest.approx((np.mean(gpus), np.mean(nodes)))
    everywhere = Plan([list(range(12)) * 2] * 2, 2)
    assert score(everywhere, test, dispatch="nearest").gpu_copies == 0
    assert score(everywhere, test).gpu_copies == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("gpus", "slots"), [(2, 4), (5, 5), (6, 6)])
def test_no_layout_beats_the_lower_bound(gpus, slots):
    counts = np.random.default_rng(0).integers(0, 9, (40, 4)) ** 2
    layouts = [x for x in itertools.product(range(4), repeat=slots) if len(set(x)) == 4]
    layouts = np.reshape(layouts, (-1, gpus, slots // gpus))
    peaks = (by_gpu(layouts, 4, traffic_split(layouts, 4)) @ counts.T).max(1).min(0)
    bound = least_peak(counts, gpus, slots)
    assert (bound <= peaks + 1e-9).all()
    assert (bound > counts.sum(1) / gpus).any()


def test_batches_hold_one_step_of_each_request_or_one_label(tmp_path):
    requests = records(6)
    trace = Trace.load(write_archive(tmp_path / "a.tar", requests))
    for by_label, group in ((False, requests), (True, requests[::2])):
        batch = cut_batches(trace, "decode", len(group), by_label)[3]
        assert sorted(batch.tolist()) == sorted([*r["decode_steps"][3].values()] for r in group)
    prompts = cut_batches(trace, "prefill", 4, False).tolist()
    assert sorted(prompts) == sorted([[*s.values()] for s in r["prefill_steps"]] for r in requests)
    with pytest.raises(Ctx2LoraError, match="30 decode tokens are too few"):
        score(plan(trace, 2, method="contiguous"), trace, batch_size=31, by_label=True)
    counts = Trace.from_counts(trace.counts())
    with pytest.raises(Ctx2LoraError, match="cannot be scored by label"):
        score(plan(counts, 2), counts, by_label=True)


def test_requests_that_a_plan_has_seen_are_left_out(train, test, tmp_path):
    plan(train, 4).save(tmp_path / "plan.json")
    made = Plan.load(tmp_path / "plan.json")
    assert (score(made, test).basis, score(made, test).requests) == ("unseen", 8)
    assert (score(made, train).basis, score(made, train).requests) == ("remade", 6)
    assert score(made, train, held_out=False).basis == "seen"
    both = records(24, tokens=30) + records(8, 100, tokens=30)
    assert score(made, Trace.load(write_archive(tmp_path / "a.tar", both))) == score(made, test)
    assert score(Plan(made.layout, 4), train).basis == "unknown"
    assert score(plan(train, 4, max_moves=2), train).basis == "remade"
    counts = Trace.from_counts(train.counts())
    assert score(plan(counts, 4), counts).basis == "seen"
