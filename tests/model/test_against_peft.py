import pytest
import torch
import transformers
from tiny_models import (
    assert_same_logits,
    expected_logits,
    forward_inputs,
    oracle,
    save_adapter,
    tiny_inputs,
    tiny_model,
)

from ctx2lora import Adapter, MultiLoraModel
from ctx2lora_kernels.testing.cases import relative_error

NAMES = ["rslora", None, "plain", "subset", "patterns", "plain"]


@pytest.mark.parametrize(
    "architecture", ["llama", "qwen3", "gemma2", "gpt2", "t5", "vit", "opt", "falcon"]
)
def test_mixed_batch(served, architecture):
    s, inputs = served(architecture), forward_inputs(architecture, len(NAMES))
    expected = s.expected(NAMES, inputs)
    for _ in range(2):  # the first call may dissolve groups of projections
        assert_same_logits(s.model(**inputs, adapter_names=NAMES).logits, expected)
    bare = s.model(**inputs).logits
    changes = [relative_error(a, b) for a, b in zip(bare, expected, strict=True)]
    assert [change > 0.005 for change in changes] == [name is not None for name in NAMES]


@pytest.mark.parametrize(
    "names", [["plain"] * 3, [None, "__base__", None], ["subset", "__base__", "subset"]]
)
def test_few_adapters(served, names):
    s, inputs = served("llama"), forward_inputs("llama", 3)
    assert_same_logits(s.model(**inputs, adapter_names=names).logits, s.expected(names, inputs))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"num_beams": 4, "num_return_sequences": 2},
        {"generation_config": transformers.GenerationConfig(num_beams=2)},
        {"do_sample": True},
        {"do_sample": True, "num_return_sequences": 3, "temperature": 0.7},
    ],
    ids=["greedy", "beams", "beams returned", "beams in config", "sampled", "samples returned"],
)
def test_generate(served, architecture, options):
    s, inputs = served(architecture), tiny_inputs(architecture, len(NAMES))

    def generate(model, **names):
        torch.manual_seed(5)  # a row's draws depend on its place in the batch alone
        out = model.generate(**inputs, **names, **options, min_new_tokens=6, max_new_tokens=6)
        return out.unflatten(0, (len(NAMES), -1))

    alone = {
        name: generate(oracle(tiny_model(architecture), s.folders.get(name))) for name in set(NAMES)
    }
    expected = torch.stack([alone[name][row] for row, name in enumerate(NAMES)])
    assert not torch.equal(expected, alone[None])
    assert torch.equal(generate(s.model, adapter_names=NAMES), expected)


def test_adapter_on_the_output_head(tmp_path):
    folders = {"head": save_adapter(tiny_model("llama"), tmp_path, target_modules=["lm_head"])}
    model, inputs = MultiLoraModel(tiny_model("llama")), forward_inputs("llama", 2)
    model.load_adapter(tmp_path, "head")
    expected = expected_logits(lambda: tiny_model("llama"), folders, [None, "head"], inputs)
    assert_same_logits(
        model(**inputs, adapter_names=[None, "head"], logits_to_keep=2).logits, expected[:, -2:]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("adapter_dtype", [None, torch.float32], ids=str)
def test_half_precision_error_is_within_pefts(served, dtype, adapter_dtype):
    s = served("llama", tiny_model("llama", dtype), adapter_dtype=adapter_dtype)
    names = NAMES * 4
    inputs = forward_inputs("llama", len(names))
    real = inputs["attention_mask"].bool()
    exact = expected_logits(lambda: tiny_model("llama", dtype).double(), s.folders, names, inputs)
    peft = expected_logits(lambda: tiny_model("llama", dtype), s.folders, names, inputs)
    ours = s.model(**inputs, adapter_names=names).logits
    assert ours.dtype == dtype
    assert relative_error(ours[real], exact[real]) <= 1.5 * relative_error(peft[real], exact[real])


def test_autocast(served):
    s, inputs = served("llama"), forward_inputs("llama", len(NAMES))
    with torch.autocast("cpu", torch.bfloat16):
        ours, bare = s.model(**inputs, adapter_names=NAMES).logits, s.model(**inputs).logits
        peft = s.expected(NAMES, inputs)
    assert ours.dtype == torch.bfloat16
    exact = s.expected(NAMES, inputs)
    for row, real in enumerate(inputs["attention_mask"].bool()):
        errors = [relative_error(each[row, real], exact[row, real]) for each in (ours, peft, bare)]
        our_error, peft_error, effect_of_the_adapter = errors
        assert our_error <= 1.5 * peft_error
        assert NAMES[row] is None or effect_of_the_adapter > 3 * peft_error


def test_a_saved_adapter_is_the_same_to_peft(served, tmp_path):
    s, inputs = served("llama"), forward_inputs("llama", 1)
    Adapter.load(s.folders["patterns"]).save(tmp_path / "new folder")
    again = expected_logits(
        lambda: tiny_model("llama"), {"x": tmp_path / "new folder"}, ["x"], inputs
    )
    assert torch.equal(again, s.expected(["patterns"], inputs))


def test_a_model_offloaded_by_device_map(served, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path
    )
    s, inputs = served("llama", model), forward_inputs("llama", len(NAMES))
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    assert_same_logits(s.model(**inputs, adapter_names=NAMES).logits, s.expected(NAMES, inputs))


@pytest.mark.parametrize("architecture", ["llama", "t5", "vit"])
def test_from_pretrained_finds_the_class(architecture, tmp_path):
    saved = tiny_model(architecture)
    saved.save_pretrained(tmp_path)
    model = MultiLoraModel.from_pretrained(tmp_path, dtype=torch.bfloat16, pool_bytes=1 << 20)
    assert (type(model.model), model.dtype) == (type(saved), torch.bfloat16)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_other_back_ends(served, backend, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    s, inputs = served("llama"), forward_inputs("llama", len(NAMES))
    monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", backend)
    logits = s.model.to(device)(
        **{k: v.to(device) for k, v in inputs.items()}, adapter_names=NAMES
    ).logits
    assert_same_logits(logits[:, -1].cpu(), s.expected(NAMES, inputs)[:, -1])
