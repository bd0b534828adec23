"""Rows that weigh several adapters, against PEFT's concatenation."""

import copy
import pickle
from functools import partial

import pytest
import torch
from tiny_models import assert_same_logits, oracle, save_adapter, tiny_inputs, tiny_model

from ctx2lora import Adapter, Ctx2LoraError, Engine, MultiLoraModel
from ctx2lora.adapters.pool import IDLE_MIXTURES

make = partial(tiny_model, "llama", tie_word_embeddings=False)
RECIPES = {
    "a": {},
    "b": {"r": 3, "use_rslora": True, "target_modules": ["q_proj", "lm_head"]},
    "c": {"r": 2, "alpha_pattern": {"v_proj": 20}, "target_modules": ["embed_tokens", "v_proj"]},
    "d": {"r": 5, "target_modules": ["embed_tokens"]},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    return {
        name: save_adapter(make(), root / name, seed, saves_tables=False, **recipe)
        for seed, (name, recipe) in enumerate(RECIPES.items())
    }


def concatenated(folders, weights):
    model, names = oracle(make(), folders["a"]), [f"part-{name}" for name in weights]
    for name, own in zip(weights, names, strict=True):
        model.load_adapter(folders[name], own)
    model.add_weighted_adapter(names, [*weights.values()], "sum", combination_type="cat")
    model.set_adapter("sum")
    return model.eval()


@pytest.mark.parametrize("how", ["loaded", "registered", "without files"])
@torch.no_grad()
def test_rows_with_mixtures_beside_others(folders, how):
    model = MultiLoraModel(make())
    for name, folder in folders.items():
        add = model.register_adapter if how == "registered" else model.load_adapter
        add(Adapter.load(folder) if how == "without files" else folder, name)
    rows = [{"a": 1.0, "b": 0.5}, {"b": -2}, {"c": 0.3, "d": 1.5, "a": 0}, {"a": 1}]
    inputs = tiny_inputs("llama", 6)
    logits, is_real = (
        model(**inputs, adapter_names=[*rows, "a", None]).logits,
        inputs["attention_mask"] > 0,
    )
    peers = [*(concatenated(folders, each) for each in rows), oracle(make(), folders["a"]), make()]
    expected = torch.stack([peer(**inputs).logits[row] for row, peer in enumerate(peers)])
    assert_same_logits(logits[is_real], expected[is_real])
    assert model.adapters == tuple(folders)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(**inputs, adapter_names=[*rows, "a", None]).logits, logits)


@torch.no_grad()
def test_experts(tmp_path):
    """PEFT has no sum for these, so each one's change is added to the weights."""
    moe, weights = partial(tiny_model, "qwen3_moe"), {"a": 0.7, "b": -1.2}
    model, merged = MultiLoraModel(moe()), moe()
    for seed, (name, weight) in enumerate(weights.items()):
        targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        save_adapter(moe(), tmp_path / name, seed, r=2 + seed, target_modules=["q_proj"], **targets)
        model.load_adapter(tmp_path / name, name)
        own, base = (
            oracle(moe(), tmp_path / name).merge_and_unload().state_dict(),
            moe().state_dict(),
        )
        for key, tensor in merged.state_dict().items():
            tensor += weight * (own[key] - base[key])
    ids = torch.arange(3, 12)[None]
    assert_same_logits(model(ids, adapter_names=[weights]).logits, merged(ids).logits)


def test_the_engine_caches_a_mixtures_prefix_until_a_part_is_replaced(folders):
    model, prompt = MultiLoraModel(make(), pool_bytes=32_000), list(range(3, 40))
    for name in "ab":
        model.load_adapter(folders[name], name)
    engine = Engine(model)

    def check(weights, parts, cached):
        (done,) = engine.generate([prompt], [weights], max_new_tokens=5, ignore_eos=True)
        ids = torch.tensor([prompt + done.token_ids])
        best = concatenated(parts, weights)(input_ids=ids).logits[0, -6:-1].argmax(1)
        assert (done.token_ids, done.cached_tokens) == (best.tolist(), cached)

    check({"a": 1, "b": 0.5}, folders, 0)
    check({"a": 1, "b": 0.6}, folders, 0)  # which evicts the first
    check({"b": 0.5, "a": 1}, folders, 32)
    model.load_adapter(folders["a"], "b")
    check({"a": 1, "b": 0.5}, folders | {"b": folders["a"]}, 0)


def test_weights_that_keep_changing_do_not_grow_the_pool(folders):
    model = MultiLoraModel(make())
    model.load_adapter(folders["b"], "b")
    for weight in range(2, 60):
        model(torch.tensor([[5]]), adapter_names=[{"b": weight}])
    pool = model.runtime.pool
    assert len(pool._arenas[0]._blocks) == len(pool._mixtures) + 1 == IDLE_MIXTURES + 2
    model.delete_adapter("b")
    assert not pool._recent


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"use_dora": True}, "'x' has DoRA"),
        ({"lora_bias": True}, "'x' has biases"),
        ({"modules_to_save": ["norm"]}, "'x' has replaced modules"),
        ({"trainable_token_indices": [5]}, "'x' has replaced modules"),
        ({"r": 510}, "add up to 514"),
    ],
)
def test_what_has_no_sum_is_refused(folders, recipe, cause, tmp_path):
    model = MultiLoraModel(make())
    model.load_adapter(folders["a"], "a")
    for add in (model.register_adapter, model.load_adapter):
        add(save_adapter(make(), tmp_path, **recipe), "x")
        with pytest.raises(Ctx2LoraError, match=cause):
            model(torch.tensor([[5]]), adapter_names=[{"a": 1, "x": 1}])
        with pytest.raises(Ctx2LoraError, match=cause):
            Engine(model).generate([[5]], [{"a": 1, "x": 1}], max_new_tokens=1)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({}, "1 to 8"),
        (dict.fromkeys("abcdefghi", 1), "1 to 8"),
        ({"a": float("nan")}, "-100 to 100"),
        ({"a": "1"}, "-100 to 100"),
        ({"a": 1, "nobody": 1}, "no adapter is named 'nobody'"),
    ],
)
def test_a_malformed_mixture_is_refused(folders, weights, cause):
    model = MultiLoraModel(make())
    model.register_adapter(folders["a"], "a")
    with pytest.raises(Ctx2LoraError, match=cause):
        model(torch.tensor([[5]]), adapter_names=[weights])
