"""The state around a call: threads, failures, patching, and models that rearrange their batch."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from tiny_models import (
    assert_same_logits,
    expected_logits,
    forward_inputs,
    op_counts,
    oracle,
    save_adapter,
    tiny_model,
    word_tokenizer,
)

import ctx2lora
from ctx2lora import Ctx2LoraError, MultiLoraModel

INPUTS = forward_inputs("llama", 2)


def test_two_threads_in_step_keep_their_own_adapters(served):
    s, barrier = served("llama"), threading.Barrier(2, timeout=30)
    for module in s.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda *_: (barrier.wait(), None)[1])
    batches = [["plain", None], ["rslora", "patterns"]]
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda names: s.model(**INPUTS, adapter_names=names), batches))
    for names, result in zip(batches, results, strict=True):
        assert_same_logits(result.logits, s.expected(names, INPUTS))


def test_a_running_call_keeps_an_adapter_that_is_deleted_or_replaced(served, monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.lora.arena.MIN_GROWN_BYTES", 0)
    s = served("llama")

    def churn(*_):
        s.model.delete_adapter("plain")
        for name in [
            "rslora",
            *"abcdefgh",
        ]:  # reuses the space if it was freed, then grows the pool
            s.model.load_adapter(s.folders["patterns"], name)

    hook = s.model.model.model.layers[1].register_forward_pre_hook(churn)
    names = ["plain", "rslora"]
    assert_same_logits(s.model(**INPUTS, adapter_names=names).logits, s.expected(names, INPUTS))
    hook.remove()
    expected = s.expected(["patterns", "subset"], INPUTS)
    assert_same_logits(s.model(**INPUTS, adapter_names=["rslora", "subset"]).logits, expected)


def test_a_failed_call_leaves_nothing_behind(adapter_folders):
    folders = adapter_folders("llama")
    model = MultiLoraModel(tiny_model("llama"), pool_bytes=20_000)  # room for one adapter
    model.load_adapter(folders["plain"], "plain")
    hook = model.model.model.layers[1].self_attn.k_proj.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(**INPUTS, adapter_names=["plain", None])
    hook.remove()
    with pytest.raises(Ctx2LoraError, match="no adapter is named 'gone'; there are: 'plain'"):
        model(**INPUTS, adapter_names=["plain", "gone"])
    with torch.no_grad():
        assert_same_logits(model.model(**INPUTS).logits, tiny_model("llama")(**INPUTS).logits)

    model.load_adapter(folders["plain"], "second")  # which it could not, were the first in use
    assert model.loaded_adapters == ("second",)


def test_another_model_called_meanwhile_is_not_adapted(served):
    s, other, seen = served("llama"), served("llama").model.model, []
    s.model.model.lm_head.register_forward_hook(lambda *_: seen.append(other(**INPUTS).logits))
    s.model(**INPUTS, adapter_names=["plain", "rslora"])
    assert_same_logits(seen[0], s.expected([None, None], INPUTS))


@pytest.mark.parametrize(
    "names", [["plain"], ["plain"] * 4, "ab", ["plain", 3], ["plain", ""], iter("ab")]
)
def test_names_must_match_the_rows(served, names):
    with pytest.raises(Ctx2LoraError, match="adapter_names"):
        served("llama").model(**INPUTS, adapter_names=names)


def test_shared_inputs_share_a_call_and_bare_batches_skip_lora(served):
    model = served("llama").model
    model(**INPUTS, adapter_names=["plain", None])  # the first call probes the model
    adapted = op_counts(lambda: model(**INPUTS, adapter_names=["plain", None]))
    others = {"rms_norm": 5}
    assert adapted == {"lora_linear": 2 * 4, "linear": 1} | others
    assert op_counts(lambda: model(**INPUTS, adapter_names=[None, None])) == {
        "linear": 9,
        **others,
    }


def test_a_hook_that_changes_one_siblings_input_is_honoured(served):
    def hooked():
        model = tiny_model("llama")
        model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, x: x[0] * 2)
        return model

    s, names = served("llama", hooked()), ["rslora", "subset"]
    assert_same_logits(
        s.model(**INPUTS, adapter_names=names).logits,
        expected_logits(hooked, s.folders, names, INPUTS),
    )


def test_patch_changes_no_result_and_unpatch_undoes_it():
    model = tiny_model("gpt2")
    keys, attributes = list(model.state_dict()), [set(vars(m)) for m in model.modules()]
    with torch.no_grad():
        expected = model(**INPUTS).logits
        ctx2lora.patch(model)
        ctx2lora.patch(model)
        for patched in (model, copy.deepcopy(model)):
            assert op_counts(lambda m=patched: m(**INPUTS)) == {"linear": 9}
            assert_same_logits(patched(**INPUTS).logits, expected)
        assert list(model.state_dict()) == keys
        ctx2lora.unpatch(model)
        assert [set(vars(m)) for m in model.modules()] == attributes
        assert torch.equal(model(**INPUTS).logits, expected)


def test_a_copy_of_a_patched_model_uses_its_own_weights():
    model = tiny_model("llama")
    ctx2lora.patch(model)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        twin.lm_head.weight.zero_()
        assert not twin(**INPUTS).logits.any()
        ctx2lora.unpatch(twin)
        assert op_counts(lambda: twin(**INPUTS)) == {}


def test_a_patched_model_still_trains():
    models = [tiny_model("llama"), tiny_model("llama")]
    ctx2lora.patch(models[0])
    for model in models:
        model(**INPUTS, labels=INPUTS["input_ids"]).loss.backward()
    for ours, stock in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(ours.grad, stock.grad)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (ctx2lora.unpatch, "was unpatched"),
        (lambda m: setattr(m, "lm_head", torch.nn.Linear(32, 97)), "lm_head was replaced"),
    ],
)
def test_a_wrapper_notices_when_its_layers_are_gone(served, change, message):
    s = served("llama")
    change(s.model.model)
    with pytest.raises(Ctx2LoraError, match=message):
        s.model(**INPUTS, adapter_names=["plain", None])
    assert served("llama", s.model.model).model(**INPUTS, adapter_names=["plain", None])


def test_made_in_inference_mode_and_used_outside(served):
    model = tiny_model("llama")
    with torch.inference_mode():
        s = served("llama", model, pool_bytes=1 << 20)
    s.model.load_adapter(s.folders["plain"], "later")
    assert_same_logits(
        s.model(**INPUTS, adapter_names=["later", None]).logits, s.expected(["plain", None], INPUTS)
    )


def test_models_that_cannot_be_wrapped(tmp_path):
    sharded = tiny_model("llama")
    sharded._tp_size = 2
    with pytest.raises(Ctx2LoraError, match="tensor-parallel"):
        MultiLoraModel(sharded)
    with pytest.raises(Ctx2LoraError, match="holds PEFT adapters"):
        MultiLoraModel(peft.get_peft_model(tiny_model("llama"), peft.LoraConfig()))
    with pytest.raises(Ctx2LoraError, match="cannot load the model"):
        MultiLoraModel.from_pretrained(tmp_path)


def test_remote_code_does_not_run_by_default(tmp_path):
    config = transformers.PreTrainedConfig(auto_map={"AutoConfig": "custom.Config"}).to_json_string(
        use_diff=False
    )
    (tmp_path / "config.json").write_text(
        config.replace('"model_type": ""', '"model_type": "custom"')
    )
    (tmp_path / "custom.py").write_text("raise SystemExit")
    with pytest.raises(Ctx2LoraError, match="custom code"):
        MultiLoraModel.from_pretrained(tmp_path)


def test_paged_generation_is_refused_rather_than_run_bare(served):
    with pytest.raises(Ctx2LoraError, match="paged"):
        served("llama").model.generate(
            **INPUTS, adapter_names=["plain", None], cache_implementation="paged"
        )


def test_overlapping_patches_are_refused(served):
    s = served("mixtral")
    for overlapping in (s.model, s.model.model.model, s.model.model.model.layers[0].mlp.experts):
        with pytest.raises(Ctx2LoraError, match="patched already"):
            ctx2lora.patch(overlapping)
    names = ["plain", None]
    assert_same_logits(s.model(**INPUTS, adapter_names=names).logits, s.expected(names, INPUTS))


@pytest.mark.parametrize("name", ["q_proj", "v_proj", "up_proj"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_hook_may_change_a_shared_input_in_place(served, name, mode):
    def triple(module, args, *_):
        args[0].data.mul_(3)

    def hooked(model):
        for path, module in model.named_modules():
            if path.endswith(name):
                module.register_forward_pre_hook(triple)
                module.register_forward_hook(triple)
        return model

    s = served("llama")
    with mode():
        logits = hooked(s.model)(**INPUTS, adapter_names=["plain", None]).logits
        for row, folder in enumerate([s.folders["plain"], None]):
            expected = hooked(oracle(tiny_model("llama"), folder))(**INPUTS).logits
            assert_same_logits(logits[row], expected[row])


def test_a_model_may_change_a_shared_input_in_place():
    class Block(torch.nn.ModuleDict):
        def forward(self, x):
            return self["q"](x) + self["k"](x.mul_(2))

    block, x = Block({name: torch.nn.Linear(8, 8) for name in "qk"}), torch.randn(2, 8)
    expected = block(x.clone()).detach()
    assert_same_logits(MultiLoraModel(block)(x), expected)


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "gpt2"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_the_adapters_and_shares_nothing(served, architecture, duplicate, tmp_path):
    s, names = served(architecture, pool_bytes=1 << 20), ["tables", "rslora", "plain"]
    table = "wte" if architecture == "gpt2" else "embed_tokens"
    folder = save_adapter(tiny_model(architecture), tmp_path, target_modules=[table])
    s.model.load_adapter(ctx2lora.Adapter.load(folder), "tables")
    s.model.register_adapter(s.folders["rslora"], "rslora")
    inputs = forward_inputs(architecture, 3)
    expected = expected_logits(
        lambda: tiny_model(architecture), s.folders | {"tables": folder}, names, inputs
    )
    tokens = s.model.generate(**inputs, adapter_names=["plain"] * 3, max_new_tokens=2)
    twin = duplicate(s.model)
    s.model.load_adapter(s.folders["subset"], "plain")
    ctx2lora.unpatch(s.model.model)
    for parameter in s.model.parameters():
        parameter.data.zero_()
    assert_same_logits(twin(**inputs, adapter_names=names).logits, expected)
    assert twin.generate(**inputs, adapter_names=["plain"] * 3, max_new_tokens=2).equal(tokens)
    # With gradients, each layer takes the forward that it had before it was patched.
    assert_same_logits(twin.model(**inputs).logits, tiny_model(architecture)(**inputs).logits)


def test_pipelines_take_the_wrapper(served):
    def text(model, **options):
        run = transformers.pipeline("text-generation", model, tokenizer=word_tokenizer())
        return run("w11 w12 w13", max_new_tokens=6, do_sample=False, **options)

    s = served("llama")
    expected = text(oracle(tiny_model("llama"), s.folders["plain"]))
    assert text(s.model, adapter_names=["plain"]) == expected != text(s.model)
    s.model.generation_config = transformers.GenerationConfig(max_new_tokens=2)
    assert s.model.generate(torch.tensor([[5]])).shape == (1, 3)
    assert not hasattr(s.model, "get_decoder")  # it would run with no adapter


def test_a_missing_folder_or_an_adapter_is_not_a_model(served, tmp_path):
    for missing in (tmp_path / "gone", "./models/gone", "~/gone"):
        with pytest.raises(Ctx2LoraError, match=r"gone: no such folder$"):
            MultiLoraModel.from_pretrained(missing)
    model = tiny_model("llama")
    model.name_or_path = "someone/base"
    with pytest.raises(Ctx2LoraError, match=r"is an adapter, not a model.*'someone/base'"):
        MultiLoraModel.from_pretrained(save_adapter(model, tmp_path, saves_tables=False))


def test_a_damaged_model_is_named(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(Ctx2LoraError, match="cannot load the model"):
        MultiLoraModel.from_pretrained(tmp_path)


def test_a_name_is_not_a_model():
    with pytest.raises(Ctx2LoraError, match="use from_pretrained"):
        MultiLoraModel("gpt2")
