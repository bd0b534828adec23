"""transformers' config for a GGUF file. Where a key is absent, the default is llama.cpp's."""

from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ctx2lora.checkpoints.gguf.file import GgufFile, read_tensor
from ctx2lora.checkpoints.gguf.settings import GgufSettings
from ctx2lora.errors import Ctx2LoraError

MODEL_TYPES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "granite")}
MODEL_TYPES |= {"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe", "granitemoe": "granitemoe"}
MODEL_TYPES |= {"gemma3": "gemma3_text"}
ROPE_FACTORS = "rope_freqs.weight"
# The number of layers in the largest Gemma of each generation, which scales its attention scores by
# another width.
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}

_REQUIRED = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_EXPERTS = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_experts_per_tok": "expert_used_count",
}
_YARN = {
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}


def build_config(file: GgufFile, special_tokens: dict[str, Any]) -> Any:
    """Every key that may change the result is used here, or else the file is refused."""
    settings, tensors = GgufSettings(file.fields), file.tensors
    kind = settings.architecture
    fields = {name: settings.required(key) for name, key in _REQUIRED.items()}
    heads = fields["num_attention_heads"]
    head_dim = settings.get("attention.key_length", fields["hidden_size"] // heads)
    settings.require("rope.dimension_count", head_dim)
    # Activations in F16 could overflow, and llama.cpp keeps them in fp32.
    is_bf16 = {each.kind.name for each in tensors.values()} - {"F32"} == {"BF16"}
    fields |= _present(settings, {"intermediate_size": "feed_forward_length"}) | {
        "num_hidden_layers": layer_count(settings),
        "head_dim": head_dim,
        "num_key_value_heads": settings.get("attention.head_count_kv", heads),
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": _rope(settings, file, head_dim),
        "dtype": torch.bfloat16 if is_bf16 else torch.float32,
    }
    if kind in _LARGEST_GEMMAS:
        fields |= _gemma(settings, fields)
    else:
        settings.by_layer("attention.sliding_window")  # llama.cpp gives the others no window
        if kind.startswith("granite"):
            fields |= _granite(settings, head_dim)
        else:
            settings.require("attention.scale", head_dim**-0.5)
    model_type = MODEL_TYPES[kind]
    if kind.endswith("moe") or (kind == "llama" and settings.get("expert_count")):
        model_type = "mixtral" if kind == "llama" else model_type
        fields |= _experts(settings)
    if unused := settings.unused():
        raise settings.unsupported(min(unused))
    return transformers.AutoConfig.for_model(model_type, **fields, **special_tokens)


def layer_count(settings: GgufSettings) -> int:
    """The decoder's layers. The file's count includes those for multi-token prediction."""
    return int(settings.required("block_count") - settings.get("nextn_predict_layers", 0))


def _present(settings: GgufSettings, keys: dict[str, str]) -> dict[str, Any]:
    return {name: value for name, key in keys.items() if (value := settings.get(key)) is not None}


def _experts(settings: GgufSettings) -> dict[str, Any]:
    settings.required("expert_used_count")
    fields = {name: value for name, value in _present(settings, _EXPERTS).items() if value}
    count = settings.required("expert_count")
    if not settings.architecture.startswith("qwen"):
        settings.require("expert_weights_norm", True)
        return fields | {"num_local_experts": count}
    is_normalised = settings.get("expert_weights_norm", settings.architecture == "qwen3moe")
    return fields | {"num_experts": count, "norm_topk_prob": is_normalised}


def _granite(settings: GgufSettings, head_dim: int) -> dict[str, Any]:
    if settings.get("rope.scaling.finetuned") is False:
        raise Ctx2LoraError("a Granite without a rotary embedding is not supported")
    return {
        "attention_multiplier": settings.get("attention.scale") or head_dim**-0.5,
        "embedding_multiplier": settings.get("embedding_scale") or 1.0,
        "residual_multiplier": settings.get("residual_scale") or 1.0,
        "logits_scaling": settings.get("logit_scale") or 1.0,
    }


def _gemma(settings: GgufSettings, common: dict[str, Any]) -> dict[str, Any]:
    is_third, layers = settings.architecture == "gemma3", common["num_hidden_layers"]
    is_largest = layers == _LARGEST_GEMMAS[settings.architecture]
    width = common["hidden_size"] // common["num_attention_heads"]
    scalar = width if is_largest else common["head_dim"]
    settings.require("attention.scale", scalar**-0.5)
    window = settings.get("attention.sliding_window", 0 if is_third else 4096)
    is_local = _local_layers(settings, layers, usual_period=6 if is_third else 2)
    kinds = ["sliding_attention" if window and each else "full_attention" for each in is_local]
    final_cap = settings.get("final_logit_softcapping", 0 if is_third else 30.0)
    fields = {
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": kinds,
        "final_logit_softcapping": final_cap or None,
    }
    rope = common["rope_parameters"]
    if not is_third:
        settings.require("rope.freq_base_swa", rope["rope_theta"])
        cap = settings.get("attn_logit_softcapping", 50.0)
        return fields | {"attn_logit_softcapping": cap or None}
    local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 1e4)}
    return fields | {"rope_parameters": {"full_attention": rope, "sliding_attention": local}}


def _local_layers(settings: GgufSettings, layers: int, usual_period: int) -> list[bool]:
    """The file has a flag for each layer, or a period whose last layer is a global one."""
    pattern = settings.by_layer(key := "attention.sliding_window_pattern", usual_period)
    if not isinstance(pattern, list):
        return [pattern == 0 or (layer + 1) % pattern != 0 for layer in range(layers)]
    if len(pattern) < layers:
        raise settings.unsupported(key)
    return [bool(flag) for flag in pattern[:layers]]


def _rope(settings: GgufSettings, file: GgufFile, head_dim: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 1e4)}
    kind = settings.get("rope.scaling.type", "linear")
    old_factor = settings.get("rope.scale_linear")
    factor = settings.get("rope.scaling.factor") or old_factor or 1.0
    trained = settings.get("rope.scaling.original_context_length")
    yarn = _present(settings, _YARN)
    if kind not in ("none", "linear", "yarn"):
        raise settings.unsupported("rope.scaling.type")
    is_scaled = kind == "yarn" or (kind == "linear" and factor != 1)
    if ROPE_FACTORS in file.tensors:
        if is_scaled:
            raise Ctx2LoraError(f"{ROPE_FACTORS} together with {kind} scaling is not supported")
        factors = read_tensor(file.tensor(ROPE_FACTORS), torch.float32).float()
        return _llama3_rope(rope, factors, head_dim)
    if kind == "yarn":
        rope |= yarn
        rope["original_max_position_embeddings"] = trained or settings.required("context_length")
    return rope | {"rope_type": kind, "factor": factor} if is_scaled else rope


def _llama3_rope(plain: dict[str, Any], factors: torch.Tensor, head_dim: int) -> dict[str, Any]:
    """Recovers Llama 3's RoPE settings from the file, which has a divisor for each frequency."""
    rope = plain | {"rope_type": "llama3", "factor": float(factors.max())}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 8192}
    config = transformers.LlamaConfig(
        head_dim=head_dim, rope_parameters=dict(rope), max_position_embeddings=1 << 20
    )
    unscaled = plain["rope_theta"] ** -(torch.arange(0, head_dim, 2, device="cpu") / head_dim)
    expected = unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    if factors.shape != expected.shape or not torch.allclose(factors, expected, rtol=1e-4):
        raise Ctx2LoraError(f"{ROPE_FACTORS} does not follow Llama 3's rule")
    return rope
