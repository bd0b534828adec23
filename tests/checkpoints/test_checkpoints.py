"""The loader's rule: each parameter comes from the files, and nothing that counts is dropped."""

from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from multimodal_models import multimodal_model
from quantised import FORMATS, SIZES, changed, edit_config, gptq, save_quantised, write_tensors
from safetensors.torch import load_file
from tiny_models import DECODER, save_adapter, tiny_model
from transformers.integrations import hub_kernels

from ctx2lora import Ctx2LoraError
from ctx2lora.checkpoints.hub_code import refusing_hub_kernels
from ctx2lora.checkpoints.loading import empty_model, load_model
from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.testing.cases import relative_error

IDS = torch.arange(3, 23)[None]
LAYER, ONES = "model.layers.1.", torch.ones(64)


def save_floats(folder):
    (model := tiny_model("llama", **SIZES)).save_pretrained(folder)
    return model


@pytest.fixture(params=["floats", "quantize", "gptq"])
def load_changed(request, tmp_path):
    """Loads a checkpoint after a change of its tensors, on each of the loader's paths."""
    options = {"quantize": "int8"} if request.param == "quantize" else {}

    def load(changes, config=None, **more):
        save_quantised(tmp_path, "gptq") if request.param == "gptq" else save_floats(tmp_path)
        changed(tmp_path, changes)
        edit_config(tmp_path, **config or {})
        return load_model(tmp_path, dtype=torch.float32, **options, **more)

    return load


