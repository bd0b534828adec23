"""Each trainable adapter's gradients in a mixed batch, against PEFT's for that adapter alone."""

import copy
import warnings
from functools import partial

import peft
import pytest
import torch
from multimodal_models import multimodal_inputs, multimodal_model
from tiny_models import op_counts, save_adapter, tiny_inputs, tiny_model
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ctx2lora import Ctx2LoraError, MultiLoraModel, unpatch
from ctx2lora.adapters.keys import by_module

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = ATTENTION | {"target_parameters": STACKS}
NAMES = ["a", "b", None, "frozen", "a"]


def loss_of(logits, rows):
    """Each row has a loss of its own, so that no adapter could get another row's gradient."""
    weights = torch.randn(len(NAMES), *logits.shape[1:], generator=torch.Generator().manual_seed(2))
    return (logits.float() * weights[rows]).sum() / 10


def gradients_of(model, name):
    """By module and part, as in PEFT's files."""
    modules = model.runtime.trainable(name)._adapter.modules
    return {(p, part): t.grad for p, parts in modules.items() for part, t in parts.items()}


def peft_gradients(make, folder, inputs, rows):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.PeftModel.from_pretrained(make(), folder, is_trainable=True).eval()
    loss_of(model(**inputs).logits, rows).backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {(p, part): t for p, parts in by_module(grads).items() for part, t in parts.items()}


