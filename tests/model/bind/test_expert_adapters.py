import json
import math
from functools import partial

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tiny_models import (
    DECODER,
    MOE_ARCHITECTURES,
    assert_same_logits,
    expected_logits,
    forward_inputs,
    oracle,
    save_adapter,
    tiny_inputs,
    tiny_model,
)

from ctx2lora import Ctx2LoraError, MultiLoraModel
from ctx2lora_kernels.testing.cases import relative_error

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
INPUTS = forward_inputs("llama", 2)


def on_experts(architecture, folder, seed=0, **options):
    options = {"target_modules": [], "target_parameters": BOTH} | options
    return save_adapter(tiny_model(architecture), folder, seed, **options)


def on_square_experts(folder):
    """With no other weight whose shape could show the orientation."""
    return on_experts("granitemoe", folder, target_parameters=BOTH[:1])


def wrapper(architecture, folders):
    model = MultiLoraModel(tiny_model(architecture))
    for name, folder in folders.items():
        model.load_adapter(folder, name)
    return model


def second_row(architecture, folder):
    return wrapper(architecture, {"a": folder})(**INPUTS, adapter_names=[None, "a"]).logits[1]


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


@pytest.mark.parametrize("architecture", MOE_ARCHITECTURES)
def test_mixed_batch(architecture, tmp_path):
    router = "router.weight" if architecture in ("gpt_oss", "granitemoe") else "mlp.gate.weight"
    recipes = {
        "both": {"target_modules": ["o_proj"]},
        "up": {"target_parameters": BOTH[:1], "r": 7, "use_rslora": True},
        "router": {"target_parameters": [router]},
        "patterns": {
            "target_parameters": [router, *BOTH[::-1]],
            "rank_pattern": {"down_proj": 1},
            "alpha_pattern": {"gate_up_proj": 3},
        },
    }
    folders = {
        name: on_experts(architecture, tmp_path / name, seed, **recipe)
        for seed, (name, recipe) in enumerate(recipes.items())
    }
    names = ["patterns", None, "up", "both", "router", "both"]
    model, inputs = wrapper(architecture, folders), forward_inputs(architecture, len(names))
    expected = expected_logits(partial(tiny_model, architecture), folders, names, inputs)
    assert_same_logits(model(**inputs, adapter_names=names).logits, expected)
    changes = [relative_error(a, b) for a, b in zip(model(**inputs).logits, expected, strict=True)]
    assert [change > 0.002 for change in changes] == [name is not None for name in names]


def test_generate_with_beams(tmp_path):
    folders = {"a": on_experts("qwen2_moe", tmp_path, target_modules=["q_proj"])}
    options = tiny_inputs("llama", 2) | {"num_beams": 3, "min_new_tokens": 5, "max_new_tokens": 5}
    alone = [oracle(tiny_model("qwen2_moe"), f).generate(**options) for f in (tmp_path, None)]
    ours = wrapper("qwen2_moe", folders).generate(**options, adapter_names=["a", None])
    assert ours.tolist() == [alone[0][0].tolist(), alone[1][1].tolist()]


def flip_factors(folder, experts):
    """The same deltas, as a PEFT with the other orientation stores them."""
    tensors = load_file(folder / WEIGHTS)
    for key in [key for key in tensors if "lora_A" in key]:
        twin = key.replace("lora_A", "lora_B")
        a = tensors[key].chunk(experts)
        b = [tensors[twin][:, e::experts] for e in range(experts)]
        tensors[key] = torch.cat([each.T for each in b]).contiguous()
        tensors[twin] = torch.stack([each.T for each in a], dim=-1).flatten(1).contiguous()
    (folder / WEIGHTS).unlink()
    save_file(tensors, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("architecture", "version", "flipped"),
    [
        ("mixtral", "0.18.1", True),
        ("granitemoe", None, True),  # its gate_up_proj is square
        ("granitemoe", None, False),
        ("granitemoe", "0.18.0", True),
        ("granitemoe", "0.19.0", True),
        ("granitemoe", "0.19.1", False),
        ("gpt_oss", "0.18.1", False),  # its down_proj is square, and both are transposed
        ("gpt_oss", "0.19.0", True),
        ("gpt_oss", "0.22.1.dev0@abc", False),
    ],
)
def test_orientation_follows_the_peft_that_wrote_it(architecture, version, flipped, tmp_path):
    on_experts(architecture, tmp_path)
    expected = oracle(tiny_model(architecture), tmp_path)(**INPUTS).logits[1]
    if flipped:
        flip_factors(tmp_path, 4)
    edit_config(tmp_path, peft_version=version)
    assert_same_logits(second_row(architecture, tmp_path), expected)


@pytest.mark.parametrize(("version", "flipped"), [("0.17.1", True), ("0.19.1", False)])
def test_the_version_alone_orients_square_experts(version, flipped, tmp_path):
    expected = oracle(tiny_model("granitemoe"), on_square_experts(tmp_path))(**INPUTS).logits[1]
    if flipped:
        flip_factors(tmp_path, 4)
    edit_config(tmp_path, peft_version=version)
    assert_same_logits(second_row("granitemoe", tmp_path), expected)


