import copy
import pickle

import pytest
import torch
import transformers as hf
from tiny_models import (
    DECODER,
    assert_same_logits,
    op_counts,
    oracle,
    save_adapter,
    tiny_inputs,
    tiny_model,
)
from torch.nn.utils import prune
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer

import ctx2lora
from ctx2lora.model.patch import decoder

STEPS = 3
DEEP = {"num_hidden_layers": 4}
NAMES = ["plain", None, "patterns"]


def steps(model, rows=3, **options):
    """The logits of a prompt and of two decode steps."""
    out = model.generate(
        **tiny_inputs("llama", rows),
        min_new_tokens=STEPS,
        max_new_tokens=STEPS,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(out.logits)


def calls_per_step(ours, stock, **options):
    expected = steps(stock, **options)
    counts = op_counts(lambda: assert_same_logits(steps(ours, **options), expected))
    return counts["decoder_layers"] / STEPS


def pair(**options):
    ours, stock = (tiny_model("llama", **DEEP | options) for _ in range(2))
    return ctx2lora.MultiLoraModel(ours), stock


@pytest.mark.parametrize(
    ("name", "options", "calls"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True}, 1),
        ("Llama", {"attn_implementation": "eager"}, 0),
        ("Llama", {"hidden_act": "gelu"}, 0),
        ("Mistral", {"sliding_window": None}, 1),
        ("Mistral", {"sliding_window": 4}, 0),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}, 1),
        ("Qwen3", {"head_dim": 16}, 1),
        ("SmolLM3", {"no_rope_layers": [1, 0, 1, 1]}, 2),
        ("Granite", {"attention_multiplier": 0.1}, 1),
        ("Granite", {"residual_multiplier": 0.9}, 0),
        ("Helium", {"head_dim": 8}, 0),  # rotates neighbours, not halves
        ("Ministral3", {"head_dim": 8}, 0),  # scales queries, but only from position 16,384 on
    ],
)
def test_only_layers_that_compute_the_same_are_fused(name, options, calls):
    torch.manual_seed(0)
    config = getattr(hf, f"{name}Config")(**DECODER | DEEP | options)
    stock = getattr(hf, f"{name}ForCausalLM")(config).eval()
    assert calls_per_step(ctx2lora.MultiLoraModel(copy.deepcopy(stock)), stock) == calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_decoding_gives_the_bits_of_the_separate_ops(served, architecture, dtype, monkeypatch):
    model = served(architecture, tiny_model(architecture, dtype)).model
    ids = torch.tensor([[5], [6], [7]])

    def logits():
        out = model.generate(
            ids,
            adapter_names=NAMES,
            min_new_tokens=9,
            max_new_tokens=9,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(out.logits)

    assert op_counts(logits)["decoder_layers"] == 9
    fused = logits()
    monkeypatch.setattr(decoder, "MAX_TOKENS", 0)
    assert not op_counts(logits)["decoder_layers"]
    assert torch.equal(logits(), fused)


def test_each_row_gets_its_adapter(served):
    s = served("llama")
    actual = steps(s.model, adapter_names=NAMES)
    for row, name in enumerate(NAMES):
        expected = steps(oracle(tiny_model("llama"), s.folders.get(name)))
        assert_same_logits(actual[:, row], expected[:, row])


def test_a_run_is_bounded_by_its_memory_and_by_our_call(monkeypatch):
    ours, stock = pair()
    assert calls_per_step(ours.model, stock) == 4
    monkeypatch.setattr(decoder, "RUN_BYTES", 1)
    assert calls_per_step(ours, stock) == 4


def double_in_place(module, args, out):
    out.mul_(2)


def clamp_attention(layer):
    forward = layer.self_attn.forward
    layer.self_attn.forward = lambda **options: (forward(**options)[0].clamp(-0.1, 0.1), None)


def drop_heads(layer):
    for name, linear in layer.self_attn.named_children():
        linear.weight = torch.nn.Parameter(linear.weight.chunk(2, int(name == "o_proj"))[0])


class OddInDecode(LlamaDecoderLayer):
    def forward(self, x, **options):
        return super().forward(x, **options) + (x.shape[1] == 1)


CHANGES = {
    "hook on the layer": lambda layer: layer.register_forward_hook(double_in_place),
    "hook on a part": lambda layer: layer.self_attn.k_proj.register_forward_hook(double_in_place),
    "scale": lambda layer: setattr(layer.self_attn, "scaling", 0.01),
    "wrapped": clamp_attention,
    "replaced": lambda layer: setattr(layer, "input_layernorm", torch.nn.Tanh()),
    "another class": lambda layer: setattr(layer, "__class__", OddInDecode),
    "pruned": lambda layer: prune.l1_unstructured(layer.mlp.up_proj, "weight", 0.5),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_layer_runs_its_own_forward(change):
    ours, stock = pair()
    assert calls_per_step(ours, stock) == 1
    for model in ours.model, stock:
        change(model.model.layers[1])
    assert calls_per_step(ours, stock) == 2


def negate(layer):
    layer.mlp.down_proj.weight = torch.nn.Parameter(-layer.mlp.down_proj.weight)


@pytest.mark.parametrize("change", [negate, clamp_attention, CHANGES["scale"]])
def test_a_change_between_two_steps_is_seen(change):
    def logits(model, layer):
        return steps(model, logits_processor=[lambda _, scores: change(layer) or scores])

    ours, stock = pair()
    expected = logits(stock, stock.model.layers[2])
    assert_same_logits(logits(ours, ours.model.model.layers[2]), expected)


def test_a_layer_may_lose_heads():
    ours, stock = pair()
    for model in ours.model, stock:
        drop_heads(model.model.layers[1])
    assert calls_per_step(ours, stock) == 1


def test_a_users_own_layer_is_never_fused():
    ours, stock = (tiny_model("llama", **DEEP) for _ in range(2))
    for model in ours, stock:
        model.model.layers[1].__class__ = OddInDecode
    assert calls_per_step(ctx2lora.MultiLoraModel(ours), stock) == 2


def test_a_setting_that_the_probe_saw_as_neutral_is_watched():
    stock = hf.GraniteForCausalLM(hf.GraniteConfig(**DECODER | DEEP)).eval()
    ours = ctx2lora.MultiLoraModel(copy.deepcopy(stock))
    for model in ours.model, stock:
        model.model.layers[1].residual_multiplier = 0.0
    assert calls_per_step(ours, stock) == 2


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (LlamaAttention, "forward", lambda out: (-out[0], None)),
        (LlamaDecoderLayer, "forward", torch.neg),
        (modeling_llama.LlamaMLP, "forward", torch.neg),
        (modeling_llama, "apply_rotary_pos_emb", lambda out: (-out[0], out[1])),
        (hf.DynamicLayer, "update", lambda out: (out[0], -out[1])),
        (hf.DynamicCache, "update", lambda out: (out[0], -out[1])),
    ],
)
def test_a_function_that_is_replaced_later_runs(owner, name, change, monkeypatch):
    (ours, stock), function = pair(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: change(function(*args, **options)))
    assert calls_per_step(ours, stock) == 0


