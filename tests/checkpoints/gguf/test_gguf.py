"""GGUF files against the float models that gguf's own dequantisation gives."""

import copy
from functools import partial
from itertools import pairwise

import gguf
import pytest
import torch
import transformers as hf
from gguf_files import MODELS, TYPES, blocks_like, save_gguf
from quantised import check_against_peft, packed_names
from tiny_models import tiny_model
from tokenizers import Tokenizer
from transformers.utils import cached_file

from ctx2lora import Ctx2LoraError, MultiLoraModel
from ctx2lora.bench import SMALL_MODEL
from ctx2lora.bench.models.gguf_writer import write_gguf
from ctx2lora.checkpoints.loading import load_config, load_model
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer, stored_tokenizer
from ctx2lora_kernels.testing.cases import relative_error

IDS = torch.arange(3, 43)[None]
F32 = gguf.GGMLQuantizationType.F32


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_stays_packed_near_its_size_and_is_exact(kind, path):
    floats = save_gguf(path, "llama", [kind])
    model = MultiLoraModel.from_pretrained(path.parent, gguf_file=path.name)
    assert len(packed_names(model)) == 16
    torch.testing.assert_close(model.model.state_dict(), floats.state_dict(), rtol=1e-6, atol=1e-8)
    most = 1.15 if kind[1] in "48" else 1.65  # five and six bits take eight
    assert sum(p.nbytes for p in model.parameters()) < most * path.stat().st_size


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_in_a_mixture_of_types(name, path, caplog):
    floats = save_gguf(path, name, TYPES)
    model = MultiLoraModel.from_pretrained(path)
    assert (type(model.model), caplog.text) == (type(floats), "")
    with torch.no_grad():
        assert relative_error(model(IDS).logits, floats(IDS).logits) < 2e-5
    check_against_peft(
        model, partial(copy.deepcopy, floats), path.parent, target_modules=["q_proj"]
    )


@pytest.mark.parametrize("kinds", list(pairwise(TYPES)), ids=str)
def test_gates_and_up_projections_of_two_types_stay_packed_and_exact(kinds, path, caplog):
    stacks = [torch.randn(4, 256, 256).numpy() / 20 for _ in kinds]
    types = [gguf.GGMLQuantizationType[each] for each in kinds]
    parts = [(blocks_like(*each), each[1]) for each in zip(stacks, types, strict=True)]
    names = ["blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"]
    floats = save_gguf(
        path, "mixtral", TYPES, lambda _, t: t.update(zip(names, parts, strict=True))
    )
    joined = torch.cat([torch.from_numpy(gguf.dequantize(*each)) for each in parts], 1)
    floats.model.layers[0].mlp.experts.gate_up_proj.data = joined
    model = MultiLoraModel.from_pretrained(path)
    assert caplog.text == ""
    with torch.no_grad():
        assert relative_error(model(IDS).logits, floats(IDS).logits) < 2e-5


def test_mxfp4_stays_packed(path):
    floats = save_gguf(path, "mixtral", ["MXFP4"])
    model = MultiLoraModel.from_pretrained(path)
    assert len(packed_names(model)) == 14
    torch.testing.assert_close(model.model.state_dict(), floats.state_dict(), rtol=0, atol=0)


def test_transformers_reads_the_same_weights(path):
    save_gguf(path, "llama 3", TYPES, lambda _, tensors: tensors.pop("rope_freqs.weight"))
    theirs = hf.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    torch.testing.assert_close(load_model(path).state_dict(), theirs.state_dict())


def test_floats_keep_their_dtype_and_can_be_quantised(path):
    save_gguf(path, "qwen3", ["BF16"])
    assert load_config(str(path)).head_dim == 192
    assert load_model(path).dtype == torch.bfloat16
    save_gguf(path, "qwen3", ["F16"])
    assert load_model(path).dtype == torch.float32
    assert len(packed_names(MultiLoraModel.from_pretrained(path, quantize="int8"))) == 15


def test_fewer_layers_on_request(path):
    save_gguf(path, "llama", ["Q4_0"])
    assert len(packed_names(MultiLoraModel.from_pretrained(path, num_hidden_layers=1))) == 9


def test_a_file_in_several_parts(path):
    floats = save_gguf(path, "llama", TYPES, split_max_tensors=12)
    first, *_, last = sorted(path.parent.iterdir())
    torch.testing.assert_close(load_model(first).state_dict(), floats.state_dict())
    last.unlink()
    with pytest.raises(Ctx2LoraError, match=f"no file .*{last.name}"):
        load_model(first)


