"""Tiny random models, PEFT adapters for them, and PEFT as the oracle."""

import copy
import warnings
from collections import Counter

import peft
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 97
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.15,
}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
UNTIED = {"tie_word_embeddings": False, "initializer_range": 0.15}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
CAPPED = {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 4.0}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}

MOE = DECODER | {"num_experts_per_tok": 2, "experts_implementation": "eager"}
QWEN_MOE = MOE | {"num_experts": 6, "moe_intermediate_size": 24}
MOE_ARCHITECTURES = {
    "mixtral": (hf.MixtralForCausalLM, MOE | {"num_local_experts": 4}),
    "qwen2_moe": (hf.Qwen2MoeForCausalLM, QWEN_MOE | {"shared_expert_intermediate_size": 40}),
    "qwen3_moe": (hf.Qwen3MoeForCausalLM, QWEN_MOE | {"norm_topk_prob": True}),
    "olmoe": (hf.OlmoeForCausalLM, MOE | {"num_experts": 5, "hidden_act": "gelu"}),
    "granitemoe": (
        hf.GraniteMoeForCausalLM,
        MOE | {"num_local_experts": 4, "intermediate_size": 16},
    ),
    "deepseek_v3": (
        hf.DeepseekV3ForCausalLM,
        MOE
        | {
            "n_routed_experts": 12,
            "n_group": 4,
            "topk_group": 2,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 24,
            "first_k_dense_replace": 1,
            "num_key_value_heads": 4,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 8,
            "v_head_dim": 8,
        },
    ),
    "gpt_oss": (
        hf.GptOssForCausalLM,
        MOE
        | {"num_local_experts": 4, "head_dim": 8, "intermediate_size": 32, "swiglu_limit": 1.0}
        | {"sliding_window": 5},
    ),
}

GEMMA4 = (
    DECODER
    | {"num_hidden_layers": 4, "sliding_window": 5, "layer_types": WINDOWED["layer_types"] * 2}
    | {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY}
)
QWEN3_5 = (
    {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
)

LONG_ROPE = {
    "max_position_embeddings": 512,
    "original_max_position_embeddings": 44,
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 100.0}
    | {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.0, 4.0, 8.0]},
}
GROWING = {
    "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0}
    | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3},
}
GRANITE4 = (
    MOE
    | MULTIPLIERS
    | {"num_local_experts": 4, "mamba_n_heads": 4, "shared_intermediate_size": 24}
    | {"position_embedding_type": "nope"}
)
QWEN_VL = {
    "text_config": DECODER
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
    | {"out_hidden_size": 32},
}

