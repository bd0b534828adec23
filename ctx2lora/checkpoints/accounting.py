"""Checking that a checkpoint and its model fit each other, whatever the format.

Each parameter of the model must be filled from the files, and each tensor in the files that could
change the result must be used. Otherwise we refuse the load, and name the tensor. transformers only
logs what did not fit, and goes on with random weights.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ctx2lora.checkpoints.checkpoint import HOLDS_AN_ADAPTER, Stored
from ctx2lora.checkpoints.destinations import KeyMap
from ctx2lora.checkpoints.modules import KV_MODULES
from ctx2lora.errors import Ctx2LoraError

# These tensors are for quantising the activations or the KV cache. We quantise neither, which is
# more exact.
ROUNDING_PARTS = tuple(
    f"{what}_{part}"
    for what in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for part in ("scale", "zero_point", "global_scale", "scale_ub")
)
# Older releases saved these, and the model now computes them from its config.
_DERIVED = re.compile(
    r"(^|\.)(\w*inv_freq|(cos|sin)_cached|position_ids|token_type_ids|relative_position_index"
    r"|masked_bias|causal_mask|(attn|attention)\.bias|embed_positions\.(weights|_float_tensor)"
    r"|version|_extra_state)$"
)
_FOR_TRAINING = re.compile(r"(^|\.)(masked_spec_embed|num_batches_tracked)$")
# Google's ELECTRA files hold this layer even where the embedding needs no projection.
_NEVER_RUN = re.compile(r"(^|\.)embeddings_project\.(weight|bias)$")
# Networks that may lie inside the base model, and that its layers do not read.
_BRANCH = re.compile(
    r"(^|[._])(pooler|head|mtp|nextn|vision|visual|image|video|audio|projector|connector)([._]|$)"
)
# Layers that predict further tokens (MTP) are numbered after the model's own.
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_MTP_PARTS = {"eh_proj", "enorm", "hnorm", "shared_head"}
_PART_OF_A_SCHEME = re.compile(
    r"(_scale\w*|_proj_blocks|\.(scales|qweight|qzeros|weight_packed|absmax|SCB))$"
)
_PEFT_LAYER = re.compile(r"\.(base_layer|lora_[AB]|original_module)\.")


def load_checked(
    kind: Any,
    name: str | None,
    options: Mapping[str, Any],
    stored: Callable[[], Mapping[str, Stored]],
    is_cut: bool,
) -> Any:
    """Calls `kind.from_pretrained`, and refuses a model with missing or unused tensors.

    `stored` gives the files' tensors, for the rare one that is judged by its values. `is_cut` says
    that the caller has set the number of layers, so that the files may hold more.
    """
    # With this option transformers reports the wrong shapes, where its error would name none.
    reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = kind.from_pretrained(name, **{**options, **reporting})
    if getattr(model, "peft_config", None):  # the report is then the adapter's
        raise Ctx2LoraError(HOLDS_AN_ADAPTER)
    if report["mismatched_keys"] and not options.get("ignore_mismatched_sizes"):
        key, found, wanted = min(report["mismatched_keys"])
        raise Ctx2LoraError(f"{key} is {list(found)}, but the model's is {list(wanted)}")
    missing = _missing(model, report["missing_keys"])
    dropped = _dropped(model, report["unexpected_keys"], is_cut)
    if dropped and not missing and all(key.endswith(".bias") for key in dropped):
        dropped = _without_zeros(model, dropped, stored())
    if missing or dropped:
        raise Ctx2LoraError(_refusal(model, missing, dropped, report["unexpected_keys"]))
    return model


def _missing(model: Any, keys: set[str]) -> list[str]:
    derived = {name for name, _ in model.named_buffers() if _DERIVED.search(name)}
    needed = keys - derived - _drop_absent_pooler(model, keys)
    return sorted(key for key in needed if not _FOR_TRAINING.search(key))


def _drop_absent_pooler(model: Any, missing: set[str]) -> set[str]:
    """Removes BERT's pooler if the files lack it, and returns the keys that went with it.

    Encoders are often saved without the pooler, which only a classifier's head reads. Its output is
    then None, and not random.
    """
    is_pair = model.config.is_encoder_decoder and hasattr(model, "encoder")
    prefix, encoder = ("encoder.", model.encoder) if is_pair else ("", model)
    pooler = getattr(encoder, "pooler", None)
    if pooler is None or "add_pooling_layer" not in inspect.signature(type(encoder)).parameters:
        return set()
    keys = {f"{prefix}pooler.{key}" for key in pooler.state_dict()}
    if not keys or not keys <= missing:
        return set()
    encoder.pooler = None
    return keys


def _dropped(model: Any, keys: set[str], is_cut: bool) -> list[str]:
    """The unused tensors that could have changed the model's result."""
    mtp_layers = {
        key.partition(f".{part}.")[0] for key in keys for part in _MTP_PARTS if f".{part}." in key
    }
    config = model.config.get_text_config()
    mtp_count = max(getattr(config, name, None) or 0 for name in _MTP_COUNTS)
    dropped = []
    for key in keys:
        is_leftover = any(kind.search(key) for kind in (_DERIVED, _FOR_TRAINING, _NEVER_RUN))
        if is_leftover or key.rpartition(".")[2] in ROUNDING_PARTS:
            continue
        modules, rest = _follow(model, key)
        if isinstance(layers := modules[-1], nn.ModuleList) and rest[0].isdigit():
            layer = ".".join([key.removesuffix(".".join(rest)).rstrip("."), rest[0]])
            is_harmless = is_cut or layer in mtp_layers or int(rest[0]) < len(layers) + mtp_count
        else:
            is_harmless = _lies_beside(model, modules, rest)
        if not is_harmless:
            dropped.append(key)
    return sorted(dropped)


