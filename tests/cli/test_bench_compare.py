import json
from pathlib import Path

import pytest
from release.surface import key_paths

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.shapes import MoeShape

RELEASED = Path(__file__).parents[1] / "release" / "0.1.0"
MACHINE = {"device": "a CPU", "backend": "cpp", "versions": {"torch": "2.11", OURS: "0.1"}}
MACHINE |= {"gigabytes_per_second": 40, "gigaflops_per_second": 100}


def run(ours=10.0, peer=20.0, spread=0.01, failures=None, **more):
    times = {OURS: ours, "PEFT": peer, "k.py:f": more.pop("mine", None)}
    timings = {name: {"milliseconds": t, "spread": spread} for name, t in times.items() if t}
    results = [{"workload": "w", "timings": timings, "failures": failures or {}}]
    return {"machine": MACHINE, "results": results, "targets": [], "user_peers": ["k.py:f"]} | more


def target(measured, goal, is_upper_limit):
    return [{"name": "t", "measured": measured, "goal": goal, "is_upper_limit": is_upper_limit}]


@pytest.fixture
def compare(cli, tmp_path):
    def compared(old, new, *options, encoding="utf-8"):
        for name, fields in ("old.json", old), ("new.json", new):
            (tmp_path / name).write_text(json.dumps(fields), encoding=encoding)
        return cli("bench", "compare", tmp_path / "old.json", tmp_path / "new.json", *options)

    return compared


@pytest.mark.parametrize(
    ("old", "new", "verdict", "status"),
    [
        (run(), run(10.4), "noise", 0),
        (run(), run(11), "slower", 1),
        (run(), run(9), "faster", 0),
        (run(), run(12, spread=0.3), "noise", 0),
        (run(spread=None), run(10.9, spread=None), "noise", 0),
        (run(), run(12, 24), "noise", 0),  # the whole machine was slower
        (run(), run(12, 16), "slower", 1),
        (run(), run(20, 40), "slower", 1),
        (run(), run(10, 40), "noise", 0),
        (run(mine=5), run(mine=6), "slower", 1),
        (run(mine=5), run(failures={"k.py:f": "raised"}), "failed", 1),
        (run(mine=5), run(), "only in the old", 0),
        (target(12, 6, False), target(7, 6, False), "worse", 1),
        (target(12, 50, True), target(7, 50, True), "better", 0),
        (target(0, 0, True), target(1, 0, True), "worse", 1),
        (target(0, 0, True), target(0, 0, True), "noise", 0),
        (target(1e-7, 1e-4, True), target(2e-7, 1e-4, True), "worse", 0),
        (target(1, None, False), [target(2, None, False)[0] | {"better": "lower"}], "worse", 1),
        (target(1, None, False), target(2, None, False), "changed", 0),
        (target(1, 2, True), target(float("nan"), 2, True), "failed", 1),
    ],
)
def test_verdicts(compare, old, new, verdict, status):
    ran = compare(old, new, "--json", "--fail-on-regression")
    assert (json.loads(ran.out)["changes"][-1]["verdict"], ran.status) == (verdict, status)


def test_a_disturbed_run_is_warned_of(compare):
    assert "PEFT moved 2.0-fold on w" in compare(run(), run(peer=40)).err


def test_the_table_and_the_options(compare):
    ran = compare(run(), run(11), encoding="utf-16")
    assert (ran.status, ran.err) == (0, "")
    assert "w: ctx2lora ms 10 11 +10.0% 5.0% +0.0% SLOWER" in " ".join(ran.out.split())
    assert compare(run(), run(11), "--fail-on-regression", "--threshold=0.2").status == 0


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"device": "a GPU"}, "differ in device: a CPU and a GPU"),
        ({"versions": {"torch": "2.12"}}, "differ in torch"),
        ({"gigabytes_per_second": 20}, "40 and 20 GB/s"),
        ({"gigabytes_per_second": 42, "versions": {OURS: "0.2"}}, ""),
    ],
)
def test_other_machines_are_warned_of(compare, change, warning):
    ran = compare(run(), run(machine=MACHINE | change))
    assert warning in ran.err
    assert ran.err.count("Warning") == bool(warning)


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        ([], "new.json: not the output"),
        ({"format": "ctx2lora-plan"}, "new.json: not the output"),
        (run(version=2), "version 2 needs a newer"),
        (run(-1), "results.0.timings.ctx2lora.milliseconds"),
        (run(results=[{"workload": "v", "timings": {}}]), "no workload in common"),
    ],
)
def test_bad_files(compare, new, cause):
    ran = compare(run(), new)
    assert (ran.status, ran.out) == (1, "")
    assert cause in ran.err


@pytest.mark.usefixtures("quick_timing")
@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("bench-moe.json", "moe --shape=granite --tokens=1"),
        ("bench-adapters.json", "adapters model --loads=2"),
    ],
)
def test_a_releases_output_pairs_with_ours(cli, compare, monkeypatch, file, command):
    monkeypatch.chdir(RELEASED)
    monkeypatch.setattr("ctx2lora.bench.ops.moe.SHAPES", {"granite": MoeShape(32, 8, 16, 8)})
    new = json.loads(cli("bench", *command.split(), "--rounds=1", "--json").out)
    old = json.loads(Path(file).read_text())
    assert key_paths(old) <= key_paths(new)
    found = json.loads(compare(old, new, "--json").out)["changes"]
    assert len(found) == 5
    assert not any("only" in each["verdict"] for each in found)
