"""Two towers, windows, multiple choice and heads of several sizes, each in one pass."""

import copy

import pytest
import torch
import transformers as hf
from tiny_models import (
    VOCABULARY,
    assert_same_logits,
    forward_inputs,
    oracle,
    save_adapter,
    tiny_model,
    word_tokenizer,
)

from ctx2lora import Adapter, Ctx2LoraError, MultiLoraModel

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.15}
TEXT = SIZES | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TOWERS = {"text_config": TEXT, "vision_config": SIZES | {"image_size": 8, "patch_size": 4}}
WINDOWS = {"patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "fc1", "fc2"]


def ids(*shape):
    return {"input_ids": torch.randint(3, VOCABULARY, (3, *shape))}


def images(size, rows=3):
    return {"pixel_values": torch.randn(rows, 3, size, size)}


def mixed(base, folder, **recipe):
    folders = [save_adapter(copy.deepcopy(base), folder / str(n), n, **recipe) for n in (1, 2)]
    model = MultiLoraModel(copy.deepcopy(base.eval()))
    for number, each in enumerate(folders):
        model.load_adapter(each, str(number))
    return model, [oracle(copy.deepcopy(base), each) for each in (folders[0], None, folders[1])]


@torch.no_grad()
def check_one_pass(model, alone, inputs, fields=("logits",)):
    calls = []
    hook = model.model.register_forward_pre_hook(lambda *_: calls.append(1))
    output = model(**inputs, adapter_names=["0", None, "1"])
    hook.remove()
    assert calls == [1]
    for row, each in enumerate(alone):
        for field in fields:
            assert_same_logits(output[field][row], each(**inputs)[field][row])


@pytest.mark.parametrize(("kind", "targets"), [("clip", "all-linear"), ("siglip", PROJECTIONS)])
def test_two_towers(kind, targets, tmp_path):
    base = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **TOWERS))
    model, alone = mixed(base, tmp_path, target_modules=targets)
    check_one_pass(model, alone, ids(7) | images(8), ("image_embeds", "text_embeds"))


@pytest.mark.parametrize("count", [2, 4])
def test_images_that_belong_to_no_row_are_not_shared_out(count, tmp_path):
    model, _ = mixed(hf.CLIPModel(hf.CLIPConfig(**TOWERS)), tmp_path)
    texts = {"input_ids": ids(7)["input_ids"][:2]}
    with pytest.raises(Ctx2LoraError, match="cannot be divided among its rows"):
        model(**texts, **images(8, 2 * count), adapter_names=["0", "1"])


def test_siglips_pooling_head_may_have_the_factors_that_training_leaves(tmp_path):
    """PEFT adapts that `out_proj` along with the others, and never runs it."""
    base = hf.SiglipModel(hf.SiglipConfig(**TOWERS)).eval()
    folder = save_adapter(copy.deepcopy(base), tmp_path, target_modules=["q_proj", "out_proj"])
    model, adapter, inputs = MultiLoraModel(copy.deepcopy(base)), Adapter.load(folder), ids(7)
    with pytest.raises(Ctx2LoraError, match=r"head\.attention\.out_proj: .* without calling"):
        model.load_adapter(adapter, "a")
    adapter.modules["vision_model.head.attention.out_proj"]["lora_B.weight"].zero_()
    model.load_adapter(adapter, "a")
    inputs |= images(8)
    expected = oracle(base, folder)(**inputs).image_embeds
    assert_same_logits(model(**inputs, adapter_names=["a"] * 3).image_embeds, expected)


@pytest.mark.parametrize(
    ("kind", "targets"), [("swin", "all-linear"), ("swinv2", ["query", "dense"])]
)
def test_swin(kind, targets, tmp_path):
    config = hf.AutoConfig.for_model(kind, image_size=32, **WINDOWS)
    base = hf.AutoModelForImageClassification.from_config(config)
    model, alone = mixed(base, tmp_path, target_modules=targets)
    for size in (32, 36):
        check_one_pass(model, alone, images(size))


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "electra"])
def test_multiple_choice(kind, tmp_path):
    base = hf.AutoModelForMultipleChoice.from_config(hf.AutoConfig.for_model(kind, **TEXT))
    model, alone = mixed(base, tmp_path, modules_to_save=["classifier"])
    for shape in ((2, 5), (3, 5), (3, 6), (4, 3), (1, 4)):
        check_one_pass(model, alone, ids(*shape))


class TestHeadsOfSeveralSizes:
    LABELS = (("five", 5), ("other five", 5), ("one", 1), ("three", 3))

    @pytest.fixture(params=["roberta", "llama"])
    def model(self, request, tmp_path):
        def classifier(labels):
            config = tiny_model(request.param, num_labels=labels).config
            model = hf.AutoModelForSequenceClassification.from_config(config)
            model.base_model.load_state_dict(backbone, strict=False)
            return model.eval()

        backbone = tiny_model(request.param).base_model.state_dict()
        model, self.alone = MultiLoraModel(classifier(3)), {}
        for seed, (name, labels) in enumerate(self.LABELS):
            folder = save_adapter(classifier(labels), tmp_path / name, seed, task_type="SEQ_CLS")
            model.load_adapter(folder, name)
            self.alone[name] = oracle(classifier(labels), folder)
        self.inputs = forward_inputs(request.param, 2)
        return model

    @torch.no_grad()
    def test_each_size_has_its_logits_and_loss(self, model):
        for names in (["five", "other five"], ["one", "one"], ["three", "three"]):
            expected = [self.alone[n](**self.inputs).logits[row] for row, n in enumerate(names)]
            logits = model(**self.inputs, adapter_names=names).logits
            assert_same_logits(logits, torch.stack(expected))
        for name, labels in (("three", [2, 0]), ("one", [0.5, 2.0]), ("five", [4, 0])):
            inputs = self.inputs | {"labels": torch.tensor(labels)}
            loss = model(**inputs, adapter_names=[name] * 2).loss
            assert_same_logits(loss, self.alone[name](**inputs).loss)
        assert model(**self.inputs).logits.shape == (2, 3) == (2, model.config.num_labels)

    @pytest.mark.parametrize(
        ("other", "text"), [("one", "'one' has 1"), (None, "base model has 3")]
    )
    def test_a_batch_of_two_sizes_is_refused(self, model, other, text):
        with pytest.raises(Ctx2LoraError, match=f"'five' has 5 and .*{text}"):
            model(**self.inputs, adapter_names=["five", other])

    def test_a_pipeline_numbers_the_labels(self, model):
        tokenizer = word_tokenizer()
        classify = hf.pipeline("text-classification", model, tokenizer=tokenizer, top_k=None)
        logits = self.alone["five"](**tokenizer("w5 w6", return_tensors="pt")).logits[0]
        with model.using("five"):
            scores = {each["label"]: each["score"] for each in classify("w5 w6")[0]}
        assert_same_logits(
            torch.tensor([scores[f"LABEL_{n}"] for n in range(5)]), logits.softmax(0)
        )
        assert len(classify("w5 w6", adapter_names=["one"])[0]) == 1
