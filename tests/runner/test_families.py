"""Each family's program against transformers, and why other models are refused."""

import pytest
import torch
import transformers as hf
from tiny_models import DECODER, RUNNER_MODELS, oracle, save_adapter, tiny_model

from ctx2lora import Engine, MultiLoraModel
from ctx2lora.model.patch.registry import Patch
from ctx2lora.runner import probe
from ctx2lora.runner.families import FAMILIES, family_for
from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.runner import step_lora
from ctx2lora_kernels.step.batch import Chunk, SequenceInfo, new_cache, pack_step
from ctx2lora_kernels.step.program import Attention, PagedState, Unsupported
from ctx2lora_kernels.step.reference import reference_step


@pytest.mark.parametrize("architecture", RUNNER_MODELS)
def test_the_reference_gives_pefts_logits_in_chunks_and_in_decode(architecture, tmp_path):
    folder = save_adapter(tiny_model(architecture), tmp_path, target_modules=r".*_proj(_\w+)?")
    wrapper = MultiLoraModel(tiny_model(architecture))
    wrapper.load_adapter(folder, "a")
    model, pool = wrapper.model, wrapper.runtime.pool
    program = family_for(model.config)(model, wrapper.runtime.patch).read()

    ids = torch.randint(3, 97, (2, 24), generator=torch.Generator().manual_seed(0))
    cache = [each.fill_(torch.nan) for each in new_cache(program, 4)]
    tables, steps = ([[2, 0]] * len(program.windows), [[1, 3]] * len(program.windows)), []
    infos = [SequenceInfo(n, n) if program.needs_sequence_info else None for n in (3, 1)]
    with torch.no_grad(), pool.pin(["a"]) as pinned:
        for start, end in (0, 3), (3, 22), (22, 23), (23, 24):
            chunks = [
                Chunk(row[start:end], start, table, scored=end - start - 1, info=info)
                for row, table, info in zip(ids.tolist(), tables, infos, strict=True)
            ]
            logits = reference_step(program, cache, pack_step(chunks), step_lora(pinned, [0, -1]))
            steps.append(logits.unflatten(0, (2, -1)))
        for row, adapter in enumerate([folder, None]):
            expected = oracle(tiny_model(architecture), adapter)(input_ids=ids[None, row]).logits
            torch.testing.assert_close(torch.cat(steps, 1)[row], expected[0], rtol=1e-4, atol=1e-4)


def test_every_family_is_tested():
    tested = {family_for(tiny_model(each).config) for each in RUNNER_MODELS}
    assert tested == {Llama, *FAMILIES.values()}


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("Olmoe", {"num_experts": 8, "clip_qkv": 8.0}, "differs from the family Olmoe"),
        ("Cohere", {}, "input_layernorm (CohereLayerNorm) is not a plain RMSNorm"),
        ("GPT2", {}, "transformer (GPT2Model) has no embed_tokens"),
        ("Llama", {"hidden_act": "relu"}, "mlp.act_fn (ReLU) is neither SiLU nor GELU"),
        ("Llama", {"num_hidden_layers": 0}, "none of its layers has a cache"),
        ("Glm4Moe", {"n_shared_experts": 0, "moe_intermediate_size": 2}, "it has no outputs"),
        ("Lfm2", {"layer_types": ["conv"] * 2}, "none of its layers has a cache of keys"),
        ("Helium", {"head_dim": 8}, "a narrow HeliumForCausalLM does not run: at model.layers.0"),
        # It rotates neighbouring features, and not halves.
        ("Ernie4_5", {}, "v_proj and model.layers.0.self_attn.o_proj"),
    ],
)
def test_a_refusal_names_the_part(name, options, reason):
    config = getattr(hf, f"{name}Config")(**DECODER | options)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    choice = MultiLoraModel(model).runner_choice.get()
    assert isinstance(choice, str), f"{name} has a runner now, so take it out of this list"
    assert reason in choice


def test_a_family_that_leaves_out_a_norm_is_told_which(monkeypatch):
    monkeypatch.setattr(Llama, "norm_qk", lambda self, q, k, attention: (q, k))
    assert MultiLoraModel(tiny_model("qwen3")).runner_choice.get() == (
        "Qwen3ForCausalLM differs from the family Llama between model.layers.0.self_attn.v_proj "
        "and model.layers.0.self_attn.o_proj; "
        "the family does not read model.layers.0.self_attn.q_norm.weight"
    )


def test_a_family_that_stores_no_keys_is_told_so(monkeypatch):
    def attend(self, q, k, v, attention, index):
        return self.emit(Attention(q, PagedState(k.heads, k.width), 1.0))

    monkeypatch.setattr(Llama, "attend", attend)
    assert "no Store writes" in MultiLoraModel(tiny_model("llama")).runner_choice.get()


