from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from engine_traces import write_config
from traces import has_repeats, records, write_archive

from ctx2lora import Ctx2LoraError
from ctx2lora.bench.placement.quality import granite_trace
from ctx2lora.placement import Plan, TimeModel, Trace, plan, score
from ctx2lora.placement.cost.batches import cut_batches, cut_or_draw_batches
from ctx2lora.placement.cost.time_model import unit_costs
from ctx2lora.placement.plans.plan import moves_between
from ctx2lora.placement.plans.planning import plan_again

# An expert has 6,000 bytes, read in 6 µs, and takes 2 µs for a token. A token has 200 bytes.
SMALL = {"hidden": 100, "intermediate": 10, "memory_bandwidth": 2, "tflops": 0.012}
SMALL |= {"memory_share": 0.5, "compute_share": 0.25, "tile": 2, "launch": 7}
SLOW_LINKS = TimeModel(**SMALL, link_bandwidth=0.2, network_bandwidth=0.05, latency=3)


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_time_equals_a_plain_loop(test, nodes):
    batches, total = cut_batches(test, "decode", 10, False), 0
    for batch, layer in np.ndindex(len(batches), 2):
        ids, busy, ports = batches[batch, :, layer].tolist(), Counter(), Counter()
        for expert, tokens in Counter(np.ravel(ids)).items():
            busy[expert // 3] += max(6, 2 * (tokens + tokens % 2))
        for place, experts in enumerate(ids):
            home = (batch + place) % 4
            for gpu in {expert // 3 for expert in experts} - {home}:
                is_far = nodes == 2 and gpu // 2 != home // 2
                ports["out", home, is_far] += 4 if is_far else 1
                ports["in", gpu, is_far] += 4 if is_far else 1
        total += 7 + max(busy.values()) + 2 * (3 + max(ports.values()))
    for of_plan, of_estimate in (nodes, None), (1, nodes):
        made = plan(test, 4, nodes=of_plan, method="contiguous")
        result = score(made, test, batch_size=10, time_model=replace(SLOW_LINKS, nodes=of_estimate))
        assert result.time_ms == pytest.approx(total / len(batches) / 1e3)


def test_the_estimate_alone_takes_the_nodes_from_the_gpus():
    trace = Trace.from_counts([np.arange(1, 33)])
    made = plan(trace, 16, batch_size=512, objective="time")
    guessed, one, two = (
        score(made, trace, batch_size=512, time_model=TimeModel(nodes=nodes)).time_ms
        for nodes in (None, 1, 2)
    )
    assert (made.nodes, guessed) == (1, two)
    assert one < two


def test_a_batch_larger_than_the_trace_is_drawn_from_its_tokens(test):
    tokens = cut_batches(test, "decode", 1, False)[:, 0]
    drawn, is_drawn = cut_or_draw_batches(test, "decode", 10 * len(tokens), False)
    assert (is_drawn, drawn.shape[1]) == (True, 10 * len(tokens))
    assert {each.tobytes() for each in drawn[0]} <= {each.tobytes() for each in tokens}
    made = plan(test, 4, method="contiguous")
    whole, large = (score(made, test, batch_size=n * len(tokens)) for n in (1, 100))
    assert large.imbalance == pytest.approx(whole.imbalance, rel=0.01)


def test_sizes_come_from_the_model_and_rates_from_the_card(tmp_path):
    path = write_archive(tmp_path / "a.tar", records(first_layer=1))
    sizes = {"hidden_size": 7168, "moe_intermediate_size": 2048}
    config = write_config(tmp_path, **sizes, quantization_config={"quant_method": "fp8"})
    trace, weights = Trace.load(path, model=config), 3 * 7168 * 2048
    peak = TimeModel(memory_share=1, compute_share=1)
    costs = unit_costs(peak, trace)
    assert (costs.read, costs.multiply) == pytest.approx((weights / 3350e9, 2 * weights / 1978e12))
    assert unit_costs(replace(peak, card="a100"), trace).multiply == pytest.approx(
        2 * weights / 312e12
    )
    assert unit_costs(TimeModel(dtype="int4"), trace).expert.nbytes == weights / 2
    assert not costs.is_size_assumed
    assert unit_costs(None, Trace.load(path)).is_size_assumed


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


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "size"), [(32, 32), (32, 1024), (40, 1024), (40, 8192)])
def test_on_granite_no_plan_for_a_named_batch_is_slower_than_the_engines_own(slots, size):
    train, test = granite_trace("train"), granite_trace("test")

    def time_ms(**options):
        return score(plan(train, 8, batch_size=size, **options), test, batch_size=size).time_ms

    eplb, contiguous = time_ms(slots=slots, method="eplb"), time_ms(method="contiguous")
    assert time_ms(slots=slots) <= 1.01 * eplb
    assert time_ms(slots=slots, objective="time") <= 1.01 * min(eplb, contiguous)


@pytest.mark.parametrize("objective", ["load", "time"])
@pytest.mark.parametrize("hottest", [300, 5000])
def test_a_layer_that_is_taken_from_eplb_has_no_repeats(objective, hottest):
    trace = Trace.from_counts([[hottest, 200, *range(30, 40)], [*range(30, 40), 90, hottest]])
    assert has_repeats(plan(trace, 4, slots=20, method="eplb"))
    for size in (4, 4096):
        assert not has_repeats(plan(trace, 4, slots=20, batch_size=size, objective=objective))


def test_a_plan_is_made_again_as_it_was_made(train, tmp_path):
    for_load = plan(train, 4, slots=16)
    assert "time_model" not in for_load.origin.settings
    for made in for_load, plan(train, 4, slots=16, batch_size=8, time_model=SLOW_LINKS):
        made.save(tmp_path / "plan.json")
        assert np.array_equal(
            plan_again(Plan.load(tmp_path / "plan.json"), train).layout, made.layout
        )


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
    [
        {"card": "h1"},
        {"dtype": "x"},
        {"hidden": 0},
        {"tflops": float("nan")},
        {"latency": -1},
        {"launch": -1},
        {"memory_share": 80},
        {"compute_share": 0},
        {"tile": None},
    ],
)
def test_a_wrong_figure_is_named(options):
    with pytest.raises(Ctx2LoraError, match=next(iter(options))):
        TimeModel(**options)
