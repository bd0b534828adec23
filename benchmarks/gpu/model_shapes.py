"""The models whose shapes a card is timed and tuned on. Their weights are random."""

from typing import Any

import transformers

_LLAMA = {"intermediate_size": 14_336, "num_key_value_heads": 8, "vocab_size": 128_256}
_QWEN = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN |= {"hidden_size": 2048, "num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True}
_TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TINY |= {"intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}

DENSE, MOE = "Llama-8B", "Qwen3-30B-A3B, 4 layers"


def model_config(name: str, is_tiny: bool = False) -> Any:
    """A tiny one is for rehearsing in Triton's interpreter."""
    if name == DENSE:
        sizes = _TINY if is_tiny else _LLAMA
        return transformers.LlamaConfig(**sizes, max_position_embeddings=8192)
    few_experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    sizes = _TINY | few_experts if is_tiny else _QWEN | {"num_hidden_layers": 4}
    return transformers.Qwen3MoeConfig(**sizes)
