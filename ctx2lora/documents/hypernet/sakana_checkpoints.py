"""Reading the checkpoints of Sakana AI's Doc-to-LoRA: a pickle of tensors and three configs."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctx2lora.documents.hypernet.architecture import Architecture
from ctx2lora.errors import Ctx2LoraError, first_line, reported_as

# The checkpoints do not state these. The chunk size is the one that the authors use for questions.
# Their first stage of training, from which the released checkpoint-80000 files come, saw one chunk
# only.
CHUNK_TOKENS, TRAINED_CHUNKS = 8192, 1
HEAD_SIZE = 128


def _stand_ins() -> list[Any]:
    """Classes without behaviour, under the names that the pickle asks for."""
    configs = (
        "ctx_to_lora.modeling.hypernet.HypernetConfig",
        "ctx_to_lora.modeling.aggregator.AggregatorConfig",
        "ctx_to_lora.configs.CtxEncoderArguments",
        "peft.tuners.lora.config.LoraConfig",
        "peft.tuners.lora.config.LoraRuntimeConfig",
    )
    enums = ("peft.utils.peft_types.PeftType", "peft.utils.peft_types.TaskType")
    bases = dict.fromkeys(configs, object) | dict.fromkeys(enums, str)
    return [(type(name.rpartition(".")[2], (base,), {}), name) for name, base in bases.items()]


_RENAMES = {
    r"^aggregator\.perceiver\.": "",
    r"^modality_projection": "projection",
    r"^(..coder)\.layers": r"\1.blocks",
    r"latents_q": "latents",
    r"input_latents_layernorm": "latent_norm",
    r"input_context_layernorm": "context_norm",
    r"post_attention_layernorm": "attended_norm",
    r"pre_ff_layernorm": "mlp_norm",
    r"post_ff_layernorm": "mlp_output_norm",
    r"layernorm": "norm",
    r"self_attn\.|_proj(?=\.weight)": "",
    r"^layers\.(\d+)\.(layers|mlp)\.0\.": r"pre_head.\1.norm.",
    r"^layers\.(\d+)\.(layers\.4|mlp\.6)\.": r"pre_head.\1.output_norm.",
    r"^layers\.(\d+)\.(layers\.1|mlp\.2)\.": r"pre_head.\1.up.",
    r"^layers\.(\d+)\.(layers\.3|mlp\.5)\.": r"pre_head.\1.down.",
}
_PRE_HEAD_AFFINE = re.compile(r"(pre_head\.\d+\.(?:up|down))\.(weight|bias)")
_OF_A_HEAD = {"bias_A": "bias_a", "bias_B": "bias_b", "scaler_A": "scale_a", "scaler_B": "scale_b"}


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The entries that are no tensors, and the tensors."""
    try:
        with torch.serialization.safe_globals(_stand_ins()):
            entries = torch.load(path, map_location="cpu", weights_only=True)
        tensors = {
            k.removeprefix("_orig_mod."): v for k, v in entries.items() if torch.is_tensor(v)
        }
    except Exception as error:  # a damaged pickle fails in many ways
        cause = re.search(r"Unsupported global: GLOBAL \S+", str(error))
        raise Ctx2LoraError(
            "it is damaged, or holds more than a Doc-to-LoRA checkpoint: "
            + (cause[0] if cause else first_line(error))
        ) from error
    return entries, tensors


def model_names(entries: dict[str, Any]) -> tuple[str, str | None]:
    """The base model, and the encoder if that is another."""
    try:
        base = entries["base_model_name_or_path"]
        encoder = getattr(entries["ctx_encoder_args"], "ctx_encoder_model_name_or_path", None)
    except KeyError as error:
        raise Ctx2LoraError(f"it is no Doc-to-LoRA checkpoint: {error} is missing") from error
    return base, None if encoder in (None, base) else encoder


def convert(
    entries: dict[str, Any], tensors: dict[str, Tensor], encoder_layers: int
) -> tuple[Architecture, dict[str, Tensor]]:
    """`encoder_layers` is the depth of the encoder's model."""
    failures = AttributeError, LookupError, TypeError, ValueError, RuntimeError
    with reported_as("an entry is missing or misshapen", *failures):
        renamed = {_renamed(key): tensor for key, tensor in tensors.items()}
        shape = Architecture.checked(_fields(entries, renamed, encoder_layers))
        return shape, _reshaped(renamed, shape)


