from collections import Counter

import numpy as np
import pytest
from engine_traces import write_config
from traces import has_repeats, records, write_archive

from ctx2lora import Ctx2LoraError
from ctx2lora.bench.placement.quality import granite_trace
from ctx2lora.placement import Plan, TimeModel, Trace, plan, score
from ctx2lora.placement.cost.batches import cut_batches
from ctx2lora.placement.cost.time_model import unit_costs
from ctx2lora.placement.plans.plan import moves_between

# An expert has 6,000 bytes, read in 6 µs, and takes 2 µs for a token. A token has 200 bytes.
SMALL = {"hidden": 100, "intermediate": 10, "memory_bandwidth": 1, "tflops": 0.003}
SLOW_LINKS = TimeModel(**SMALL, link_bandwidth=0.2, network_bandwidth=0.05, latency=3)


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_time_equals_a_plain_loop(test, nodes):
    batches, total = cut_batches(test, "decode", 10, False), 0
    for batch, layer in np.ndindex(len(batches), 2):
        ids, busy, ports = batches[batch, :, layer].tolist(), Counter(), Counter()
        for expert, tokens in Counter(np.ravel(ids)).items():
            busy[expert // 3] += max(6, 2 * tokens)
        for place, experts in enumerate(ids):
            home = (batch + place) % 4
            for gpu in {expert // 3 for expert in experts} - {home}:
                is_far = nodes == 2 and gpu // 2 != home // 2
                ports["out", home, is_far] += 4 if is_far else 1
                ports["in", gpu, is_far] += 4 if is_far else 1
        total += max(busy.values()) + 2 * (3 + max(ports.values()))
    made = plan(test, 4, nodes=nodes, method="contiguous")
    result = score(made, test, batch_size=10, time_model=SLOW_LINKS)
    assert result.time_ms == pytest.approx(total / len(batches) / 1e3)


def test_sizes_come_from_the_model_and_rates_from_the_card(tmp_path):
    path = write_archive(tmp_path / "a.tar", records(first_layer=1))
    sizes = {"hidden_size": 7168, "moe_intermediate_size": 2048}
    config = write_config(tmp_path, **sizes, quantization_config={"quant_method": "fp8"})
    trace, weights = Trace.load(path, model=config), 3 * 7168 * 2048
    costs = unit_costs(None, trace)
    assert (costs.read, costs.multiply) == pytest.approx((weights / 3350e9, 2 * weights / 1978e12))
    assert unit_costs(TimeModel(card="a100"), trace).multiply == pytest.approx(2 * weights / 312e12)
    assert unit_costs(TimeModel(dtype="int4"), trace).expert_bytes == weights / 2
    assert "assumed" not in costs.assumptions
    assert "assumed" in unit_costs(None, Trace.load(path)).assumptions


def test_a_copy_that_evens_the_load_can_cost_time():
    trace = Trace.from_counts([[50, 20, 20, 10]])
    plain, copied = Plan([[0, 1, 2, 3]], 2), Plan([[0, 1, 3, 0, 2, 3]], 2)
    assert score(copied, trace).imbalance < score(plain, trace).imbalance
    few, many = (
        score(copied, trace, batch_size=n).time_ms / score(plain, trace, batch_size=n).time_ms
        for n in (16, 4096)
    )
    assert many < 1 < few


@pytest.mark.slow
def test_planning_for_time_saves_time_on_granite_with_the_near_copy():
    """On random routing it has nothing to gain, since a plan for load already keeps copies near."""
    train, test = granite_trace("train"), granite_trace("test")
    slow_network = TimeModel(hidden=1024, intermediate=512, network_bandwidth=5)
    options = {"batch_size": 512, "dispatch": "nearest", "time_model": slow_network}
    for_time, for_load = (
        score(plan(train, 8, slots=40, nodes=2, objective=each, **options), test, **options)
        for each in ("time", "load")
    )
    assert for_time.time_ms < 0.9 * for_load.time_ms


@pytest.mark.parametrize("dispatch", ["even", "lp"])
def test_planning_for_time_saves_time_on_other_requests(train, test, dispatch):
    options = {"batch_size": 8, "dispatch": dispatch, "time_model": SLOW_LINKS}
    for_time, for_load = (
        plan(train, 4, slots=16, nodes=2, objective=each, **options) for each in ("time", "load")
    )
    assert score(for_time, test, **options).time_ms < score(for_load, test, **options).time_ms
    assert not has_repeats(for_time)


def test_a_plan_for_time_keeps_its_limits_and_its_settings(train, tmp_path):
    options = {"objective": "time", "time_model": SLOW_LINKS}
    assert moves_between(None, plan(train, 4, max_moves=2, **options), train) <= 2 * 2
    grouped = plan(train, 4, slots=16, nodes=2, groups=4, **options)
    for near, far in grouped.layout.reshape(2, 2, 8) // 3:
        assert set(near).isdisjoint(far)
    grouped.save(tmp_path / "plan.json")
    assert score(Plan.load(tmp_path / "plan.json"), train) == score(grouped, train)
    with pytest.raises(Ctx2LoraError, match="eplb cannot plan for time"):
        plan(train, 4, method="eplb", **options)


@pytest.mark.parametrize(
    "options",
    [{"card": "h1"}, {"dtype": "x"}, {"hidden": 0}, {"tflops": float("nan")}, {"latency": -1}],
)
def test_a_wrong_figure_is_named(options):
    with pytest.raises(Ctx2LoraError, match=next(iter(options))):
        TimeModel(**options)
