"""Which models and calls the runner takes, and that `generate` gives the same either way."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers as hf
from tiny_models import (
    DECODER,
    RECURRENT_MODELS,
    RUNNER_MODELS,
    assert_same_logits,
    op_counts,
    oracle,
    save_adapter,
    tiny_inputs,
    tiny_model,
    word_tokenizer,
)
from torch.nn.utils import prune
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer

import ctx2lora
from ctx2lora.checkpoints.loading import cache_keyword

STEPS = 3
NAMES = ["plain", None, "patterns"]


def generated(model, rows=3, length=7, steps=STEPS, **options):
    return model.generate(
        **tiny_inputs("llama", rows, length) | options,
        min_new_tokens=steps,
        max_new_tokens=steps,
        output_logits=True,
        return_dict_in_generate=True,
    )


def logits(model, **options):
    return torch.stack(generated(model, **options).logits)


def uses_runner(ours, stock, **options):
    expected = logits(stock, **options)
    ours.runner_choice.get()  # which tries an empty step
    counts = op_counts(lambda: assert_same_logits(logits(ours, **options), expected))
    return counts["decoder_step_"] > 0


def pair(architecture="llama", **options):
    ours, stock = (tiny_model(architecture, **options) for _ in range(2))
    return ctx2lora.MultiLoraModel(ours), stock


def plain_logits(model, steps=STEPS, length=7, **options):
    """Without `return_dict_in_generate`, for which a recurrent model takes its patched layers."""
    found = []
    model.generate(
        **tiny_inputs("llama", 3, length) | options,
        min_new_tokens=steps,
        max_new_tokens=steps,
        logits_processor=[lambda _, scores: found.append(scores.clone()) or scores],
    )
    return torch.stack(found)


@pytest.mark.parametrize("architecture", RUNNER_MODELS)
def test_a_step_is_one_call(architecture):
    # In transformers, a bias carries the padding into LFM2's convolution.
    ours, stock = pair(architecture, **{"conv_bias": False} if "lfm2" in architecture else {})
    assert_same_logits(plain_logits(ours), plain_logits(stock))
    assert op_counts(lambda: plain_logits(ours)) == {"decoder_step_": STEPS}
    assert uses_runner(ours, stock) == (architecture not in RECURRENT_MODELS)


@pytest.mark.parametrize("architecture", ["qwen3_5", "lfm2"])
def test_a_beam_takes_its_recurrent_states_along(architecture):
    ours, stock = pair(architecture)
    assert_same_logits(*(plain_logits(each, 20, num_beams=3) for each in (ours, stock)))


@pytest.mark.parametrize("beams", [1, 2])
def test_each_row_passes_longropes_limit_at_its_own_length(beams):
    (ours, stock), inputs = pair("phi3_long"), tiny_inputs("llama", 3, 42)
    found = plain_logits(ours, 7, 42, num_beams=beams).unflatten(1, (3, beams))
    assert op_counts(lambda: plain_logits(ours, 7, 42)).keys() == {"decoder_step_"}
    for row, (ids, mask) in enumerate(zip(*inputs.values(), strict=True)):
        alone = {"input_ids": ids[None, mask > 0], "attention_mask": mask[None, mask > 0]}
        expected = plain_logits(stock, 7, num_beams=beams, use_cache=False, **alone)
        assert_same_logits(found[:, row], expected)


YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 512,
    "rope_theta": 1e4,
}


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}, None),
        ("Llama", {"attn_implementation": "eager", "tie_word_embeddings": True}, None),
        ("SmolLM3", {"no_rope_layers": [1, 0]}, None),
        ("Gemma", {"head_dim": 8, "hidden_act": "gelu_pytorch_tanh"}, None),
        ("Llama", {"hidden_act": "gelu"}, "GELU"),
        (
            "Llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "dynamic",
        ),
        ("Helium", {"head_dim": 8}, "Helium"),  # rotates neighbours, not halves
        ("Ministral3", {"head_dim": 8}, None),
        ("Phi3", {}, None),
        ("Phi3", {"sliding_window": 4, "original_max_position_embeddings": 8}, None),
    ],
)
def test_only_a_model_that_computes_the_same_is_taken(name, options, reason):
    torch.manual_seed(0)
    config = getattr(hf, f"{name}Config")(**DECODER | options)
    stock = getattr(hf, f"{name}ForCausalLM")(config).eval()
    ours = ctx2lora.MultiLoraModel(copy.deepcopy(stock))
    assert uses_runner(ours, stock) == (reason is None)
    assert reason is None or reason in ours.runner_choice.get()


def test_the_text_of_a_multimodal_gemma():
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = hf.Gemma3Config(text_config=tiny_model("gemma3").config, vision_config=vision)
    stock = hf.Gemma3ForConditionalGeneration(config).eval()
    assert uses_runner(ctx2lora.MultiLoraModel(copy.deepcopy(stock)), stock)


@pytest.mark.parametrize("architecture", ["llama", "qwen2_moe"])
def test_each_row_gets_its_adapter(served, architecture):
    """The prompts take several steps, and the answers outgrow the first cache."""
    s, sizes = served(architecture), {"length": 200 if architecture == "llama" else 4, "steps": 40}
    actual = logits(s.model, adapter_names=NAMES, **sizes)
    for row, name in enumerate(NAMES):
        expected = logits(oracle(tiny_model(architecture), s.folders.get(name)), **sizes)
        assert_same_logits(actual[:, row], expected[:, row])


def double_in_place(module, args, out):
    out.mul_(2)


def clamp_attention(layer):
    forward = layer.self_attn.forward
    layer.self_attn.forward = lambda **options: (forward(**options)[0].clamp(-0.1, 0.1), None)


def drop_heads(layer):
    for name, linear in layer.self_attn.named_children():
        linear.weight = torch.nn.Parameter(linear.weight.chunk(2, int(name == "o_proj"))[0].clone())


def negate(layer):
    layer.mlp.down_proj.weight = torch.nn.Parameter(-layer.mlp.down_proj.weight)


class OddInDecode(LlamaDecoderLayer):
    def forward(self, x, **options):
        return super().forward(x, **options) + (x.shape[1] == 1)


CHANGES = {
    "hook on the layer": (False, lambda layer: layer.register_forward_hook(double_in_place)),
    "hook on a part": (
        False,
        lambda layer: layer.self_attn.k_proj.register_forward_hook(double_in_place),
    ),
    "wrapped": (False, clamp_attention),
    "replaced": (False, lambda layer: setattr(layer, "input_layernorm", torch.nn.Tanh())),
    "another class": (False, lambda layer: setattr(layer, "__class__", OddInDecode)),
    "pruned": (False, lambda layer: prune.l1_unstructured(layer.mlp.up_proj, "weight", 0.5)),
    "fewer heads": (True, drop_heads),
    "training": (False, lambda layer: layer.self_attn.train()),
    "a setting that it ignores": (True, lambda layer: setattr(layer, "residual_multiplier", 0.5)),
    "scale": (True, lambda layer: setattr(layer.self_attn, "scaling", 0.01)),
    "another weight": (True, negate),
    "in place": (True, lambda layer: layer.mlp.up_proj.weight.data.mul_(2)),
}


@pytest.mark.parametrize(("is_taken", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_between_two_calls_is_seen(is_taken, change):
    ours, stock = pair()
    assert uses_runner(ours, stock)
    for model in ours.model, stock:
        change(model.model.layers[1])
    assert uses_runner(ours, stock) == is_taken


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (LlamaAttention, "forward", lambda out: (-out[0], None)),
        (modeling_llama.LlamaMLP, "forward", torch.neg),
        (modeling_llama, "apply_rotary_pos_emb", lambda out: (-out[0], out[1])),
        (hf.DynamicLayer, "update", lambda out: (out[0], -out[1])),
        (hf.DynamicCache, "update", lambda out: (out[0], -out[1])),
    ],
)
def test_a_function_that_is_replaced_later_runs(owner, name, change, monkeypatch):
    ours, stock = pair()
    assert uses_runner(ours, stock)
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: change(function(*args, **options)))
    assert not uses_runner(ours, stock)


HOLE = torch.tensor([[1, 1, 0, 1, 1, 1, 1]] * 3)


@pytest.mark.parametrize(
    ("options", "is_taken"),
    [
        ({"num_beams": 3, "num_return_sequences": 2, "length": 12, "steps": 25}, True),
        ({"guidance_scale": 1.5, "rows": 1}, True),
        ({"repetition_penalty": 1.5, "attention_mask": None}, True),
        ({"prompt_lookup_num_tokens": 3, "rows": 1}, False),
        ({"prefill_chunk_size": 3}, False),
        ({"use_cache": False}, False),
        ({"output_hidden_states": True}, False),
        ({"cache_implementation": "static"}, False),
        ({"attention_mask": HOLE}, False),
        ({"attention_mask": HOLE.cummin(1).values}, False),
        ({"position_ids": 2 * torch.arange(7).repeat(3, 1)}, False),
        ({"input_ids": None, "inputs_embeds": torch.randn(3, 7, 32)}, False),
    ],
)
def test_other_ways_to_generate(options, is_taken):
    assert uses_runner(*pair(), **options) == is_taken


def test_the_cache_that_gemmas_checkpoints_name_is_no_obstacle():
    ours, stock = pair("gemma2")
    for model in ours, stock:
        model.generation_config.cache_implementation = "hybrid"
    assert uses_runner(ours, stock)


def test_token_healing():
    tokenizer = word_tokenizer()
    tokenizer.pad_token = tokenizer.bos_token = "w0"
    options = {"token_healing": True, "tokenizer": tokenizer, "max_new_tokens": 2}
    ours, stock = (each.generate(torch.tensor([[30, 5], [31, 6]]), **options) for each in pair())
    assert torch.equal(ours, stock)


@pytest.mark.parametrize("token", [-1, 10**4])
def test_a_token_that_the_model_lacks_is_named(token):
    with pytest.raises(ctx2lora.Ctx2LoraError, match=f"row 1 has the token id {token},"):
        pair()[0].generate(torch.tensor([[5, 6], [token, 6]]), max_new_tokens=1)


def test_a_long_prompts_cache_is_little_larger_than_it_needs(monkeypatch):
    ours, sizes = pair(max_position_embeddings=4096)[0], []
    runner = ours.runner_choice.get()
    new_cache = runner.new_cache
    monkeypatch.setattr(runner, "new_cache", lambda n: sizes.append(n) or new_cache(n))
    generated(ours, rows=1, length=3199, steps=20)
    assert [each.groups[0].num_blocks for each in sizes] == [250]


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gemma4"])
def test_the_cache_that_comes_back_is_the_models_own_and_can_go_on(architecture):
    ours, stock = pair(architecture)
    keyword, mask = cache_keyword(stock), tiny_inputs("llama", 3, 9)["attention_mask"]
    mask[:, 0] = 0  # padding that every row has

    def second_turn(model):
        first = generated(model, length=9, attention_mask=mask)
        assert type(first[keyword]) is hf.DynamicCache
        longer = torch.cat([mask, torch.ones(3, STEPS, dtype=torch.long)], 1)
        return logits(
            model, input_ids=first.sequences, attention_mask=longer, **{keyword: first[keyword]}
        )

    expected = second_turn(stock)
    assert (
        op_counts(lambda: assert_same_logits(second_turn(ours), expected))["decoder_step_"] >= STEPS
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_its_own_weights(duplicate):
    ours, stock = pair()
    assert uses_runner(ours, stock)
    twin, stock = ctx2lora.MultiLoraModel(duplicate(ours.model)), duplicate(stock)
    torch.nn.init.zeros_(ours.model.model.layers[1].mlp.up_proj.weight)
    assert uses_runner(twin, stock)


def test_replaced_weights_are_freed_without_a_garbage_collection():
    ours, stock = pair()
    logits(ours)
    old = [weakref.ref(each) for each in ours.model.parameters()]
    gc.disable()
    try:
        ours.model.load_state_dict(stock.state_dict(), assign=True)
        logits(ours)
        assert all(each() is None for each in old)
    finally:
        gc.enable()


def test_a_saved_module_costs_only_the_batches_that_use_it(tmp_path):
    ours, stock = pair()
    folder = save_adapter(tiny_model("llama"), tmp_path, modules_to_save=["input_layernorm"])
    ours.load_adapter(folder, "a")
    assert uses_runner(ours, stock)
    assert_same_logits(logits(ours, adapter_names=["a"] * 3), logits(oracle(stock, folder)))


def test_recognising_a_model_draws_no_random_numbers_and_happens_once():
    ours, _ = pair("qwen3_moe")
    state, runner = torch.get_rng_state(), ours.runner_choice.get()
    assert torch.equal(torch.get_rng_state(), state)
    logits(ours)
    assert ours.runner_choice.get() is runner
