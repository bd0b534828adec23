"""The engine with each candidate kernel forced on, against PEFT."""

from functools import partial

import pytest
import torch
from candidates import CANDIDATES, forcing
from engine_cases import prompt_of
from kernel_cases import device_for, needs_triton
from quantised import save_quantised
from tiny_models import oracle, save_adapter, tiny_model

from ctx2lora import Engine, MultiLoraModel

pytestmark = [needs_triton, pytest.mark.slow]

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
EXPERTS = {"target_modules": ["v_proj"], "target_parameters": ["experts.down_proj"]}
EXPERTS |= {"lora_alpha": 64}  # so that two small layers change the tokens of any random model
# The model or the quantised format, its adapter, and the candidates.
CASES = [
    ("qwen3", {"use_dora": True, "r": 17}, ["one launch"]),
    ("llama", {}, ["flash attention"]),
    ("qwen3_moe", EXPERTS, ["dependent launch"]),
    ("gptq, desc_act", {}, list(CANDIDATES)),
]


@pytest.mark.parametrize(("kind", "recipe", "names"), CASES, ids=[case[0] for case in CASES])
def test_triton_gives_pefts_tokens(kind, recipe, names, tmp_path, monkeypatch):
    """The longer prompt takes two steps, and shares the second with the other's answer."""
    if (device := device_for("triton")) == "cpu":
        monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", "triton")
    if "," in kind:
        make = save_quantised(tmp_path, kind, **SMALL)
    else:
        make = partial(tiny_model, kind, **SMALL)
        make().save_pretrained(tmp_path)
    adapter, prompts = save_adapter(make(), tmp_path / "a", **recipe), [prompt_of(3), prompt_of(9)]
    model = MultiLoraModel.from_pretrained(tmp_path, dtype=torch.float16).to(device)
    model.load_adapter(adapter, "a")
    with forcing(*names):
        engine = Engine(model, batch_size=2, batch_tokens=8, cache_tokens=64)
        done = engine.generate(prompts, [None, "a"], max_new_tokens=2, ignore_eos=True)
    assert engine.path.startswith("the runner")

    def expected(prompt, folder):
        ids = torch.tensor([prompt])
        output = oracle(make(), folder).generate(ids, max_new_tokens=2, eos_token_id=None)
        return output[0, -2:].tolist()

    assert [each.token_ids for each in done] == [*map(expected, prompts, (None, adapter))]
    assert done[1].token_ids != expected(prompts[1], None)
