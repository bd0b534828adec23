"""transformers' config for a GGUF file. Where a key is absent, the default is llama.cpp's."""

from typing import Any

import torch
import transformers

from ctx2lora.checkpoints.gguf.architectures import ARCHITECTURES, Description
from ctx2lora.checkpoints.gguf.file import GgufFile
from ctx2lora.checkpoints.gguf.rope import rope_parameters
from ctx2lora.checkpoints.gguf.settings import GgufSettings

_REQUIRED = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}


def build_config(file: GgufFile, special_tokens: dict[str, Any]) -> Any:
    """Every key that may change the result is used here, or else the file is refused."""
    settings, tensors = GgufSettings(file.fields), file.tensors
    fields = {name: settings.required(key) for name, key in _REQUIRED.items()}
    width = fields["hidden_size"] // fields["num_attention_heads"]
    head_dim = settings.get("attention.key_length", width)
    # Activations in F16 could overflow, and llama.cpp keeps them in fp32.
    is_bf16 = {each.kind.name for each in tensors.values()} - {"F32"} == {"BF16"}
    fields |= {
        "num_hidden_layers": layer_count(settings),
        "head_dim": head_dim,
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith(("attn_q.bias", "attn_qkv.bias")) for name in tensors),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": rope_parameters(settings, file, head_dim),
        "dtype": torch.bfloat16 if is_bf16 else torch.float32,
    }
    model = Description(settings, tensors, fields)
    model_type = ARCHITECTURES[settings.architecture](model)
    model.read_the_rest()
    if unused := settings.unused():
        raise settings.unsupported(min(unused))
    return transformers.AutoConfig.for_model(model_type, **fields, **special_tokens)


def layer_count(settings: GgufSettings) -> int:
    """The decoder's layers. The file's count includes those for multi-token prediction."""
    return int(settings.required("block_count") - settings.get("nextn_predict_layers", 0))
