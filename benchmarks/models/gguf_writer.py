"""A loaded model as a GGUF file for llama.cpp, with the same weights."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError

# By model type, which is llama.cpp's name too: whether its RoPE there pairs neighbouring columns.
ARCHITECTURES = {"llama": True, "granite": True, "granitemoe": True, "qwen2": False, "qwen3": False}
_KINDS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


def write_gguf(model: Any, path: Path, tokenizer: Any = None) -> None:
    config = model.config
    if config.model_type not in ARCHITECTURES or config.rope_parameters["rope_type"] != "default":
        raise Ctx2LoraError(
            f"the comparison with llama.cpp takes {', '.join(ARCHITECTURES)}, with unscaled RoPE"
        )
    writer = gguf.GGUFWriter(path, config.model_type)
    _describe(writer, config, model.get_decoder().layers[0].self_attn.head_dim)
    _add_vocabulary(writer, tokenizer, config.vocab_size)
    for name, tensor in _tensors(model):
        # As in llama.cpp's own converter, vectors and routers are fp32.
        tensor = tensor.float() if tensor.dim() == 1 or "gate_inp" in name else tensor
        data = tensor.detach().contiguous().view(torch.uint8).numpy()
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[_KINDS[tensor.dtype]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: Any, config: Any, head_dim: int) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type.startswith("granite"):
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)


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


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, tensor in model.named_parameters():
        match name.split("."):
            case [_, _, layer, _, "experts", "gate_up_proj"]:
                for part, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                    yield f"blk.{layer}.ffn_{part}_exps.weight", half
            case [_, _, layer, _, "experts", "down_proj"]:
                yield f"blk.{layer}.ffn_down_exps.weight", tensor
            case [_, _, layer, _, "router", _]:
                yield f"blk.{layer}.ffn_gate_inp.weight", tensor
            case [*_, module, _]:
                if module in heads and ARCHITECTURES[config.model_type]:
                    tensor = (
                        tensor.unflatten(0, (heads[module], 2, -1)).transpose(1, 2).flatten(0, 2)
                    )
                yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor
