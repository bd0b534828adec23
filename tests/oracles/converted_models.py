"""Tiny models of each family, with sizes that llama.cpp takes, and their conversion by it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tiny_models import GROWING, LONG_ROPE, VOCABULARY, WINDOWED, tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.08}
HEADS = {"head_dim": 32}
EXPERTS = {"moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
DELTA = HEADS | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_hidden_layers": 4}
DELTA |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
GEMMA4 = HEADS | {"global_head_dim": 64, "hidden_size_per_layer_input": 32}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}


def rope(base, **changes):
    return base | {"rope_parameters": base["rope_parameters"] | changes}


def sections(*sizes, **options):
    settings = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes)}
    return {"rope_parameters": settings | options}


# By name: the tiny model, and the changes to its config.
MODELS = {
    "llama": ("llama", {"attention_bias": True}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "phi-4": ("phi3", {"partial_rotary_factor": 1.0}),
    "phi-4-mini": (
        "phi3_long",
        rope(
            LONG_ROPE,
            short_factor=[1.1] * 6,
            long_factor=[*range(2, 8)],
            partial_rotary_factor=0.75,
        ),
    ),
    "glm4": ("glm4", HEADS),
    "glm4_moe": ("glm4_moe", HEADS | EXPERTS | {"n_group": 1, "topk_group": 1}),
    "olmo2": ("olmo2", {}),
    "olmo3": (
        "olmo3",
        WINDOWED
        | {"max_position_embeddings": 512}
        | {
            "rope_parameters": {
                "full_attention": YARN | {"attention_factor": 1.2079441541679836},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            }
        },
    ),
    "olmoe": ("olmoe_silu", {"num_key_value_heads": 4}),
    "ministral3": ("ministral3", HEADS | rope(GROWING, mscale=1.0, mscale_all_dim=1.0)),
    "granite4": (
        "granite4",
        {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
        | {"position_embedding_type": "rope"},
    ),
    "granite4_moe": (
        "granite4",
        {"shared_intermediate_size": 32, "position_embedding_type": "rope"},
    ),
    "minimax_m2": ("minimax_m2", HEADS | {"rotary_dim": 16, "partial_rotary_factor": 0.5}),
    "qwen2_5_vl": ("qwen2_5_vl", sections(4, 2, 2)),
    "gpt_oss": ("gpt_oss", HEADS | {"swiglu_limit": 7.0, "initializer_range": 0.2}),
    "gemma4": ("gemma4", GEMMA4 | {"use_double_wide_mlp": True, "final_logit_softcapping": 4.0}),
    "gemma4_moe": ("gemma4_moe", GEMMA4 | EXPERTS | {"hidden_size_per_layer_input": 0}),
    "qwen3_5": ("qwen3_5", DELTA | sections(2, 1, 1, partial_rotary_factor=0.25)),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA | SHARED | sections(2, 1, 1, partial_rotary_factor=0.25)),
    "qwen3_next": ("qwen3_next", DELTA | SHARED),
    "lfm2": ("lfm2", {"tie_word_embeddings": True}),
    "lfm2_moe": (
        "lfm2_moe",
        EXPERTS | {"conv_bias": False, "routed_scaling_factor": 1.0, "tie_word_embeddings": True},
    ),
}
# Their checkpoints have layers that predict further tokens, which transformers does not make.
WITH_NEXT_TOKEN_LAYERS = ("glm4_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next")


def float_model(name):
    architecture, changes = MODELS[name]
    if architecture != "qwen2_5_vl":
        return tiny_model(architecture, **SIZES | changes)
    text = tiny_model(architecture).config.text_config.to_dict() | SIZES | changes
    return tiny_model(architecture, text_config=text)


def save(name, folder):
    """As the publishers' own checkpoints are, where the converter depends on that."""
    float_model(name).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["attention"] * config["num_hidden_layers"]
    if name == "minimax_m2":
        config["scoring_func"] = "sigmoid"
    (folder / "config.json").write_text(json.dumps(config))
    if "gemma" in name:  # the converter cuts the embedding to the size of this file's vocabulary
        vocabulary = {str(token): token for token in range(VOCABULARY)}
        tokenizer = {"model": {"vocab": vocabulary}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def convert(jobs):
    """Each job is a folder, the file to write, and options."""
    lines = [[str(folder), "--outfile", str(file), *options] for folder, file, options in jobs]
    for line, (folder, _, _) in zip(lines, jobs, strict=True):
        if folder.name in WITH_NEXT_TOKEN_LAYERS:
            line.append("--no-mtp")
        if "--fuse-qkv" in line and folder.name in ("qwen3_5_moe", "qwen3_next"):
            line.append("--fuse-gate-up-exps")  # which it refuses for most others
    script, source = Path(__file__).with_name("run_converter.py"), os.environ["LLAMA_CPP_SOURCE"]
    command = [sys.executable, script, source, json.dumps(lines)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
