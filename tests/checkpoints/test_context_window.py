import pytest
import torch
import transformers as hf
from engine_cases import prompt_of
from tiny_models import tiny_model

from ctx2lora import Ctx2LoraError, Engine, MultiLoraModel
from ctx2lora.checkpoints.generation_config import context_window

TRAINED = "original_max_position_embeddings"
LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def rope(rule, factor, **others):
    return {"rope_type": rule, "rope_theta": 1e4, "factor": factor, **others}


@pytest.mark.parametrize(
    ("stated", "parameters", "window"),
    [
        (40960, rope("yarn", 4.0, **{TRAINED: 32768}), 131072),  # Qwen3, as its card says
        (163840, rope("yarn", 40.0, **{TRAINED: 4096}), 163840),  # DeepSeek-V3
        (131072, rope("yarn", 2.0, **{TRAINED: 32768}), 131072),
        (4096, rope("yarn", 2.5), 10240),
        (4096, rope("linear", 4.0), 16384),
        (4096, rope("dynamic", 2.0), 8192),
        (131072, rope("llama3", 32.0, **LLAMA3, **{TRAINED: 8192}), 131072),
        (131072, rope("longrope", None, **LONGROPE, **{TRAINED: 4096}), 131072),
    ],
)
def test_the_window_under_each_kind_of_scaling(stated, parameters, window):
    config = hf.LlamaConfig(max_position_embeddings=stated, head_dim=8, rope_parameters=parameters)
    assert context_window(config) == window


@pytest.mark.parametrize(
    ("full", "window"), [(rope("linear", 8.0), 1024), (rope("yarn", 4.0, **{TRAINED: 1024}), 4096)]
)
def test_the_window_where_only_the_full_layers_are_scaled(full, window):
    parameters = {"full_attention": full, "sliding_attention": {"rope_type": "default"}}
    text = hf.Gemma3TextConfig(max_position_embeddings=1024, rope_parameters=parameters)
    assert context_window(hf.Gemma3Config(text_config=text)) == window


@pytest.mark.parametrize("rule", ["yarn", "linear", "dynamic"])
def test_the_engine_answers_up_to_the_scaled_length(rule):
    def make():
        options = {"max_position_embeddings": 16, "initializer_range": 0.3, "eos_token_id": None}
        return tiny_model("llama", rope_parameters=rope(rule, 3.0), **options)

    engine, prompts = (
        Engine(MultiLoraModel(make()), batch_tokens=24),
        [prompt_of(40), prompt_of(12)],
    )
    for prompt, answer in zip(prompts, engine.generate(prompts, max_new_tokens=8), strict=True):
        expected = make().generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        assert answer.token_ids == expected[0, len(prompt) :].tolist()
    with pytest.raises(Ctx2LoraError, match="over the model's 48 tokens"):
        engine.generate(prompts, max_new_tokens=9)
