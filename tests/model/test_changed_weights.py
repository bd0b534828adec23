"""Nothing that was computed from the base weights outlives a change of them, or a cast."""

import copy
import pickle
import shutil
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import (
    assert_same_logits,
    expected_logits,
    forward_inputs,
    op_counts,
    oracle,
    save_adapter,
    tiny_model,
)

from ctx2lora import Adapter, Ctx2LoraError, Engine, MultiLoraModel
from ctx2lora_kernels.testing.packed_cases import random_packed

# The MLP's weights are large enough to be sampled.
new_model = partial(tiny_model, "llama", intermediate_size=640, attention_bias=True)
INPUTS = forward_inputs("llama", 1)
PROMPT = list(range(3, 43))
WEIGHTS = "adapter_model.safetensors"
DOWN = "model.layers.0.mlp.down_proj.weight"
RECIPES = {
    "plain": {},
    "dora": {"use_dora": True},
    "dora on the embedding": {"use_dora": True, "target_modules": ["embed_tokens"]},
    "biases": {"bias": "all"},
    "saved tables": {"saves_tables": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def save(kind):
        recipe = {"saves_tables": False} | RECIPES[kind]
        return save_adapter(new_model(), tmp_path_factory.mktemp("adapter"), **recipe)

    return cache(save)


def load_one(model, name):
    model.load_state_dict({name: torch.randn_like(model.get_parameter(name))}, strict=False)


def fused_step(model, name):
    parameter = model.get_parameter(name)
    parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW([parameter], lr=0.2, fused=True).step()


def swap_data(model, name):
    """The one new value lies between the samples."""
    new = (parameter := model.get_parameter(name)).detach().clone()
    new[1, 40] = 9
    parameter.data = new


def replace_parameter(model, name):
    model.load_state_dict({name: model.get_parameter(name) * 3}, strict=False, assign=True)


@torch.no_grad()
def write_one_value(model, name):
    model.get_parameter(name)[1, 40] = 9


CHANGES = {
    "load_state_dict": load_one,
    "fused AdamW": fused_step,
    "data": lambda model, name: model.get_parameter(name).data.mul_(3),
    "a row of data": lambda model, name: model.get_parameter(name).data[-1].add_(1),
    "a column of data": lambda model, name: model.get_parameter(name).data[:, -1].add_(3),
    "NumPy": lambda model, name: model.get_parameter(name).detach().numpy().fill(0.1),
    "one value": write_one_value,
    "new data": swap_data,
    "new parameter": replace_parameter,
}


def expected(model, adapter_folder):
    """PEFT's logits on the weights that `model` has now."""
    twin = new_model()
    twin.load_state_dict(model.model.state_dict())
    return expected_logits(lambda: twin, {"a": adapter_folder}, ["a"], INPUTS)


def logits(model, name="a"):
    return model(**INPUTS, adapter_names=[name]).logits


def served(source, base=None, **options):
    model = MultiLoraModel(base or new_model(), **options)
    model.load_adapter(source, "a")
    return model


def served_without_files(source, tmp_path, **options):
    model = served(shutil.copytree(source, tmp_path / "gone"), **options)
    shutil.rmtree(tmp_path / "gone")
    return model


def spilled(source, tmp_path):
    """A model whose adapter "a" has lost its files, and has left a pool with room for one."""
    size = MultiLoraModel(new_model()).runtime.bytes_for(Adapter.load(source))
    model = served_without_files(source, tmp_path, pool_bytes=size)
    model.runtime.pool.may_spill = True
    model.load_adapter(source, "b")
    assert model.loaded_adapters == ("b",)
    return model


@pytest.mark.parametrize("change", CHANGES)
def test_dora_follows_any_change_of_one_weight(folder, change):
    model = served(folder("dora"))
    before = logits(model)
    CHANGES[change](model.model, DOWN)
    after = logits(model)
    assert not torch.allclose(before, after, atol=1e-2)
    assert_same_logits(after, expected(model, folder("dora")))


@pytest.mark.parametrize("read", [str, Adapter.load], ids=["folder", "Adapter"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("dora", "model.layers.1.self_attn.v_proj.bias"),
        ("biases", "model.layers.1.self_attn.v_proj.bias"),
        ("dora on the embedding", "model.embed_tokens.weight"),
        ("saved tables", "lm_head.weight"),
    ],
)
def test_all_that_was_fitted_to_a_tensor_follows_it(folder, kind, name, read):
    model = served(read(folder(kind)))
    model.model.get_parameter(name).data.normal_()
    assert_same_logits(logits(model), expected(model, folder(kind)))


def test_a_mixture_is_checked_as_its_parts_are(folder):
    model = served(folder("saved tables"))
    logits(model, {"a": 0.5})
    model.model.lm_head.weight.data.normal_()
    with pytest.raises(Ctx2LoraError, match="replaced modules"):
        logits(model, {"a": 0.5})


def test_weights_that_were_made_in_inference_mode(folder):
    with torch.inference_mode():
        model = served(folder("dora"), copy.deepcopy(new_model()))
        load_one(model.model, DOWN)
    assert_same_logits(logits(model), expected(model, folder("dora")))


def test_only_a_call_that_needs_it_reads_the_weights_and_it_does_so_once(folder):
    model = served(folder("dora"))
    model.load_adapter(folder("dora"), "b")
    model.load_adapter(folder("plain"), "plain")
    inputs = forward_inputs("llama", 2)
    for names, count in (["plain", None], 0), (["a", "b"], 1):
        assert op_counts(partial(model, **inputs, adapter_names=names))["checksums"] == count
    assert model.runtime.pool.misses == 0


def test_without_its_files_it_is_refused_by_name_until_the_weights_are_back(folder, tmp_path):
    model = served_without_files(folder("dora"), tmp_path)
    before, weights = logits(model), copy.deepcopy(model.model.state_dict())
    fused_step(model.model, DOWN)
    for call in (logits, lambda m: Engine(m).generate([PROMPT], ["a"], max_new_tokens=1)):
        with pytest.raises(Ctx2LoraError, match="weights have changed since the adapter 'a'"):
            call(model)
    model.model.load_state_dict(weights)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(each), before)


def test_a_cast_is_no_change_of_the_weights_and_hides_none(folder, tmp_path):
    model = served_without_files(folder("dora"), tmp_path)
    before = logits(model)
    assert_same_logits(logits(model.double().float()), before)
    model.model.get_parameter(DOWN).data.mul_(2)
    with pytest.raises(Ctx2LoraError, match="weights have changed"):
        logits(model.bfloat16())


def test_a_spilled_adapter_is_refused_only_while_the_weights_differ(folder, tmp_path):
    model = spilled(folder("dora"), tmp_path)
    weights = copy.deepcopy(model.model.state_dict())
    fused_step(model.model, DOWN)
    with pytest.raises(Ctx2LoraError, match="weights have changed since the adapter 'a'"):
        logits(model)
    model.model.load_state_dict(weights)
    model.model.lm_head.weight.data.mul_(2)  # the adapter took nothing from this one
    assert_same_logits(logits(model), expected(model, folder("dora")))
    logits(model, "b")
    assert logits(model.half()).isfinite().all()


def answer(engine, name):
    return engine.generate([PROMPT], [name], max_new_tokens=2, ignore_eos=True, logprobs=0)[0]


@pytest.fixture(scope="module")
def engine(folder):
    """The tests may change its model in any way."""
    model = served(folder("dora"))
    return model, Engine(model, cache_tokens=256)


@pytest.mark.parametrize("change", CHANGES)
def test_the_engine_drops_its_prefixes_and_follows_with_dora(engine, folder, change):
    model, engine = engine
    model.model.load_state_dict(new_model().state_dict())
    answer(engine, "a")
    assert answer(engine, "a").cached_tokens == 32
    CHANGES[change](model.model, DOWN)
    completion = answer(engine, "a")
    twin = new_model()
    twin.load_state_dict(model.model.state_dict())
    scores = oracle(twin, folder("dora"))(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)
    assert completion.cached_tokens == 0
    assert completion.logprobs[0] == pytest.approx(
        {int(scores.argmax()): scores.max().item()}, 1e-4
    )


def test_the_engine_watches_every_parameter(engine):
    model, engine = engine
    answer(engine, None)
    for name, parameter in model.model.named_parameters():
        parameter.data.mul_(1.01).add_(1e-3)
        assert answer(engine, None).cached_tokens == 0, name


def test_the_engine_sees_pefts_merge_into_shared_weights(folder):
    trained, base = new_model(), new_model()
    base.load_state_dict(trained.state_dict(), assign=True)
    engine, trainer = Engine(MultiLoraModel(base)), oracle(trained, folder("plain"))
    answer(engine, None)
    adapted = trainer(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max().item()
    trainer.merge_adapter()
    assert [*answer(engine, None).logprobs[0].values()] == pytest.approx([adapted], 1e-4)


def test_new_packed_data_reaches_the_runner_and_dora(folder):
    base = new_model()
    layer = base.model.layers[0].mlp.down_proj
    packed = partial(random_packed, "Q8_0", layer.weight.shape, torch.float32, "cpu")
    layer.weight = torch.nn.Parameter(packed(), requires_grad=False)
    engine = Engine(model := served(folder("dora"), base), cache_tokens=256)
    before = answer(engine, "a")
    layer.weight.data = packed(seed=1)
    twin = new_model()
    twin.get_parameter(DOWN).data = layer.weight.floats()
    scores = oracle(twin, folder("dora"))(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)
    assert engine.path.startswith("the runner")
    logprobs = answer(engine, "a").logprobs
    assert logprobs != before.logprobs
    assert [*logprobs[0].values()] == pytest.approx([scores.max().item()], 1e-4)
    assert model.loaded_adapters == ("a",)


@pytest.mark.parametrize("is_inner", [False, True], ids=["wrapper", "inner model"])
@pytest.mark.parametrize("kind", ["plain", "dora"])
def test_the_pool_follows_a_cast_and_reads_its_adapters_again(folder, kind, is_inner):
    base = new_model()
    for parameter in base.parameters():  # the rotary frequencies stay exact
        parameter.data = parameter.data.bfloat16()
    model = served(folder(kind), base)
    (model.model if is_inner else model).float()
    model.load_adapter(folder(kind), "later")
    assert model.loaded_adapters == ("a", "later")
    for name in model.adapters:
        assert_same_logits(logits(model, name), expected(model, folder(kind)))


def test_adapter_dtype_outlasts_a_cast(folder):
    model = served(folder("plain"), adapter_dtype=torch.float32).bfloat16()
    assert model.runtime.pool.dtype == torch.float32


def test_a_cast_loses_no_adapter_that_has_no_files(folder):
    model = served(Adapter.load(folder("plain")))
    before, mixed = logits(model), logits(model, {"a": 0.5})
    weights = copy.deepcopy({**model.model.state_dict(), **dict(model.model.named_buffers())})
    assert model.half().runtime.pool.dtype == torch.float16
    for name, tensor in (*model.float().model.named_parameters(), *model.model.named_buffers()):
        tensor.data.copy_(weights[name])
    assert torch.equal(logits(model), before)
    assert torch.equal(logits(model, {"a": 0.5}), mixed)


@pytest.mark.parametrize("held", ["folder", "Adapter", "spilled"])
def test_an_adapter_that_overflows_after_a_cast_is_refused_by_name(folder, held, tmp_path):
    tensors = load_file(shutil.copytree(folder("plain"), tmp_path / "a") / WEIGHTS)
    save_file(
        {key: each * (1e7 if "lora_A" in key else 1e-7) for key, each in tensors.items()},
        tmp_path / "a" / WEIGHTS,
    )
    source = Adapter.load(tmp_path / "a") if held == "Adapter" else tmp_path / "a"
    model = spilled(source, tmp_path) if held == "spilled" else served(source)
    with pytest.raises(Ctx2LoraError, match=r"'a'.*overflows torch\.float16"):
        logits(model.half())
    assert logits(model.float()).isfinite().all()
