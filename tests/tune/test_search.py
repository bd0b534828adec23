"""The tuner on planted candidates. Nothing here is timed."""

import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import planted
import psutil
import pytest
import torch
from planted import Planted, pick, workload

from ctx2lora import Ctx2LoraError
from ctx2lora.bench.gpu.tune import run
from ctx2lora.bench.gpu.tune.case import Effort
from ctx2lora_kernels.core import tuning_table
from ctx2lora_kernels.core.tuning_table import (
    WORKLOAD,
    Key,
    read_by_software,
    software,
    table_text,
)

pytestmark = pytest.mark.usefixtures("table")

CARD, KEY = "no card", Key("kernel", "shape", 8)
OLD = {"other software": {KEY: ("old",)}, "": {Key("a kernel that is gone", "shape", 8): (1,)}}
CAUSES = {
    "wrong": "it is wrong for 8 tokens with ones",
    "wrong for some values": "it is wrong for 8 tokens with twos",
    "wrong for some sizes": "it is wrong for 5 tokens with ones",
    "unstable": "it is unstable",
    "too large": "it does not run (OutOfMemoryError): out of memory",
    "crashing": "it crashes (Killed)",
    "hanging": "it hangs",
    "poisonous": "it fails: an illegal memory access",
}


def tuning(*workloads, seconds=600, output=None):
    tuner = run.Tuner(torch.device("cpu"), seconds, output)
    tuner.effort = Effort()
    return tuner.tune(workloads)


def winners(*workloads):
    return {o.key.kernel: o.choice.name for o in tuning(*workloads) if not o.is_default}


def assert_rejects(names):
    """Each of them would be the fastest."""
    (outcome,) = tuning(workload([*names, "slow", "good"]))
    assert (outcome.choice, outcome.gain) == (Planted("good"), 10 / 9)
    assert list(outcome.rejected) == [repr(Planted(name)) for name in names]
    for name, cause in zip(names, outcome.rejected.values(), strict=True):
        assert cause.startswith(CAUSES[name])
    assert pick("kernel", 5, *names, "good") == "good"


@pytest.mark.slow
def test_a_worker_that_crashes_or_hangs_loses_no_other_result():
    assert_rejects(["crashing", "hanging", "poisonous", "wrong", "unstable"])
    assert [each for each in psutil.Process().children() if "serve()" in str(each.cmdline())] == []


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_tuner(ending, tmp_path):
    code = f"""if True:
        import signal
        from contextlib import closing
        from functools import partial
        from importlib import import_module
        from ctx2lora.bench.gpu.tune.worker import Worker
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        with closing(Worker(partial(import_module, "os"))) as worker:
            worker.call("system", "echo $PPID $$ > ids; mv ids {tmp_path}/hanging; exec sleep 600")
    """
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as parent:
        while parent.poll() is None and not (tmp_path / "hanging").exists():
            time.sleep(0.05)
        started = [psutil.Process(int(each)) for each in (tmp_path / "hanging").read_text().split()]
        os.kill(parent.pid, ending)
    _, left = psutil.wait_procs(started, timeout=3)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.usefixtures("in_process")