def test_parts_that_do_not_add_up_are_refused(path):
    """The last part holds only the head, for which the embedding could pass."""
    floats = save_gguf(path, "qwen2", split_max_tensors=26)
    first, last = sorted(path.parent.iterdir())
    torch.testing.assert_close(load_model(last).state_dict(), floats.state_dict())
    last.write_bytes(first.read_bytes())
    with pytest.raises(Ctx2LoraError, match=f"{last.name} says that it is part 1 of 2"):
        load_model(first)
    with pytest.raises(Ctx2LoraError, match=r"model\.gguf says that it is part 1 of 2"):
        load_model(first.rename(path))


def without(key):
    return lambda settings, _: settings.pop(key)


def with_keys(keys):
    return lambda settings, _: settings.update(keys)


def with_a_block_for_further_tokens(settings, tensors):
    settings.update(block_count=3, nextn_predict_layers=1)
    tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]


def with_experts_one_by_one(_, tensors):
    for name in [name for name in tensors if "_exps" in name]:
        stack, kind = tensors.pop(name)
        tensors |= {name.replace("_exps", f".{n}"): (each, kind) for n, each in enumerate(stack)}


LOCAL, GLOBAL = "sliding_attention", "full_attention"
PATTERN = "attention.sliding_window_pattern"
NOTES = {".someone.quantized_by": "me", ".quantize.imatrix.entries_count": 7, "pooling_type": 3}


@pytest.mark.parametrize(
    ("name", "config", "edit"),
    [
        ("gemma3", {"layer_types": [GLOBAL] * 6}, without("attention.sliding_window")),
        ("gemma3", {"layer_types": [LOCAL, LOCAL, GLOBAL] * 2}, with_keys({PATTERN: 3})),
        ("gemma2", {"layer_types": [GLOBAL, LOCAL]}, with_keys({PATTERN: [False, True]})),
        ("granite", {"attention_multiplier": 64**-0.5}, without("attention.scale")),
        ("granite", {}, with_keys({"attention.head_count_kv": [2, 2], "ssm.state_size": 128})),
        ("qwen2_moe", {"norm_topk_prob": True}, with_keys({"expert_weights_norm": True})),
        ("qwen2", {}, with_keys(NOTES | {"attention.causal": True, "expert_count": 0})),
        ("qwen2", {}, with_keys({"use_parallel_residual": True})),  # as Qwen 1.5's files say
        ("gemma3", {}, with_keys({"mm.tokens_per_image": 256, "vision.block_count": 27})),
        ("qwen2", {}, with_a_block_for_further_tokens),
        ("mixtral", {}, with_experts_one_by_one),
    ],
)
@torch.no_grad()
def test_a_setting_gives_the_model_that_it_describes(name, config, edit, path):
    floats = save_gguf(path, name, ["Q8_0"], edit, config)
    assert relative_error(load_model(path)(IDS).logits, floats(IDS).logits) < 2e-5


@pytest.mark.parametrize(
    ("edit", "options", "cause"),
    [
        (with_keys({"rope.scaling.type": "yarn"}), {}, "passes over qwen2.rope.scaling.type"),
        (with_keys({".prism.hadamard.version": 1}), {}, "prism.hadamard.version"),
        (lambda s, t: t.update({"output.bias": t["output_norm.weight"]}), {}, "output.bias"),
        (None, {"split_max_tensors": 26}, "one part of a split file"),
    ],
)
def test_what_transformers_would_pass_over_is_refused(edit, options, cause, path, monkeypatch):
    save_gguf(path, "qwen2", edit=edit, **options)
    monkeypatch.setattr("ctx2lora.checkpoints.gguf.model.ARCHITECTURES", {})
    with pytest.raises(Ctx2LoraError, match=cause):
        load_model(min(path.parent.iterdir()))


@torch.no_grad()
def test_flan_t5_keeps_its_activation_and_its_unscaled_head(path):
    sizes = {"vocab_size": 64, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 4}
    config = hf.T5Config(
        num_layers=1, feed_forward_proj="gated-gelu", tie_word_embeddings=False, **sizes
    )
    floats, writer = hf.T5ForConditionalGeneration(config).eval(), gguf.GGUFWriter(path, "t5")
    settings = {"block_count": 1, "vocab_size": 64, "embedding_length": 32, "key_length": 8}
    for name, value in (settings | {"feed_forward_length": 48, "head_count": 4}).items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5, 1)
    for name, tensor in floats.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    logits, expected = (m(IDS, decoder_input_ids=IDS).logits for m in (load_model(path), floats))
    assert relative_error(logits, expected) < 2e-5


