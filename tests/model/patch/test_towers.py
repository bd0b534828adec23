"""Rows whose images, sounds or windows do not line up with the batch."""

from functools import partial

import pytest
import torch
import transformers as hf
from multimodal_models import CONFIGS, PLACEHOLDER, multimodal_inputs, multimodal_model
from tiny_models import (
    assert_same_logits,
    expected_logits,
    oracle,
    save_adapter,
    tiny_inputs,
    tiny_model,
)

from ctx2lora import Ctx2LoraError, MultiLoraModel


def wrapped(model, folders):
    model = MultiLoraModel(model)
    for name, folder in folders.items():
        model.load_adapter(folder, name)
    return model


@pytest.mark.parametrize("kind", CONFIGS)
def test_each_image_or_sound_takes_the_adapter_of_its_row(kind, tmp_path):
    make = partial(multimodal_model, kind)
    linear = [p for p, m in make().named_modules() if isinstance(m, torch.nn.Linear)]
    linear = [path for path in linear if "head" not in path]
    text = [path for path in linear if "language_model" in path or "text_model" in path]
    recipes = {
        "all": {"target_modules": linear},
        "last": {"target_modules": [path for path in linear if path not in text][-1:]},
        "text": {"target_modules": text, "modules_to_save": ["embed_tokens"]},
    }
    folders = {
        name: save_adapter(make(), tmp_path / name, seed, **recipe)
        for seed, (name, recipe) in enumerate(recipes.items())
    }
    model = wrapped(make(), folders)
    for names, counts in (
        (["all", "last"], [2, 0]),
        (["last", "text", "all", None], [1, 2, 1, 1]),
    ):
        inputs = multimodal_inputs(kind, counts)
        expected = expected_logits(make, folders, names, inputs)
        assert_same_logits(model(**inputs, adapter_names=names).logits, expected)

    names = ["last", "all"]
    inputs = multimodal_inputs(kind, [1, 1] if kind in ("llava_next", "qwen2_audio") else [2, 1])
    for options in ({"use_cache": False}, {"num_beams": 2}):
        options = inputs | options | {"max_new_tokens": 3, "suppress_tokens": [2, PLACEHOLDER]}
        tokens = model.generate(**options, adapter_names=names)
        for row, name in enumerate(names):
            assert tokens[row].equal(oracle(make(), folders[name]).generate(**options)[row])


def test_a_tower_runs_once_for_each_adapter_that_changes_it(tmp_path):
    make, passes = partial(multimodal_model, "llava"), []
    targets = {"a": ["fc1"], "b": ["down_proj"], "c": ["up_proj"]}
    model = wrapped(
        make(),
        {n: save_adapter(make(), tmp_path / n, target_modules=t) for n, t in targets.items()},
    )
    model.model.model.vision_tower.register_forward_hook(lambda *_: passes.append(1))
    for names, count in ((["b", "c", None], 1), (["a", "a", "a"], 1), (["a", "b", "c"], 2)):
        passes.clear()
        model(**multimodal_inputs("llava", [1, 2, 1]), adapter_names=names)
        assert len(passes) == count


def twins(kind):
    """A multimodal model, and a text-only one with the same weights."""
    both = multimodal_model(kind)
    text = hf.AutoModelForCausalLM.from_config(both.config.text_config).eval()
    text.model.load_state_dict(both.get_decoder().state_dict())
    text.lm_head.load_state_dict(both.lm_head.state_dict())
    return {"both": both, "text": text}


@pytest.mark.parametrize("kind", ["llava", "idefics3", "gemma3", "qwen2_audio"])
@pytest.mark.parametrize(("made_for", "run_on"), [("text", "both"), ("both", "text")])
def test_an_adapter_runs_on_the_twin_with_or_without_towers(kind, made_for, run_on, tmp_path):
    targets = ["q_proj", "v_proj", "down_proj", "lm_head"]
    folders = {"a": save_adapter(twins(kind)[made_for], tmp_path, target_modules=targets)}
    inputs = {"input_ids": tiny_inputs("llama", 2)["input_ids"].clamp(min=10)}
    expected = expected_logits(lambda: twins(kind)[made_for], folders, ["a", None], inputs)
    model = wrapped(twins(kind)[run_on], folders)
    assert_same_logits(model(**inputs, adapter_names=["a", None]).logits, expected)


def test_a_twin_still_refuses_what_does_not_fit(tmp_path):
    towers = save_adapter(multimodal_model("llava"), tmp_path / "towers", target_modules=["fc1"])
    with pytest.raises(Ctx2LoraError, match=r"vision_tower.*no such module"):
        wrapped(tiny_model("llama"), {"a": towers})
    shallow = tiny_model("llama", num_hidden_layers=1)
    short = save_adapter(shallow, tmp_path / "short", target_modules=["q_proj"])
    with pytest.raises(Ctx2LoraError, match=r"layers\.1.*has no factors"):
        wrapped(multimodal_model("llava"), {"a": short})


def whisper():
    torch.manual_seed(0)
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 50)
    tokens["decoder_start_token_id"] = 51
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    config = hf.WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **tokens,
        vocab_size=64,
        num_mel_bins=8,
        d_model=32,
        max_source_positions=10,
        init_std=0.3,
        begin_suppress_tokens=None,
    )
    model = hf.WhisperForConditionalGeneration(config).eval()
    model.generation_config = hf.GenerationConfig(
        **tokens,
        no_timestamps_token_id=52,
        max_initial_timestamp_index=0,
        suppress_tokens=[*range(54, 64)],
        is_multilingual=False,
    )
    return model


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"temperature": (0.0, 1e-6)}, {"cache_implementation": "static"}],
    ids=["greedy", "beams", "fallback", "static"],
)
def test_rows_keep_their_adapters_when_whisper_drops_others(options, tmp_path, monkeypatch):
    if "temperature" in options:  # all rows but the first are tried again
        kind = hf.WhisperForConditionalGeneration
        monkeypatch.setattr(kind, "_need_fallback", lambda _, __, ___, row, *rest: (row > 0, False))
    recipe = {"target_modules": ["v_proj", "fc1"], "lora_alpha": 32}
    folders = {n: save_adapter(whisper(), tmp_path / n, ord(n), **recipe) for n in "abc"}
    frames = torch.tensor([20, 60, 40])
    inputs = options | {
        "input_features": torch.randn(3, 8, 60),
        "attention_mask": (torch.arange(60) < frames[:, None]).long(),
        "return_timestamps": True,
        "max_new_tokens": 5,
    }
    tokens = wrapped(whisper(), folders).generate(**inputs, adapter_names=list(folders))
    for row, folder in enumerate(folders.values()):
        expected = oracle(whisper(), folder).generate(**inputs)[row]
        assert tokens[row][tokens[row] != 50].tolist() == expected[expected != 50].tolist()
