"""A loaded model as a GGUF file for llama.cpp, with the same weights."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from ctx2lora.checkpoints.gguf.rope import FACTORS
from ctx2lora.checkpoints.gguf.stored_forms import StoredForms, distinct_tensors
from ctx2lora.errors import Ctx2LoraError

# llama.cpp's architecture for each model type.
ARCHITECTURES = {
    name: name for name in ("granite", "granitemoe", "llama", "olmo2", "qwen2", "qwen3")
}
ARCHITECTURES |= {"gemma4_text": "gemma4", "gpt_oss": "gpt-oss", "qwen3_5_text": "qwen35"}
_KINDS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
# The writer's method `add_...` for each field that a config may have.
_SETTINGS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "head_count",
    "rms_norm_eps": "layer_norm_rms_eps",
    "sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "num_kv_shared_layers": "shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
}
_YARN = {
    "factor": "factor",
    "original_max_position_embeddings": "orig_ctx_len",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}


def write_gguf(model: Any, path: Path, tokenizer: Any = None) -> None:
    config = model.config
    if config.model_type not in ARCHITECTURES or getattr(config, "enable_moe_block", False):
        raise Ctx2LoraError(
            f"the comparison with llama.cpp takes {', '.join(ARCHITECTURES)}; for another model, "
            "give a GGUF file from llama.cpp's converter"
        )
    writer = gguf.GGUFWriter(path, architecture := ARCHITECTURES[config.model_type])
    for field, setting in _SETTINGS.items():
        if (value := getattr(config, field, None)) is not None:
            getattr(writer, f"add_{setting}")(value)
    (_describe_gemma4 if architecture == "gemma4" else _describe_layers)(writer, model)
    _add_vocabulary(writer, tokenizer, config.vocab_size)
    for name, tensor in _tensors(model, architecture):
        # As in llama.cpp's own converter, only the large matrices keep their dtype.
        is_small = tensor.dim() == 1 or name.endswith(("bias", "gate_inp.weight", "conv1d.weight"))
        tensor = tensor.float() if is_small else tensor
        data = tensor.detach().contiguous().view(torch.uint8).numpy()
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[_KINDS[tensor.dtype]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_layers(writer: Any, model: Any) -> None:
    config, rope = model.config, model.config.rope_parameters
    head_dim = next(each.head_dim for each in model.modules() if hasattr(each, "q_proj"))
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope["rope_theta"])
    if config.model_type == "gpt_oss":
        writer.add_expert_feed_forward_length(config.intermediate_size)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_bool(f"{writer.arch}.rope.scaling.yarn_truncate", rope["truncate"])
        for field, setting in _YARN.items():
            getattr(writer, f"add_rope_scaling_{setting}")(rope[field])
    elif rope["rope_type"] != "default":
        raise Ctx2LoraError("for a scaled RoPE, give a GGUF file from llama.cpp's converter")
    if config.model_type == "qwen3_5_text":
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_sections([*model.model.rotary_emb.mrope_section, 0])


def _describe_gemma4(writer: Any, model: Any) -> None:
    config, layers = model.config, model.config.per_layer_config
    are_local = [kind == "sliding_attention" for kind in config.layer_types]
    writer.add_sliding_window_pattern(are_local)
    writer.add_feed_forward_length([layer.mlp.up_proj.out_features for layer in model.model.layers])
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    for suffix, kind in ("_swa", "sliding_attention"), ("", "full_attention"):
        head_dim = layers[config.layer_types.index(kind)].head_dim
        for setting in ("key_length", "value_length", "rope_dimension_count"):
            getattr(writer, f"add_{setting}{suffix}")(head_dim)
        getattr(writer, f"add_rope_freq_base{suffix}")(config.rope_parameters[kind]["rope_theta"])
    turns = model.model.rotary_emb.full_attention_inv_freq != 0
    writer.add_tensor(FACTORS, torch.where(turns, 1.0, 1e30).numpy())


def _add_vocabulary(writer: Any, tokenizer: Any, size: int) -> None:
    """The tokenizer must be a byte-level BPE that splits text as SmolLM2's and Granite's do."""
    writer.add_tokenizer_model("none" if tokenizer is None else "gpt2")
    if tokenizer is None:
        return
    special, kinds = tokenizer.added_tokens_decoder, gguf.TokenType
    tokens = [*tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + [f"[PAD{n}]" for n in range(len(tokens), size)])
    writer.add_token_types([kinds.CONTROL if n in special else kinds.NORMAL for n in range(size)])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    for kind in ("bos", "eos", "unk", "pad"):
        if (token := getattr(tokenizer, f"{kind}_token_id")) is not None:
            getattr(writer, f"add_{kind}_token_id")(token)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _tensors(model: Any, architecture: str) -> Iterator[tuple[str, Tensor]]:
    forms = StoredForms(architecture, model.config)
    for name, tensor in distinct_tensors(model).items():
        form = forms.of(name, tensor.shape)
        axis, tensor = form.row_axis, tensor.mT if form.is_transposed else tensor
        if form.rows is not None:
            tensor = tensor.index_select(axis, form.rows.argsort())
        if form.columns is not None:
            tensor = tensor[:, form.columns]
        if form.is_shifted or form.is_decay:
            tensor = tensor.float() + 1 if form.is_shifted else -tensor.float().exp()
        tensor = tensor.squeeze(1) if "conv1d" in name else tensor
        yield from zip(form.parts, tensor.chunk(len(form.parts), axis), strict=True)
