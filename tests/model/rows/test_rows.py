"""Models that rearrange their batch, at sizes that look as if they did not."""

import copy
from functools import partial

import accelerate
import pytest
import torch
import transformers as hf
from multimodal_models import CLIP
from tiny_models import (
    DECODER,
    VOCABULARY,
    assert_same_logits,
    expected_logits,
    forward_inputs,
    oracle,
    save_adapter,
    tiny_model,
)
from torch import nn

from ctx2lora import Ctx2LoraError, MultiLoraModel
from ctx2lora.checkpoints.loading import cache_keyword

NAMES = ["a", None, "b", "a"]


class Adapted:
    """A wrapper with two adapters. `passes` counts the calls of the model's first leaf."""

    def __init__(self, model, folder, **recipe):
        self.make = partial(copy.deepcopy, model.eval())
        self.folders = {n: save_adapter(self.make(), folder / n, ord(n), **recipe) for n in "ab"}
        self.model, self.passes = MultiLoraModel(self.make()), 0
        for name, path in self.folders.items():
            self.model.load_adapter(path, name)
        leaf = next(each for each in self.model.modules() if not list(each.children()))
        leaf.register_forward_pre_hook(lambda *_: setattr(self, "passes", self.passes + 1))

    @torch.no_grad()
    def by_row(self, call):
        """Each row of `call(model)` from PEFT with that row's adapter alone."""
        results = {name: call(oracle(self.make(), self.folders.get(name))) for name in set(NAMES)}
        return [results[name][row] for row, name in enumerate(NAMES)]

    def check(self, inputs, pick=lambda output: output.logits):
        expected = torch.stack(self.by_row(lambda model: pick(model(**inputs))))
        assert_same_logits(pick(self.model(**inputs, adapter_names=NAMES)), expected)


def built(auto, kind, **settings):
    torch.manual_seed(0)
    return auto.from_config(hf.AutoConfig.for_model(kind, **settings))


def tokens(length):
    generator = torch.Generator().manual_seed(length)
    return {"input_ids": torch.randint(10, VOCABULARY, (len(NAMES), length), generator=generator)}


def in_order(order):
    def run(layer, x, ids):
        places = order(ids)
        return layer(x.flatten(0, 1)[places].view_as(x)).flatten(0, 1)[places.argsort()].view_as(x)

    return run


def selected(layer, x, ids):
    """Four tokens in all, but not one of each row."""
    mask = ids >= ids.flatten().topk(4).values[-1]
    return x.index_put((mask,), layer(x[mask]))


# How a toy model passes [rows, tokens, width] through its layer, and the passes that NAMES need.
ARRANGEMENTS = {
    "rows first": (lambda layer, x, _: layer(x), 1),
    "flattened": (lambda layer, x, _: layer(x.flatten(0, 1)).view_as(x), 1),
    "windows": (lambda layer, x, _: layer(x.view(-1, 2, x.shape[2])).view_as(x), 1),
    "time first": (lambda layer, x, _: layer(x.transpose(0, 1)).transpose(0, 1), 3),
    "time first, flattened": (
        lambda layer, x, _: layer(torch.cat(x.unbind(1))).view(-1, 4, 8).transpose(0, 1),
        3,
    ),
    "rows reversed": (lambda layer, x, _: layer(x.flip(0)).flip(0), 3),
    "tokens sorted": (in_order(lambda ids: ids.flatten().argsort(stable=True)), 3),
    "tokens in chunks": (
        lambda layer, x, _: torch.cat(list(map(layer, x.flatten(0, 1).split(4)))).view_as(x),
        3,
    ),
    "tokens selected": (selected, 3),
    "equal queries": (
        lambda layer, x, _: x + layer(torch.eye(3, 8).expand(len(x), 3, 8))[:, :1],
        1,
    ),
    "a table": (lambda layer, x, _: x + layer(torch.eye(4, 8)).sum(0), 3),
}