@pytest.mark.parametrize(
    ("changes", "config", "cause"),
    [
        ({f"{LAYER}input_layernorm.weight": None}, {}, "1.input_layernorm.weight is missing"),
        ({"lm_head.weight": None}, {}, "lm_head.weight is missing; config.json calls for a Llama"),
        ({"model.norm.weight": lambda t: t[:3]}, {}, r"norm.weight is \[3\], but .* is \[64\]"),
        ({f"{LAYER}self_attn.q_proj.bias": ONES}, {}, "no place for .*q_proj.bias"),
        ({f"{LAYER}self_attn.q_norm.weight": ONES}, {}, "no place for .*q_norm.weight"),
        ({"model.embed_norm.weight": ONES}, {}, "no place for model.embed_norm.weight"),
        ({"lm_head.bias": ONES}, {}, "no place for lm_head.bias"),
        ({}, {"num_hidden_layers": 1}, r"no place for model.layers.1.input_layernorm.weight \(and"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(changes, config, cause, load_changed):
    with pytest.raises(Ctx2LoraError, match=cause):
        load_changed(changes, config)


@torch.no_grad()
def test_leftovers_that_change_nothing_are_passed_over(load_changed):
    leftovers = dict.fromkeys(
        [
            f"{LAYER}self_attn.rotary_emb.inv_freq",
            f"{LAYER}self_attn.masked_bias",
            f"{LAYER}self_attn.k_scale",
            "model.layers.2.mlp.up_proj.weight",  # the config declares this one
            "model.layers.3.eh_proj.weight",
            "model.layers.3.input_layernorm.weight",
            "mtp.layers.0.norm.weight",
            "model.vision_tower.encoder.layers.0.mlp.fc1.weight",
            "v_head.summary.weight",
        ],
        ONES,
    )
    leftovers[f"{LAYER}self_attn.o_proj.bias"] = torch.zeros(64)
    model = load_changed(leftovers, {"num_nextn_predict_layers": 1})
    assert torch.equal(model(IDS).logits, load_changed({})(IDS).logits)


def test_the_caller_may_ask_for_fewer_layers_or_another_size(load_changed):
    assert len(load_changed({}, num_hidden_layers=1).model.layers) == 1
    model = load_changed({}, vocab_size=100, ignore_mismatched_sizes=True)
    assert model.lm_head.weight.shape == (100, 64)


@torch.no_grad()
def test_a_head_of_its_own_is_used_although_the_config_ties_it(load_changed):
    tied = load_changed({}, {"tie_word_embeddings": True})
    assert torch.equal(tied(IDS).logits, load_changed({})(IDS).logits)


def test_a_model_that_was_saved_with_pefts_layers_or_beside_an_adapter(tmp_path):
    save_floats(tmp_path)
    save_adapter(tiny_model("llama", **SIZES), tmp_path)
    with pytest.raises(Ctx2LoraError, match="holds an adapter too"):
        load_model(tmp_path)
    unmerged = peft.get_peft_model(save_floats(tmp_path / "a"), peft.LoraConfig())
    write_tensors(tmp_path / "a", unmerged.base_model.model.state_dict())
    with pytest.raises(Ctx2LoraError, match=r"q_proj.weight is missing.*saved with PEFT's layers"):
        load_model(tmp_path / "a")


def test_a_missing_buffer_is_refused(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    changed(tmp_path, {f"{LAYER}mlp.gate.e_score_correction_bias": None})
    with pytest.raises(Ctx2LoraError, match="e_score_correction_bias is missing"):
        load_model(tmp_path)


def test_only_a_classifier_needs_berts_pooler(tmp_path):
    config = hf.BertConfig(**DECODER)
    hf.BertModel(config, add_pooling_layer=False).save_pretrained(tmp_path)
    assert load_model(tmp_path)(IDS).pooler_output is None
    hf.BertForPreTraining(config).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["BertForMaskedLM"])
    assert type(load_model(tmp_path)) is hf.BertForMaskedLM
    hf.BertForSequenceClassification(config).save_pretrained(tmp_path)
    changed(tmp_path, {f"bert.pooler.dense.{part}": None for part in ("weight", "bias")})
    with pytest.raises(Ctx2LoraError, match=r"bert\.pooler\.dense\.bias is missing"):
        load_model(tmp_path)


@torch.no_grad()
def test_electras_spare_projection_is_passed_over(tmp_path):
    config = hf.ElectraConfig(**DECODER, embedding_size=(width := DECODER["hidden_size"]))
    (model := hf.ElectraForPreTraining(config).eval()).save_pretrained(tmp_path)
    changed(tmp_path, {"electra.embeddings_project.weight": torch.ones(width, width)})
    assert torch.equal(load_model(tmp_path)(IDS).logits, model(IDS).logits)


@torch.no_grad()
def test_a_text_model_loads_from_the_files_of_its_multimodal_twin(tmp_path):
    (whole := multimodal_model("gemma3")).save_pretrained(tmp_path)
    whole.config.text_config.save_pretrained(tmp_path)
    text = load_model(tmp_path, key_mapping={r"^language_model\.": ""})
    torch.testing.assert_close(text(IDS + 3).logits, whole(IDS + 3).logits)


@torch.no_grad()
def test_the_cap_on_gemma_2s_attention_is_applied(tmp_path):
    (eager := tiny_model("gemma2")).save_pretrained(tmp_path)
    torch.testing.assert_close(load_model(tmp_path)(IDS).logits, eager(IDS).logits)


def save_experts_one_by_one(folder, architecture, quantised=(), **sizes):
    """Gives the model with the same weights. GPTQ holds the layers whose names are `quantised`."""
    model = tiny_model(architecture, hidden_size=64, intermediate_size=64, **sizes)
    tensors = {}
    for key, stack in model.state_dict().items():
        prefix, _, name = key.rpartition(".")
        if not prefix.endswith(".experts"):
            tensors[key] = stack
            continue
        is_transposed = architecture in ("gpt_oss", "llama4") and stack.dim() == 3
        for number, whole in enumerate(stack.mT if is_transposed else stack):
            halves = (whole[0::2], whole[1::2]) if architecture == "gpt_oss" else whole.chunk(2)
            is_fused = name.startswith("gate_up")
            parts = zip(("gate", "up"), halves, strict=True) if is_fused else [("down", whole)]
            for role, tensor in parts:
                layer = f"{prefix}.{number}.{role}_proj."
                if tensor.dim() == 2 and role in quantised:
                    stored, values = gptq(*tensor.shape)
                    tensor.copy_(values)
                    tensors |= {layer + part: value for part, value in stored.items()}
                else:
                    tensors[layer + ("weight" if tensor.dim() == 2 else "bias")] = tensor
    model.config.save_pretrained(folder)
    write_tensors(folder, tensors)
    if quantised:
        edit_config(folder, quantization_config=FORMATS["gptq"][0])
    return model


@pytest.mark.parametrize("architecture", ["granitemoe", "gpt_oss", "llama4", "qwen3_moe"])
@pytest.mark.parametrize("quantised", [(), ("down",), ("gate", "up", "down")])
@torch.no_grad()
def test_experts_that_are_saved_one_by_one(architecture, quantised, tmp_path):
    sizes = {"moe_intermediate_size": 64} if architecture == "qwen3_moe" else {}
    floats = save_experts_one_by_one(tmp_path, architecture, quantised, **sizes)
    model = load_model(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(model.state_dict(), floats.state_dict())
    assert relative_error(model(IDS).logits, floats(IDS).logits) < 1e-5
    packed = sum(isinstance(each, PackedTensor) for each in model.parameters())
    assert packed == (0 if architecture == "llama4" else {0: 0, 1: 2, 3: 4}[len(quantised)])


def test_quantize_packs_experts_that_are_saved_one_by_one(tmp_path):
    floats = save_experts_one_by_one(tmp_path, "gpt_oss")
    stack = load_model(tmp_path, quantize="int8").model.layers[0].mlp.experts.gate_up_proj
    assert isinstance(stack, PackedTensor)
    wanted = floats.model.layers[0].mlp.experts.gate_up_proj.detach()
    assert relative_error(stack.floats(), wanted) < 0.01


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen3_moe"])
def test_an_expert_that_is_missing_misnumbered_or_misshapen_is_named(architecture, tmp_path):
    save_experts_one_by_one(tmp_path, architecture)
    tensors = load_file(tmp_path / "model.safetensors")
    key = next(key for key in tensors if key.endswith("experts.2.up_proj.weight"))
    for changes, cause in (
        ({key: None}, "is missing"),
        ({key: None, key.replace("experts.2", "experts.9"): tensors[key]}, "is missing"),
        ({key: tensors[key][1:]}, r"is \[\d+, 64\], not"),
    ):
        write_tensors(tmp_path, tensors)
        changed(tmp_path, changes)
        with pytest.raises(Ctx2LoraError, match=f"{key} {cause}"):
            load_model(tmp_path)
    write_tensors(tmp_path, tensors | tiny_model(architecture).state_dict())
    with pytest.raises(Ctx2LoraError, match="both as a stack and expert by expert"):
        load_model(tmp_path)


@pytest.fixture
def fetch(monkeypatch):
    """Stands for the function through which transformers gets a kernel from the hub."""
    if not hf.utils.is_kernels_available():
        pytest.skip("this transformers fetches nothing without the package kernels")
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch := mock.Mock(side_effect=OSError))
    return fetch


def test_layers_come_from_the_hub_only_on_request(load_changed):
    for options, is_asked in (({}, False), ({"use_kernels": True}, True)):
        with mock.patch.object(hf.PreTrainedModel, "set_use_kernels") as switch:
            load_changed({}, **options)
        assert switch.call_args.args[0] is is_asked


def test_a_config_cannot_choose_a_kernel_from_the_hub(load_changed, fetch, tmp_path):
    model = load_changed({}, {"attn_implementation": "kernels-community/flash-attn2"})
    assert model.config._attn_implementation == "sdpa"
    assert empty_model(str(tmp_path), None, None).config._attn_implementation == "sdpa"
    assert not fetch.called


def test_loads_in_two_threads_keep_the_refusal_and_then_lift_it(fetch):
    is_first_done = Event()

    def second_load():
        with refusing_hub_kernels({}):
            is_first_done.wait()
            with pytest.raises(FileNotFoundError, match="use_kernels=True"):
                hub_kernels.get_kernel("some/kernel")

    with ThreadPoolExecutor() as threads:
        with refusing_hub_kernels({}):
            wait([second := threads.submit(second_load)], timeout=0.1)
        is_first_done.set()
        second.result()
    assert (hub_kernels.get_kernel_hub, fetch.called) == (fetch, False)


def test_a_layer_cannot_fetch_its_own_kernel(fetch, tmp_path, monkeypatch):
    tiny_model("rwkv").save_pretrained(tmp_path)
    for condition in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{condition}", lambda: True)
    load_model(tmp_path)
    assert not fetch.called
    hf.RwkvForCausalLM.from_pretrained(tmp_path, use_kernels=False)
    assert fetch.called
