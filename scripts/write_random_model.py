"""Saves a model with a real one's layers and random weights, for `ctx2lora bench model`.

python scripts/write_random_model.py qwen3.5-0.8b build/qwen3.5-0.8b

It gets SmolLM2's tokenizer, so that the benchmark has text to give it.
"""

import sys
from typing import Any

import torch
import transformers

from ctx2lora.bench import SMALL_MODEL

MODELS: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    # The other sizes of these two are their configs' defaults.
    "gpt-oss-20b-slice": {"model_type": "gpt_oss", "num_local_experts": 32, "num_hidden_layers": 2},
    "gemma-4-e2b-slice": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 10,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 5,
        "use_double_wide_mlp": True,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2,
        "final_logit_softcapping": 30.0,
    },
}


@torch.no_grad()
def steady(model: Any) -> None:
    """Keeps bf16's rounding from growing, since the benchmark checks the engines' logits."""
    if model.config.model_type == "gemma4_text":  # it does not scale its attention scores
        for name, norm in model.named_modules():
            if name.endswith("q_norm"):
                norm.weight.fill_(len(norm.weight) ** -0.5)
    if model.config.model_type == "gpt_oss":  # one expert should not outweigh the token itself
        model.get_input_embeddings().weight.normal_(std=4.0)


def main(name: str, folder: str) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    steady(model)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