class Toy(nn.Module):
    def __init__(self, arrange):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.arrange = nn.Embedding(VOCABULARY, 8), arrange
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, input_ids):
        x = self.arrange(self.second, self.first(self.embed(input_ids)), input_ids)
        return {"rows first": x, "time first": x.transpose(0, 1)}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_a_square_batch_in_any_arrangement(arrangement, tmp_path):
    arrange, passes = ARRANGEMENTS[arrangement]
    adapted = Adapted(Toy(arrange), tmp_path, target_modules=["first", "second"])
    adapted.check(tokens(4), lambda output: output["rows first"])
    assert adapted.passes == passes
    adapted.check(tokens(4), lambda output: output["time first"].transpose(0, 1))
    adapted.check(tokens(6), lambda output: output["rows first"])


def test_one_token_does_not_hide_that_time_comes_first(tmp_path):
    toy = Toy(ARRANGEMENTS["time first, flattened"][0])
    adapted = Adapted(toy, tmp_path, target_modules=["second"])
    for length in (1, 4):
        adapted.check(tokens(length), lambda output: output["rows first"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_selection_of_one_token_a_row_in_the_probe_proves_nothing(mode, tmp_path):
    def large_ids(layer, x, ids):
        places = torch.where(ids > 50)
        return x.index_put(places, layer(x[places]))

    adapted = Adapted(Toy(large_ids), tmp_path, target_modules=["second"])
    ids = torch.tensor([[60, 10, 10], [70, 71, 10], [10, 10, 10], [80, 10, 10]])
    with mode():
        output = adapted.model(input_ids=ids, adapter_names=NAMES)["rows first"]
    expected = adapted.by_row(lambda model: model(input_ids=ids)["rows first"])
    assert_same_logits(output, torch.stack(expected))


def test_a_call_with_bad_inputs_does_not_decide_for_later_ones(tmp_path):
    adapted = Adapted(Toy(ARRANGEMENTS["rows first"][0]), tmp_path, target_modules=["second"])
    with pytest.raises(RuntimeError, match="indices"):
        adapted.model(input_ids=tokens(4)["input_ids"].float(), adapter_names=NAMES)
    adapted.passes = 0
    adapted.check(tokens(4), lambda output: output["rows first"])
    assert adapted.passes == 1


def test_a_weight_that_is_only_read_is_found_though_the_probe_fails(tmp_path):
    def of_one_language(layer, x, ids):
        if ids[:, 0].unique().numel() > 1:
            raise ValueError("all rows must begin with the same token")
        return x @ layer.weight.T

    adapted, inputs = Adapted(Toy(of_one_language), tmp_path, target_modules=["second"]), tokens(4)
    inputs["input_ids"][:, 0] = 10
    with pytest.raises(Ctx2LoraError, match="without calling the layer"):
        adapted.model(**inputs, adapter_names=NAMES)


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_a_classifier_of_the_end_token_takes_one_pass_and_labels(kind, tmp_path, caplog):
    widths = {"d_ff": 24, "d_kv": 8, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
    depths = {"decoder_layers": 2, "num_decoder_layers": 2}
    options = DECODER | widths | depths | {"decoder_attention_heads": 2}
    model = built(hf.AutoModelForSequenceClassification, kind, **options, decoder_start_token_id=0)
    adapted = Adapted(model, tmp_path, target_modules=["v", "v_proj", "dense"])
    inputs, labels = tokens(5), torch.tensor([0, 1, 1, 0])
    inputs["input_ids"][:, -1] = model.config.eos_token_id
    inputs["input_ids"][0, 1] = model.config.eos_token_id + 1
    logits = torch.stack(adapted.by_row(lambda model: model(**inputs).logits))
    output = adapted.model(**inputs, labels=labels, adapter_names=NAMES)
    assert_same_logits(output.logits, logits)
    assert_same_logits(output.loss, nn.functional.cross_entropy(logits, labels))
    assert "once for each" not in caplog.text


def test_blip_captions_images_in_one_pass(tmp_path, caplog):
    text = DECODER | {"encoder_hidden_size": CLIP["hidden_size"], "sep_token_id": 2}
    model = built(
        hf.AutoModelForImageTextToText, "blip", text_config=text, vision_config=dict(CLIP)
    )
    adapted = Adapted(model, tmp_path, target_modules=["qkv", "value"])
    options = {"pixel_values": torch.randn(4, 3, 8, 8), "max_new_tokens": 2, "min_new_tokens": 2}
    expected = torch.stack(adapted.by_row(lambda model: model.generate(**options)))
    assert torch.equal(adapted.model.generate(**options, adapter_names=NAMES), expected)
    assert "once for each" not in caplog.text


def deberta():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    options = DECODER | relative | {"share_att_key": True, "norm_rel_ebd": "layer_norm"}
    return built(hf.AutoModelForTokenClassification, "deberta-v2", **options)


def test_debertas_table_is_as_long_as_the_tokens(tmp_path, caplog):
    recipe = {"target_modules": ["key_proj", "classifier"], "modules_to_save": ["LayerNorm"]}
    adapted, inputs = Adapted(deberta(), tmp_path, **recipe), tokens(4)
    adapted.check(inputs)
    assert adapted.passes == 3

    labels = inputs["input_ids"] % 2
    output = adapted.model(**inputs, labels=labels, adapter_names=NAMES)
    logits = torch.stack(adapted.by_row(lambda model: model(**inputs).logits))
    assert_same_logits(output.loss, nn.functional.cross_entropy(logits.mT, labels))
    assert caplog.text.count("once for each of its adapters") == 1


def test_a_layer_that_keeps_the_rows_needs_one_pass_in_any_model(tmp_path):
    adapted = Adapted(deberta(), tmp_path, target_modules=["value_proj", "dense"])
    adapted.check(tokens(4))
    assert adapted.passes == 1


@pytest.mark.parametrize("length", [3, 4])
def test_longformer_pads_and_puts_time_first(length, tmp_path):
    model = built(hf.AutoModelForTokenClassification, "longformer", **DECODER, attention_window=4)
    Adapted(model, tmp_path, target_modules=["query", "value"]).check(tokens(length))


def test_xlnet_returns_its_memory_with_time_first(tmp_path):
    adapted = Adapted(tiny_model("xlnet", n_layer=2), tmp_path, target_modules=["layer_1"])
    adapted.check(tokens(4))
    adapted.check(tokens(4), lambda output: output.mems[1].transpose(0, 1))


def test_swins_windows_are_followed(tmp_path):
    sizes = {"image_size": 8, "patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2]}
    model = built(hf.AutoModelForImageClassification, "swin", **sizes, window_size=2)
    adapted = Adapted(model, tmp_path)
    for size in (8, 12):
        adapted.check({"pixel_values": torch.randn(4, 3, size, size)})
    assert adapted.passes == 2


def test_each_image_of_clip_belongs_to_a_row(tmp_path):
    model = built(hf.AutoModel, "clip", text_config=dict(DECODER), vision_config=dict(CLIP))
    adapted = Adapted(model, tmp_path, target_modules=["q_proj", "v_proj"])
    adapted.check(tokens(5) | {"pixel_values": torch.randn(4, 3, 8, 8)}, lambda o: o.image_embeds)
    with pytest.raises(Ctx2LoraError, match="cannot be divided among its rows"):
        adapted.model(**tokens(5), pixel_values=torch.randn(8, 3, 8, 8), adapter_names=NAMES)


def fsmt():
    """Its encoder and its decoder put time first."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sides = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    vocabularies = {"src_vocab_size": VOCABULARY, "tgt_vocab_size": VOCABULARY, "langs": ["a", "b"]}
    auto = hf.AutoModelForSeq2SeqLM
    return built(auto, "fsmt", d_model=16, init_std=0.5, num_beams=1, **sides, **vocabularies)


@pytest.mark.parametrize("options", [{"num_beams": 1}, {"num_beams": 2}])
def test_generation_in_passes_of_different_lengths(options, tmp_path):
    adapted = Adapted(fsmt(), tmp_path, target_modules=["v_proj", "fc1"], lora_alpha=32)
    options = options | tokens(4) | {"max_new_tokens": 6, "forced_eos_token_id": None}
    # With this end token, the pass for the base model is over after its first step.
    first = adapted.by_row(lambda model: model.generate(**options))[1][1]
    options |= {"eos_token_id": int(first), "pad_token_id": 1}
    expected = [row[row != 1].tolist() for row in adapted.by_row(lambda m: m.generate(**options))]
    output = adapted.model.generate(
        **options, adapter_names=NAMES, return_dict_in_generate=True, output_scores=True
    )
    assert [row[row != 1].tolist() for row in output.sequences] == expected
    assert output.sequences.shape[1] == max(map(len, expected))
    with pytest.raises(Ctx2LoraError, match="cannot share streamer"):
        adapted.model.generate(**options, adapter_names=NAMES, streamer=object())


class TimeFirstWhenLong(nn.Module):
    """A probe's few tokens never reach its layer."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        return self.layer(x.transpose(0, 1)).transpose(0, 1) if x.shape[1] in (2, 8) else x


def test_a_cache_survives_rows_that_are_lost_halfway(tmp_path):
    model, ids = tiny_model("llama"), tokens(10)["input_ids"]
    model.model.layers[0].mlp = TimeFirstWhenLong()

    def in_two_calls(model, **names):
        keyword = cache_keyword(adapted.model.model)
        cache = {keyword: hf.DynamicCache(config=model.config)}
        model(ids[:, :8], **cache, **names)
        return model(ids[:, 8:], **cache, **names).logits

    adapted = Adapted(model, tmp_path, target_modules=["layer", "k_proj"])
    expected = torch.stack(adapted.by_row(in_two_calls))
    assert_same_logits(in_two_calls(adapted.model, adapter_names=NAMES), expected)


@pytest.mark.parametrize("architecture", ["llama", "opt", "mixtral", "t5", "roberta", "vit"])
def test_usual_models_take_one_pass_and_hooks_see_no_probe(served, architecture, caplog):
    s, inputs, seen = served(architecture), forward_inputs(architecture, 3, 3), []
    first = next(each for each in s.model.modules() if isinstance(each, nn.Linear))
    first.register_forward_hook(lambda _, args, __: seen.append(len(args[0])))
    s.model(**inputs, adapter_names=["plain", None, "subset"])
    assert (seen, "once for each" in caplog.text) == ([3], False)


def test_an_offloaded_model_takes_one_pass(served, caplog):
    s = served("llama", accelerate.cpu_offload(tiny_model("llama"), execution_device="cpu"))
    names, inputs = ["plain", None], forward_inputs("llama", 2)
    assert_same_logits(s.model(**inputs, adapter_names=names).logits, s.expected(names, inputs))
    assert "once for each" not in caplog.text


def test_a_probe_leaves_the_random_state_alone(adapter_folders):
    """A model that was never put into eval mode draws for its dropout."""
    make = partial(tiny_model, "gpt2", attn_pdrop=0.0)
    folders, inputs = adapter_folders("gpt2"), forward_inputs("gpt2", 2)
    model = MultiLoraModel(make().train())
    model.load_adapter(folders["plain"], "plain")
    outputs = []
    for _ in range(2):
        torch.manual_seed(0)
        outputs.append(model(**inputs, adapter_names=["plain", None]).logits)
    assert torch.equal(*outputs)
    assert_same_logits(
        model.eval()(**inputs, adapter_names=["plain", None]).logits,
        expected_logits(make, folders, ["plain", None], inputs),
    )
