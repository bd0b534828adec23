"""Quantised checkpoints against PEFT on the same weights as floats."""

import copy
import json
from functools import partial

import pytest
import torch
import transformers as hf
from quantised import (
    BLOCK_FP8,
    FORMATS,
    GPTQ,
    INPUTS,
    changed,
    check_against_peft,
    compressed,
    edit_config,
    fp8,
    packed_names,
    save_quantised,
    write_tensors,
)
from safetensors.torch import load_file
from tiny_models import expected_logits, save_adapter, tiny_model

from ctx2lora import Ctx2LoraError, Engine, MultiLoraModel
from ctx2lora_kernels.testing.cases import relative_error

load = partial(MultiLoraModel.from_pretrained, dtype=torch.float32)
EXPERTS = {"target_modules": ["v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
Q = "model.layers.0.self_attn.q_proj."


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "mxfp4"])
def test_each_format_stays_packed_and_is_exact(name, tmp_path, caplog):
    dense = save_quantised(tmp_path, name)
    model = load(tmp_path)
    assert (len(packed_names(model)), caplog.text) == (14, "")
    torch.testing.assert_close(model.model.state_dict(), dense().state_dict(), rtol=1e-6, atol=1e-7)
    check_against_peft(model, dense, tmp_path)


@pytest.mark.parametrize(
    ("name", "architecture", "on_runner"),
    [
        ("block fp8", "qwen3_moe", True),
        ("block fp8", "deepseek_v3", False),
        ("awq", "mixtral", True),
        ("w4a16, asymmetric", "qwen2_moe", True),
        ("nf4", "qwen3_moe", True),
        ("mxfp4", "gpt_oss", True),
    ],
)
def test_experts_stay_packed_under_expert_lora(name, architecture, on_runner, tmp_path):
    sizes = {"moe_intermediate_size": 160} if "qwen" in architecture else {}
    sizes |= {"shared_expert_intermediate_size": 32} if architecture == "qwen2_moe" else {}
    dense = save_quantised(tmp_path, name, architecture, **sizes)
    model = load(tmp_path)
    stacks = {f"model.layers.1.mlp.experts.{part}" for part in EXPERTS["target_parameters"]}
    assert stacks <= packed_names(model)
    check_against_peft(model, dense, tmp_path, on_runner, **EXPERTS)


@pytest.mark.parametrize(
    "recipe",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens", "up_proj"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [5, 40]},
    ],
    ids=str,
)
def test_every_kind_of_adapter_on_a_packed_embedding_and_head(recipe, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    model = load(tmp_path, quantize="int4")
    assert len(packed_names(model)) == 16

    def dense():
        (floats := tiny_model("llama")).load_state_dict(model.model.state_dict())
        return floats

    model.load_adapter(adapter := save_adapter(dense(), tmp_path / "a", **recipe), "a")
    names = ["a", None, "a"]
    expected = expected_logits(dense, {"a": adapter}, names, INPUTS)
    assert relative_error(model(**INPUTS, adapter_names=names).logits, expected) < 1e-5


@pytest.mark.parametrize("name", ["nf4", "gptq"])
def test_conv1d_layers_are_stored_as_linear_ones(name, tmp_path):
    dense = save_quantised(tmp_path, name, "gpt2")
    model = load(tmp_path)
    assert len(packed_names(model)) == 8
    check_against_peft(model, dense, tmp_path, on_runner=False, use_dora=True)


@pytest.mark.parametrize(
    ("name", "architecture", "sizes", "example"),
    [
        ("nf4", "llama", {"intermediate_size": 36}, "down_proj"),
        ("w4a16, group index", "mixtral", {}, "gate_up_proj"),
    ],
)
def test_a_layout_without_a_kernel_is_exact_with_a_notice(
    name, architecture, sizes, example, tmp_path, caplog
):
    dense = save_quantised(tmp_path, name, architecture, **sizes)
    check_against_peft(load(tmp_path), dense, tmp_path, target_modules=["q_proj"])
    assert example in caplog.text
    assert "held as floats" in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "granitemoe", "mixtral", "gpt_oss"])
