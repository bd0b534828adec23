"""An adapter is applied, or there is a message. It never does nothing in silence."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from multimodal_models import CLIP
from tiny_models import (
    DECODER,
    assert_same_logits,
    forward_inputs,
    oracle,
    save_adapter,
    tiny_model,
    word_tokenizer,
)
from torch import nn

from ctx2lora import Adapter, Ctx2LoraError, Engine, MultiLoraModel

IDS = forward_inputs("llama", 2)["input_ids"]
X = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))


def wrapped(model, folder):
    model = MultiLoraModel(model)
    model.load_adapter(folder, "a")
    return model


def apply_weight(layer, x):
    return F.linear(x, layer.weight)


class Reader(nn.Module):
    """It reads `k` beside a sibling that it calls, and a table. It never uses `unused`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.table = nn.Embedding(3, 8)

    def forward(self, *xs):
        x = xs[0].to(self.unused.weight.dtype)
        return self.q(x) + apply_weight(self.k, x) + self.table.weight


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()


@pytest.mark.parametrize("names", [["a", "a"], [None, "a"]])
@pytest.mark.parametrize(
    ("make", "layer"), [(Reader, "k"), (Reader, "table"), (encoder_layer, "linear1")]
)
def test_a_layer_that_is_read_and_not_called(make, layer, names, tmp_path):
    model = wrapped(make(), save_adapter(make(), tmp_path, target_modules=[layer]))
    with pytest.raises(Ctx2LoraError, match=f"{layer}: the model uses .* without calling"):
        model(X, adapter_names=names)


def test_a_layer_that_is_not_used_at_all_is_no_fault(tmp_path):
    folder = save_adapter(Reader(), tmp_path, target_modules=["q", "unused"])
    output = wrapped(Reader(), folder)(X, adapter_names=[None, "a"])
    assert_same_logits(output[1], oracle(Reader(), folder).merge_and_unload()(X)[1].detach())


def test_mambas_time_step_may_be_adapted_only_as_training_leaves_it(tmp_path):
    config = peft.LoraConfig(target_modules=["x_proj", "dt_proj"])
    trained = peft.get_peft_model(tiny_model("mamba"), config)
    trained(IDS, labels=IDS).loss.backward()
    torch.optim.Adam(trained.parameters(), 0.1).step()
    trained.save_pretrained(tmp_path)
    model = wrapped(tiny_model("mamba"), tmp_path)
    expected = trained.merge_and_unload()(IDS).logits.detach()
    assert_same_logits(model(IDS, adapter_names=["a", "a"]).logits, expected)

    model.load_adapter(save_adapter(tiny_model("mamba"), tmp_path, target_modules=["dt_proj"]), "b")
    with pytest.warns(UserWarning, match="without calling"):
        done = Engine(model).generate([[5, 6]] * 2, ["a", "b"], max_new_tokens=2, ignore_eos=True)
    assert [each.finish_reason for each in done] == ["length", "error"]


def test_names_on_the_inner_model_are_refused():
    config = hf.CLIPConfig(text_config=dict(DECODER), vision_config=dict(CLIP))
    clip, llama, roberta = (
        MultiLoraModel(each).model
        for each in (hf.CLIPModel(config), tiny_model("llama"), tiny_model("roberta"))
    )
    for call in (llama, llama.forward, llama.model.forward, roberta.roberta.forward):
        with pytest.raises(Ctx2LoraError, match="adapter_names went to the model inside"):
            call(IDS, adapter_names=["a", None])
    with pytest.raises(Ctx2LoraError, match="adapter_names"):
        clip.get_image_features(torch.randn(2, 3, 8, 8), adapter_names=["a", None])
    with pytest.raises(ValueError, match="adapter_names"):
        llama.generate(IDS, adapter_names=["a", None])
    features = hf.pipeline("feature-extraction", llama, tokenizer=word_tokenizer())
    with pytest.raises(Ctx2LoraError, match="adapter_names"):
        features("w11", adapter_names=["a"])


@pytest.mark.parametrize(
    ("task", "architecture"), [("feature-extraction", "llama"), ("text-classification", "roberta")]
)
def test_a_pipeline_that_does_not_generate_applies_the_names(served, task, architecture):
    def pipeline(model, **options):
        return hf.pipeline(task, model, tokenizer=word_tokenizer(), **options)

    def number(results):
        (result,) = results
        return result["score"] if isinstance(result, dict) else torch.tensor(result).sum().item()

    s, text = served(architecture), "w11 w12"
    merged = oracle(tiny_model(architecture), s.folders["plain"]).merge_and_unload()
    adapted, bare = (number(pipeline(each)(text)) for each in (merged, tiny_model(architecture)))
    ours = pipeline(s.model)
    lazy = ours((each for each in [text]), adapter_names=["plain"])
    assert number(ours(text)) == pytest.approx(bare, rel=1e-4) != adapted
    assert number(ours(text, adapter_names=["plain"])) == pytest.approx(adapted, rel=1e-4)
    assert number(lazy) == pytest.approx(adapted, rel=1e-4)
    bound = pipeline(s.model, adapter_names=["plain"])
    assert number(bound(text)) == pytest.approx(adapted, rel=1e-4)


