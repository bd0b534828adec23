import json
from fractions import Fraction
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypernetworks import authors_tensors, save_as_authors, words
from safetensors.torch import load_file
from tiny_models import (
    assert_same_logits,
    expected_logits,
    forward_inputs,
    save_adapter,
    tiny_model,
    word_tokenizer,
)
from traces import shared_file

from ctx2lora import Ctx2LoraError, Engine, Hypernetwork, MultiLoraModel
from ctx2lora.checkpoints.formats.rounding import to_nf4
from ctx2lora.checkpoints.generation_config import templated
from ctx2lora.documents.chunking import (
    Template,
    document_template,
    question_template,
    split_into_chunks,
)
from ctx2lora.documents.hypernet import hypernetwork as hypernetwork_module
from ctx2lora_kernels.testing.cases import relative_error


def factors(adapter, module="down_proj"):
    """A and B as the authors have them: [layers, rank, in] and [layers, rank, out]."""
    layers = [parts for path, parts in adapter.modules.items() if path.endswith(module)]
    a = torch.stack([parts["lora_A.weight"] for parts in layers])
    return a, torch.stack([parts["lora_B.weight"].T for parts in layers])


@pytest.fixture
def hyper(tmp_path):
    path = save_as_authors(tmp_path / "pytorch_model.bin", authors_tensors())
    return Hypernetwork.load(path, tiny_model("llama"), tokenizer=word_tokenizer())


@pytest.mark.parametrize("chunks", ["one", "three"])
@pytest.mark.parametrize("case", ["per_layer", "two_modules", "early_exit"])
@pytest.mark.real_data
def test_it_matches_the_authors_code(case, chunks):
    folder = shared_file(f"doc-to-lora/{case}")
    expected, model = (
        load_file(folder / "expected.safetensors"),
        MultiLoraModel.from_pretrained(folder.parent / "base"),
    )
    adapter = Hypernetwork.load(folder, model).adapter_from_chunks(
        list(expected[f"{chunks}.chunk_ids"])
    )
    for module in ("down_proj", "up_proj")[: 1 + (case == "two_modules")]:
        for side, actual in zip("AB", factors(adapter, module), strict=True):
            assert relative_error(actual, expected[f"{chunks}.{module}.{side}"]) < 1e-4
    model.load_adapter(adapter, "doc")
    logits = model(input_ids=expected[f"{chunks}.input_ids"], adapter_names=["doc"]).logits
    assert relative_error(logits, expected[f"{chunks}.logits"]) < 1e-4