@pytest.mark.parametrize(("quantize", "step"), [("int8", 1 / 128), ("int4", 1 / 8)])
def test_quantize_rounds_the_large_weights_by_at_most_a_step(
    architecture, quantize, step, tmp_path
):
    (floats := tiny_model(architecture)).save_pretrained(tmp_path)
    model = load(tmp_path, quantize=quantize)
    packed, state = packed_names(model), model.model.state_dict()
    for name, original in floats.named_parameters():
        is_large = original.dim() > 1 and not any(
            n in name for n in (".gate.", "router", "wpe", "bias")
        )
        assert (name in packed) == is_large
        limit = 1 / 128 if "embed" in name or "wte" in name or "head" in name else step
        assert (state[name] - original).abs().max() <= 1.1 * is_large * limit * original.abs().max()
    floats.load_state_dict(state)
    assert relative_error(model(**INPUTS).logits, floats(**INPUTS).logits.detach()) < 1e-5
    tables = model.model.get_input_embeddings(), model.model.get_output_embeddings()
    assert (tables[0].weight is tables[1].weight) == model.config.tie_word_embeddings


def test_int8_activations_are_close_and_not_exact(tmp_path):
    dense = save_quantised(tmp_path, "gptq, desc_act")
    model, ids = load(tmp_path, activations="int8"), INPUTS["input_ids"][:1]
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    for logits in (model(ids).logits[:, -1], model.generate(ids, **options).logits[0]):
        assert 1e-4 < relative_error(logits, dense()(ids).logits[:, -1].detach()) < 0.05
    assert "int8 activations" in Engine(model).path


def test_int8_activations_name_the_weights_that_cannot_have_them(tmp_path, caplog):
    dense = save_quantised(tmp_path, "nf4")
    check_against_peft(load(tmp_path, activations="int8"), dense, tmp_path)
    assert "14 weights" in caplog.text


def test_it_can_be_cast_copied_compiled_and_saved(tmp_path):
    expected = save_quantised(tmp_path, "block fp8")()(**INPUTS).logits.detach()
    model = load(tmp_path).share_memory()
    assert all(each.is_shared() for each in model.parameters())
    model.model.save_pretrained(tmp_path / "floats")
    saved = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    half, compiled = copy.deepcopy(model).to(torch.bfloat16), copy.deepcopy(model)
    compiled.compile(backend="aot_eager")
    assert packed_names(half) == packed_names(model)
    for other, limit in ((saved, 1e-5), (half, 0.05), (compiled, 1e-5), (model, 1e-5)):
        with torch.inference_mode():
            assert relative_error(other(**INPUTS).logits, expected) < limit


def test_floats_on_request_are_right_at_a_short_last_block(tmp_path):
    dense = save_quantised(tmp_path, "block fp8")
    model = load(tmp_path, quantization_config=hf.FineGrainedFP8Config(dequantize=True))
    assert not packed_names(model)
    torch.testing.assert_close(model.model.state_dict(), dense().state_dict())


