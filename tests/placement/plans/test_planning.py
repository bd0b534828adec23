import itertools

import numpy as np
import pytest
import torch
from traces import has_repeats, shared_file

from ctx2lora import Ctx2LoraError
from ctx2lora.bench.placement import quality as benchmark
from ctx2lora.placement import Plan, Trace, plan, rebalance_experts, score
from ctx2lora.placement.cost.demand import estimate_demand
from ctx2lora.placement.layouts import by_gpu, traffic_split
from ctx2lora.placement.search.swaps import Swaps


def on_gpus(made):
    return [[sorted(gpu) for gpu in layer] for layer in made.by_gpu.tolist()]


def moved(after, before):
    return [
        sum(len(set(new) - set(old)) for new, old in zip(*layers, strict=True))
        for layers in zip(on_gpus(after), on_gpus(before), strict=True)
    ]


@pytest.mark.slow
def test_the_targets_on_recorded_routing():
    figures = [*benchmark.held_out(), *benchmark.from_steps()]
    targets = [each for each in figures if each.goal is not None]
    assert len(targets) == 9
    assert [target for target in targets if not target.met] == []


@pytest.mark.parametrize("name", benchmark.EPLB_ON_COUNTS)
@pytest.mark.real_data
def test_the_targets_on_public_counts(name, tmp_path):
    targets = list(benchmark.on_given([shared_file(f"routing/{name}.counts.json")], tmp_path))
    assert all(target.measured < target.goal for target in targets)


