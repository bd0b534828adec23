"""Everything that PEFT writes, in one batch, against PEFT with each adapter alone."""

import re
import shutil
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file
from tiny_models import (
    assert_same_logits,
    expected_logits,
    forward_inputs,
    op_counts,
    oracle,
    save_adapter,
    tiny_inputs,
    tiny_model,
)
from torch import nn

import ctx2lora
from ctx2lora import Adapter, Ctx2LoraError, MultiLoraModel
from ctx2lora.model.bind.base_tensors import direct_reader

TOKENS = list(range(3, 90, 2))
DECODER_RECIPES = {
    "plain": {},
    "dora": {"use_dora": True, "r": 6},
    "lora_bias": {"lora_bias": True},
    "all biases": {"bias": "all", "target_modules": ["q_proj"]},
    "own biases": {"bias": "lora_only", "use_dora": True},
    "embedding": {"target_modules": ["embed_tokens", "v_proj"]},
    "head": {"target_modules": ["lm_head"], "use_dora": True},
    "both ends": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "ends tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tied ranks": {
        "target_modules": ["embed_tokens"],
        "ensure_weight_tying": True,
        "rank_pattern": {"embed_tokens": 2},
    },
    "norms": {"modules_to_save": ["norm", "input_layernorm"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved block": {"modules_to_save": ["mlp"], "target_modules": ["o_proj"]},
    "tokens": {"trainable_token_indices": TOKENS},
    "tokens apart": {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [5, 4]}},
}


def check_mixed_batch(make, recipes, inputs_of, root):
    folders = {
        name: save_adapter(make(), root / name, seed, **recipe)
        for seed, (name, recipe) in enumerate(recipes.items())
    }
    model, names = MultiLoraModel(make()), [*folders, None, *folders]
    for name, folder in folders.items():
        model.load_adapter(folder, name)
    inputs = inputs_of(len(names))
    expected = expected_logits(make, folders, names, inputs)
    actual, bare = model(**inputs, adapter_names=names).logits, model(**inputs).logits
    for row, name in enumerate(names):
        torch.testing.assert_close(actual[row], expected[row], rtol=1e-4, atol=1e-4, msg=name)
        assert name is None or not torch.allclose(actual[row], bare[row], atol=1e-3), name
        alone = model(**inputs, adapter_names=[name] * len(names)).logits
        assert_same_logits(alone[row], expected[row])
    return model, folders


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("gemma2", {"attention_bias": True}),
    ],
)
def test_every_kind_in_one_batch(architecture, options, tmp_path):
    make = partial(tiny_model, architecture, **options)
    inputs_of = partial(forward_inputs, architecture)
    model, folders = check_mixed_batch(make, DECODER_RECIPES, inputs_of, tmp_path)

    names = ["dora", "tokens", "norms", "both ends"]
    inputs = tiny_inputs(architecture, 4) | {
        "max_new_tokens": 4,
        "num_beams": 2,
        "min_new_tokens": 4,
    }
    tokens = model.generate(**inputs, adapter_names=names)
    for row, name in enumerate(names):
        assert (
            tokens[row].tolist() == oracle(make(), folders[name]).generate(**inputs)[row].tolist()
        )

    for name in ("tokens", "both ends", "own biases", "saved and tied"):
        Adapter.load(folders[name]).save(tmp_path / "again")
        again, first = (
            load_file(f / "adapter_model.safetensors") for f in (tmp_path / "again", folders[name])
        )
        torch.testing.assert_close(again, first, rtol=0, atol=0)
    ctx2lora.unpatch(model.model)
    assert not any(module._forward_hooks for module in model.model.modules())


def test_gpt2_with_its_transposed_weights_and_shared_positions(tmp_path):
    recipes = {
        "dora": {"use_dora": True, "bias": "all"},
        "positions": {"target_modules": ["wpe", "wte"]},
        "saved": {"modules_to_save": ["wpe", "c_fc", "ln_f"], "target_modules": ["c_attn"]},
    }
    check_mixed_batch(
        partial(tiny_model, "gpt2"), recipes, partial(forward_inputs, "gpt2"), tmp_path
    )


def test_classifier_heads(tmp_path):
    recipes = {name: {"task_type": "SEQ_CLS", "use_dora": name == "b"} for name in "ab"}
    make = partial(tiny_model, "roberta")
    check_mixed_batch(make, recipes, partial(forward_inputs, "roberta"), tmp_path)