def test_shards_in_the_hubs_cache_with_transformers_own_options(tmp_path):
    repository, commit = tmp_path / "models--owner--model", "0" * 40
    dense = save_quantised(folder := repository / "snapshots" / commit, "gptq")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    tensors = load_file(folder / "model.safetensors")
    places = {key: f"part{n % 2}.bin" for n, key in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({key: tensors[key] for key in tensors if places[key] == file}, folder / file)
    index = json.dumps({"metadata": {}, "weight_map": places})
    (folder / "pytorch_model.bin.index.json").write_text(index)
    (folder / "model.safetensors").unlink()
    hf.GenerationConfig(eos_token_id=[7, 8]).save_pretrained(folder)
    options = {"attn_implementation": "eager", "use_cache": False, "device_map": "cpu"}
    model = load("owner/model", cache_dir=tmp_path, local_files_only=True, **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert (model.name_or_path, model.generation_config.eos_token_id) == ("owner/model", [7, 8])
    torch.testing.assert_close(model.model.state_dict(), dense().state_dict())


def test_a_device_map_goes_by_the_packed_sizes_and_offloads_floats(tmp_path, caplog):
    floats = save_quantised(tmp_path, "gptq", num_hidden_layers=8)()
    size = sum(p.nbytes for p in floats.parameters())
    for share, counts in ((0.5, [56]), (0.15, range(7, 50))):
        room = {"max_memory": {"cpu": int(share * size)}, "offload_folder": tmp_path / "disk"}
        model = load(tmp_path, device_map="auto", **room)
        assert len(packed_names(model)) in counts
        assert ("offloaded" in caplog.text) == (share < 0.5)
        assert relative_error(model(**INPUTS).logits, floats(**INPUTS).logits.detach()) < 1e-5


def test_fp8_experts_that_are_stored_as_one_transposed_stack(tmp_path):
    floats = tiny_model("gpt_oss", hidden_size=64, intermediate_size=160)
    tensors = {key: value.clone() for key, value in floats.state_dict().items()}
    for key in [key for key in tensors if key.endswith("_proj")]:
        made = [fp8(*each.shape, block=(32, 128)) for each in tensors[key]]
        floats.get_parameter(key).data = torch.stack([values for _, values in made]).float()
        for part in made[0][0]:
            tensors[key + part.removeprefix("weight")] = torch.stack([t[part] for t, _ in made])
    floats.config.save_pretrained(tmp_path)
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, quantization_config=BLOCK_FP8 | {"weight_block_size": [32, 128]})
    model = load(tmp_path)
    assert len(packed_names(model)) == 4
    torch.testing.assert_close(model.model.state_dict(), floats.state_dict())


def test_quantize_names_the_experts_that_it_cannot_pack(tmp_path, caplog):
    tiny_model("llama4").save_pretrained(tmp_path)
    load(tmp_path, quantize="int8")
    assert "4 weights, such as model.layers.0.feed_forward.experts" in caplog.text


def test_what_lies_beside_the_weights(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    changed(tmp_path, {"logit_scale": torch.ones(1)})
    assert not packed_names(load(tmp_path))
    with pytest.raises(Ctx2LoraError, match=r"no pytorch_model\.bin"):
        load(tmp_path, quantize="int8", use_safetensors=False)
    save_adapter(tiny_model("llama"), tmp_path)
    with pytest.raises(Ctx2LoraError, match="holds an adapter too"):
        load(tmp_path, quantize="int8")


def test_old_gptq_files_have_zero_biases_and_no_group_index(tmp_path):
    dense = save_quantised(tmp_path, "gptq")
    changed(tmp_path, {f"{Q}g_idx": None, f"{Q}bias": torch.zeros(64)})
    torch.testing.assert_close(load(tmp_path).model.state_dict(), dense().state_dict())


def test_a_layer_may_be_dense_or_have_another_of_the_configs_schemes(tmp_path):
    state = save_quantised(tmp_path, "w4a16")().state_dict()
    (eight, make), four, k = FORMATS["w8a8"], FORMATS["w4a16"][0], Q.replace("q_", "k_")
    groups = {
        c["format"]: c["config_groups"]["group_0"] | {"format": c["format"]} for c in (four, eight)
    }
    edit_config(
        tmp_path, quantization_config=four | {"format": "mixed-precision", "config_groups": groups}
    )
    parts, values = make(64, 64)
    gone = {f"{layer}weight_{p}": None for layer in (Q, k) for p in ("packed", "shape", "scale")}
    changed(
        tmp_path, gone | {Q + p: v for p, v in parts.items()} | {f"{k}weight": state[f"{k}weight"]}
    )
    expected = state | {f"{Q}weight": values.float()}
    torch.testing.assert_close(load(tmp_path).model.state_dict(), expected)


EXPERT = "model.layers.0.block_sparse_moe.experts.2.w2."


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gptq", {f"{Q}scales": lambda t: t[:1]}, r"q_proj.scales is \[1, 64\], not \[2, 64\]"),
        ("gptq", {f"{Q}qzeros": None}, "q_proj.qzeros is missing"),
        ("gptq", {f"{Q}qweight": None}, "q_proj.(qzeros|scales)"),
        ("gptq", {f"{Q}qweight": lambda t: t.float()}, "qweight holds torch.float32"),
        ("gptq", {f"{Q}g_idx": lambda t: t + 1}, "g_idx names a group"),
        ("gptq", {f"{Q}bias": torch.ones(64)}, "no place for .*q_proj.bias"),
        ("gptq", {f"{Q}rotation": torch.ones(2)}, "rotation belongs to a scheme"),
        ("gptq", {"model.norm.weight": None}, "model.norm.weight is missing"),
        ("gptq", {"model.norm.weight": lambda t: t[:3]}, r"model.norm.weight is \[3\]"),
        ("awq", {"model.layers.0.mlp.act.scales": torch.ones(2)}, "act.scales"),
        (
            "awq",
            {EXPERT + p: None for p in ("qweight", "qzeros", "scales")},
            "experts.2.w2.weight is missing",
        ),
        ("nf4", {f"{Q}weight": lambda t: t[1:]}, "q_proj.weight has 2047 bytes"),
        ("nf4", {f"{Q}weight.absmax": lambda t: t[1:]}, "absmax"),
        ("nf4", {f"{Q}weight.quant_state.bitsandbytes__nf4": lambda t: t[1:]}, "quant_state"),
        ("llm.int8", {f"{Q}SCB": None}, "q_proj.weight is quantised"),
        ("llm.int8", {f"{Q}weight_format": lambda t: t + 2}, "weight_format"),
        ("w4a16", {f"{Q}weight_shape": torch.tensor([64, 60])}, r"q_proj.weight is \[64, 60\]"),
        ("w4a16, asymmetric", {f"{Q}weight_zero_point": None}, "weight_zero_point is missing"),
        ("w4a16, group index", {f"{Q}weight_g_idx": None}, "weight_g_idx is missing"),
        ("block fp8", {f"{Q}weight_scale_inv": None}, "weight_scale_inv is missing"),
        ("block fp8", {f"{Q}weight_scale_inv": torch.ones(2, 1)}, "weight_scale_inv is"),
        ("block fp8", {f"{Q}weight": lambda t: (t.float() / 0 * 0).to(t.dtype)}, "holds NaN"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(name, changes, cause, tmp_path):
    save_quantised(tmp_path, name, "mixtral" if EXPERT in next(iter(changes)) else "llama")
    changed(tmp_path, changes)
    with pytest.raises(Ctx2LoraError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("gptq", GPTQ | {"bits": 3}, "GPTQ with 3 bits"),
        ("gptq", GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        ("awq", FORMATS["awq"][0] | {"version": "gemv"}, "gemv"),
        ("w4a16", compressed("pack-quantized", num_bits=2), "2 bits"),
        ("w4a16", compressed("marlin-24"), "marlin-24"),
        ("w4a16", compressed("pack-quantized") | {"transform_config": {"u": 1}}, "rotated"),
        ("w4a16", compressed("pack-quantized") | {"sparsity_config": {"format": "x"}}, "sparse"),
        ("block fp8", BLOCK_FP8 | {"weight_block_size": [64, 64]}, "weight_scale_inv"),
        ("gptq", GPTQ | {"rotation": "hadamard"}, r"rotated \(rotation\)"),
        ("gptq", GPTQ | {"bits": 3, "rotation": "random"}, r"rotated \(rotation\)"),
        ("gptq", GPTQ | {"adapter": {"name": "lora", "path": "eora"}}, "unknown key 'adapter'"),
        ("gptq", GPTQ | {"dynamic": {"+:.*": {"mixing": 2}}}, "unknown key 'mixing'"),
        ("awq", FORMATS["awq"][0] | {"rotation_configs": [{"size": 32}]}, "rotated"),
        ("nf4", FORMATS["nf4"][0] | {"bnb_4bit_mixing": True}, "unknown key 'bnb_4bit_mixing'"),
        ("w4a16", compressed("pack-quantized", sub_block_structure=[1, 8]), "sub_block_structure"),
        ("block fp8", BLOCK_FP8 | {"weight_scale_semantics": "log"}, "weight_scale_semantics"),
        ("fp8 by tensor", {"quant_method": "unheard-of"}, "unheard-of"),
        ("fp8 by tensor", None, "weight_scale belongs to a quantisation scheme"),
    ],
)
def test_a_scheme_that_we_do_not_read_is_refused_by_name(name, config, cause, tmp_path):
    save_quantised(tmp_path, name)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(Ctx2LoraError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "notes"),
    [
        ("gptq", {"damp_percent": 0.1, "meta": {"quantizer": ["x"]}, "rotation": None, "new": 0}),
        ("gptq", {"autoround_version": "0.9", "iters": 200, "exllama_config": {"version": 2}}),
        ("nf4", hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()),
        ("w8a8", {"kv_cache_scheme": {"num_bits": 8}, "transform_config": {"config_groups": {}}}),
        ("block fp8", {"fmt": "float8_e4m3fn", "activation_scheme": "dynamic"}),
        ("block fp8", {"fmt": "E4M3", "scale_fmt": "ue8m0", "ignored_layers": ["lm_head"]}),
    ],
)
def test_notes_and_scales_for_the_cache_change_nothing(name, notes, tmp_path):
    dense = save_quantised(tmp_path, name)
    edit_config(tmp_path, quantization_config=FORMATS[name][0] | notes)
    changed(tmp_path, {"model.layers.1.self_attn.k_scale": torch.tensor(0.1)})
    model = load(tmp_path)
    assert len(packed_names(model)) == 14
    torch.testing.assert_close(model.model.state_dict(), dense().state_dict())


def test_a_rotation_that_only_gptqmodels_own_file_names(tmp_path):
    save_quantised(tmp_path, "gptq")
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ | {"rotation": "hadamard"}))
    with pytest.raises(Ctx2LoraError, match="rotated"):
        load(tmp_path)