def from_the_formulas(tensors, states):
    """One chunk's A and B in float64, from a state for each layer or one for all."""
    t = {k.removeprefix("aggregator.perceiver."): v.double() for k, v in tensors.items()}

    def rms(x, name):
        return t[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def linear(x, name):
        return x @ t[f"{name}_proj.weight"].T

    def glu(x, name):
        return linear(F.silu(linear(x, f"{name}.gate")) * linear(x, f"{name}.up"), f"{name}.down")

    def resample(context, name, blocks):
        x = t[f"{name}.latents_q"]
        for block in (f"{name}.layers.{n}" for n in range(blocks)):
            source = normed = rms(x, f"{block}.input_latents_layernorm")
            if f"{block}.input_context_layernorm.weight" in t:
                source = rms(context, f"{block}.input_context_layernorm")
            q = linear(normed, f"{block}.self_attn.q").split(128, 1)
            k, v = (linear(source, f"{block}.self_attn.{n}").split(128, 1) for n in "kv")
            heads = [(q[i] @ k[i // 4].T / 128**0.5).softmax(1) @ v[i // 4] for i in range(16)]
            attended = linear(torch.cat(heads, 1), f"{block}.self_attn.o")
            x = x + rms(attended, f"{block}.post_attention_layernorm")
            mixed = glu(rms(x, f"{block}.pre_ff_layernorm"), f"{block}.mlp")
            x = x + rms(mixed, f"{block}.post_ff_layernorm")
        return rms(x, f"{name}.layernorm")

    def norm(x, n):
        return F.layer_norm(x, (8,), *(t[f"layers.0.layers.{n}.{p}"] for p in ("weight", "bias")))

    def affine(x, n):
        return x @ t[f"layers.0.layers.{n}.weight"] + t[f"layers.0.layers.{n}.bias"][0, :, 0]

    contexts = (glu(z[0].double(), "modality_projection") for z in states)
    e = torch.cat([resample(resample(c, "encoder", 2), "decoder", 1) for c in contexts]).view(
        2, 2, 8
    )
    y = (
        F.normalize(e + norm(affine(F.silu(affine(norm(e, 0), 1)), 3), 4), dim=-1)
        @ t["head.weight"]
    )
    return [
        torch.cat([rows * t[f"scaler_{side}.down_proj"][0], t[f"bias_{side}.down_proj"]], 1)
        for side, rows in zip("AB", y.split([56, 32], 2), strict=True)
    ]


@torch.no_grad()
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("early", [False, True])
def test_it_matches_the_formulas(architecture, early, tmp_path):
    tensors, model = authors_tensors(shared_z=early, self_blocks=early), tiny_model(architecture)
    encoder = {"ctx_encoder_type": "early_exit", "layer_idx": 1} if early else {}
    hyper = Hypernetwork.load(save_as_authors(tmp_path / "a.bin", tensors, encoder=encoder), model)
    ids = torch.arange(5, 30)
    first, second, _ = model(ids[None], output_hidden_states=True).hidden_states
    expected = from_the_formulas(tensors, [first, model.model.norm(second)][early:])
    for actual, each in zip(factors(hyper.adapter_from_chunks([ids])), expected, strict=True):
        assert relative_error(actual, each) < 1e-4


def test_one_pre_head_for_all_layers(tmp_path):
    tensors, shared = authors_tensors(), {}
    for theirs, ours in ((0, 0), (4, 6), (1, 2), (3, 5)):
        for part in ("weight", "bias"):
            tensor = tensors[f"layers.0.layers.{theirs}.{part}"]
            if ours in (2, 5):
                layers = tensor if part == "weight" else tensor[0]
                layers[1] = layers[0]
                tensor = layers[0].T if part == "weight" else layers[0].flatten()
            shared[f"layers.0.mlp.{ours}.{part}"] = tensor
    shared |= {key: value for key, value in tensors.items() if not key.startswith("layers.")}
    first, second = (
        Hypernetwork.load(save_as_authors(tmp_path / "a.bin", each), tiny_model("llama"))
        for each in (tensors, shared)
    )
    chunks = [torch.arange(9)]
    torch.testing.assert_close(*(factors(h.adapter_from_chunks(chunks)) for h in (first, second)))


def test_documents_run_beside_peft_adapters_and_peft_loads_them(hyper, tmp_path):
    model, inputs = MultiLoraModel(hyper.base_model), forward_inputs("llama", 4)
    folders = {"peft": save_adapter(tiny_model("llama"), tmp_path / "peft")}
    model.load_adapter(folders["peft"], "peft")
    for name, length in (("short", 9), ("long", 50)):
        adapter = hyper.adapter(words(length), chunk_tokens=20)
        adapter.save(folders.setdefault(name, tmp_path / name))
        model.load_adapter(adapter, name)
    names = ["long", None, "peft", "short"]
    logits = model(**inputs, adapter_names=names).logits
    assert_same_logits(
        logits, expected_logits(partial(tiny_model, "llama"), folders, names, inputs)
    )
    assert relative_error(logits[0], model(**inputs).logits[0]) > 0.1


def test_the_encoder_sees_no_adapter_even_inside_a_call(hyper, tmp_path):
    expected, model, seen = factors(hyper.adapter(words(9))), MultiLoraModel(hyper.base_model), []
    model.load_adapter(save_adapter(tiny_model("llama"), tmp_path / "a"), "a")
    hyper.base_model.lm_head.register_forward_hook(lambda *_: seen.append(hyper.adapter(words(9))))
    model(**forward_inputs("llama", 1), adapter_names=["a"])
    torch.testing.assert_close(factors(seen[0]), expected)


def test_batching_changes_nothing_and_its_size_is_bounded(hyper, monkeypatch):
    monkeypatch.setattr(hypernetwork_module, "TOKENS_AT_ONCE", 64)
    texts, sizes = [words(n, n) for n in (3, 150, 20, 7, 41)], []
    embedding = hyper.base_model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape))
    together = list(hyper.adapters(texts, chunk_tokens=20))
    assert max(size.numel() for size in sizes) <= 64
    assert max(size[0] for size in sizes) > 1
    assert [adapter.config.fields["r"] for adapter in together] == [4, 18, 4, 4, 8]
    monkeypatch.setattr(hypernetwork_module, "TOKENS_AT_ONCE", 1)
    for text, adapter in zip(texts, together, strict=True):
        alone = factors(hyper.adapter(text, chunk_tokens=20))
        torch.testing.assert_close(factors(adapter), alone, rtol=1e-4, atol=1e-4)


def test_chunks_are_equal_and_get_what_was_cut_off():
    template = Template("w4 ", " w5", [90, 91], [92])
    chunks = split_into_chunks("\n w10 w11 w12 w13 w14 ", word_tokenizer(), template, 3)
    assert chunks == [[4, 10, 11, 92], [90, 91, 12, 13, 14, 92], [90, 91, 5]]
    assert split_into_chunks("w10 w11 w12", word_tokenizer(), template, 4) == [
        [4, 10, 11, 92],
        [90, 91, 12, 5],
    ]


@pytest.mark.parametrize(
    ("token", "token_id", "text", "prefix"),
    [
        (
            "<start_of_turn>",
            106,
            "<bos><start_of_turn>user\n\n\nD<end_of_turn>\n<start_of_turn>model\n",
            4,
        ),
        (
            "<|im_start|>",
            151644,
            "<|im_start|>system\n<|im_end|>\n<|im_start|>user\nD<|im_end|>\n<|im_start|>assistant\n",
            8,
        ),
        ("INST", 16289, "<s> [INST] \n\nD [/INST] ", 7),
    ],
)
def test_the_authors_templates(token, token_id, text, prefix):
    tokenizer = word_tokenizer()
    tokenizer.convert_tokens_to_ids = {token: token_id}.get
    question = [{"role": "user", "content": "D"}]
    assert templated(tokenizer, question, question_template(tokenizer)) == text
    template = document_template(tokenizer)
    assert (f"{template.before}D{template.after}", len(template.prefix)) == (text, prefix)


def test_the_authors_adapters_are_asked_after_an_empty_system_turn(tmp_path):
    def asked(hyper, turns):
        model = MultiLoraModel(hyper.base_model)
        model.load_adapter(hyper.adapter(words(9)), "a")
        return Engine(model, tokenizer)._processors.for_adapter("a").token_ids(turns, "")

    tokenizer, question = word_tokenizer(), [{"role": "user", "content": "w30"}]
    tokenizer.chat_template = (
        "{% for m in messages %}{{ 'w8' if m.role == 'system' else 'w4' }} {{ m.content }} "
        "{% endfor %}w5"
    )
    path, model = save_as_authors(tmp_path / "a.bin", authors_tensors()), tiny_model("llama")
    Hypernetwork.load(path, model).save(tmp_path / "ours")
    for source in (path, tmp_path / "ours"):
        hyper = Hypernetwork.load(source, model, tokenizer=tokenizer)
        assert asked(hyper, question) == [8, 4, 30, 5]
        assert asked(hyper, [{"role": "system", "content": "w9"}, *question]) == [8, 9, 4, 30, 5]
    config = tmp_path / "ours" / "hypernetwork.json"
    fields = json.loads(config.read_text())
    del fields["asks_with_system_turn"]  # as in all that we train
    config.write_text(json.dumps(fields))
    assert asked(Hypernetwork.load(config, model, tokenizer=tokenizer), question) == [4, 30, 5]


def test_long_documents_get_a_warning_and_then_the_limit(hyper):
    with pytest.warns(UserWarning, match="2 chunks.*at most 1"):
        hyper.adapter(words(20), chunk_tokens=10)
    with pytest.raises(Ctx2LoraError, match="the limit is 510 tokens"):
        hyper.adapter(words(511), chunk_tokens=2)
    for call, cause in (
        (partial(hyper.adapter, " \n"), "empty"),
        (partial(hyper.adapter, words(3000), chunk_tokens=3000), "takes 2048"),
        (partial(hyper.adapters, "w5"), "several texts"),
        (partial(hyper.adapter_from_chunks, []), "1 to 255 chunks"),
        (partial(hyper.adapter_from_chunks, [torch.tensor([97])]), "between 0 and 96"),
        (partial(hyper.adapter_from_chunks, [torch.ones(2, 2).long()]), "1-D"),
    ):
        with pytest.raises(Ctx2LoraError, match=cause):
            call()


def test_our_format_holds_the_same_network_and_has_a_version(hyper, tmp_path):
    hyper.save(tmp_path / "ours")
    again = Hypernetwork.load(tmp_path / "ours", hyper.base_model, tokenizer=word_tokenizer())
    torch.testing.assert_close(factors(again.adapter("w5")), factors(hyper.adapter("w5")))
    fields = json.loads((path := tmp_path / "ours" / "hypernetwork.json").read_text())
    for change, cause in (
        ({"version": 2}, "version 2"),
        ({"rank": 0}, "rank"),
        ({"latents": 4}, "latents is"),
    ):
        path.write_text(json.dumps(fields | change))
        with pytest.raises(Ctx2LoraError, match=cause):
            Hypernetwork.load(path, hyper.base_model)


def test_from_the_hub_with_the_checkpoints_own_base(saved_llama, tmp_path, monkeypatch):
    path = save_as_authors(
        tmp_path / "a.bin", authors_tensors(), saved_llama, {"quantize_ctx_encoder": True}
    )
    files = {("some/one", "demo/step-1/pytorch_model.bin"): path}
    monkeypatch.setattr(
        "ctx2lora.io.locations.hf_hub_download", lambda *key, revision: files.get(key, tmp_path)
    )
    for source in ("some/one/demo/step-1", "some/one/demo/step-1/pytorch_model.bin"):
        assert len(Hypernetwork.load(source).adapter("w5").modules) == 2


def test_the_encoder_is_in_nf4_if_it_was_trained_so(saved_llama, tmp_path):
    """tests/oracles holds its values against bitsandbytes'."""
    settings, base = {"quantize_ctx_encoder": True}, MultiLoraModel(tiny_model("llama"))
    path = save_as_authors(tmp_path / "a.bin", authors_tensors(), saved_llama, settings)

    def made(model, **options):
        hyper = Hypernetwork.load(path, model, tokenizer=word_tokenizer(), **options)
        return factors(hyper.adapter("w5 w9 w7"))

    rounded = tiny_model("llama").requires_grad_(False)
    for name, weight in rounded.named_parameters():
        if "_proj" in name:
            weight.copy_(to_nf4(weight, weight.dtype))
    torch.testing.assert_close(made(base), made(rounded, quantize_encoder=False))
    with pytest.raises(AssertionError):
        torch.testing.assert_close(made(base), made(base, quantize_encoder=False))
    torch.testing.assert_close(base.model.state_dict(), tiny_model("llama").state_dict())
    with pytest.warns(UserWarning, match="quantised already"):
        made(MultiLoraModel.from_pretrained(saved_llama, quantize="int8"))


@pytest.mark.parametrize(
    ("tensors", "changes", "model", "cause"),
    [
        ({}, {"extra": Fraction(1, 2)}, {}, "fractions.Fraction"),
        ({}, {"per_rank_gen": False}, {}, "per_rank_gen=False"),
        ({"head.weight": torch.full((2, 8, 88), torch.nan)}, {}, {}, "NaN"),
        ({"surplus": torch.ones(1)}, {}, {}, "surplus is unknown"),
        ({}, {}, {"intermediate_size": 40}, "another size"),
        ({}, {}, {"num_hidden_layers": 3}, "one state for each layer"),
    ],
)
def test_refusals(tensors, changes, model, cause, tmp_path):
    path = save_as_authors(tmp_path / "a.bin", authors_tensors() | tensors, **changes)
    with pytest.raises(Ctx2LoraError, match=cause):
        Hypernetwork.load(path, tiny_model("llama", **model))


def test_the_encoder_keeps_soft_capping_on_a_model_that_runs_sdpa(tmp_path):
    path = save_as_authors(tmp_path / "pytorch_model.bin", authors_tensors())

    def factor_a(cap, attention):
        model = tiny_model("gemma2", attn_logit_softcapping=cap)
        model.config._attn_implementation = attention  # newer transformers would refuse SDPA
        hyper = Hypernetwork.load(path, MultiLoraModel(model))
        adapter = hyper.adapter_from_chunks([torch.arange(30, 50)])
        assert model.config._attn_implementation == attention
        return factors(adapter)[0]

    expected = factor_a(0.01, "eager")
    assert relative_error(factor_a(0.01, "sdpa"), expected) < 1e-5
    assert relative_error(factor_a(None, "sdpa"), expected) > 1e-3
