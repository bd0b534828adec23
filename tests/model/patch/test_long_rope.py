"""Under LongRoPE and dynamic NTK, a row gets what it would get alone and without padding."""

from functools import partial

import pytest
import torch
import transformers as hf
from engine_cases import prompt_of
from tiny_models import DECODER, assert_same_logits, oracle, save_adapter
from torch.nn.utils.rnn import pad_sequence

import ctx2lora
from ctx2lora import Engine, MultiLoraModel

LIMIT = 8
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": LIMIT} | FACTORS
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0}
MODELS = {
    "dynamic": ("llama", DYNAMIC, {"max_position_embeddings": LIMIT}),
    "longrope": ("llama", LONGROPE | {"factor": 8.0}, {}),
    # It computes its cache again when it passes the limit.
    "phi3": ("phi3", LONGROPE, {"original_max_position_embeddings": LIMIT}),
}
PROMPTS, NAMES = [prompt_of(length) for length in (5, 30, 12, LIMIT)], ["a", None, "a", None]


def make(kind):
    family, rope, settings = MODELS[kind]
    settings = DECODER | {"max_position_embeddings": 64, "initializer_range": 0.3} | settings
    config = hf.AutoConfig.for_model(family, **settings, rope_parameters=rope | {"rope_theta": 1e2})
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(params=MODELS)
def case(request, tmp_path):
    """The wrapper, and a function that gives PEFT on a new model, which remembers no length."""
    folders = {"a": save_adapter(make(request.param), tmp_path)}
    model = MultiLoraModel(make(request.param))
    model.load_adapter(tmp_path, "a")
    return model, lambda name: oracle(make(request.param), folders.get(name))


def padded(side):
    ids = pad_sequence(list(map(torch.tensor, PROMPTS)), batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@torch.no_grad()
def test_forward(case):
    model, alone = case
    model.model(torch.tensor([prompt_of(50)]))  # the model remembers this length
    expected = [alone(n)(torch.tensor([p])).logits[0] for p, n in zip(PROMPTS, NAMES, strict=True)]
    for inputs in (
        padded("left"),
        padded("right"),
        padded("right") | {"position_ids": torch.arange(30)[None]},
    ):
        logits = model(**inputs, adapter_names=NAMES).logits
        assert_same_logits(logits[inputs["attention_mask"] == 1], torch.cat(expected))


def test_generate_past_the_limit(case):
    model, alone = case
    options = {"max_new_tokens": 6, "min_new_tokens": 6}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    logits = torch.stack(model.generate(**padded("left"), **options, adapter_names=NAMES).logits, 1)
    for row, prompt, name in zip(logits, PROMPTS, NAMES, strict=True):
        expected = alone(name).generate(torch.tensor([prompt]), **options).logits
        assert_same_logits(row, torch.cat(expected))


@pytest.mark.parametrize("case", ["dynamic"], indirect=True)
def test_the_engine_in_chunks_and_after_pauses(case):
    model, alone = case
    engine = Engine(model, batch_tokens=7, batch_size=4, cache_tokens=64)
    done = engine.generate(PROMPTS, NAMES, max_new_tokens=14, ignore_eos=True)
    assert engine.core.scheduler.stats.preemptions > 0
    options = {"max_new_tokens": 14, "eos_token_id": None}
    for answer, prompt, name in zip(done, PROMPTS, NAMES, strict=True):
        expected = alone(name).generate(torch.tensor([prompt]), **options)[0, len(prompt) :]
        assert answer.token_ids == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["phi3"], indirect=True)
def test_longrope_compiles_to_one_graph(case):
    model, _ = case
    call = partial(model, **padded("right"), adapter_names=NAMES, use_cache=False)
    expected = call().logits
    model.compile(backend="eager")
    assert_same_logits(call().logits, expected)


def test_unpatch_leaves_nothing_on_the_model():
    def state():
        return [(set(vars(each)), len(each._forward_pre_hooks)) for each in model.modules()]

    model = make("dynamic")
    before = state()
    ctx2lora.unpatch(MultiLoraModel(model).model)
    assert state() == before
