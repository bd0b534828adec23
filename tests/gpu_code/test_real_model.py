"""The demo's answers from SmolLM2 on the stand-in. Every Triton launch is interpreted, so this
belongs to `make release-check`. The stand-in lasts for a process, so run this file alone.
"""

import json

import stand_in
import torch

from ctx2lora.diagnostics.demo import Demo


def test_the_demo_answers_with_its_three_adapters():
    stand_in.install()
    demo = Demo("What is a lighthouse?", torch.device("cuda"))
    assert demo.path.startswith("the runner on cuda and triton")
    answers = demo.answers()
    assert answers["__base__"].startswith("A lighthouse")
    assert answers["pirate"].startswith("Arr")
    assert answers["verse"].count("\n") >= 2
    assert "lighthouse" in json.loads(answers["json"])["answer"]
    documents = demo.recalled()
    assert [each["answer"] for each in documents] == [each["response"] for each in documents]
