"""The script behind `make gpu-check`, with small programs in the place of its stages."""

import json
import shutil
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest

# It takes calls as gpu_stages.py does, and answers each with the id of its process.
WORKER = """
import json, os, sys
for (function,) in map(json.loads, sys.stdin):
    print(json.dumps({"process": os.getpid()}), flush=True)
    if function == "crash":
        sys.exit(1)
    print("The call is done.", flush=True)
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return import_module("gpu_check")


@pytest.fixture
def checker(script, tmp_path):
    with closing(script.Checker(tmp_path / "out.jsonl", cores=2)) as checker:
        yield checker


def python(code):
    return [sys.executable, "-S", "-c", code]


@pytest.mark.parametrize(
    ("code", "needs", "status"),
    [
        ("print('{\"a\": 1}')", [], "passed"),
        ("raise SystemExit(3)", [], "failed"),
        ("print('{\"a\": 1}', flush=True); import time; time.sleep(60)", [], "timed out"),
        ("", ["no_such_tool"], "skipped"),
    ],
)
def test_every_outcome_is_recorded_at_once(checker, tmp_path, code, needs, status):
    checker.grant(2 if status == "timed out" else 60)
    checker.stage("stage", [python(code)], *needs)
    *results, end = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert end["status"] == status
    assert results == [{"stage": "stage", "result": {"a": 1}}] * ("print" in code)


@pytest.mark.parametrize(
    ("stage", "summary", "status"),
    [
        ("tests", "3 passed in 2.01s", "cut short"),
        ("tests", "1 failed, 2 passed in 2.01s", "failed"),
        ("tests", "no tests ran in 2.01s", "timed out"),
        ("families", "3 passed in 2.01s", "timed out"),
    ],
)
def test_tests_that_are_stopped_count_as_far_as_they_came(script, stage, summary, status):
    assert script._status(stage, [0, None], ["", f"KeyboardInterrupt\n{summary}\n"]) == status


def test_no_stage_gets_time_past_the_end(checker):
    assert checker.grant(10_000) < 600
    checker.end_in(0)
    checker.grant(60)
    assert not checker.stage("late", [python("print('{}')")])
    assert [line.get("status") for line in checker.lines] == ["timed out"]


def test_stages_overlap(checker, tmp_path):
    """The first ends only once the second has run."""
    flag = f"pathlib.Path({str(tmp_path / 'flag')!r})"
    waiting = f"import pathlib, time\nwhile not {flag}.exists(): time.sleep(0.01)"
    first = checker.start("first", [python(waiting)])
    assert checker.stage("second", [python(f"import pathlib; {flag}.touch()")])
    assert first()


def test_a_worker_is_used_again_until_it_fails(script, checker, monkeypatch):
    monkeypatch.setattr(script, "WORKER", python(WORKER))
    passed = [checker.stage(name, [script.Call(name)]) for name in ("one", "crash", "three")]
    one, crashed, three = (each["process"] for each in checker.results())
    assert passed == [True, False, True]
    assert one == crashed != three


def test_only_libraries_of_todays_sources_are_taken(script, tmp_path, monkeypatch):
    for folder in ("csrc", "scripts"):
        shutil.copytree(script.ROOT / folder, tmp_path / folder)
    monkeypatch.setattr(script, "ROOT", tmp_path)
    (taken := tmp_path / "taken").mkdir()
    digest = import_module("source_digest").source_digest
    (tmp_path / "_cpu.abi3.so").write_bytes(b"ELF" + digest("_cpu"))
    assert script.take_libraries(tmp_path, taken) == {"_cuda": "it is not there"}
    assert (taken / "_cpu.abi3.so").exists()

    (tmp_path / "_cuda.abi3.so").write_bytes(b"ELF" + digest("_cuda"))
    with (tmp_path / "csrc" / "cuda" / "lora.cuh").open("a") as source:
        source.write("\n")
    assert script.take_libraries(tmp_path, taken) == {"_cuda": "it was built from other sources"}
    assert not (taken / "_cuda.abi3.so").exists()


@pytest.mark.parametrize(
    ("card", "verdicts"),
    [("NVIDIA H100", ["met", "missed", "missed"]), ("NVIDIA A100", ["not measured"] * 3)],
)
def test_targets_are_judged_only_on_an_h100(script, checker, capsys, card, verdicts):
    step, ratio, _, in_4_bits, *_ = script.TARGETS
    figures = [(step, 8.6, 3), (ratio, 1.19, 3), (in_4_bits, 2.4, 0), (step, 12.0, 0)]
    for name, measured, choices in figures:
        result = {"name": name, "measured": measured, "tuned_choices": choices}
        checker.record({"stage": "", "result": result})
    script.print_targets(checker, card)
    found = {line["target"]: line["verdict"] for line in checker.lines if "target" in line}
    assert [found.pop(name) for name in (step, ratio, in_4_bits)] == verdicts
    assert set(found.values()) == {"not measured"}
    printed = capsys.readouterr().out
    assert f"(8.6 on {card}, tuned)" in printed
    assert f"(2.4 on {card}, default kernels)" in printed


@pytest.mark.parametrize(
    ("failure", "has_passed", "verdict"),
    [(None, True, "right"), ("off by 1", False, "wrong"), (None, False, "not known to be right")],
)
def test_the_first_verdict(script, checker, capsys, failure, has_passed, verdict):
    result = {"op": "route", "backend": "cuda", "failure": failure}
    checker.record({"stage": "check", "result": result})
    script.print_first_verdict(checker, "a card", has_passed)
    printed = capsys.readouterr().out
    assert f"the kernels are {verdict} on a card" in printed
    assert ("route (cuda): off by 1" in printed) == bool(failure)


def test_only_the_named_stages_are_timed(script, monkeypatch, tmp_path):
    stages = []
    monkeypatch.setattr(script, "WORK", tmp_path / "work")
    monkeypatch.setattr(script, "prepare", lambda _: {"card": "a card", "GiB": 24})
    monkeypatch.setattr(script.Checker, "stage", lambda _, name, jobs: stages.append((name, *jobs)))
    command = ["gpu_check.py", "--output", str(tmp_path / "out.jsonl"), "--only"]
    # The dense step does not fit this card.
    monkeypatch.setattr(sys, "argv", [*command, "dense step, MoE step, ops"])
    assert script.main() == 0
    table = str(tmp_path / "tuning.json")
    assert stages == [(name, script.Call("time", [name, table])) for name in ("MoE step", "ops")]
    monkeypatch.setattr(sys, "argv", [*command, "opps"])
    with pytest.raises(SystemExit):
        script.main()
