"""Files as each released format version wrote them. They never change, and must always open."""

from pathlib import Path

from ctx2lora.placement import Plan, Trace, score

STORED = Path(__file__).parent / "stored"


def test_version_1():
    trace, plan = Trace.load(STORED / "trace-1.tar.gz"), Plan.load(STORED / "plan-1.json")
    assert (trace.requests, trace.layers, trace.experts, trace.top_k) == (8, (1,), 12, 3)
    assert trace.counts("prefill").sum() == 8 * 2 * 3
    assert (plan.gpus, plan.nodes, plan.slots, plan.model_layers) == (4, 2, 16, 2)
    # Its requests are still known by their hashes, and its settings still make a plan.
    assert score(plan, trace, batch_size=4).basis == "remade"