ARCHITECTURES = MOE_ARCHITECTURES | {
    "phi3": (hf.Phi3ForCausalLM, DECODER | {"partial_rotary_factor": 0.75}),
    "glm4_moe": (
        hf.Glm4MoeForCausalLM,
        MOE
        | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "moe_intermediate_size": 24}
        | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True}
        | {"routed_scaling_factor": 2.5},
    ),
    "gemma4": (
        hf.Gemma4ForCausalLM,
        GEMMA4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2},
    ),
    "gemma4_moe": (
        hf.Gemma4ForCausalLM,
        GEMMA4
        | WINDOWED
        | {"num_hidden_layers": 2, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 24, "final_logit_softcapping": 4.0}
        | {"experts_implementation": "eager"},
    ),
    "qwen3_5": (hf.Qwen3_5ForCausalLM, DECODER | QWEN3_5),
    "qwen3_5_moe": (
        hf.Qwen3_5MoeForCausalLM,
        QWEN_MOE | QWEN3_5 | {"shared_expert_intermediate_size": 16},
    ),
    "phi3_long": (hf.Phi3ForCausalLM, DECODER | LONG_ROPE),
    "glm4": (hf.Glm4ForCausalLM, DECODER | {"head_dim": 16}),
    "olmo2": (hf.Olmo2ForCausalLM, DECODER),
    "olmo3": (hf.Olmo3ForCausalLM, DECODER | WINDOWED),
    "olmoe_silu": (hf.OlmoeForCausalLM, MOE | {"num_experts": 5}),
    "minimax_m2": (hf.MiniMaxM2ForCausalLM, MOE | {"num_local_experts": 4, "head_dim": 8}),
    "ministral3": (hf.Ministral3ForCausalLM, DECODER | GROWING | {"head_dim": 8}),
    "granite4": (hf.GraniteMoeHybridForCausalLM, GRANITE4 | {"layer_types": ["attention"] * 2}),
    "granite4_h": (
        hf.GraniteMoeHybridForCausalLM,
        GRANITE4
        | {"layer_types": ["mamba", "attention"], "mamba_d_state": 8, "mamba_chunk_size": 8},
    ),
    "qwen2_5_vl": (hf.Qwen2_5_VLForConditionalGeneration, QWEN_VL),
    "lfm2_moe": (
        hf.Lfm2MoeForCausalLM,
        QWEN_MOE
        | UNTIED
        | {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
        | {"num_dense_layers": 1, "conv_bias": True, "routed_scaling_factor": 1.5},
    ),
    "phimoe": (hf.PhimoeForCausalLM, MOE | {"num_local_experts": 4}),
    "llama4": (
        hf.Llama4ForCausalLM,
        DECODER | {"num_experts_per_tok": 2, "num_local_experts": 4, "head_dim": 8},
    ),
    "jetmoe": (
        hf.JetMoeForCausalLM,
        DECODER | {"num_experts_per_tok": 2, "num_local_experts": 4, "kv_channels": 8},
    ),
    "llama": (hf.LlamaForCausalLM, DECODER),
    "qwen3": (hf.Qwen3ForCausalLM, DECODER | {"head_dim": 16}),
    "gemma2": (
        hf.Gemma2ForCausalLM,
        DECODER | {"head_dim": 8, "attn_implementation": "eager"} | CAPPED,
    ),
    "gemma3": (hf.Gemma3ForCausalLM, DECODER | WINDOWED | {"head_dim": 8}),
    "gemma3n": (
        hf.Gemma3nForCausalLM,
        DECODER
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 5, "head_dim": 8}
        | {"layer_types": WINDOWED["layer_types"] * 2, "activation_sparsity_pattern": [0.0] * 4}
        | {
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 8,
            "laurel_rank": 4,
        },
    ),
    "mistral": (hf.MistralForCausalLM, DECODER | {"sliding_window": 5}),
    "qwen2": (hf.Qwen2ForCausalLM, DECODER | WINDOWED | {"use_sliding_window": True}),
    "granite": (hf.GraniteForCausalLM, DECODER | MULTIPLIERS),
    "mamba": (hf.MambaForCausalLM, TOKENS | {"hidden_size": 32, "num_hidden_layers": 2} | UNTIED),
    "lfm2": (hf.Lfm2ForCausalLM, DECODER | UNTIED | {"layer_types": ["conv", "full_attention"]}),
    "qwen3_next": (
        hf.Qwen3NextForCausalLM,
        QWEN_MOE
        | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
        | {"linear_num_value_heads": 4, "shared_expert_intermediate_size": 16},
    ),
    "bloom": (
        hf.BloomForCausalLM,
        TOKENS | UNTIED | {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    ),
    "rwkv": (hf.RwkvForCausalLM, TOKENS | {"hidden_size": 32, "num_hidden_layers": 2}),
    "gpt2": (
        hf.GPT2LMHeadModel,
        TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.15},
    ),
    "t5": (
        hf.T5ForConditionalGeneration,
        TOKENS
        | {
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 56,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
            "feed_forward_proj": "gated-gelu",
        },
    ),
    "vit": (
        hf.ViTForImageClassification,
        {
            "hidden_size": 32,
            "intermediate_size": 56,
            "num_hidden_layers": 2,
            "num_labels": 5,
            "num_attention_heads": 4,
            "image_size": 16,
            "patch_size": 8,
            "initializer_range": 0.15,
        },
    ),
    "opt": (
        hf.OPTForCausalLM,
        TOKENS
        | {"hidden_size": 32, "ffn_dim": 56, "num_hidden_layers": 2, "num_attention_heads": 4},
    ),
    "falcon": (
        hf.FalconForCausalLM,
        TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    ),
    "roberta": (hf.RobertaForSequenceClassification, DECODER | {"num_labels": 3}),
    "xlnet": (
        hf.XLNetLMHeadModel,
        TOKENS | {"d_model": 32, "d_inner": 56, "n_layer": 1, "n_head": 4},
    ),
}
RUNNER_MODELS = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "granite"]
RUNNER_MODELS += ["mixtral", "qwen2_moe", "qwen3_moe", "granitemoe"]
RUNNER_MODELS += ["phi3", "glm4_moe", "gemma4", "gemma4_moe", "phi3_long", "glm4", "olmo2"]
RUNNER_MODELS += ["olmo3", "olmoe_silu", "minimax_m2", "ministral3", "granite4", "qwen2_5_vl"]
RECURRENT_MODELS = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe"]
RUNNER_MODELS += ["gpt_oss", *RECURRENT_MODELS]


