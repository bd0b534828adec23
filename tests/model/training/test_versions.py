"""New adapters, and how calls and the engine follow an optimiser."""

import warnings

import peft
import pytest
import torch
from engine_cases import prompt_of
from tiny_models import assert_same_logits, oracle, save_adapter, tiny_model

from ctx2lora import Adapter, Ctx2LoraError, Engine, MultiLoraModel

PROMPT = prompt_of(40)
IDS = torch.tensor([PROMPT])
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
CONFIG = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}


def with_adapter(architecture="llama", config=CONFIG, **options):
    model = MultiLoraModel(tiny_model(architecture), **options)
    model.add_adapter("a", config)
    return model


def step(model, optimiser):
    model(IDS, labels=IDS, adapter_names=["a"]).loss.backward()
    optimiser.step()
    optimiser.zero_grad()


def in_peft(model, folder, architecture="llama"):
    model.get_adapter("a").save(folder)
    return oracle(tiny_model(architecture), folder)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {}),
        ("gpt2", {"use_dora": True}),
        ("llama", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
        ("llama", {"init_lora_weights": "gaussian", "use_rslora": True}),
        ("qwen3_moe", {"target_modules": ["k_proj"], "target_parameters": STACKS}),
        ("gpt_oss", {"target_modules": [], "target_parameters": STACKS}),
    ],
    ids=str,
)
def test_a_new_adapter_starts_as_pefts_does_and_loads_there(architecture, changes, tmp_path):
    config = peft.LoraConfig(**CONFIG | changes)
    model = with_adapter(architecture, config)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = peft.get_peft_model_state_dict(
            peft.get_peft_model(tiny_model(architecture), config)
        )
    expected, ours = Adapter.from_state_dict(theirs, config).modules, model.get_adapter("a").modules
    assert ours.keys() == expected.keys()
    for path, parts in expected.items():
        for part, tensor in parts.items():
            assert ours[path][part].shape == tensor.shape
            assert ours[path][part].norm() == pytest.approx(tensor.norm(), rel=0.25)
    assert_same_logits(model(IDS, adapter_names=["a"]).logits, model(IDS).logits)
    optimiser = torch.optim.Adam(model.adapter_parameters("a"), lr=0.02)
    for _ in range(2):
        step(model, optimiser)
    logits = model(IDS, adapter_names=["a"]).logits
    assert (logits - model(IDS).logits).abs().max() > 0.1
    assert_same_logits(logits, in_peft(model, tmp_path, architecture)(IDS).logits)


def test_the_seed_alone_decides_the_first_values():
    model = with_adapter()
    model.add_adapter("same", CONFIG, seed=0)
    model.add_adapter("other", CONFIG, seed=1)
    a, same, other = (model.adapter_parameters(name)[0] for name in model.adapters)
    assert (torch.equal(a, same), torch.equal(a, other)) == (True, False)


def write_through_data(model):
    model.adapter_parameters("a")[-1].data.view(-1)[3] += 2.0


def step_with_fused_adamw(model):
    step(model, torch.optim.AdamW(model.adapter_parameters("a"), lr=0.05, fused=True))


@pytest.mark.parametrize("change", [write_through_data, step_with_fused_adamw])
@pytest.mark.parametrize("use_dora", [False, True])
def test_the_engine_follows_each_change_and_reuses_no_old_prefix(change, use_dora, tmp_path):
    model = with_adapter(config=CONFIG | {"use_dora": use_dora})
    engine = Engine(model)

    def answer():
        return engine.generate([PROMPT], ["a"], max_new_tokens=1, logprobs=0)[0]

    before = answer()
    assert answer().cached_tokens == 32
    change(model)
    after, expected = answer(), in_peft(model, tmp_path)(IDS).logits[0, -1].log_softmax(0)
    assert (after.cached_tokens, answer().cached_tokens) == (0, 32)
    assert after.logprobs != before.logprobs
    assert after.logprobs == [
        {int(expected.argmax()): pytest.approx(expected.max().item(), abs=1e-4)}
    ]


def test_a_running_call_finishes_on_the_weights_that_it_began_with():
    model = with_adapter(config=CONFIG | {"init_lora_weights": False})
    options = {"adapter_names": ["a"], "max_new_tokens": 8, "min_new_tokens": 8}
    expected = model.generate(IDS, **options)

    def train_meanwhile(ids, scores):
        for parameter in model.adapter_parameters("a"):
            parameter.data.add_(0.1)
        model(IDS, adapter_names=["a"])
        return scores

    assert torch.equal(model.generate(IDS, **options, logits_processor=[train_meanwhile]), expected)
    assert not torch.equal(model.generate(IDS, **options), expected)