def test_another_type_is_widened_with_a_notice(path, caplog):
    floats = save_gguf(path, "llama", ["Q4_0", "TQ2_0"])
    torch.testing.assert_close(load_model(path).state_dict(), floats.state_dict())
    assert "8 weights" in caplog.text


def test_another_architecture_is_left_to_transformers_with_a_notice(path, caplog, monkeypatch):
    floats = save_gguf(path, "qwen2", ["Q8_0"])
    monkeypatch.setattr("ctx2lora.checkpoints.gguf.model.ARCHITECTURES", {})
    torch.testing.assert_close(load_model(path).state_dict(), floats.state_dict())
    assert "architecture 'qwen2'" in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
def test_the_tokenizer_comes_from_the_file(architecture, path):
    theirs, text = load_tokenizer(SMALL_MODEL), "<|im_start|>Naïve  12345 cats' 🐈\n\nend"
    write_gguf(tiny_model(architecture, vocab_size=len(theirs)), path, theirs)
    ours = stored_tokenizer(load_model(path.parent, gguf_file=path.name))
    # transformers' class for this model leaves out the rule for digits that its file has.
    ids = Tokenizer.from_file(cached_file(SMALL_MODEL, "tokenizer.json")).encode(text).ids
    assert (ours.encode(text), ours.eos_token) == (ids, theirs.eos_token)
    assert (ours.decode(ours.encode(text)), ours.chat_template) == (text, theirs.chat_template)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda s, t: t.pop("blk.1.ffn_up.weight"), "blk.1.ffn_up.weight is missing"),
        (
            lambda s, t: t.update({"blk.0.extra": t["output_norm.weight"]}),
            "no place for blk.0.extra",
        ),
        (lambda s, t: s.update(feed_forward_length=512), r"ffn_gate.weight is \[256, 256\], not"),
        (lambda s, t: s.pop("embedding_length"), "llama.embedding_length is missing"),
        (lambda s, t: s.update(block_count=10**9), "too few for 1000000000 layers"),
        (lambda s, t: s.update({"rope.scaling.type": "longrope"}), "longrope"),
        (lambda s, t: s.update({"rope.dimension_count": 8}), "rope.dimension_count"),
        (lambda s, t: s.update({".general.type": "adapter"}), "give it to load_adapter"),
        (lambda s, t: s.update({"attention.causal": False}), "attention.causal is False"),
        (lambda s, t: s.update({"attention.clamp_kqv": 8.0}), "attention.clamp_kqv is 8"),
        (lambda s, t: s.update({"attention.scale": 0.5}), "attention.scale is 0.5"),
        (lambda s, t: s.update({"attention.head_count_kv": [2, 1]}), "differs by layer"),
        (lambda s, t: s.update({"attention.rope_pattern": [True, False]}), "rope_pattern"),
        (lambda s, t: s.update({"rope.scaling.attn_factor": 1.2}), "rope.scaling.attn_factor"),
        (lambda s, t: s.update({".prism.hadamard.block_size": 32}), "prism.hadamard.block_size"),
        (
            lambda s, t: t.update({"rope_freqs.weight": (torch.rand(32).numpy() + 1, F32)}),
            "Llama 3's rule",
        ),
    ],
)
def test_what_does_not_fit_is_refused_by_name(edit, cause, path):
    save_gguf(path, "llama", ["Q4_0"], edit)
    with pytest.raises(Ctx2LoraError, match=cause):
        load_model(path)


def test_a_file_that_is_missing_cut_short_or_quantised_already(path):
    with pytest.raises(Ctx2LoraError, match="no file"):
        load_model(path)
    save_gguf(path, "llama", ["Q4_0"])
    with pytest.raises(Ctx2LoraError, match="quantised already"):
        load_model(path, quantize="int8")
    whole = path.read_bytes()
    for length in (len(whole) - 64, len(whole) // 2, 300, 10, 0):
        path.write_bytes(whole[:length])
        with pytest.raises(Ctx2LoraError, match=r"model\.gguf is cut short"):
            load_model(path)