def test_a_bias_that_peft_saves_twice(tmp_path):
    save_adapter(tiny_model("roberta"), tmp_path, task_type="SEQ_CLS", bias="all")
    model, inputs = MultiLoraModel(tiny_model("roberta")), forward_inputs("roberta", 2)
    model.load_adapter(tmp_path, "a")
    expected = peft.PeftModel.from_pretrained(tiny_model("roberta"), tmp_path)(**inputs).logits
    assert_same_logits(model(**inputs, adapter_names=["a", None]).logits[0], expected[0])


def test_saved_positions_of_an_encoder_and_decoder(tmp_path):
    def bart():
        torch.manual_seed(0)
        sizes = {
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 8,
            "decoder_ffn_dim": 8,
        }
        config = hf.BartConfig(vocab_size=97, d_model=32, init_std=0.2, **sizes)
        return hf.BartForConditionalGeneration(config).eval()

    recipes = {"a": {"target_modules": ["q_proj"], "modules_to_save": ["embed_positions"]}}
    check_mixed_batch(bart, recipes, partial(forward_inputs, "t5"), tmp_path)

    relative = "decoder.block.0.layer.0.SelfAttention.relative_attention_bias"
    recipes = {"a": {"target_modules": ["q"], "modules_to_save": [relative]}}
    make, inputs = partial(tiny_model, "t5"), partial(forward_inputs, "t5")
    check_mixed_batch(make, recipes, inputs, tmp_path / "t5")


def test_moe_with_saved_routers(tmp_path):
    recipes = {
        "router": {"modules_to_save": ["gate"], "target_modules": ["q_proj"]},
        "experts": {"modules_to_save": ["experts"], "target_modules": ["q_proj"]},
        "factors": {
            "target_modules": [],
            "target_parameters": ["experts.down_proj", "gate.weight"],
        },
    }
    make = partial(tiny_model, "qwen3_moe")
    check_mixed_batch(make, recipes, partial(forward_inputs, "qwen3_moe"), tmp_path)


def resnet():
    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=3)
    return hf.ResNetForImageClassification(config).eval()


def test_pointwise_convolutions(tmp_path):
    pointwise = r".*(shortcut|layer\.[02])\.convolution"
    recipes = {
        "plain": {"target_modules": pointwise, "modules_to_save": ["classifier"]},
        "dora": {"target_modules": pointwise, "use_dora": True},
        "bias": {"target_modules": pointwise, "lora_bias": True},
    }
    model, _ = check_mixed_batch(resnet, recipes, partial(tiny_inputs, "vit"), tmp_path)
    save_adapter(resnet(), tmp_path / "wide", target_modules=r".*layer\.1\.convolution")
    with pytest.raises(Ctx2LoraError, match="Conv2d is not supported; merge"):
        model.load_adapter(tmp_path / "wide", "wide")


def test_dora_and_biases_cost_no_further_call(tmp_path):
    make = partial(tiny_model, "llama", attention_bias=True)
    recipes = {name: DECODER_RECIPES[name] for name in ("plain", "own biases", "lora_bias")}
    model, _ = check_mixed_batch(make, recipes, partial(forward_inputs, "llama"), tmp_path)
    counts = [
        op_counts(partial(model, **forward_inputs("llama", 2), adapter_names=names))
        for names in (["plain", None], ["own biases", "lora_bias"])
    ]
    assert counts[1].pop("checksums") == 1  # of the base weights, once for the whole model
    assert counts[0] == counts[1]
    assert not model.runtime.patch.hooks


@pytest.mark.parametrize("tied", [False, True])
def test_a_trained_embedding_saved_beside_its_factors(tied, tmp_path):
    make = partial(tiny_model, "llama", tie_word_embeddings=tied)
    trained = make()
    trained.get_input_embeddings().weight.data.mul_(1.5)
    targets = ["embed_tokens", "lm_head"][: 1 if tied else 2]
    folders = {"a": save_adapter(trained, tmp_path, target_modules=targets, use_dora=True)}
    model, inputs = MultiLoraModel(make()), forward_inputs("llama", 2)
    model.load_adapter(tmp_path, "a")
    expected = expected_logits(make, folders, ["a", None], inputs)
    assert_same_logits(model(**inputs, adapter_names=["a", None]).logits, expected)


def test_keys_as_a_raw_state_dict_has_them(tmp_path):
    recipe = {"use_dora": True, "modules_to_save": ["norm"], "trainable_token_indices": TOKENS}
    folder = save_adapter(tiny_model("llama"), tmp_path, **recipe)
    peft_model, inputs = oracle(tiny_model("llama"), folder), forward_inputs("llama", 1)
    (folder / "adapter_model.safetensors").unlink()
    torch.save(peft_model.state_dict(), folder / "adapter_model.bin")
    model = MultiLoraModel(tiny_model("llama"))
    model.load_adapter(folder, "a")
    assert_same_logits(model(**inputs, adapter_names=["a"]).logits, peft_model(**inputs).logits)
    assert set(model.runtime.patch.hooks) == {"model.norm", "model.embed_tokens"}


