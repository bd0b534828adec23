"""Files as each release wrote them. They never change, and must always open whole."""

import json
from pathlib import Path

import pytest
import torch
from record import (
    CARD,
    COMPARE,
    DISTILL,
    EXPORTS,
    IDS,
    RECIPE,
    RELEASES,
    TUNED,
    logits_of_the_adapters,
)
from safetensors.torch import load_file
from surface import key_paths
from tiny_models import assert_same_logits, oracle
from transformers import AutoModelForCausalLM

from ctx2lora import Adapter, Hypernetwork
from ctx2lora.cli import main
from ctx2lora.placement import Plan, Trace, score
from ctx2lora_kernels.core.tuning_table import read_table


def assert_same_files(first, second, config, tensors):
    saved, again = (json.loads(Path(each, config).read_text()) for each in (first, second))
    assert saved.items() <= again.items()
    torch.testing.assert_close(
        *(load_file(f"{f}/{tensors}") for f in (first, second)), rtol=0, atol=0
    )


@torch.no_grad()
def test_the_adapter_and_the_hypernetwork(released):
    expected = load_file("logits.safetensors")
    assert_same_logits(logits_of_the_adapters(), expected)
    by_peft = oracle(AutoModelForCausalLM.from_pretrained("model"), "adapter")
    assert_same_logits(by_peft(IDS).logits, expected["adapter"])
    Adapter.load("adapter").save("a")
    assert_same_files("adapter", "a", "adapter_config.json", "adapter_model.safetensors")
    Hypernetwork.load("hypernetwork").save("h")
    assert_same_files("hypernetwork", "h", "hypernetwork.json", "hypernetwork.safetensors")


def test_the_trace_and_the_plans(released, request):
    trace, plan = Trace.load("trace.tar.gz"), Plan.load("plan.json")
    assert (trace.requests, trace.labels, trace.layers, trace.top_k) == (8, ("a", "b"), (1,), 3)
    assert {phase: trace.counts(phase).tolist() for phase in trace.phases} == released["counts"]
    assert (plan.gpus, plan.nodes, plan.slots, plan.model_layers) == (4, 2, 16, 2)
    # Its requests are still known by their hashes, and its settings still make a plan.
    assert score(plan, trace, batch_size=4).basis == "remade"
    plan.save("again.json")
    assert json.loads(Path("again.json").read_text()) == json.loads(Path("plan.json").read_text())
    has_vllm = request.node.callspec.params["released"] not in ("0.1.0", "0.2.0")
    for name in (each for each in EXPORTS if each != "vllm" or has_vllm):
        exported = Plan.load(f"plan.{name}", gpus=4)
        assert exported.layout[-1].tolist() == plan.layout[-1].tolist()


def test_an_unfinished_training_run_resumes(released, capsys):
    changed = ["top_k", "scale_b", "warmup", "rank", "width", "projection_width", "latents"]
    changed += ["blocks", "heads", "head_size", "chunk_tokens", "steps", "batch_size"]
    flags = [f"--{n.replace('_', '-')}={getattr(RECIPE, n)}" for n in [*changed, "learning_rate"]]
    command = ["doc", "train", "model", "data.jsonl", "-o", "unfinished", "--device=cpu", "--json"]
    assert main([*command, *flags]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary == pytest.approx(released["training"] | {"resumed_at": 2}, rel=1e-4)
    resumed, whole = (f"{each}/hypernetwork.safetensors" for each in ("unfinished", "hypernetwork"))
    torch.testing.assert_close(load_file(resumed), load_file(whole), rtol=1e-3, atol=1e-4)


since_the_second_release = pytest.mark.parametrize("released", RELEASES[1:], indirect=True)


@since_the_second_release
def test_a_distilled_adapter_is_known_as_done(released, capsys):
    assert main([*DISTILL, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["done_before"]
    assert main([*DISTILL, "--seed=5"]) != 0
    assert "was made with another seed" in capsys.readouterr().err
    Adapter.load("distilled/document").save("a")
    assert_same_files("distilled/document", "a", "adapter_config.json", "adapter_model.safetensors")


@since_the_second_release
def test_the_tuning_table(released):
    assert read_table(Path("tuning.json"), CARD) == TUNED


def test_a_benchmarks_record(released, capsys):
    assert main([*COMPARE.split(), "--json"]) == 0
    stored = json.loads(Path("bench-adapters.json").read_text())
    found = json.loads(capsys.readouterr().out)
    assert [each["old"] for each in found["changes"]] == [each["measured"] for each in stored]
    assert set(released.get("comparison", [])) <= key_paths(found)