def _follow(model: Any, key: str) -> tuple[list[nn.Module], list[str]]:
    """The modules along a key as far as they exist, and the rest of its names.

    A file may have the base model's prefix where the class has none, or the other way round.
    """
    prefix, walks = f"{model.base_model_prefix}.", []
    for root, path in ((model, key), (model.base_model, key.removeprefix(prefix))):
        modules, names = [root], path.split(".")
        while len(names) > 1 and (child := modules[-1]._modules.get(names[0])) is not None:
            modules.append(child)
            del names[0]
        walks.append((modules, names))
    return min(walks, key=lambda walk: len(walk[1]))


def _lies_beside(model: Any, modules: list[nn.Module], rest: list[str]) -> bool:
    """Whether a tensor belongs to another task's head or to a tower that this class lacks."""
    holder = modules[-1]
    if holder is model:
        return True
    if getattr(holder, "is_kv_shared_layer", False):  # it takes another layer's keys and values
        return rest[0] in KV_MODULES
    if any(isinstance(each, nn.ModuleList) for each in modules) or not holder._modules:
        return False
    return model.base_model not in modules or bool(_BRANCH.search(rest[0]))


def _without_zeros(model: Any, biases: list[str], stored: Mapping[str, Stored]) -> list[str]:
    """Leaves out the biases of zeros that old GPTQ files and some converters give every layer."""
    key_map, wanted = KeyMap(model), set(biases)
    found = {name: each for key, each in stored.items() if (name := key_map.renamed(key)) in wanted}
    return [key for key in biases if key not in found or found[key].read().any()]


def _refusal(model: Any, missing: list[str], dropped: list[str], unexpected: set[str]) -> str:
    kind, causes = type(model).__name__, []
    if missing:
        causes.append(f"{missing[0]} is missing{_and_more(missing)}")
    if dropped:
        causes.append(
            f"a {kind} with this config has no place for {dropped[0]}{_and_more(dropped)}"
        )
    if any(map(_PEFT_LAYER.search, unexpected)):
        causes.append("it was saved with PEFT's layers in it, so merge them or save the adapter")
    elif scheme := next(filter(_PART_OF_A_SCHEME.search, dropped), None):
        causes.append(
            f"{scheme} belongs to a quantisation scheme that config.json does not name, or that is "
            "not supported"
        )
    elif missing and not dropped and all(_is_in_head(model, key) for key in missing):
        causes.append(
            f"config.json calls for a {kind}, so to use another class, or a new head, load that "
            "with transformers and give it to MultiLoraModel"
        )
    elif missing and unexpected and not dropped:
        causes.append(f"the files have other names, such as {min(unexpected)}")
    return "; ".join(causes)


def _is_in_head(model: Any, key: str) -> bool:
    return model.base_model is not model and not key.startswith(f"{model.base_model_prefix}.")


def _and_more(keys: list[str]) -> str:
    return f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
