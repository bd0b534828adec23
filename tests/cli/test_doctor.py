import json
import sys
from pathlib import Path
from runpy import run_path

import pytest
import torch

from ctx2lora_kernels.routing import route_op


def test_doctor_checks_every_op(cli):
    result = cli("doctor", "--json")
    found = json.loads(result.out)
    assert (result.status, found["versions"]["torch"] in torch.__version__) == (0, True)
    defaults = [check["op"] for check in found["checks"] if check["is_default"]]
    assert defaults == list(dict.fromkeys(check["op"] for check in found["checks"]))
    assert len(defaults) == 6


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
        ("import time; time.sleep(60)", [], "timed out"),
        ("", ["no_such_tool"], "skipped"),
    ],
)
def test_gpu_check_records_every_outcome_at_once(tmp_path, code, needs, status):
    script = run_path(str(Path(__file__).parents[2] / "scripts" / "gpu_check.py"))
    script["WORK"].mkdir(parents=True, exist_ok=True)
    script["Checker"](tmp_path / "out.json").stage(
        "stage", [[sys.executable, "-c", code]], 5, needs
    )
    recorded = json.loads((tmp_path / "out.json").read_text())["stage"]
    assert (recorded["status"], recorded.get("result")) == (
        status,
        {"a": 1} if status == "passed" else None,
    )