def tiny_model(architecture, dtype=torch.float32, **overrides):
    """The same weights on every call."""
    model_class, options = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(options | overrides)))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 or name.endswith("bias"):  # zeros and ones hide a dropped term
                tensor += 0.1 * torch.randn_like(tensor)
    return model.to(dtype).eval()


def word_tokenizer(reverse=False):
    """Its words are w0, w1 ..., in the order of their ids or the other way round."""
    ids = range(VOCABULARY)[:: -1 if reverse else 1]
    words = Tokenizer(models.WordLevel({f"w{n}": i for n, i in enumerate(ids)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")


BYTE_VOCABULARY = 272  # a model's, which is a little wider than `byte_tokenizer`


def byte_tokenizer(**options):
    """It spells any text. Its template shows every role, call and tool."""
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("{", '"'), ('"', ":"), ('"', "}"), ("}", "}")]
    special = ["<pad>", "<s>", "</s>"]
    names = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    spelt = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, merges))
    spelt.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    spelt.decoder = decoders.ByteLevel()
    tokens = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=spelt, **tokens, **options)
    tokenizer.chat_template = (
        "{{ greeting }}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
        "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}</s>"
        "{% endfor %}{% if add_generation_prompt %}<s>assistant: {% endif %}"
    )
    return tokenizer


def save_adapter(model, folder, seed=0, saves_tables="auto", **options):
    """Let PEFT make and save an adapter that changes the output a lot. `model` is used up."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(model, peft.LoraConfig(**options))
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                parameter.normal_(std=0.1)
            elif parameter.requires_grad and "lora_A" not in name:
                parameter += 0.1 * torch.randn_like(parameter)
        adapted.save_pretrained(folder, save_embedding_layers=saves_tables)
    return folder


def oracle(model, folder):
    """`model` with that one adapter in PEFT, or bare if `folder` is None."""
    if folder is None:
        return model
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peft.PeftModel.from_pretrained(model, folder, strict_adapter_check="error").eval()


def tiny_inputs(architecture, rows, length=7):
    """Rows of different lengths, padded as each architecture expects."""
    generator = torch.Generator().manual_seed(1)
    if architecture == "vit":
        return {"pixel_values": torch.randn(rows, 3, 16, 16, generator=generator)}
    mask = (torch.arange(length) >= torch.arange(rows)[:, None] % 3).long()
    mask = mask.flip(1) if architecture in ("t5", "roberta") else mask
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    return {"input_ids": ids * mask, "attention_mask": mask}


def forward_inputs(architecture, rows, length=7):
    inputs = tiny_inputs(architecture, rows, length)
    if architecture == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :3]
    return inputs


@torch.no_grad()
def expected_logits(make_model, folders, names, inputs):
    """Each row from a fresh PEFT model that holds that row's adapter alone."""
    logits = {name: oracle(make_model(), folders.get(name))(**inputs).logits for name in set(names)}
    return torch.stack([logits[name][row] for row, name in enumerate(names)])


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def op_counts(call):
    """How often the call runs each of our registered ops."""
    with torch.profiler.profile() as profiler:
        call()
    names = (event.name.partition("ctx2lora::")[2] for event in profiler.events())
    return Counter(name for name in names if name and not name.startswith("step."))