class Case:
    def __init__(self, folder, architecture, recipe, make=None, model=None, frozen=None):
        self.make = make or partial(tiny_model, architecture)
        self.model = model or MultiLoraModel(self.make())
        self.inputs = tiny_inputs(architecture, len(NAMES))
        self.inputs.pop("attention_mask", None)
        recipes = {"a": recipe, "b": recipe | {"r": 3}, "frozen": frozen or recipe}
        self.folders = {name: folder / name for name in recipes}
        for seed, (name, options) in enumerate(recipes.items()):
            save_adapter(self.make(), self.folders[name], seed, **options)
            self.model.load_adapter(self.folders[name], name, is_trainable=name != "frozen")

    def loss(self, rows=slice(None)):
        inputs = {key: each[rows] for key, each in self.inputs.items()}
        return loss_of(self.model(**inputs, adapter_names=NAMES[rows]).logits, rows)

    def check(self, tolerance=1e-4):
        for name in "ab":
            rows = [row for row, each in enumerate(NAMES) if each == name]
            inputs = {key: each[rows] for key, each in self.inputs.items()}
            expected = peft_gradients(self.make, self.folders[name], inputs, rows)
            ours = gradients_of(self.model, name)
            # A small gradient can be what is left of large terms, and then has their rounding.
            rounding = torch.finfo().eps * max(each.norm() for each in expected.values())
            for key, grad in expected.items():
                assert ours[key].dtype == torch.float32
                assert (ours[key] - grad).norm() <= tolerance * grad.norm() + rounding, key
            assert len(self.model.adapter_parameters(name)) == len(expected)
        assert all(each.grad is None for each in self.model.parameters())


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True, "rank_pattern": {"k_proj": 20}}),
        ("llama", {"target_modules": ["lm_head", "up_proj"]}),
        ("qwen2", {"use_dora": True}),  # it has biases
        ("gpt2", {"use_dora": True}),
        ("qwen3_5", {}),
        ("vit", ATTENTION),
        ("opt", ATTENTION),  # it flattens its rows
        ("qwen3_moe", EXPERTS),
        ("qwen3_moe", ATTENTION | {"target_parameters": ["mlp.gate.weight"]}),
        ("mixtral", ATTENTION),
        ("gpt_oss", EXPERTS),
    ],
    ids=str,
)
def test_each_row_trains_its_own_adapter(architecture, recipe, tmp_path):
    case = Case(tmp_path, architecture, recipe)
    case.loss().backward()
    case.check()


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "phi3"])
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 50}])
def test_the_models_own_loss_on_padded_rows(architecture, options, tmp_path):
    folder = save_adapter(tiny_model(architecture), tmp_path)
    model = MultiLoraModel(tiny_model(architecture))
    model.load_adapter(folder, "a", is_trainable=True)
    eager = tiny_model(architecture, attn_implementation="eager")
    theirs = peft.PeftModel.from_pretrained(eager, folder, is_trainable=True)
    ids, mask = torch.randint(3, 90, (3, 20)), torch.ones(3, 20, dtype=torch.long)
    mask[0, :7] = mask[1, 15:] = 0
    labels = ids.where(mask.bool() & mask.roll(1, 1).bool(), -100)
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels} | options
    loss, expected = model(**inputs, adapter_names=["a"] * 3).loss, theirs(**inputs).loss
    torch.testing.assert_close(loss, expected)
    ops = op_counts(loss.backward)
    assert {"row_attention_gradients", "rms_norm_gradient", "cross_entropy_gradient"} <= set(ops)
    expected.backward()
    grads = {name: each.grad for name, each in theirs.named_parameters() if each.requires_grad}
    for (path, part), ours in gradients_of(model, "a").items():
        assert (ours - by_module(grads)[path][part]).norm() <= 1e-4 * ours.norm()
    for bad in (-1, 1000):
        with pytest.raises((IndexError, RuntimeError), match=f"arget {bad} is out"):
            model(ids, labels=torch.full_like(ids, bad), adapter_names=["a"] * 3)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_tower_trains_each_rows_adapter_on_its_own_images(checkpointing, tmp_path):
    make, names = partial(multimodal_model, "llava"), "ab"
    model, inputs = MultiLoraModel(make()), multimodal_inputs("llava", [2, 1])
    for seed, name in enumerate(names):
        save_adapter(make(), tmp_path / name, seed, **ATTENTION)
        model.load_adapter(tmp_path / name, name, is_trainable=True)
    if checkpointing:
        model.train().model.gradient_checkpointing_enable()
    loss_of(model(**inputs, adapter_names=[*names]).logits, [0, 1]).backward()
    for row, images in enumerate([slice(0, 2), slice(2, 3)]):
        own = {
            key: each[images if key == "pixel_values" else [row]] for key, each in inputs.items()
        }
        expected = peft_gradients(make, tmp_path / names[row], own, [row])
        ours = {k: grad for k, grad in gradients_of(model, names[row]).items() if grad is not None}
        assert any("vision" in path for path, _ in ours)
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("frozen", [{"use_dora": True}, ATTENTION | {"modules_to_save": ["norm"]}])
def test_beside_a_frozen_adapter_of_another_kind(frozen, tmp_path):
    case = Case(tmp_path, "llama", {}, frozen=frozen)
    case.loss().backward()
    case.check()


@pytest.mark.parametrize("autocast", [False, True])
def test_parameters_stay_in_fp32_under_bf16(autocast, tmp_path):
    model = MultiLoraModel(tiny_model("llama", torch.float32 if autocast else torch.bfloat16))
    case = Case(tmp_path, "llama", {}, model=model)
    with torch.autocast("cpu", enabled=autocast):
        loss = case.loss()
    loss.backward()
    case.check(tolerance=0.1)


@pytest.mark.parametrize(
    ("architecture", "recipe"), [("qwen2", {"use_dora": True}), ("mixtral", EXPERTS)]
)
@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_through_packed_weights(architecture, recipe, quantize, tmp_path):
    tiny_model(architecture, intermediate_size=64).save_pretrained(tmp_path / "model")
    model = MultiLoraModel.from_pretrained(tmp_path / "model", quantize=quantize)

    def dense():
        floats = tiny_model(architecture, intermediate_size=64)
        floats.load_state_dict(model.model.state_dict())
        return floats

    case = Case(tmp_path, architecture, recipe, dense, model)
    case.loss().backward()
    case.check()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(
    ("architecture", "recipe"), [("qwen2", {"use_dora": True}), ("mixtral", EXPERTS)]
)
def test_checkpointing_with_two_calls_in_one_backward(
    architecture, recipe, use_reentrant, tmp_path
):
    case, runs = Case(tmp_path, architecture, recipe), []
    case.model.model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    case.model.train()
    loss = case.loss(slice(0, 2)) + case.loss(slice(2, None))
    case.model.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    loss.backward()
    assert len(runs) == 2
    case.check()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(("architecture", "recipe"), [("llama", {}), ("mixtral", EXPERTS)])
