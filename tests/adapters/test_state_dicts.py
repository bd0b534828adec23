"""`Adapter.from_state_dict`, `Adapter.factors`, and the refusal of image models' LoRA files."""

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file
from tiny_models import assert_same_logits, forward_inputs, oracle, save_adapter, tiny_model

from ctx2lora import Adapter, Ctx2LoraError, MultiLoraModel
from ctx2lora_kernels import LoraPool, RowTable, batched_lora

INPUTS = forward_inputs("llama", 1)
PATH = "model.layers.0.self_attn.q_proj"
A, B = f"{PATH}.lora_A.weight", f"{PATH}.lora_B.weight"
PAIR = {A: torch.ones(4, 32), B: torch.ones(32, 4)}
RECIPES = {
    "plain": {},
    "patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {"o_proj": 3}},
    "bias": {"lora_bias": True},
}


def trained(folder, **recipe):
    return oracle(tiny_model("llama"), save_adapter(tiny_model("llama"), folder, **recipe))


def logits_with(adapter):
    model = MultiLoraModel(tiny_model("llama"))
    model.load_adapter(adapter, "a")
    return model(**INPUTS, adapter_names=["a"]).logits


@torch.no_grad()
@pytest.mark.parametrize("recipe", [*RECIPES.values(), {"use_dora": True}], ids=str)
@pytest.mark.parametrize("read", [peft.get_peft_model_state_dict, torch.nn.Module.state_dict])
def test_a_trainers_weights_are_copied_and_can_be_saved(recipe, read, tmp_path):
    theirs = trained(tmp_path / "theirs", **recipe)
    expected = theirs(**INPUTS).logits
    adapter = Adapter.from_state_dict(read(theirs), theirs.peft_config["default"])
    for parameter in theirs.parameters():
        parameter.zero_()
    assert_same_logits(logits_with(adapter), expected)
    if read is peft.get_peft_model_state_dict:
        adapter.save(tmp_path / "ours")
        assert_same_logits(
            oracle(tiny_model("llama"), tmp_path / "ours")(**INPUTS).logits, expected
        )


@torch.no_grad()
def test_a_short_config_will_do(tmp_path):
    base = tiny_model("llama")
    weight = base.get_submodule(PATH).weight
    a, b = torch.randn(4, weight.shape[1]) / 4, torch.randn(len(weight), 4) / 4
    adapter = Adapter.from_state_dict(
        {A: a, B: b}, {"r": np.int64(4), "lora_alpha": torch.tensor(2.0)}
    )
    adapter.save(tmp_path)
    weight += b @ a / 2
    assert_same_logits(logits_with(adapter), base(**INPUTS).logits)
    assert_same_logits(
        oracle(tiny_model("llama"), tmp_path)(**INPUTS).logits, base(**INPUTS).logits
    )


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({A: PAIR[A]}, {"r": 4}, "q_proj: lora_B.weight is missing"),
        (PAIR | {B: torch.ones(4, 32)}, {"r": 4}, r"\[4, 32\] are not \[rank, in\] and \[out"),
        (PAIR, {"r": 16}, "the config's rank is 16"),
        (PAIR | {f"{PATH}.lora_C.weight": PAIR[A]}, {"r": 4}, "lora_C.weight' is not PEFT's"),
        (PAIR | {f"{PATH}.alpha": torch.tensor(4.0)}, {"r": 4}, "alpha' is not PEFT's"),
        ({f"{PATH}.a": PAIR[A]}, {"r": 4}, "no LoRA factors, whose keys end in lora_A.weight"),
        (PAIR | {A: PAIR[A].numpy()}, {"r": 4}, "<ndarray> under .* not a tensor"),
        (PAIR | {A: PAIR[A].to("meta")}, {"r": 4}, "on the meta device"),
        (PAIR | {A: PAIR[A].long()}, {"r": 4}, "not floats"),
        ([*PAIR.values()], {"r": 4}, "must map names to tensors"),
        (PAIR, None, "config must be a dict"),
        (PAIR, {"r": 4, "rank": 4}, "unknown field 'rank'"),
        (PAIR, {"r": object()}, "cannot be saved as JSON"),
        (PAIR, peft.IA3Config(), "only 'LORA'"),
    ],
)
def test_a_bad_key_shape_or_config_gets_a_short_error(tensors, config, message):
    with pytest.raises(Ctx2LoraError, match=message) as error:
        Adapter.from_state_dict(tensors, config)
    assert len(str(error.value)) < 200


@torch.no_grad()
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_factors_in_a_pool_give_pefts_layers(recipe, tmp_path):
    theirs = trained(tmp_path, **recipe).get_base_model()
    factors = Adapter.load(tmp_path).factors()
    assert {*factors} == {p for p, each in theirs.named_modules() if hasattr(each, "lora_A")}
    pool = LoraPool.reserve(1, len(factors), 1 << 20)
    pool.store(0, [*factors.values()])
    for site, layer in enumerate(map(theirs.get_submodule, factors)):
        x, rows = torch.randn(1, 3, layer.in_features), RowTable.from_ids([0], pool)
        assert_same_logits(batched_lora(x, layer.weight, pool, rows, site=site), layer(x))


@pytest.mark.parametrize(
    ("architecture", "recipe", "cause"),
    [
        ("llama", {"use_dora": True}, "DoRA"),
        ("llama", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("llama", {"trainable_token_indices": [3]}, "trainable_token_indices"),
        ("llama", {"target_modules": ["embed_tokens"], "saves_tables": False}, "an embedding"),
        ("llama", {"target_modules": ["lm_head"]}, "base_layer.weight"),
        ("gpt2", {"bias": "all"}, "bias"),
        ("qwen3_moe", {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
    ],
)
def test_an_adapter_that_is_more_than_factors_is_refused(architecture, recipe, cause, tmp_path):
    adapter = Adapter.load(save_adapter(tiny_model(architecture), tmp_path, **recipe))
    with pytest.raises(Ctx2LoraError, match=f"more than factors: .*{cause}"):
        adapter.factors()


IMAGE_KEYS = [
    ("kohya", "lora_unet_mid_block_attentions_0_proj_in.lora_down.weight"),
    ("kohya", "lora_te1_text_model_encoder_layers_0_mlp_fc1.alpha"),
    ("diffusers", "unet.mid_block.attentions.0.proj_in.lora.down.weight"),
    (
        "diffusers",
        "mid_block.attentions.0.transformer_blocks.0.attn1.processor.to_q_lora.up.weight",
    ),
    ("diffusers", "text_encoder.encoder.layers.0.mlp.fc1.lora_linear_layer.up.weight"),
    ("diffusers", "transformer.transformer_blocks.0.attn.to_q.lora_A.weight"),
]


@pytest.mark.parametrize(("name", "key"), IMAGE_KEYS)
def test_image_formats_are_named_with_the_way_to_convert_them(name, key, tmp_path):
    save_file({key: torch.ones(4, 4)}, file := tmp_path / "style.safetensors")
    (tmp_path / "broken.safetensors").write_text("no header")
    for source in (tmp_path, file):
        with pytest.raises(Ctx2LoraError, match=f"style.safetensors is .*{name}.*from_state_dict"):
            Adapter.load(source)
    if "lora_A" not in key:
        with pytest.raises(Ctx2LoraError, match=f"{name}.*load_lora_weights"):
            Adapter.from_state_dict({key: torch.ones(4, 4)}, {"r": 4})