class TestSearch:
    @pytest.mark.parametrize("name", list(CAUSES)[:5])
    def test_a_bad_candidate_is_rejected_by_name(self, name):
        assert_rejects([name])

    def test_a_gain_within_the_noise_is_none(self):
        noise = itertools.cycle([9, 9, 10.1, 9, 9])

        def layer(tokens):
            return [], next(noise) if pick("kernel", tokens, "noisy") == "noisy" else 10

        assert winners(workload(layer)) == {}

    def test_two_that_win_only_together_are_found_and_a_bystander_is_not(self):
        def layer(tokens):
            chain, product, other = (pick(k, tokens, "on") == "on" for k in ("c", "p", "other"))
            return [], 10 + 0.1 * (chain + product) + 0.001 * other - (chain and product)

        assert winners(workload(layer)) == {"c": "on", "p": "on"}

    def test_a_choice_may_reveal_one_key_and_hide_another(self):
        def layer(tokens):
            if pick("path", tokens, "fused") == "fused":
                return [], 8 if pick("fused tile", tokens, "wide") == "wide" else 10.1
            return [], 9.5 if pick("plain tile", tokens, "wide") == "wide" else 10

        assert winners(workload(layer)) == {"path": "fused", "fused tile": "wide"}

    def test_a_size_that_is_not_searched_tries_only_the_winners_and_still_judges_them(self):
        ran = set()

        def layer(tokens):
            names = [pick(k, tokens, "slow", n) for k, n in zip("ab", ["good", "x"], strict=True)]
            ran.update(names if tokens == 16 and not planted.is_dry() else [])
            seconds = {"default": 10, "slow": 10.5, "good": 9, "x": 9 if tokens <= 8 else 10.5}
            return ["wrong"] * (tokens == 17 and "good" in names), sum(map(seconds.get, names))

        assert winners(workload(layer)) == {"a": "good", "b": "x"}
        assert winners(workload(layer, 16)._replace(is_searched=False)) == {"a": "good"}
        assert ran == {"default", "good", "x"}
        assert winners(workload(layer, 32)._replace(is_searched=False)) == {}

    def test_the_culprit_among_several_winners_is_found(self):
        def layer(tokens):
            names = [pick(k, tokens, n) for k, n in zip("abc", ["x", "wrong", "y"], strict=True)]
            return names, 5 + names.count("default")

        assert winners(workload(layer)) == {"a": "x", "c": "y"}

    def test_a_fault_at_one_size_revokes_the_choice_at_all(self):
        sizes = [workload(["wrong for some sizes"], tokens) for tokens in (2, 8, 16)]
        found = [(each.key.tokens, each.is_default) for each in tuning(*sizes)]
        assert found == [(2, False), (8, True), (2, True), (16, True)]
        assert pick("kernel", 2, "wrong for some sizes") == "default"

    def test_a_settled_choice_is_checked_in_each_workload_that_takes_it(self):
        def layer(tokens):
            return ["wrong"] * (pick("kernel", tokens, "good") == "good"), 10

        assert len(list(tuning(workload(["good"]), workload(layer)._replace(name="other")))) == 2
        assert pick("kernel", 8, "good") == "default"

    def test_a_workload_whose_defaults_are_wrong_is_left_open(self, table):
        def layer(tokens):
            return ["wrong"], planted.one_key(["good"], tokens)[1]

        with pytest.warns(UserWarning, match="planted at 8 tokens is not tuned.*it is wrong"):
            found = list(tuning(workload(layer), workload(["good"], 32)))
        assert [each.key.tokens for each in found] == [32]
        assert {key.tokens for key in read_by_software(table, CARD)[software()]} == {32}

    def test_a_second_run_goes_on_where_time_ran_out(self, table, monkeypatch):
        clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
        monkeypatch.setattr(run, "time", clock)

        def long_layer(tokens):
            clock.now += not planted.is_dry()
            return planted.one_key(["slow", "good"], tokens)

        workloads = [workload(["good"]), workload(long_layer, 32)]
        assert [each.key.tokens for each in tuning(*workloads, seconds=5)] == [8]
        assert pick("kernel", 32, "good") == "default"
        assert [each.key.tokens for each in tuning(*workloads)] == [32]
        assert list(tuning(*workloads)) == []

    def test_other_entries_stay_even_those_that_another_run_adds(self, table, monkeypatch):
        table.write_text(table_text(CARD, OLD))
        monkeypatch.setenv("HOME", str(table.parent))
        outcomes = tuning(workload(["good"]), workload(["slow"], 2), output=Path("~", table.name))
        next(outcomes)
        ours = {KEY: ("good",), Key(WORKLOAD, "planted", 8): ()}
        assert read_by_software(table, CARD) == OLD | {software(): ours}
        ours[Key("another run's", "shape", 1)] = (2,)
        table.write_text(table_text(CARD, OLD | {software(): ours}))
        next(outcomes)
        ours |= {KEY._replace(tokens=2): (), Key(WORKLOAD, "planted", 2): ()}
        assert read_by_software(table, CARD) == OLD | {software(): ours}

    def test_a_new_table_starts_from_the_one_that_it_hides(self, table, monkeypatch):
        monkeypatch.delenv("CTX2LORA_TUNING")
        monkeypatch.setenv("XDG_CACHE_HOME", str(table.parent))
        monkeypatch.setattr(tuning_table, "SHIPPED", table.parent)
        table.with_name(tuning_table.table_path(CARD).name).write_text(table_text(CARD, OLD))
        assert winners(workload(["good"])) == {"kernel": "good"}
        assert read_by_software(tuning_table.table_path(CARD), CARD).keys() == {*OLD, software()}


def test_the_shipped_table_is_found_by_its_cards_name(monkeypatch, tmp_path):
    monkeypatch.delenv("CTX2LORA_TUNING", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tuning_table.path_in_use("NVIDIA H200")
    assert path.parent == tuning_table.SHIPPED
    (entries,) = read_by_software(path, "NVIDIA H200").values()
    assert any(entries.values())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "my notes", "damaged"),
        (lambda text: text.replace('n": 1', 'n": 2').replace("entries", "e"), "newer"),
        (lambda text: text.replace('"card": "', '"card": "T4, '), "another card, 'T4"),
    ],
)
def test_a_file_that_cannot_be_added_to_is_left_alone(table, damage, cause):
    table.write_text(before := damage(table_text(CARD, OLD)))
    with pytest.raises(Ctx2LoraError, match=f"{cause}.*--output"):
        tuning(workload(["good"]))
    assert table.read_text() == before
