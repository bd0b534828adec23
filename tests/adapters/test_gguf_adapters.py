"""llama.cpp's LoRA files against the models into which their factors are merged."""

import copy
import struct

import gguf
import huggingface_hub
import pytest
import torch
from gguf_files import MODELS, save_gguf, views_in_file, write_file
from multimodal_models import multimodal_model
from tiny_models import assert_same_logits, oracle, tiny_model

from ctx2lora import Adapter, Ctx2LoraError, MultiLoraModel
from ctx2lora.adapters.directory import AdapterDirectory
from ctx2lora.model.inspecting import inspect_adapter

IDS = torch.arange(6, 26)[None]
F32 = gguf.GGMLQuantizationType.F32
V = "blk.0.attn_v.weight"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuned.gguf"


@torch.no_grad()
def save_lora(path, model, architecture, only="", alpha=8.0, kind=F32, rank=4, edit=None):
    """Gives the model with the adapter merged in, as llama.cpp defines that.

    Each weight whose name has `only` in it gets factors, in the file's order of rows.
    """
    merged, tensors = copy.deepcopy(model), {}

    def store(name, values, kind):
        tensors[name] = (data := gguf.quantize(values.contiguous().numpy(), kind)), kind
        return torch.from_numpy(gguf.dequantize(data, kind).copy())

    for name, view, shape in views_in_file(merged, architecture):
        is_tied = name == "token_embd.weight" and model.config.tie_word_embeddings
        if only not in name or is_tied or not name.endswith("weight"):
            continue
        if name.endswith(("attn_norm.weight", "ffn_norm.weight")):
            view += 0.1 * torch.randn(shape)
            store(name, view + architecture.startswith("gemma"), F32)
        elif len(shape) > 1:
            own = rank * (1 + ("ffn_up" in name))
            a, b = (
                0.1 * torch.randn(*shape[:-2], own, shape[-1]),
                torch.randn(*shape[:-1], own) / 10,
            )
            if name == "token_embd.weight":  # its factors change places
                b, a = store(f"{name}.lora_a", b, kind), store(f"{name}.lora_b", a.T, kind).T
            else:
                a, b = store(f"{name}.lora_a", a, kind), store(f"{name}.lora_b", b, kind)
            view += (b @ a).view(view.shape) * (alpha / own if alpha else 1)
    settings = {".general.type": "adapter", ".adapter.type": "lora", ".adapter.lora.alpha": alpha}
    if edit:
        edit(settings, tensors)
    write_file(path, architecture, settings, tensors)
    return merged


@torch.no_grad()
def assert_runs_as(source, model, merged):
    bare = model(IDS).logits
    (wrapper := MultiLoraModel(model)).load_adapter(source, "a")
    logits = wrapper(IDS.expand(2, -1), adapter_names=["a", None]).logits
    assert_same_logits(logits, torch.cat([merged(IDS).logits, bare]))
    assert (logits[0] - logits[1]).abs().max() > 0.01


@pytest.mark.parametrize(
    "name", ["llama", "mixtral", "qwen3", "qwen2_moe", "granitemoe", "gemma2", "gemma3"]
)
def test_every_weight_of_each_architecture(name, path):
    model = tiny_model(MODELS[name][0])
    assert_runs_as(path, model, save_lora(path, model, MODELS[name][1]))


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0.0},
        {"only": "ffn_gate_exps"},
        {"only": "ffn_up_exps"},
        {"only": "ffn_down_exps"},
        {"only": "attn_", "kind": gguf.GGMLQuantizationType.F16},
        {"only": "attn_", "kind": gguf.GGMLQuantizationType.BF16},
        {"only": "attn_", "kind": gguf.GGMLQuantizationType.Q8_0, "rank": 32},
    ],
    ids=str,
)
def test_scales_types_and_parts_of_square_experts(options, path):
    model = tiny_model("mixtral", intermediate_size=32, head_dim=16)
    assert_runs_as(path, model, save_lora(path, model, "llama", **options))


def test_on_a_gguf_model_and_on_a_multimodal_one(path, tmp_path):
    merged = save_lora(path, save_gguf(tmp_path / "model.gguf", "llama", ["Q4_0"]), "llama", "attn")
    (model := MultiLoraModel.from_pretrained(tmp_path / "model.gguf")).load_adapter(path, "a")
    assert_same_logits(model(IDS, adapter_names=["a"]).logits, merged(IDS).logits.detach())

    whole, text = multimodal_model("llava"), tiny_model("llama")
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    assert_runs_as(path, whole, save_lora(path, text, "llama"))


