import json
import sys
from pathlib import Path
from runpy import run_path

import pytest
import torch

from ctx2lora_kernels.moe.routing import route_op


def test_doctor_checks_every_op(cli):
    result = cli("doctor", "--json")
    found = json.loads(result.out)
    assert (result.status, found["versions"]["torch"] in torch.__version__) == (0, True)
    defaults = [check["op"] for check in found["checks"] if check["is_default"]]
    assert defaults == list(dict.fromkeys(check["op"] for check in found["checks"]))
    assert len(defaults) == 16
    assert "reasoned defaults" in found["tuning"]


def test_doctor_fails_on_a_mismatch(cli, monkeypatch):
    right = route_op.registered
    monkeypatch.setattr(route_op, "registered", lambda *a: (right(*a)[0], right(*a)[1].flip(1)))
    result = cli("doctor")
    assert result.status == 1
    assert "differs from the reference" in result.out
    assert result.err.endswith("route (cpp)\n")


@pytest.mark.parametrize(
    ("code", "needs", "status"),
    [
        ("print('{\"a\": 1}')", [], "passed"),
        ("raise SystemExit(3)", [], "failed"),
        ("print('{\"a\": 1}', flush=True); import time; time.sleep(60)", [], "timed out"),
        ("", ["no_such_tool"], "skipped"),
    ],
)
def test_gpu_check_records_every_outcome_at_once(tmp_path, code, needs, status):
    script = run_path(str(Path(__file__).parents[2] / "scripts" / "gpu_check.py"))
    checker = script["Checker"](tmp_path / "out.jsonl")
    checker.grant(2 if status == "timed out" else 60)
    checker.stage("stage", [[sys.executable, "-c", code]], *needs)
    *results, end = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert end["status"] == status
    assert results == [{"stage": "stage", "result": {"a": 1}}] * ("print" in code)
    assert sum(script["SECONDS"].values()) < 600
