"""What placement needs of a model, from its config files alone, so that torch stays unloaded."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ctx2lora.errors import Ctx2LoraError, prefixed, reported_as, require_choice, require_whole
from ctx2lora.io.files import read_json, user_path
from ctx2lora.placement.expert_dtype import WEIGHT_BYTES, expert_dtype

# Statistics of pairs grow with the square of this, so one wild id must not set it.
MAX_EXPERTS = 1024
MAX_LAYERS = 1024
MAX_DRAFT_LAYERS = 8
MAX_WIDTH = 1 << 24

# What the families call each size. The first that a config has counts.
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_TOP_K = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
_GROUPS = ("n_group", "num_expert_group")
_HIDDEN = ("moe_latent_size", "hidden_size")
_INTERMEDIATE = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_LEADING_DENSE_LAYERS = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_KINDS_OF_LAYERS = (
    "mlp_layer_types",
    "hybrid_override_pattern",
    "layers_block_type",
    "moe_layer_freq",
)
_ROUTED_KINDS = ("sparse", "moe", "hash_moe", "E", 1)


class ExpertSize(NamedTuple):
    """A width of 0 is not known."""

    hidden: int = 0
    intermediate: int = 0
    matrices: int = 3  # the weight matrices of one expert: 3 with a gate, or else 2
    dtype: str | None = "bfloat16"  # of its weights; None for a quantisation that we cannot size

    @property
    def weights(self) -> int:
        return self.hidden * self.intermediate * self.matrices

    @property
    def nbytes(self) -> float:
        return self.weights * WEIGHT_BYTES[str(self.dtype)]


class MoeModel(NamedTuple):
    architecture: str | None
    layers: int
    moe_layers: tuple[int, ...]
    draft_layers: int  # for multi-token prediction; they are numbered on from `layers`
    experts: int
    top_k: int | None
    groups: int
    expert_size: ExpertSize


def read_model(source: str | os.PathLike[str]) -> MoeModel:
    """Reads the sizes from a hub id, a folder or the config's file."""
    from ctx2lora.io.locations import Location, is_gguf

    if not isinstance(source, str | os.PathLike):
        raise Ctx2LoraError(f"expected a model's folder or hub id, not {type(source).__name__}")
    is_file = (path := user_path(source)).is_file()
    with prefixed(str(source)):
        if is_gguf(path) and not path.is_dir():
            raise Ctx2LoraError(
                "the sizes are not read from a GGUF file; name the original model or its "
                "config.json, or leave the model out"
            )
        location = Location.of(path.parent if is_file else source)
        path = path if is_file else location.find("config.json")
        quantisation = location.optional("hf_quant_config.json")  # NVIDIA's checkpoints have it
    config, hf_quant_config = read_json(path), read_json(quantisation) if quantisation else {}
    misshapen = reported_as("not a model's config", AttributeError, LookupError, TypeError)
    with prefixed(str(source)), misshapen:
        return _parse_config(config, hf_quant_config)


def _parse_config(whole: Mapping[str, Any], hf_quant_config: Mapping[str, Any]) -> MoeModel:
    config = {**whole, **(whole.get("text_config") or {})}
    if (experts := _size(config, _EXPERTS, MAX_EXPERTS)) is None:
        raise Ctx2LoraError("its config states no routed experts")
    is_routed = _routed_layers(config)
    if not (moe_layers := tuple(layer for layer, routed in enumerate(is_routed) if routed)):
        raise Ctx2LoraError("its config states no layer with experts")
    return MoeModel(
        str(whole["architectures"][0]) if whole.get("architectures") else None,
        len(is_routed),
        moe_layers,
        _size(config, _DRAFT_LAYERS, MAX_DRAFT_LAYERS) or 0,
        experts,
        _size(config, _TOP_K, experts),
        _size(config, _GROUPS, experts) or 1,
        expert_size(whole, expert_dtype(config, hf_quant_config, moe_layers)),
    )


def expert_size(whole: Mapping[str, Any], dtype: str | None) -> ExpertSize:
    config = {**whole, **(whole.get("text_config") or {})}
    matrices = 2 if config.get("mlp_hidden_act") == "relu2" else 3
    hidden, intermediate = _size(config, _HIDDEN), _size(config, _INTERMEDIATE)
    return ExpertSize(hidden or 0, intermediate or 0, matrices, dtype)


def parse_expert_size(record: object) -> ExpertSize:
    """Reads the size as our recordings state it."""
    if not isinstance(record, dict):
        raise Ctx2LoraError(f"expected an object with {', '.join(ExpertSize._fields)}")
    if (dtype := record.get("dtype")) is not None:
        require_choice("dtype", dtype, WEIGHT_BYTES)
    hidden, intermediate = (
        stated_size(record, key, 0, MAX_WIDTH) for key in ExpertSize._fields[:2]
    )
    return ExpertSize(hidden, intermediate, stated_size(record, "matrices", 2, 3), dtype)


def _size(config: Mapping[str, Any], names: tuple[str, ...], most: int = MAX_WIDTH) -> int | None:
    """Returns the first of these sizes that the config states."""
    name = next(filter(config.get, names), None)
    return None if name is None else stated_size(config, name, 1, most)


def stated_size(record: Mapping[str, Any], key: str, least: int, most: int) -> int:
    if (value := require_whole(key, record.get(key), least)) > most:
        raise Ctx2LoraError(f"{key} is {value}; the limit is {most}")
    return value


def _routed_layers(config: Mapping[str, Any]) -> list[bool]:
    count = _size(config, ("num_hidden_layers", "num_layers"), MAX_LAYERS)
    for kinds in map(config.get, _KINDS_OF_LAYERS):
        if isinstance(kinds, list | str) and any(kind in _ROUTED_KINDS for kind in kinds):
            return [kind in _ROUTED_KINDS for kind in kinds[: count or MAX_LAYERS]]
    if count is None:
        raise Ctx2LoraError("its config states no number of layers")
    if (listed := config.get("moe_layers")) is not None:
        return [layer in listed for layer in range(count)]
    first = _size(config, _LEADING_DENSE_LAYERS) or 0
    # Configs that state a step count the layers from 1, and those with a period count from 0.
    step = _size(config, ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"))
    period = _size(config, ("moe_layer_freq", "expert_layer_period")) or 1
    return [
        layer >= first
        and (layer + 1) % (step or 1) == 0
        and layer % period == config.get("expert_layer_offset", 0)
        and layer not in (config.get("mlp_only_layers") or ())
        for layer in range(count)
    ]
