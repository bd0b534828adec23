"""Adapters with more tokens than the model, or fewer."""

import pytest
import torch
from tiny_models import VOCABULARY, assert_same_logits, oracle, save_adapter, tiny_model

from ctx2lora import Ctx2LoraError, Engine, MultiLoraModel

TABLES = ["embed_tokens", "lm_head"]
NEW = list(range(VOCABULARY, VOCABULARY + 3))
RECIPES = {  # the tokens added, and PEFT's options
    "saved": (4, {"target_modules": ["v_proj"], "modules_to_save": TABLES}),
    "lora": (2, {"target_modules": [*TABLES, "v_proj"]}),
    "dora": (1, {"target_modules": TABLES, "use_dora": True}),
    "tokens": (3, {"trainable_token_indices": dict.fromkeys(TABLES, NEW)}),
    "plain": (0, {}),
    "no new": (0, {"target_modules": TABLES}),
}


def resized(architecture, added, **options):
    """Its rows do not depend on how many are added. A new token wins wherever it may."""
    model = tiny_model(architecture, **options)
    rows = torch.randn(2, 4, 32)[:, :added]
    model.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
    model.get_input_embeddings().weight.data[VOCABULARY:] = rows[0]
    model.get_output_embeddings().weight.data[VOCABULARY:] = rows[1]
    return model


@pytest.mark.parametrize(
    ("architecture", "added"), [("llama", 0), ("llama", 4), ("gemma3", 0), ("gemma2", 2)]
)
def test_each_row_has_its_own_vocabulary(architecture, added, tmp_path):
    model, oracles = MultiLoraModel(resized(architecture, added)), {}
    for seed, (name, (own, recipe)) in enumerate(RECIPES.items()):
        own = added if name == "plain" else own
        folder = save_adapter(resized(architecture, own), tmp_path / name, seed, **recipe)
        oracles[name] = oracle(resized(architecture, own), folder)
        model.load_adapter(folder, name)
    oracles[None] = resized(architecture, added)
    ids = torch.randint(3, VOCABULARY, (len(oracles), 5))
    ids[:, 2] = torch.tensor([each.config.vocab_size - 1 for each in oracles.values()])
    if added:  # its trained rows are all that it has, so it takes the model's size
        oracles["tokens"] = oracle(resized(architecture, max(added, 3)), tmp_path / "tokens")

    logits = model(ids, adapter_names=list(oracles)).logits
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "num_beams": 2}
    tokens = model.generate(ids, adapter_names=list(oracles), **options)
    answers = Engine(model).generate(ids.tolist(), list(oracles), max_new_tokens=4)
    for row, theirs in enumerate(oracles.values()):
        prompt = {"input_ids": ids[row : row + 1]}
        with torch.no_grad():
            expected = theirs(**prompt).logits[0]
        assert_same_logits(logits[row, :, : expected.shape[1]], expected)
        assert logits[row].argmax(1).equal(expected.argmax(1))
        assert logits[row, :, expected.shape[1] :].isneginf().all()
        assert tokens[row].equal(theirs.generate(**prompt, **options)[0])
        greedy = theirs.generate(**prompt, max_new_tokens=4, do_sample=False)
        assert answers[row].token_ids == greedy[0, 5:].tolist()


def test_a_token_that_a_row_lacks_is_refused_unless_it_is_padding(tmp_path):
    save_adapter(resized("llama", 2), tmp_path, **RECIPES["lora"][1])
    model = MultiLoraModel(tiny_model("llama"))
    model.register_adapter(tmp_path, "a")
    engine, ids = Engine(model), torch.tensor([[VOCABULARY, 5, 6]] * 2)
    assert engine.generate(ids[:1], ["a"], max_new_tokens=1)[0].finish_reason == "length"
    with pytest.raises(Ctx2LoraError, match=r"prompts\[1\].*between 0 and 96"):
        engine.generate(ids, ["a", None], max_new_tokens=1)
    with pytest.raises(Ctx2LoraError, match=r"row 1 has the token id 97.*between 0 and 96"):
        model(ids, adapter_names=["a", None])
    mask = torch.tensor([[1, 1, 1], [0, 1, 1]])
    padded = model(ids, attention_mask=mask, adapter_names=["a", None]).logits
    assert_same_logits(padded[1, 1:, :VOCABULARY], model(ids[:1, 1:]).logits[0])
    loss = model(ids[:1], labels=ids[:1], adapter_names=["a"]).loss
    assert_same_logits(loss, oracle(resized("llama", 2), tmp_path)(ids[:1], labels=ids[:1]).loss)