def test_a_checkpoint_that_cannot_be_followed_is_refused(
    architecture, recipe, use_reentrant, tmp_path
):
    case = Case(tmp_path, architecture, recipe)
    mlp = case.model.model.model.layers[1].mlp
    mlp.forward = partial(checkpoint, mlp.forward, use_reentrant=use_reentrant)
    with pytest.raises(Ctx2LoraError, match="gradient_checkpointing_enable"):
        case.loss().backward()


def test_gradients_accumulate_while_the_pool_changes(tmp_path):
    """The pool grows, and adapters are replaced, between a forward pass and its backward pass."""
    case = Case(tmp_path, "llama", {})
    case.loss(slice(0, 1)).backward()
    loss = case.loss(slice(1, None))
    case.model.delete_adapter("frozen")
    for number in range(8):
        case.model.load_adapter(case.folders["b"], f"other{number % 3}")
    loss.backward()
    case.check()


@pytest.mark.parametrize("use_reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("architecture", "recipe"), [("qwen2", {"use_dora": True}), ("mixtral", EXPERTS)]
)
def test_a_backward_pass_has_the_weights_of_its_call(architecture, recipe, use_reentrant, tmp_path):
    case, sizes = Case(tmp_path, architecture, recipe), []
    if use_reentrant is not None:
        case.model.train().model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    with saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t.detach().clone(), lambda t: t):
        loss = case.loss()
    assert len(case.model.runtime.pool.view([]).factors[0]) not in sizes
    for _ in range(3):
        with torch.no_grad():
            torch._foreach_mul_(case.model.adapter_parameters("a"), 1.5)
            case.loss()
    loss.backward(retain_graph=True)
    case.model.zero_grad()
    loss.backward()
    case.check()


def test_a_checkpoint_follows_a_new_wrapper_and_refuses_an_unpatched_model(tmp_path):
    old = Case(tmp_path / "old", "llama", {})
    old.model.train().model.gradient_checkpointing_enable({"use_reentrant": True})
    loss = old.loss()
    unpatch(old.model.model)
    with pytest.raises(Ctx2LoraError, match="unpatched before the backward pass"):
        loss.backward()
    case = Case(tmp_path, "llama", {}, model=MultiLoraModel(old.model.model))
    case.loss().backward()
    case.check()


def test_a_copy_of_the_model_trains_its_own_parameters(tmp_path):
    case = Case(tmp_path, "qwen2", {"use_dora": True})
    first, case.model = case.model, copy.deepcopy(case.model)
    case.loss().backward()
    case.check()
    assert all(each.grad is None for each in first.adapter_parameters("a"))


def test_only_a_batch_with_a_trainable_adapter_has_gradients(tmp_path):
    case = Case(tmp_path, "llama", {})
    ids = case.inputs["input_ids"][:2]
    assert not case.model(ids, adapter_names=["frozen", None]).logits.requires_grad
    with torch.no_grad():
        assert not case.model(ids, adapter_names=["a", {"a": 0.5, "b": 1}]).logits.requires_grad
    with pytest.raises(Ctx2LoraError, match="a mixture passes no gradients to 'a'"):
        case.model(ids, adapter_names=["b", {"a": 0.5, "frozen": 1}])
    case.model(ids, adapter_names=["a", "frozen"]).logits.sum().backward()
    assert all(each.grad is None for each in case.model.adapter_parameters("b"))