def _renamed(key: str) -> str:
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def _fields(
    entries: dict[str, Any], tensors: dict[str, Tensor], encoder_layers: int
) -> dict[str, Any]:
    config, encoder = entries["hypernet_config"], entries["ctx_encoder_args"]
    aggregator, (base_model, encoder_model) = config.aggregator_config, model_names(entries)
    for holder, name, supported in (
        (aggregator, "aggregator_type", ["perceiver"]),
        (aggregator, "shared_weights", [False]),
        (config, "per_rank_gen", [True]),
        (config, "extra_modules", [None, []]),
        (encoder, "ctx_encoder_type", ["per_layer_activations", "early_exit"]),
    ):
        if (value := getattr(holder, name, supported[0])) not in supported:
            raise Ctx2LoraError(f"{name}={value!r} is not supported")
    layers, (inputs, outputs) = config.layer_indices.tolist(), config.feature_sizes
    if encoder.ctx_encoder_type == "early_exit":
        depth = encoder_layers // 4 if encoder.layer_idx is None else encoder.layer_idx
        states = None
    else:
        depth = (getattr(encoder, "ctx_encoder_last_layer", None) or encoder_layers) - 1
        states = list(range(depth + 1))

    def numbers(prefix: str) -> list[int]:
        rests = (key.removeprefix(prefix) for key in tensors if key.startswith(prefix))
        return sorted({int(rest.split(".")[0]) for rest in rests})

    def blocks(name: str) -> list[bool]:
        prefix = f"{name}.blocks."
        return [f"{prefix}{n}.context_norm.weight" in tensors for n in numbers(prefix)]

    return {
        "base_model": base_model,
        "layers": layers,
        "modules": {m: (inputs[m], outputs[m]) for m in sorted(config.lora_config.target_modules)},
        "rank": config.lora_config.r,
        "alpha": config.lora_config.lora_alpha,
        "encoder_model": encoder_model,
        "encoder_depth": depth,
        "encoder_states": states,
        "encoder_width": tensors["projection.up.weight"].shape[1],
        "encoder_was_quantized": getattr(encoder, "quantize_ctx_encoder", False),
        "width": tensors["encoder.latents"].shape[1],
        "projection_width": len(tensors["projection.up.weight"]),
        "latents": len(tensors["encoder.latents"]),
        "encoder_blocks": blocks("encoder"),
        "decoder_blocks": blocks("decoder"),
        "heads": len(tensors["encoder.blocks.0.q.weight"]) // HEAD_SIZE,
        "key_value_heads": len(tensors["encoder.blocks.0.k.weight"]) // HEAD_SIZE,
        "head_size": HEAD_SIZE,
        "pre_head_layers": len(numbers("pre_head.")),
        "use_bias": getattr(config, "use_bias", True),
        "chunk_tokens": CHUNK_TOKENS,
        "trained_chunks": TRAINED_CHUNKS,
        "asks_with_system_turn": True,
    }


def _reshaped(tensors: dict[str, Tensor], shape: Architecture) -> dict[str, Tensor]:
    layers, modules, result = len(shape.layers), list(shape.modules), {}
    for key, tensor in tensors.items():
        kind, _, module = key.partition(".")
        if key == "head.weight":
            heads = tensor.reshape(layers, len(modules), shape.width, -1).unbind(1)
            for index, (head, sizes) in enumerate(zip(heads, shape.modules.values(), strict=True)):
                result[f"heads.{index}.weight"] = head[..., : sum(sizes)]
        elif kind in _OF_A_HEAD:
            if shape.use_bias or kind.startswith("scaler"):
                name = f"heads.{modules.index(module)}.{_OF_A_HEAD[kind]}"
                result[name] = tensor.reshape(layers, shape.rank, -1)
        elif (match := _PRE_HEAD_AFFINE.fullmatch(key)) is None:
            result[key] = tensor
        elif match[2] == "bias":  # without `per_layer_processing`, all layers share these
            bias = tensor.reshape(-1, 1, tensor.shape[-1])
            result[f"{match[1]}_bias"] = bias.expand(layers, 1, -1)
        else:
            result[match[1]] = tensor.T.expand(layers, -1, -1) if tensor.dim() == 2 else tensor
    return result