def test_a_using_block_follows_the_optimiser(tmp_path):
    model = with_adapter()
    optimiser = torch.optim.Adam(model.adapter_parameters("a"), lr=0.02)
    with model.using("a"):
        for _ in range(2):
            model.model(IDS, labels=IDS).loss.backward()
            optimiser.step()
        logits = model.model(IDS).logits
    assert_same_logits(logits, in_peft(model, tmp_path)(IDS).logits)


def test_a_using_block_keeps_its_frozen_adapters_beside_a_trainable_one(tmp_path):
    model, ids = with_adapter(), IDS.repeat(2, 1)
    model.load_adapter(save_adapter(tiny_model("llama"), tmp_path), "frozen")
    expected = model(ids, adapter_names=["a", "frozen"]).logits
    with model.using(["a", "frozen"]):
        model.delete_adapter("frozen")
        model.add_adapter("frozen", CONFIG)
        assert_same_logits(logits := model.model(ids).logits, expected)
        logits.sum().backward()
        assert all(each.grad is None for each in model.adapter_parameters("frozen"))
        model.delete_adapter("a")
        with pytest.raises(Ctx2LoraError, match="'a' was deleted or replaced"):
            model.model(ids)


def test_in_a_using_block_only_layers_that_do_not_train_may_be_called_alone():
    model = with_adapter()
    with model.using("a"):
        hidden = model.model.model(IDS).last_hidden_state
        model.model.lm_head(hidden).sum().backward()
        with pytest.raises(Ctx2LoraError, match=r"gate_proj was not called through .* 'a'"):
            model.model.model.layers[0].mlp(hidden)
    assert model.adapter_parameters("a")[1].grad.any()
    model.zero_grad()
    assert all(each.grad is None for each in model.adapter_parameters("a"))


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_old_versions_leave_the_pool_even_if_the_losses_are_kept(use_reentrant):
    size = with_adapter().runtime.pool.find("a").sizes[0] * 4
    model, losses = with_adapter(pool_bytes=size), []
    if use_reentrant is not None:
        model.train().model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    optimiser = torch.optim.Adam(model.adapter_parameters("a"), lr=0.02)
    for _ in range(5):
        losses.append(model(IDS, labels=IDS, adapter_names=["a"]).loss)
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0]


def test_a_cast_of_the_model_leaves_the_parameters_in_fp32(tmp_path):
    model = with_adapter().to(torch.bfloat16).float()
    step_with_fused_adamw(model)
    assert {each.dtype for each in model.adapter_parameters("a")} == {torch.float32}
    model.get_adapter("a").save(tmp_path)
    expected = oracle(tiny_model("llama", torch.bfloat16).to(torch.float32), tmp_path)(IDS).logits
    assert_same_logits(model(IDS, adapter_names=["a"]).logits, expected)


def test_a_name_that_is_loaded_again_is_frozen():
    model = with_adapter()
    parameters = model.adapter_parameters("a")
    model.load_adapter(model.get_adapter("a"), "a")
    parameters[-1].data += 1
    assert_same_logits(model(IDS, adapter_names=["a"]).logits, model(IDS).logits)
    with pytest.raises(Ctx2LoraError, match="'a' is frozen"):
        model.adapter_parameters("a")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lora_dropout": 0.05}, "lora_dropout=0.05"),
        ({"task_type": "SEQ_CLS"}, "task_type='SEQ_CLS'|modules_to_save"),
        ({"bias": "all"}, "bias='all'"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "model.embed_tokens: .* cannot train"),
    ],
)
def test_what_cannot_train_is_refused_by_name(changes, cause, tmp_path):
    model = MultiLoraModel(tiny_model("llama"))
    with pytest.raises(Ctx2LoraError, match=cause):
        model.add_adapter("a", CONFIG | changes)
    with pytest.raises(Ctx2LoraError, match=cause):
        model.load_adapter(
            save_adapter(tiny_model("llama"), tmp_path, **changes), "a", is_trainable=True
        )
    assert model.adapters == ()
    assert all(each.requires_grad for each in model.parameters())


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"r": 4}, "needs target_modules"),
        ({"target_modules": ["nothing"]}, "match no layer"),
        ({"target_modules": ["q_proj", "up_proj"]}, "experts have no module up_proj"),
        (CONFIG | {"init_lora_weights": "eva"}, "make the adapter in PEFT"),
        (CONFIG | {"r": 10**9}, "above the limit"),
        ("folder", "must be a dict"),
    ],
)
def test_a_bad_config(config, cause):
    with pytest.raises(Ctx2LoraError, match=cause):
        with_adapter("qwen3_moe", config)
