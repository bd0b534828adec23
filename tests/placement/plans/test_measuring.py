"""What `--measure` runs, and how it adds the times up. How well it agrees is for the benchmark."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ctx2lora import Ctx2LoraError
from ctx2lora.placement import TimeModel, plan, report
from ctx2lora.placement.cost.batches import cut_batches, thinned
from ctx2lora.placement.cost.time_model import unit_costs
from ctx2lora.placement.expert_dtype import WEIGHT_BYTES
from ctx2lora.placement.models import ExpertSize
from ctx2lora.placement.plans import measuring, scoring
from ctx2lora.placement.reports import wording

SMALL = TimeModel(hidden=64, intermediate=32)
CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    """A device on which each token's choice of an expert takes a millisecond."""
    clock = SimpleNamespace(now=0.0, stacks=set())

    def experts(x, ids, weights, up, down, activation):
        assert (ids >= 0).any(1).all()
        clock.now += int(((ids >= 0) & (ids < len(up))).sum()) / 1e3
        clock.stacks.add((up.data_ptr(), *up.shape))

    now = SimpleNamespace(perf_counter=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr(measuring, "time", now)
    monkeypatch.setattr(measuring, "experts", experts)
    return clock


def measured_rows(trace, sizes, **plans):
    costs, steps = unit_costs(SMALL, trace), [scoring.Step(size, "decode") for size in sizes]
    meter = measuring.Meter(plans, trace, "even", costs, "cpu", lambda _: None)
    scoring_set = scoring.ScoringSet(plans, trace, "decode", "seen")
    return scoring.by_batch_size(scoring_set, steps, "even", costs, meter=meter)


def test_the_slowest_share_is_the_layers_time(test, clock):
    (row,) = measured_rows(test, [64], plain=plan(test, 4, method="contiguous"))
    batches = thinned(cut_batches(test, "decode", 64, False))
    peaks = [[np.bincount(b[:, n].ravel() // 3).max() for n in range(2)] for b in batches]
    measured = row["measured"]
    assert measured["expert_ms"]["plain"] == pytest.approx(np.mean(peaks, 0).sum())
    assert 0.04 < measured["time_ms"]["plain"] - measured["expert_ms"]["plain"] < 0.05
    # It has held the three experts of one GPU, for the trace's two layers.
    assert [shape for _, *shape in clock.stacks] == [[3, 64, 64]] * 2


def test_a_disturbed_share_is_timed_again():
    timer, seconds = measuring.ShareTimer(ExpertSize(8, 8), 1, 1, CPU), iter([9, 2, 1, 1, 2])
    timer.seconds = lambda ids: next(seconds)
    assert timer.slowest_share(np.array([[0, 1, 2]]), 3, 1) == 2


def test_what_would_take_too_long_stays_an_estimate_and_says_so(test, clock):
    small, large, huge = measured_rows(test, [8, 8000, 10**5], ours=plan(test, 4))
    assert clock.now < measuring.BUDGET_SECONDS
    assert [wording.source(row, 2) for row in (small, large, huge)] == [
        "measured",
        "measured on 1 of 2 layers",
        "estimated",
    ]
    assert large["measured"]["expert_ms"]["ours"] == pytest.approx(2 * 8000 * 3 / 4, rel=0.3)


def test_the_verdict_rests_on_what_was_measured(train, clock, monkeypatch, tmp_path):
    monkeypatch.setattr(measuring, "BUDGET_SECONDS", 30)
    found = report(train, 4, time_model=SMALL, measure=True, device="cpu", html=tmp_path / "a.html")
    decode, layout = found["verdict"]["decode"], found["verdict"]["layout"]
    (times,) = (r["measured"]["time_ms"] for r in found["range"] if r["batch_size"] == 512)
    assert decode["time_saved_share"] == pytest.approx(1 - times[layout] / times["contiguous"])
    assert "in prefill (estimated)" in wording.verdict(found)
    assert "back end cpp" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("matrices", [2, 3])
@pytest.mark.parametrize("dtype", WEIGHT_BYTES)
def test_the_kernels_run_at_the_models_size_and_dtype(dtype, matrices, monkeypatch):
    size, run, sizes = ExpertSize(256, 128, matrices, dtype), measuring.experts, []

    def experts(x, ids, weights, *stacks, **options):
        assert run(x, ids, weights, *stacks, **options).isfinite().all()
        parts = (each.weight.values if hasattr(each, "weight") else each for each in stacks)
        sizes.append(sum(each.nbytes for each in parts))

    monkeypatch.setattr(measuring, "experts", experts)
    assert measuring.ShareTimer(size, 3, 1, CPU).seconds(np.array([[0, -1], [2, 1]])) > 0
    assert sizes == [3 * size.nbytes]


def test_a_share_that_does_not_fit_is_refused():
    with pytest.raises(Ctx2LoraError, match=r"one GPU's 4 experts take 24,000\.0 GB"):
        measuring.ShareTimer(ExpertSize(10**6, 10**6), 4, 1, CPU)