@torch.no_grad()
def test_gemma_4_with_towers_embeds_padding_for_its_placeholders():
    ids = {"image_token_id": 5, "video_token_id": 6, "audio_token_id": 7}
    config = hf.Gemma4Config(text_config=tiny_model("gemma4").config, **ids)
    model, prompt = hf.Gemma4ForConditionalGeneration(config).eval(), [4, 5, 8, 6, 7, 9]
    logprobs = model(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    engine = Engine(MultiLoraModel(model), cache_tokens=64)
    (found,) = engine.generate([prompt], max_new_tokens=1, logprobs=5)[0].logprobs
    assert engine.path.startswith("the runner")
    assert list(found.values()) == pytest.approx(logprobs.topk(5).values.tolist(), abs=1e-4)


@torch.no_grad()
def test_the_runner_follows_new_data_in_transposed_experts():
    ours, stock, prompt = MultiLoraModel(tiny_model("gpt_oss")), tiny_model("gpt_oss"), [4, 5, 8]
    engine = Engine(ours, cache_tokens=64)
    for model in ours.model, stock:
        weight = model.model.layers[0].mlp.experts.down_proj
        weight.data = -3 * weight.data
    (found,) = engine.generate([prompt], max_new_tokens=1, logprobs=1)[0].logprobs
    expected = stock(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max()
    assert max(found.values()) == pytest.approx(float(expected), abs=1e-4)


def test_a_bug_in_a_family_is_not_taken_for_a_refusal(monkeypatch):
    monkeypatch.setattr(Llama, "mlp", lambda self, x, mlp: x.no_such_field)
    with pytest.raises(AttributeError, match="no_such_field"):
        MultiLoraModel(tiny_model("llama")).runner_choice.get()


def test_a_family_never_reads_code_from_outside_transformers():
    class Unrolled(hf.LlamaModel):
        layers = property(lambda self: list(self.blocks))

    model = tiny_model("llama")
    model.model.blocks = model.model._modules.pop("layers")
    model.model.__class__ = Unrolled
    assert MultiLoraModel(model).runner_choice.get() == "model runs code of its own"


def layers(count, **sizes):
    return {"num_hidden_layers": count, **sizes}


FULL_SIZE = {  # the largest of each family; sizes that are not given are the config's defaults
    "llama": layers(126, hidden_size=16384, num_attention_heads=128, intermediate_size=53248),
    "qwen3_moe": layers(94, hidden_size=4096, num_attention_heads=64, head_dim=128),
    "qwen2_moe": layers(28, hidden_size=3584, shared_expert_intermediate_size=20480),
    "gemma3_text": layers(62, hidden_size=5376, num_attention_heads=32, intermediate_size=21504),
    "gemma4_text": layers(60, num_attention_heads=32, num_key_value_heads=16)
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 4, "num_kv_shared_layers": 18}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704},
    "granite": layers(64, intermediate_size=32768),
    "phi3": layers(40, hidden_size=5120, num_attention_heads=40, intermediate_size=17920),
    "glm4_moe": layers(92, hidden_size=5120, head_dim=128, n_routed_experts=160),
    "qwen3_5_moe_text": layers(60, hidden_size=4096, num_attention_heads=32, num_experts=512),
    "qwen3_next": layers(48),
    "glm4": layers(61, hidden_size=6144, num_attention_heads=48, intermediate_size=23040),
    "gpt_oss": layers(36),
    "lfm2_moe": layers(40, num_experts=64, layer_types=["conv", "full_attention"] * 20),
    "minimax_m2": layers(62),
    "ministral3": layers(88, hidden_size=12288, num_attention_heads=96, intermediate_size=28672),
    "olmo3": layers(64, hidden_size=5120, num_attention_heads=40, intermediate_size=27648),
    "olmoe": layers(16),
    "qwen2_5_vl": {"text_config": layers(80)},
}


def full_size(model_type):
    with torch.device("meta"):
        config = hf.AutoConfig.for_model(model_type, **FULL_SIZE[model_type])
        has_towers = "text_config" in FULL_SIZE[model_type]
        auto = hf.AutoModelForImageTextToText if has_towers else hf.AutoModelForCausalLM
        model = auto.from_config(config).eval()
    return model, family_for(config)(model, Patch(torch.nn.Module()))


@pytest.mark.parametrize("model_type", FULL_SIZE)
def test_the_twin_of_a_full_size_model_is_small(model_type):
    twin = probe.narrow_twin(*full_size(model_type))
    assert sum(each.nbytes for each in twin.parameters() if not each.is_meta) < 80 << 20


def test_every_family_has_a_full_size_config():
    configs = (hf.AutoConfig.for_model(kind, **sizes) for kind, sizes in FULL_SIZE.items())
    assert set(map(family_for, configs)) == {Llama, *FAMILIES.values()}


def test_a_twin_past_the_cap_is_refused_before_it_is_built(monkeypatch):
    monkeypatch.setattr(Llama, "narrow_sizes", {})
    with pytest.raises(Unsupported, match=r"the twin would take \d{7} MiB"):
        probe.narrow_twin(*full_size("llama"))
