"""Tiny GGUF files, laid out as llama.cpp's converter does it."""

import gguf
import numpy as np
import torch
from tiny_models import tiny_model

TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}
EXPERTS = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN_OPTIONS = {"attention_factor": 1.5, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# By name: ours, GGUF's, and the changes to the config.
MODELS = {
    "llama": ("llama", "llama", {"attention_bias": True}),
    "llama 3": ("llama", "llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 1 << 17}),
    "mixtral": ("mixtral", "llama", {}),
    "qwen2": ("qwen2", "qwen2", {"use_sliding_window": False, "layer_types": None}),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 128 + 64, "tie_word_embeddings": True}),
    "qwen3 with yarn": (
        "qwen3",
        "qwen3",
        {"rope_parameters": YARN, "max_position_embeddings": 2048},
    ),
    "llama with yarn's options": (
        "llama",
        "llama",
        {"rope_parameters": YARN | YARN_OPTIONS, "max_position_embeddings": 2048},
    ),
    "qwen2_moe": ("qwen2_moe", "qwen2moe", EXPERTS),
    "qwen3_moe": ("qwen3_moe", "qwen3moe", {"moe_intermediate_size": 256}),
    "granite": ("granite", "granite", {}),
    "granitemoe": ("granitemoe", "granitemoe", {}),
    "gemma2": ("gemma2", "gemma2", {"query_pre_attn_scalar": 64}),
    "gemma3": (
        "gemma3",
        "gemma3",
        {"query_pre_attn_scalar": 64, "num_hidden_layers": 6, "layer_types": None}
        | {"rope_parameters": GEMMA3_ROPE},
    ),
}
KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}


def blocks_like(values, kind):
    """gguf cannot make the K types, so those are random bytes with small factors."""
    if not kind.name.endswith("_K"):
        return gguf.quantize(values, kind)
    size = gguf.GGML_QUANT_SIZES[kind][1]
    data = torch.randint(256, (*values.shape[:-1], values.shape[-1] // 256, size)).byte().numpy()
    factors = {"Q4_K": [2e-4, 15e-4], "Q5_K": [1e-4, 15e-4], "Q6_K": [4e-5]}.get(kind.name)
    if factors:
        halves = (factors * (1 + torch.rand(*data.shape[:-1], 1).numpy())).astype(np.float16)
        data[..., slice(-2, None) if kind.name == "Q6_K" else slice(4)] = halves.view(np.uint8)
    return data.reshape(*values.shape[:-1], -1)


def views_in_file(model, architecture):
    """Each tensor's name, and a view of the parameter with the rows in the file's order."""
    number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    head_dim = model.model.layers[0].self_attn.head_dim
    for name, tensor in model.named_parameters():
        match name.split("."):
            case [_, _, layer, _, "experts", "gate_up_proj"]:
                for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                    yield f"blk.{layer}.ffn_{part}_exps.weight", half, half.shape
            case [_, _, layer, _, "experts", "down_proj"]:
                yield f"blk.{layer}.ffn_down_exps.weight", tensor, tensor.shape
            case [_, _, layer, _, "gate" | "router", "weight"]:
                yield f"blk.{layer}.ffn_gate_inp.weight", tensor, tensor.shape
            case [*_, module, _]:
                view = tensor
                if module in ("q_proj", "k_proj") and architecture.startswith(("llama", "granite")):
                    view = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2)
                shape = tensor.squeeze(0).shape
                yield names.get_name(name, try_suffixes=(".weight", ".bias")), view, shape


def settings_of(model):
    config = model.config
    found = {key: getattr(config, name, None) for key, name in KEYS.items()}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    found["expert_count"] = getattr(config, "num_experts", getattr(config, "num_local_experts", 0))
    found["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        found |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        found["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    found = {key: value for key, value in found.items() if value}
    for name in YARN_OPTIONS.keys() & rope.keys():
        found[f"rope.scaling.yarn_{name.replace('attention', 'attn')}"] = rope[name]
    return found


def write_file(path, architecture, settings, tensors, **writer_options):
    """Keys that begin with a dot are not the architecture's own."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    adders |= {bool: writer.add_bool, list: writer.add_array}
    for key, value in settings.items():
        adders[type(value)](key[1:] if key[0] == "." else f"{architecture}.{key}", value)
    for key, (data, kind) in tensors.items():
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@torch.no_grad()
def save_gguf(path, name, kinds=("F32",), edit=None, config=None, **writer_options):
    """Gives the float model with the file's weights. The matrices take turns at `kinds`."""
    ours, architecture, changes = MODELS[name]
    model = tiny_model(ours, **SIZES | changes | (config or {}))
    settings, tensors, turn = settings_of(model), {}, 0
    for key, view, shape in views_in_file(model, architecture):
        shift = architecture.startswith("gemma") and key.endswith("norm.weight")
        values, kind = (view.reshape(shape) + shift).numpy(), gguf.GGMLQuantizationType.F32
        if len(shape) > 1 and "gate_inp" not in key:
            turn += "ffn_up_exps" not in key  # it is packed with the gate
            kind = gguf.GGMLQuantizationType[kinds[turn % len(kinds)]]
        tensors[key] = (data := blocks_like(values, kind)), kind
        view.copy_(
            torch.from_numpy(gguf.dequantize(data, kind).copy()).view(view.shape) - int(shift)
        )
    if model.config.rope_parameters == LLAMA3:
        factors = 5e5 ** -(torch.arange(32) / 32) / model.model.rotary_emb.inv_freq
        tensors["rope_freqs.weight"] = factors.numpy(), gguf.GGMLQuantizationType.F32
    settings |= {".tokenizer.ggml.model": "none", ".tokenizer.ggml.eos_token_id": 2}
    if edit:
        edit(settings, tensors)
    write_file(path, architecture, settings, tensors, **writer_options)
    return model