def test_names_for_texts_do_not_go_to_the_labels_of_one_text(served):
    s, tokenizer = served("roberta"), word_tokenizer()
    tokenizer.pad_token = "w0"
    merged = oracle(tiny_model("roberta"), s.folders["plain"]).merge_and_unload()
    ours, theirs = (
        hf.pipeline("zero-shot-classification", model, tokenizer=tokenizer, batch_size=2)
        for model in (s.model, merged)
    )
    texts, labels = ["w11 w12", "w13"], ["w20", "w21"]
    with pytest.raises(Ctx2LoraError, match="several rows of one input"):
        ours(texts, labels, adapter_names=["plain", None])
    scores = ours(texts, labels, adapter_names=["plain", "plain"])[1]["scores"]
    assert scores == pytest.approx(theirs(texts, labels)[1]["scores"], rel=1e-4)


def test_a_class_whose_forward_is_replaced_later_is_noticed(served, monkeypatch):
    model = served("llama").model
    monkeypatch.setattr(type(model.model.model.norm), "forward", lambda _, x: x)
    with pytest.raises(Ctx2LoraError, match="forward of LlamaRMSNorm was replaced"):
        model(IDS)


@pytest.mark.parametrize(
    ("trained_on", "loaded", "is_noted"),
    [
        ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B-Instruct", True),
        ("Qwen/Qwen2.5-7B", "/hub/models--Qwen--Qwen2.5-Coder-7B/snapshots/0a1b", True),
        ("mistralai/Mistral-7B-v0.1", "mistralai/Mistral-7B-v0.2", True),
        ("unsloth/Meta-Llama-3.1-8B-bnb-4bit", "meta-llama/Llama-3.1-8B", False),
        ("meta-llama/Llama-2-7b-hf", "TheBloke/Llama-2-7B-GPTQ", False),
        ("Qwen/Qwen3-4B", "Qwen/Qwen3-4B-GGUF/Qwen3-4B-Q4_K_M.gguf", False),
        ("/data/models/mine", "Qwen/Qwen3-4B", False),
        (None, "Qwen/Qwen3-4B", False),
    ],
)
def test_an_adapter_for_another_hub_model_is_noted(trained_on, loaded, is_noted, tmp_path, caplog):
    config = save_adapter(tiny_model("llama"), tmp_path) / "adapter_config.json"
    fields = json.loads(config.read_text()) | {"base_model_name_or_path": trained_on}
    config.write_text(json.dumps(fields))
    model = tiny_model("llama")
    model.name_or_path = loaded
    wrapped(model, tmp_path).load_adapter(tmp_path, "b")
    assert caplog.text.count(f"trained on {trained_on}") == is_noted


def test_a_classifiers_adapter_names_the_class_to_load(tmp_path):
    classifier = hf.LlamaForSequenceClassification(hf.LlamaConfig(**DECODER))
    folder = save_adapter(classifier, tmp_path, task_type="SEQ_CLS")
    with pytest.raises(Ctx2LoraError, match=r"classifier's.*AutoModelForSequenceClassification"):
        wrapped(tiny_model("llama"), folder)


def test_a_save_sets_the_earlier_adapters_text_files_aside(tmp_path):
    plain, own, target = (save_adapter(tiny_model("llama"), tmp_path / name) for name in "abc")
    for folder in (own, target):
        (folder / "chat_template.jinja").write_text(folder.name)
    (target / "generation_config.json").write_text("{}")
    (target / "notes.txt").write_text("mine")
    with pytest.warns(UserWarning, match="chat_template.jinja, generation_config.json moved"):
        Adapter.load(own).save(target)
    Adapter.load(own).save(target)
    with pytest.warns(UserWarning, match="superseded-2"):
        Adapter.load(plain).save(target)
    files = (path for path in target.rglob("*") if path.suffix in (".jinja", ".txt", ".json"))
    texts = {str(path.relative_to(target)): path.read_text() for path in files}
    del texts["adapter_config.json"]
    assert texts == {
        "notes.txt": "mine",
        "superseded-1/chat_template.jinja": "c",
        "superseded-1/generation_config.json": "{}",
        "superseded-2/chat_template.jinja": "b",
    }


def test_a_save_keeps_a_tokenizer_that_belongs_to_no_adapter(tmp_path):
    adapter = Adapter.load(save_adapter(tiny_model("llama"), tmp_path / "a"))
    word_tokenizer().save_pretrained(target := tmp_path / "b")
    adapter.save(target)
    tiny_model("llama").config.save_pretrained(target)  # it is a whole model's from now on
    adapter.save(target)
    assert (target / "tokenizer.json").exists()


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model.load_adapter({"weight": x}, "a"),
        lambda model, x: model.load_adapter("a", {"weight": x}),
        lambda model, x: model.load_adapter("a/b", "a", revision=x),
        lambda model, x: model.load_adapter("x" * 100_000, "a"),
        lambda model, x: model.delete_adapter(x),
        lambda model, x: model(IDS, adapter_names=[x, x]),
        lambda model, x: model(IDS, adapter_names=[{"a": x}, None]),
        lambda model, x: model(IDS, adapter_names=["x" * 100_000, None]),
        lambda model, x: Adapter.load(model.state_dict()),
    ],
)
def test_messages_are_short_and_hold_no_tensors(call):
    with pytest.raises(Ctx2LoraError) as caught:
        call(MultiLoraModel(tiny_model("llama")), torch.full((30, 30), 0.4321))
    assert len(str(caught.value)) < 1100
    assert "0.4321" not in str(caught.value)
    assert "tensor(" not in str(caught.value)