@torch.no_grad()
def test_a_cache_of_another_dtype_is_promoted():
    def logits(model):
        cache = model(ids := torch.tensor([[5, 6, 7]]))[1]
        for store in cache.layers:
            store.keys, store.values = store.keys.half(), store.values.half()
        return model(ids[:, :1], past_key_values=cache).logits

    torch.testing.assert_close(*map(logits, pair()), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("meddling", ["copy", "in place", "options"])
def test_what_the_loop_does_between_layers_is_honoured(mode, meddling, monkeypatch):
    call = LlamaDecoderLayer.__call__

    def meddle(layer, x, **options):
        if layer.self_attn.layer_idx == 2 and meddling == "options":
            options["position_embeddings"] = options["position_embeddings"][::-1]
        elif layer.self_attn.layer_idx == 2:
            x = x * 2 if meddling == "copy" else x.mul_(2)
        return call(layer, x, **options)

    ours, stock = pair()
    monkeypatch.setattr(LlamaDecoderLayer, "__call__", meddle)
    with mode():
        assert calls_per_step(ours, stock) == (3 if meddling == "options" else 2)


@torch.no_grad()
def test_hidden_states_and_the_cache_are_the_models_own():
    ours, stock = pair()
    inputs = tiny_inputs("llama", 1) | {"output_hidden_states": True}
    actual, expected = ours(**inputs), stock(**inputs)
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-4)
    for mine, theirs in zip(actual[1].layers, expected[1].layers, strict=True):
        assert_same_logits((mine.keys, mine.values), (theirs.keys, theirs.values))
    assert calls_per_step(ours, stock) == 1


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3, "rows": 1}, {"prefill_chunk_size": 3}],
)
def test_other_ways_to_generate(options):
    assert calls_per_step(*pair(), **options) > 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_its_own_layers(duplicate):
    ours, stock = pair()
    twin, stock = ctx2lora.MultiLoraModel(duplicate(ours.model)), duplicate(stock)
    torch.nn.init.zeros_(ours.model.model.layers[3].mlp.up_proj.weight)
    assert calls_per_step(twin, stock) == 1


def test_a_saved_module_costs_only_the_batches_that_use_it(tmp_path):
    ours, stock = pair()
    folder = save_adapter(
        tiny_model("llama", **DEEP), tmp_path, modules_to_save=["input_layernorm"]
    )
    ours.load_adapter(folder, "a")
    assert calls_per_step(ours, stock) == 1
    assert_same_logits(steps(ours, adapter_names=["a"] * 3), steps(oracle(stock, folder)))