def test_the_pool_holds_only_the_new_rows(tmp_path):
    save_adapter(resized("llama", 2), tmp_path, target_modules=TABLES)
    model = MultiLoraModel(tiny_model("llama"))
    model.load_adapter(tmp_path, "a")
    assert sum(model.runtime.pool.find("a").sizes.values()) < VOCABULARY * 32


def test_a_tied_model_may_be_resized_in_its_wrapper_until_an_adapter_changes_a_table(tmp_path):
    def tied(added):
        return resized("llama", added, tie_word_embeddings=True)

    plain = save_adapter(tied(0), tmp_path / "plain", 0, target_modules=["v_proj"])
    on_head = save_adapter(tied(4), tmp_path / "head", 1, target_modules=["lm_head"])
    model, ids = MultiLoraModel(tied(0)), torch.tensor([[5, VOCABULARY + 1, 7]] * 2)
    model.load_adapter(plain, "plain")
    engine = Engine(model)
    engine.generate([[5, 6]], ["plain"], max_new_tokens=1)

    model.model.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
    model.model.load_state_dict(tied(4).state_dict())
    model.load_adapter(on_head, "head")
    logits = model(ids, adapter_names=["plain", "head"]).logits
    answers = engine.generate(ids, ["plain", "head"], max_new_tokens=3)
    for row, folder in enumerate([plain, on_head]):
        theirs = oracle(tied(4), folder)
        assert_same_logits(logits[row], theirs(ids[:1]).logits[0])
        greedy = theirs.generate(input_ids=ids[:1], max_new_tokens=3, do_sample=False)
        assert answers[row].token_ids == greedy[0, 3:].tolist()

    model.model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    for call in (
        lambda: model(ids, adapter_names=["head"] * 2),
        lambda: engine.generate(ids, ["head"] * 2, max_new_tokens=1),
        lambda: model.load_adapter(on_head, "again"),
    ):
        with pytest.raises(Ctx2LoraError, match="the vocabulary was resized"):
            call()


def another_model(size):
    model = tiny_model("llama", vocab_size=size)
    for table in (model.lm_head, model.model.embed_tokens):
        table.weight.data.normal_()
    return model


@pytest.mark.parametrize(
    ("make", "recipe", "saves_tables", "cause"),
    [
        (lambda: another_model(101), RECIPES["saved"][1], False, "unlike the model's"),
        (lambda: another_model(90), RECIPES["lora"][1], True, "unlike the model's"),
        (lambda: another_model(50), RECIPES["lora"][1], False, "another model"),
        (lambda: resized("llama", 2), RECIPES["lora"][1], False, r"no weight.*embeddings\(99\)"),
        (lambda: resized("llama", 2), {"modules_to_save": ["lm_head"]}, False, "no weight"),
    ],
)
def test_what_cannot_be_known_or_is_another_models_is_refused(
    make, recipe, saves_tables, cause, tmp_path
):
    save_adapter(make(), tmp_path, saves_tables=saves_tables, **recipe)
    with pytest.raises(Ctx2LoraError, match=cause):
        MultiLoraModel(tiny_model("llama")).load_adapter(tmp_path, "a")


def test_factors_alone_may_lack_the_few_tokens_that_the_model_was_resized_for(tmp_path):
    save_adapter(tiny_model("llama"), tmp_path, saves_tables=False, target_modules=TABLES[:1])
    model, ids = MultiLoraModel(resized("llama", 4)), torch.tensor([[5, 96, 7]])
    model.load_adapter(tmp_path, "a")
    logits = model(ids, adapter_names=["a"]).logits
    assert_same_logits(logits[..., :VOCABULARY], oracle(tiny_model("llama"), tmp_path)(ids).logits)
    assert logits[..., VOCABULARY:].isneginf().all()