def test_module_names_of_transformers_4(tmp_path):
    recipe = {"target_modules": ["q_proj", "fc2"], "modules_to_save": ["classifier"]}
    new = save_adapter(tiny_model("vit"), tmp_path / "new", **recipe)
    old = shutil.copytree(new, tmp_path / "old")

    def as_before(text):
        text = text.replace(".layers.", ".encoder.layer.").replace("mlp.fc2", "output.dense")
        return text.replace(".q_proj", ".attention.query")

    weights, config = old / "adapter_model.safetensors", old / "adapter_config.json"
    save_file({as_before(k): v.clone() for k, v in load_file(weights).items()}, weights)
    config.write_text(config.read_text().replace("q_proj", "query").replace("fc2", "output.dense"))
    model, inputs = MultiLoraModel(tiny_model("vit")), tiny_inputs("vit", 2)
    model.load_adapter(old, "a")
    expected = expected_logits(partial(tiny_model, "vit"), {"a": new}, ["a", None], inputs)
    assert_same_logits(model(**inputs, adapter_names=["a", None]).logits, expected)


class QuantLinear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.outfeatures, self.infeatures = layer.weight.shape
        self.register_buffer("qweight", (layer.weight * 128).round().to(torch.int8))
        self.bias = layer.bias
        layer.weight.data = self.qweight / 128

    def forward(self, x):
        return F.linear(x, self.qweight / 128, self.bias)


def test_a_quantised_layer_keeps_its_forward_even_under_dora(tmp_path):
    def make(quantised=False):
        model = tiny_model("llama", attention_bias=True)
        for layer in model.model.layers:
            replacement = QuantLinear(layer.self_attn.v_proj)
            if quantised:
                layer.self_attn.v_proj = replacement
        return model

    folders = {"a": save_adapter(make(), tmp_path, use_dora=True)}
    model, inputs = MultiLoraModel(make(quantised=True)), forward_inputs("llama", 2)
    model.load_adapter(tmp_path, "a")
    expected = expected_logits(make, folders, ["a", None], inputs)
    assert_same_logits(model(**inputs, adapter_names=["a", None]).logits, expected)


def test_a_tensor_that_its_parent_reads_directly_is_refused(tmp_path):
    def make():
        torch.manual_seed(0)
        return hf.MambaForCausalLM(hf.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1))

    save_adapter(make(), tmp_path, target_modules=["x_proj"], modules_to_save=["dt_proj"])
    with pytest.raises(Ctx2LoraError, match=re.escape("dt_proj: MambaMixer reads its")):
        MultiLoraModel(make()).load_adapter(tmp_path, "a")


class Parent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("called", "in_a_helper", "on_two_lines", "unreached"):
            self.add_module(name, torch.nn.Linear(2, 2))

    def forward(self, x):
        """self.called.weight is only mentioned here, and asked for its kind."""
        if self.called.bias is not None and isinstance(self.called.weight, torch.Tensor):
            x = self.called(x.to(self.called.weight.dtype))
        return self.get_more(x) @ (self.on_two_lines
                                   .weight)  # fmt: skip

    def get_more(self, x):
        return x @ self.in_a_helper.weight.T

    def describe(self):
        return self.unreached.weight.mean()


def test_only_what_a_forward_pass_computes_with_counts_as_read_directly():
    modules = dict(Parent().named_modules())
    read = [path for path in modules if path and direct_reader(modules, path, "weight")]
    assert read == ["in_a_helper", "on_two_lines"]
    assert direct_reader(modules, "called", "bias") is None


def test_a_compiled_model_runs_saved_modules_eagerly_and_says_so(tmp_path):
    make, inputs = partial(tiny_model, "llama"), forward_inputs("llama", 2)
    recipes = {name: DECODER_RECIPES[name] for name in ("dora", "norms")}
    model, folders = check_mixed_batch(make, recipes, partial(forward_inputs, "llama"), tmp_path)
    model.compile(backend="aot_eager")
    actual = model(**inputs, adapter_names=["dora", None]).logits
    assert_same_logits(actual, expected_logits(make, folders, ["dora", None], inputs))
    with pytest.warns(UserWarning, match="without compilation"):
        actual = model(**inputs, adapter_names=["dora", "norms"]).logits
    assert_same_logits(actual, expected_logits(make, folders, ["dora", "norms"], inputs))
