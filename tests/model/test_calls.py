"""The state around a call: threads, failures, patching, and models that rearrange their batch."""

import copy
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
    save_adapter,
    tiny_model,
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
    monkeypatch.setattr("ctx2lora.adapters.arena.MIN_GROWN_BYTES", 0)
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
    adapted = op_counts(lambda: model(**INPUTS, adapter_names=["plain", None]))
    others = {"rms_norm": 5, "rotary": 4, "swiglu": 2}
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


@pytest.mark.parametrize("length", [2, 3, 4])
def test_a_model_that_puts_time_first_refuses_mixed_batches(tmp_path, length):
    folders = {"a": save_adapter(tiny_model("xlnet"), tmp_path, target_modules=["layer_1"])}
    model, inputs = MultiLoraModel(tiny_model("xlnet")), forward_inputs("xlnet", 2, length)
    model.load_adapter(tmp_path, "a")
    with pytest.raises(Ctx2LoraError, match=r"layer_1 got an input of shape.*one adapter a call"):
        model(**inputs, adapter_names=["a", None])
    expected = expected_logits(lambda: tiny_model("xlnet"), folders, ["a", "a"], inputs)
    assert_same_logits(model(**inputs, adapter_names=["a", "a"]).logits, expected)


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


def test_an_image_never_gets_another_rows_adapter(tmp_path):
    def llava():
        vision = transformers.CLIPVisionConfig(
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=8,
            patch_size=8,
        )
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=tiny_model("llama").config, image_token_index=5
        )
        return transformers.LlavaForConditionalGeneration(config).eval()

    model = MultiLoraModel(llava())
    model.load_adapter(save_adapter(llava(), tmp_path, target_modules=["v_proj"]), "a")
    both_images_in_row_0 = {
        "input_ids": torch.tensor([[5, 5, 7], [7, 8, 9]]),
        "pixel_values": torch.randn(2, 3, 8, 8),
    }
    with pytest.raises(Ctx2LoraError, match=r"vision_tower.*one adapter a call"):
        model(**both_images_in_row_0, adapter_names=["a", None])


def test_a_damaged_model_is_named(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(Ctx2LoraError, match="cannot load the model"):
        MultiLoraModel.from_pretrained(tmp_path)


def test_a_name_is_not_a_model():
    with pytest.raises(Ctx2LoraError, match="use from_pretrained"):
        MultiLoraModel("gpt2")