@pytest.mark.parametrize("dispatch", ["even", "nearest"])
@pytest.mark.parametrize(
    ("gpus", "slots", "nodes", "groups"),
    [(1, 12, 1, 1), (3, 15, 1, 1), (4, 20, 2, 1), (4, 16, 2, 4), (12, 24, 3, 1), (2, 24, 1, 1)],
)
@pytest.mark.slow
def test_plans_are_valid_and_repeatable(train, gpus, slots, nodes, groups, dispatch):
    options = {"slots": slots, "nodes": nodes, "groups": groups, "dispatch": dispatch}
    for trace in (train, Trace.from_counts(train.counts())):
        made = plan(trace, gpus, **options)
        assert made.layout.shape == (2, slots)
        assert not has_repeats(made)
        np.testing.assert_array_equal(made.layout, plan(trace, gpus, **options).layout)
        for layer in made.layout if groups > 1 else []:
            first, second = (set(node // 3) for node in layer.reshape(2, -1))
            assert first.isdisjoint(second)


def test_it_finds_the_best_of_all_layouts(train):
    demand = estimate_demand(train, "decode", 8)
    moment = demand.covariance[0] + np.outer(demand.mean[0], demand.mean[0])

    def cost(half):
        rest = sorted(set(range(12)) - set(half))
        return moment[np.ix_(half, half)].sum() + moment[np.ix_(rest, rest)].sum()

    best = min(map(cost, itertools.combinations(range(12), 6)))
    assert cost(plan(train, 2, batch_size=8).layout[0, :6]) == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize("nodes", [None, 1, 2])
def test_swaps_keep_their_books(train, nodes):
    start = plan(train, 6, slots=18, method="duplicate").by_gpu
    demand = estimate_demand(train, "decode", 8).normalised(6)
    swaps = Swaps(demand, start, nodes)
    swaps.anneal(60, 1.0, np.random.default_rng(0))
    assert (swaps.layout != start).any()
    true_fractions = traffic_split(
        swaps.layout, 12, "even" if nodes is None else "nearest", nodes or 1
    )
    np.testing.assert_allclose(swaps.fractions, true_fractions, rtol=1e-6)
    matrix = by_gpu(swaps.layout, 12, true_fractions)
    expected = np.einsum("lge,lef,lgf->lg", matrix, demand.covariance, matrix)
    expected += np.einsum("lge,le->lg", matrix, demand.mean) ** 2
    np.testing.assert_allclose(swaps.gpu_costs(), expected, rtol=1e-4)


def test_planning_for_the_dispatch_pays(train, test):
    plans = [plan(train, 4, slots=16, nodes=2, dispatch=each) for each in ("even", "nearest")]
    even, nearest = (score(each, test, dispatch="nearest").imbalance for each in plans)
    assert nearest < even


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("slots", [12, 16])
@pytest.mark.slow
def test_a_limit_on_moves_holds_and_more_moves_help(train, slots, groups):
    start = plan(train, 4, method="contiguous", nodes=2)
    options = {"slots": slots, "nodes": 2, "groups": groups}
    figures = []
    for limit in (slots - 12, slots - 9, 99):
        made = plan(train, 4, max_moves=limit, **options)
        assert max(moved(made, start)) <= limit
        assert not has_repeats(made)
        figures.append(score(made, train, held_out=False).imbalance)
    assert figures[0] > figures[1] > figures[2] - 0.01


def test_no_moves_keep_every_slot_and_spare_slots_follow_the_load():
    before = Plan([[0, 1, 2, 3, 0, 4]], 3)
    trace = Trace.from_counts([[1, 1, 1, 30, 1]])
    assert plan(trace, 3, current=before, max_moves=0).layout.tolist() == before.layout.tolist()
    after = plan(trace, 3, current=before, max_moves=1)
    assert after.layout.tolist()[0].count(3) == 2
    assert (after.layout != before.layout).sum() == 1


def test_repeats_in_the_layout_in_force_are_replaced():
    trace, before = Trace.from_counts([[9, 1, 1]]), Plan([[0, 0, 1, 2]], 2)
    assert not has_repeats(plan(trace, 2, current=before, max_moves=1))
    with pytest.raises(Ctx2LoraError, match="takes 1 moves"):
        plan(trace, 2, current=before, max_moves=0)


def test_a_node_whose_groups_cannot_fill_a_gpu_is_refused():
    trace, before = Trace.from_counts([[1] * 8]), Plan([[0, 1] * 4 + [2, 3, 4, 5, 6, 7, 2, 3]], 4)
    with pytest.raises(Ctx2LoraError, match="too few experts"):
        plan(trace, 4, nodes=2, groups=4, current=before, max_moves=9)


@pytest.mark.parametrize(
    ("method", "slots", "expected"),
    [
        ("contiguous", 6, [[0, 1, 2], [3, 4, 5]]),
        ("round-robin", 6, [[0, 2, 4], [1, 3, 5]]),
        ("remap", 6, [[0, 4, 5], [1, 2, 3]]),
        ("duplicate", 8, [[0, 1, 2, 5], [0, 3, 4, 5]]),
        ("eplb", 8, [[0, 0, 3, 5], [0, 1, 2, 4]]),
    ],
)
def test_baselines_on_a_worked_example(method, slots, expected):
    made = plan(Trace.from_counts([[60, 12, 9, 5, 4, 2]]), 2, slots=slots, method=method)
    assert on_gpus(made) == [expected]


def test_hierarchical_eplb_on_a_worked_example():
    trace = Trace.from_counts([[9, 1, 4, 3, 2, 1, 1, 1]])
    made = plan(trace, 4, slots=12, nodes=2, groups=4, method="eplb-hierarchical")
    nodes = [sorted(node) for node in made.layout.reshape(2, 6).tolist()]
    assert nodes == [[0, 0, 0, 1, 6, 7], [2, 2, 3, 3, 4, 5]]


@pytest.mark.parametrize(("groups", "nodes"), [(4, 2), (3, 2), (1, 1)])
def test_rebalance_experts_answers_as_eplb_does(groups, nodes):
    weight = torch.randint(0, 99, (3, 12), generator=torch.Generator().manual_seed(0))
    weight[1] = 0  # as engines pass for a dense layer
    phy2log, log2phy, logcnt = results = rebalance_experts(weight, 16, groups, nodes, 8)
    assert [each.dtype for each in results] == [torch.int64] * 3
    assert (phy2log.shape, log2phy.shape) == ((3, 16), (3, 12, logcnt.max()))
    for layer, expert in itertools.product(range(3), range(12)):
        slots = (phy2log[layer] == expert).nonzero()[:, 0].tolist()
        assert len(slots) == logcnt[layer, expert] > 0
        assert log2phy[layer, expert].tolist() == slots + [-1] * (log2phy.shape[2] - len(slots))
    assert not has_repeats(Plan(phy2log, 8))
    from_array = rebalance_experts(weight.numpy(), 16, groups, nodes, 8)[0]
    np.testing.assert_array_equal(from_array, phy2log)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpus": 5}, "15 slots would"),
        ({"gpus": 0}, "gpus must be"),
        ({"gpus": 4, "slots": 8}, "12 or more"),
        ({"gpus": 4, "nodes": 3}, "among 3 nodes"),
        ({"gpus": 4, "groups": 5}, "5 groups"),
        ({"gpus": 4, "nodes": 2, "groups": 3}, "3 groups do not divide"),
        ({"gpus": 1, "slots": 13}, "13 slots for 12"),
        ({"gpus": 4, "method": "best"}, "method must be"),
        ({"gpus": 4, "method": "eplb", "max_moves": 2}, "cannot limit"),
        ({"gpus": 4, "method": "remap", "slots": 16}, "spare slots"),
        ({"gpus": 4, "current": Plan([list(range(12))] * 2, 2)}, "2 GPUs, not 4"),
        ({"gpus": 4, "current": Plan([list(range(12))] * 3, 4)}, "3 of 3 layers"),
    ],
)
def test_impossible_requests_name_the_cause(train, options, cause):
    with pytest.raises(Ctx2LoraError, match=cause):
        plan(train, **options)


@pytest.mark.parametrize(
    ("gpus", "slots", "cause"),
    [(10**6, 10**6, "1,000,000 GPUs; the limit is 4,096"), (4096, 4096 * 8, "32,768 slots; the")],
)
def test_an_absurd_cluster_is_refused(gpus, slots, cause):
    counts = np.ones((2, 32))
    with pytest.raises(Ctx2LoraError, match=cause):
        plan(Trace.from_counts(counts), gpus, slots=slots, method="eplb")
    with pytest.raises(Ctx2LoraError, match=cause):
        rebalance_experts(counts, slots, 1, 1, gpus)