@pytest.mark.parametrize("kind", ["minimax_m2", "lfm2_moe"])
def test_lora_on_a_router_that_keeps_its_own_forward(kind, tmp_path):
    def make():
        sizes = {"num_local_experts": 6, "num_experts": 6, "num_experts_per_tok": 2, "head_dim": 8}
        sizes |= {"num_dense_layers": 0, "moe_intermediate_size": 24}
        config = hf.AutoConfig.for_model(
            kind, **DECODER | sizes, layer_types=["full_attention"] * 2
        )
        torch.manual_seed(0)
        return hf.AutoModelForCausalLM.from_config(config).eval()

    options = {"target_modules": [], "target_parameters": ["gate.weight"]}
    folders = {"a": save_adapter(make(), tmp_path, **options)}
    model = MultiLoraModel(make())
    model.load_adapter(tmp_path, "a")
    expected = expected_logits(make, folders, [None, "a"], INPUTS)
    assert not torch.allclose(expected, make()(**INPUTS).logits, atol=1e-2)
    assert_same_logits(model(**INPUTS, adapter_names=[None, "a"]).logits, expected)
    model.compile(backend="eager")
    with pytest.warns(UserWarning, match="without compilation"):
        assert_same_logits(model(**INPUTS, adapter_names=[None, "a"]).logits, expected)


V4_NAMES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
}


def save_v4_adapter(architecture, folder, roles=(0, 1, 2), ranks=None, **config):
    """Writes per-expert factors, and returns the model with them merged by the plain formula."""
    model, tensors = tiny_model(architecture), {}
    block, *names = V4_NAMES[architecture]
    torch.manual_seed(3)

    def adapt(path, weight):
        rank = (ranks or {}).get(path.split(f"{block}.")[1], 4)
        a, b = torch.randn(rank, weight.shape[1]) * 0.2, torch.randn(len(weight), rank) * 0.1
        tensors.update(
            {
                f"base_model.model.{path}.lora_A.weight": a,
                f"base_model.model.{path}.lora_B.weight": b,
            }
        )
        weight += 8 / (math.sqrt(rank) if config.get("use_rslora") else rank) * b @ a

    for number, layer in enumerate(model.model.layers):
        prefix, experts = f"model.layers.{number}.{block}", layer.mlp.experts
        adapt(f"{prefix}.gate", layer.mlp.gate.weight.data)
        for e in range(len(experts.down_proj)):
            weights = [*experts.gate_up_proj.data[e].chunk(2), experts.down_proj.data[e]]
            for role in roles:
                adapt(f"{prefix}.experts.{e}.{names[role]}", weights[role])
    targets = ["gate", *(names[role] for role in roles)]
    config |= {
        "peft_type": "LORA",
        "r": 4,
        "lora_alpha": 8,
        "target_modules": targets,
        "rank_pattern": ranks or {},
    }
    (folder / CONFIG).write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS)
    return model


@pytest.mark.parametrize("architecture", V4_NAMES)
def test_per_expert_keys_match_peft(architecture, tmp_path):
    save_v4_adapter(architecture, tmp_path)
    expected = oracle(tiny_model(architecture), tmp_path)(**INPUTS).logits[1]
    assert_same_logits(second_row(architecture, tmp_path), expected)


@pytest.mark.parametrize(
    "options",
    [{"use_rslora": True}, {"roles": [1]}, {"ranks": {"experts.1.w1": 9, "experts.2.w2": 1}}],
    ids=["rsLoRA", "up alone", "ranks by expert"],
)
def test_per_expert_keys_that_peft_converts_wrongly_or_not_at_all(options, tmp_path):
    merged = save_v4_adapter("mixtral", tmp_path, **options)
    assert_same_logits(second_row("mixtral", tmp_path), merged(**INPUTS).logits[1])


def without_expert_2(folder):
    save_v4_adapter("mixtral", folder)
    kept = {
        key: tensor.clone()
        for key, tensor in load_file(folder / WEIGHTS).items()
        if ".2.w3" not in key
    }
    save_file(kept, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("architecture", "make", "cause"),
    [
        ("mixtral", without_expert_2, r"experts\.2\.w3: the config targets it"),
        (
            "mixtral",
            lambda f: save_adapter(
                tiny_model("mixtral", num_local_experts=5),
                f,
                target_modules=[],
                target_parameters=BOTH,
            ),
            "call for",
        ),
        (
            "mixtral",
            lambda f: edit_config(on_experts("mixtral", f), target_parameters=BOTH[1:]),
            "more factors for it than its config targets",
        ),
        (
            "gpt_oss",
            lambda f: on_experts("gpt_oss", f, target_parameters=["down_proj_bias"]),
            "down_proj_bias of this GptOssExperts",
        ),
        (
            "granitemoe",
            lambda f: edit_config(on_square_experts(f), peft_version="0.18.2.dev0"),
            "square.*peft_version",
        ),
        (
            "granitemoe",
            lambda f: edit_config(on_square_experts(f), peft_version=None),
            "square.*peft_version",
        ),
    ],
)
def test_refusals(architecture, make, cause, tmp_path):
    make(tmp_path)
    with pytest.raises(Ctx2LoraError, match=cause):
        wrapper(architecture, {"a": tmp_path})


def test_adapters_are_not_dropped_when_another_implementation_is_selected(tmp_path):
    model = wrapper("mixtral", {"a": on_experts("mixtral", tmp_path)})
    model.model.set_experts_implementation("eager")
    with pytest.raises(Ctx2LoraError, match="another experts implementation"):
        model(**INPUTS, adapter_names=["a", None])
