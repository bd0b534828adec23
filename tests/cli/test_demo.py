"""The checks on a real model, SmolLM2-135M, which they download."""

import json

import pytest
import torch
from tiny_models import expected_logits

from ctx2lora import Engine
from ctx2lora.bench import SMALL_MODEL
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.cli.loading import with_adapters
from ctx2lora.diagnostics import demo
from ctx2lora.io.prompts import Prompt
from ctx2lora_kernels.testing.cases import relative_error


@pytest.mark.slow
def test_the_answers_differ_visibly(cli):
    shown = json.loads(cli("demo", "--json").out)
    answers = shown["answers"]
    assert answers["pirate"].startswith("Arr")
    assert answers["verse"].count("\n") >= 2
    assert "lighthouse" in json.loads(answers["json"])["answer"]
    assert answers["__base__"].startswith("A lighthouse")
    assert [d["answer"] for d in shown["documents"]] == [d["response"] for d in shown["documents"]]
    assert shown.keys() >= {"prompt", "answers", "documents", "backend", "decode"}
    assert shown["documents"][0].keys() >= {"context", "prompt", "response", "answer"}
    assert shown["path"].startswith("the runner on cpp")
    assert set(shown["decode"]) == {"ctx2lora", "PEFT"}
    assert shown["decode"]["PEFT"].keys() >= {"variant", "milliseconds", "times_ours"}


def test_the_demo_adapters_are_small_and_match_peft():
    for folder in demo.ADAPTERS.values():
        assert sum(path.stat().st_size for path in folder.iterdir()) < 1e6
    ours = Engine(with_adapters(load_model(SMALL_MODEL, dtype=torch.float32), demo.ADAPTERS))
    inputs = ours.encode(
        [Prompt("Why is the sky blue?", name) for name in ("__base__", *demo.ADAPTERS)]
    )
    logits = ours.model(**inputs).logits
    names = inputs.pop("adapter_names")
    expected = expected_logits(
        lambda: load_model(SMALL_MODEL, dtype=torch.float32), demo.ADAPTERS, names, inputs
    )
    assert relative_error(logits, expected) < 1e-4