def test_gptqmodel_divides_by_the_scales_of_fp8(tmp_path):
    dense = save_quantised(tmp_path, "fp8 by channel")
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [key for key in tensors if key.endswith("weight_scale")]:
        tensors[f"{key}_inv"] = 1 / tensors.pop(key).flatten()
    write_tensors(tmp_path, tensors)
    settings = {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_method": "row"}
    edit_config(tmp_path, quantization_config=settings | {"weight_scale_semantics": "inverse"})
    torch.testing.assert_close(load(tmp_path).model.state_dict(), dense().state_dict())


def test_a_file_that_is_cut_short_and_wrong_options(tmp_path):
    save_quantised(tmp_path, "awq")
    tiny_model("llama").save_pretrained(tmp_path / "floats")
    for folder, options, cause in (
        (tmp_path, {"quantize": "int8"}, "quantised already"),
        (tmp_path, {"quantize": "int3"}, "int8, int4"),
        (tmp_path, {"activations": "fp8"}, "activations must be"),
        (tmp_path / "floats", {"activations": "int8"}, "add quantize"),
    ):
        with pytest.raises(Ctx2LoraError, match=cause):
            load(folder, **options)
    (path := tmp_path / "model.safetensors").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(Ctx2LoraError, match=r"model\.safetensors is cut short"):
        load(tmp_path)
