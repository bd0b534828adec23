import numpy as np
import pytest

from ctx2lora.placement.plans.rebalancing import rebalance
from ctx2lora.placement.search.migration import renumbered

LAYERS, EXPERTS, SLOTS, GPUS = 3, 64, 80, 8


def counts(seed):
    return np.random.default_rng(seed).lognormal(5, 0.8, (1, LAYERS, EXPERTS)).round()


def flat(layout):
    return layout.reshape(len(layout), -1)


def peak(layout, steps):
    """The busiest GPU over the mean one, averaged over steps and layers."""
    loads = [
        [sum(step[e] / (own == e).sum() for e in gpu) for gpu in own]
        for layers in steps
        for own, step in zip(layout, layers, strict=True)
    ]
    return np.mean(np.max(loads, 1) / np.mean(loads, 1))


def assert_whole(layout):
    for layer in layout:
        assert set(layer.ravel()) == set(range(EXPERTS))
        assert all(len(set(gpu)) == len(gpu) for gpu in layer)


@pytest.mark.parametrize(("groups", "nodes"), [(1, 1), (8, 2)])
def test_a_drift_moves_few_experts_and_balances_nearly_as_well(groups, nodes):
    cluster = SLOTS, groups, nodes, GPUS
    before = rebalance(counts(0), *cluster)
    drifted = counts(0) * np.random.default_rng(1).lognormal(0, 0.15, (LAYERS, EXPERTS))
    fresh, after = rebalance(drifted, *cluster), rebalance(drifted, *cluster, flat(before))
    assert_whole(after)
    assert np.array_equal(after, rebalance(drifted, *cluster, flat(before)))
    assert 0 < (after != before).mean() < (fresh != before).mean() / 3
    best, stale = peak(fresh, drifted), peak(before, drifted)
    assert peak(after, drifted) <= best + 0.1 * (stale - best) + 0.01


@pytest.mark.parametrize("load", [1, 1000, 0])
def test_nothing_moves_without_a_reason(load):
    before = rebalance(counts(0), SLOTS, 1, 1, GPUS)[:, ::-1, ::-1]
    assert np.array_equal(rebalance(counts(0) * load, SLOTS, 1, 1, GPUS, flat(before)), before)


def test_an_engines_first_layout_gets_its_groups_onto_nodes():
    first = np.tile(np.arange(SLOTS) % EXPERTS, (LAYERS, 1))
    after = rebalance(counts(0), SLOTS, 8, 2, GPUS, first)
    assert_whole(after)
    for one, other in after.reshape(LAYERS, 2, -1) // 8:
        assert not set(one) & set(other)


@pytest.mark.parametrize("in_force", [np.zeros((LAYERS, 40)), np.full((LAYERS, SLOTS), -1)])
def test_the_map_of_a_cluster_that_changes_its_size_is_ignored(in_force):
    arguments = counts(0), SLOTS, 1, 1, GPUS
    assert np.array_equal(rebalance(*arguments, in_force), rebalance(*arguments))


def test_steps_part_experts_that_are_busy_together():
    """Their sums are all alike. The trailing steps are unused, as in SGLang's buffer."""
    rng = np.random.default_rng(0)
    topics = np.eye(8)[rng.permutation(np.arange(EXPERTS) % 8)].T
    steps = rng.poisson(2 + 30 * topics[np.arange(400) % 8])[:, None].astype(float)
    recorded, later = np.concatenate([steps[:320], 0 * steps]), steps[320:]
    of_steps = rebalance(recorded, EXPERTS, 1, 1, GPUS)
    of_sums = rebalance(recorded.sum(0)[None], EXPERTS, 1, 1, GPUS)
    assert peak(of_steps, later) < 1.35 < 1.6 < peak(of_sums, later)


def test_renumbering_finds_a_shuffled_layout_again():
    before = np.random.default_rng(0).permutation(EXPERTS).reshape(1, GPUS, -1)
    assert np.array_equal(
        renumbered(before[:, [6, 4, 7, 5, 1, 3, 0, 2]], before, EXPERTS, 2), before
    )
