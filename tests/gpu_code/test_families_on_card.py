"""Each family of the runner against PEFT, for `make gpu-check`.

Without a card it runs in Triton's interpreter, slowly, so CI rehearses only one family.
"""

import pytest
from engine_cases import Served, prompt_of
from kernel_cases import device_for
from tiny_models import ARCHITECTURES, RUNNER_MODELS

from ctx2lora import Engine

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.card_check
@pytest.mark.parametrize("architecture", RUNNER_MODELS)
def test_family(architecture, tmp_path, monkeypatch):
    """The first prompt takes two steps, and shares the second with the others' answers."""
    device = device_for("triton")
    if device == "cpu":
        monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", "triton")
    has_experts = "experts_implementation" in ARCHITECTURES[architecture][1]
    on_linears = {"target_modules": r".*\.(\w+_proj)"}
    recipes = [on_linears, on_linears | {"r": 17} | (EXPERTS if has_experts else {})]
    served = Served(tmp_path, architecture, recipes, device=device)
    engine = Engine(served.model, batch_size=4, batch_tokens=12, cache_tokens=128)
    assert engine.path.startswith("the runner")
    served.check(engine, [prompt_of(n) for n in (1, 3, 15)], ["a", None, "b"], tokens=2)