def test_each_way_to_name_it(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tuned"
    (folder := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(folder.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    merged = save_lora(folder / "a@b.GGUF", tiny_model("llama"), "llama", "attn_k")
    (folder / "._a@b.GGUF").write_bytes(b"what macOS leaves")
    (hidden := folder / ".hidden.gguf").write_bytes((folder / "a@b.GGUF").read_bytes())
    for source in (folder, str(folder / "a@b.GGUF"), Adapter.load(folder), hidden):
        assert_runs_as(source, tiny_model("llama"), merged)
    assert AdapterDirectory(folder.parent).has(folder.name)
    tiny_model("llama").config.save_pretrained(tmp_path)
    assert inspect_adapter(str(folder / "a@b.GGUF"), str(tmp_path))["servable"]

    merged = save_lora(folder / "other.gguf", tiny_model("llama"), "llama", "attn_q")
    assert_runs_as("someone/tuned/other.gguf@v1", tiny_model("llama"), merged)
    assert not AdapterDirectory(folder.parent).has(folder.name)
    with pytest.raises(Ctx2LoraError, match="2 GGUF files; name one"):
        Adapter.load(folder)
    with pytest.raises(Ctx2LoraError, match="no such file"):
        Adapter.load(folder / "absent.gguf")


@torch.no_grad()
def test_it_is_saved_for_peft_unless_its_rows_need_a_model(path, tmp_path):
    merged = save_lora(path, tiny_model("qwen3_moe"), "qwen3moe", "blk")
    Adapter.load(path).save(tmp_path / "peft")
    theirs = oracle(tiny_model("qwen3_moe"), tmp_path / "peft")
    assert_same_logits(theirs(IDS).logits, merged(IDS).logits)
    save_lora(path, tiny_model("llama"), "llama", "attn_q")
    with pytest.raises(Ctx2LoraError, match=r"llama\.cpp's order"):
        Adapter.load(path).save(tmp_path / "peft")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda s, t: t.pop(f"{V}.lora_b"), f"{V}.lora_b is missing"),
        (lambda s, t: t.update({f"{V}.lora_b": t[f"{V}.lora_a"]}), "do not fit each other"),
        (lambda s, t: t.update({V: t[f"{V}.lora_a"]}), f"'{V}' belongs to no module"),
        (lambda s, t: t.update({"blk.0.x.weight.lora_a": t[f"{V}.lora_a"]}), "blk.0.x.weight"),
        (lambda s, t: s.update({".adapter.alora.invocation_tokens": [5]}), "activated LoRA"),
        (lambda s, t: s.update({".adapter.lora.dora": True}), "unknown key 'adapter.lora.dora'"),
        (lambda s, t: s.update({".adapter.type": "control"}), "adapter.type is 'control'"),
        (lambda s, t: s.update({".adapter.lora.alpha": float("nan")}), "must be a number"),
        (lambda s, t: s.update({".general.type": "model"}), "is no adapter"),
        (lambda s, t: s.update({".general.architecture": "qwen2"}), "'qwen2', but the model"),
        (lambda s, t: s.update({".general.architecture": "rwkv6"}), "architecture 'rwkv6'"),
        (lambda s, t: s.update({".general.tags": ["x" * (1 << 20)]}), "a model and no adapter"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(edit, cause, path):
    save_lora(path, model := tiny_model("llama"), "llama", "attn_v", edit=edit)
    with pytest.raises(Ctx2LoraError, match=cause):
        MultiLoraModel(model).load_adapter(path, "a")


def test_a_damaged_file_is_refused_before_it_takes_memory(path):
    save_lora(path, tiny_model("llama"), "llama", V)
    whole = path.read_bytes()
    offset = whole.index(b".lora_b") + len(".lora_b") + struct.calcsize("<IQQI")
    for data, cause in (
        (whole[:-64], "ends after the file does"),
        (whole[:40], "ends inside its header"),
        (whole[:8] + struct.pack("<Q", 1 << 60) + whole[16:], "damaged"),
        (whole[:offset] + bytes(8) + whole[offset + 8 :], "overlaps"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ):
        path.write_bytes(data)
        with pytest.raises(Ctx2LoraError, match=cause):
            Adapter.load(path)
