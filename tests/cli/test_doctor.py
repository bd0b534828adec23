import json

import torch

from ctx2lora_kernels.moe.routing import route_op


def test_doctor_checks_every_op(cli):
    result = cli("doctor", "--json")
    found = json.loads(result.out)
    assert (result.status, found["versions"]["torch"] in torch.__version__) == (0, True)
    defaults = [check["op"] for check in found["checks"] if check["is_default"]]
    assert defaults == list(dict.fromkeys(check["op"] for check in found["checks"]))
    assert len(defaults) == 20
    assert "reasoned defaults" in found["tuning"]


def test_doctor_fails_on_a_mismatch(cli, monkeypatch):
    right = route_op.registered
    monkeypatch.setattr(route_op, "registered", lambda *a: (right(*a)[0], right(*a)[1].flip(1)))
    result = cli("doctor")
    assert result.status == 1
    assert "differs from the reference" in result.out
    assert result.err.endswith("route (cpp)\n")
