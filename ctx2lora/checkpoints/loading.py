"""Loading a model by name: choosing its class, and whether we or transformers read its weights."""

import copy
import inspect
import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import GenerationConfig
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file

from ctx2lora.checkpoints.accounting import load_checked
from ctx2lora.checkpoints.assembly import Checkpoint, Packing, assemble
from ctx2lora.checkpoints.checkpoint import read_checkpoint
from ctx2lora.checkpoints.destinations import KeyMap
from ctx2lora.checkpoints.experts import check_experts, find_stacks
from ctx2lora.checkpoints.formats.common import LeftToTransformers
from ctx2lora.checkpoints.hub_code import (
    overrule_kernel_choices,
    refusing_hub_kernels,
    without_hub_code,
)
from ctx2lora.checkpoints.origin import (
    HUB_OPTIONS,
    ModelOrigin,
    find_file,
    hub_options,
    loading_errors,
    record_origin,
    with_gguf_file,
)
from ctx2lora.checkpoints.reading import choose_format
from ctx2lora.checkpoints.tokenizer.vocabulary import generation_settings
from ctx2lora.errors import Ctx2LoraError, first_line, require_choice
from ctx2lora.io.files import read_json

if TYPE_CHECKING:
    from ctx2lora.checkpoints.gguf.file import GgufFile
    from ctx2lora.checkpoints.gguf.model import GgufModel

_BITS = {"int8": 8, "int4": 4}

logger = logging.getLogger("ctx2lora")


def load_model(
    name: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    activations: str | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a checkpoint as the class that it was saved from, with that class's head."""
    if quantize is not None:
        require_choice("quantize", quantize, _BITS)
    if activations is not None:
        require_choice("activations", activations, ["int8"])
    packing = Packing(_BITS.get(quantize or ""), activations is not None, _wants_floats(kwargs))
    kwargs = without_hub_code(kwargs)
    with loading_errors("the model", name, kwargs), refusing_hub_kernels(kwargs):
        folder, options = with_gguf_file(name, kwargs)
        try:
            model = _load(folder, packing, options)
        except LeftToTransformers as scheme:
            model = _leave_to_transformers(str(scheme), folder, packing, options)
        record_origin(model, origin := ModelOrigin.of(name, kwargs))
        if origin.gguf_path:
            model.name_or_path = model.config.name_or_path = str(name)
            if model.can_generate() and "generation_config" not in kwargs:
                for key, value in generation_settings(origin.gguf_path, model.config).items():
                    setattr(model.generation_config, key, kwargs.get(key, value))
    return model


def load_config(name: str) -> Any:
    with loading_errors("the model", name, {}):
        return _config(*with_gguf_file(name, {}))


def stored_kinds(name: str) -> dict[str, object]:
    """The shape and the type of each tensor in the model's files, from their headers."""
    with loading_errors("the model", name, {}):
        folder, options = with_gguf_file(name, {})
        if options:
            tensors = _gguf_file(folder, options).tensors
            return {key: (*each.shape, each.kind.name) for key, each in tensors.items()}
        stored = read_checkpoint(name, _config(name, {}), {})
        return {key: (*each.shape, each.dtype) for key, each in stored.items()}


def empty_model(
    name: str, auto_class: str | None, labels: int | None, dtype: torch.dtype | None = None
) -> Any:
    """The model's modules on the meta device, from its config alone."""
    config = load_config(name)
    with loading_errors("the model", name, {}), refusing_hub_kernels({}):
        overrule_kernel_choices(config)
        if labels is not None:
            config.num_labels = labels
        config.dtype = dtype or config.dtype
        kind = getattr(transformers, auto_class) if auto_class else _model_class(config)
        return _on_meta(kind, config, trust_remote_code=False)


def _load(name: str, packing: Packing, kwargs: dict[str, Any]) -> Any:
    source = _gguf_model(name, kwargs)
    found = source.config() if source and not kwargs.get("config") else _config(name, kwargs)
    config = copy.deepcopy(found)
    kwargs = _kernel_options(config, kwargs) | kwargs
    settings = _take_quantization_config(config)
    if not (source or settings or packing.bits):
        if packing.int8_activations:
            raise Ctx2LoraError("int8 activations need quantised weights; add quantize")
        if not _has_experts_to_stack(name, config, kwargs):
            return _load_stock(name, config, kwargs)
    if not settings and kwargs.get("quantization_config") and not packing.widens:
        raise Ctx2LoraError(
            "quantization_config does not go with quantize, a GGUF file or experts that are saved "
            "one by one"
        )
    format_ = choose_format(_with_gptqmodels_file(name, settings, kwargs)) if settings else None
    if config.model_type == "rwkv":
        raise LeftToTransformers("the weights of RWKV, which it rescales in place")
    hub, options = hub_options(kwargs), _model_options(config, kwargs)
    checkpoint = source or Checkpoint(read_checkpoint(name, config, kwargs), format_)
    config.name_or_path = name
    empty = _on_meta(_model_class(config), config, kwargs["trust_remote_code"])
    if not source and "generation_config" not in options:
        with suppress(OSError):  # without one, it follows from the model's config
            options["generation_config"] = GenerationConfig.from_pretrained(name, **hub)
    model = assemble(empty, checkpoint, packing, options, _sets_depth(config, kwargs))
    model.name_or_path = model.config.name_or_path = name
    return model


def _load_stock(name: str, config: Any, kwargs: dict[str, Any]) -> Any:
    """Lets transformers read the files, and checks the result."""
    stored = partial(read_checkpoint, name, config, kwargs)
    return load_checked(_model_class(config), name, kwargs, stored, _sets_depth(config, kwargs))


def _load_foreign_gguf(name: str, config: Any, kwargs: dict[str, Any]) -> Any:
    from ctx2lora.checkpoints.gguf import foreign

    if len((file := _gguf_file(name, kwargs)).parts) > 1:
        raise Ctx2LoraError(
            "it reads only one part of a split file; join them with llama-gguf-split"
        )
    if "config" not in kwargs:
        kwargs = foreign.corrections(config) | kwargs
    model = load_checked(_model_class(config), name, kwargs, dict, _sets_depth(config, kwargs))
    if not _sets_depth(config, kwargs):
        foreign.check_model(file, model)
    return model


def _has_experts_to_stack(name: str, config: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a float checkpoint holds its experts one by one in a way that transformers drops."""
    is_moe = any(key.endswith("experts") for key in vars(config.get_text_config()))
    if not is_moe or _is_remote(config):
        return False
    config = copy.deepcopy(config)
    _model_options(config, kwargs)
    empty = _on_meta(_model_class(config), config, trust_remote_code=False)
    key_map = KeyMap(empty, kwargs.get("key_mapping"))
    tensors = read_checkpoint(name, config, kwargs)
    check_experts({key: each.shape for key, each in tensors.items()}, key_map)
    return bool(find_stacks(tensors, key_map))


def _kernel_options(config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Our choice of attention and of the experts' kernel, where the caller makes none."""
    is_given = isinstance(kwargs.get("config"), transformers.PreTrainedConfig)
    options: dict[str, Any] = {}
    if not is_given and not kwargs["use_kernels"]:
        options |= overrule_kernel_choices(config)
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    if is_capped and config._attn_implementation is None:
        options["attn_implementation"] = "eager"  # the default, SDPA, leaves Gemma 2's cap out
    return options


def _sets_depth(config: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the caller may have asked for fewer layers than the files hold."""
    names = ("config", *config.sub_configs, config.attribute_map.get("num_hidden_layers"))
    return any(key in names or key.endswith("_layers") for key in kwargs)


def _leave_to_transformers(scheme: str, name: str, packing: Packing, kwargs: dict[str, Any]) -> Any:
    if packing.bits or packing.int8_activations:
        raise Ctx2LoraError(f"quantize and activations do not apply to {scheme}")
    try:
        config = copy.deepcopy(_config(name, kwargs))
        settings = _take_quantization_config(config)
        # It would take the codes of a method that it does not know for floats.
        if settings and not AutoHfQuantizer.supports_quant_method(settings):
            raise Ctx2LoraError("it does not know that method")
        load = _load_foreign_gguf if kwargs.get("gguf_file") else _load_stock
        model = load(name, config, _kernel_options(config, kwargs) | kwargs)
    except Exception as error:
        raise Ctx2LoraError(
            f"our kernels do not read {scheme}, and transformers failed too: {first_line(error)}"
        ) from error
    logger.warning(
        "Our kernels do not read %s, so transformers has loaded it in its own way", scheme
    )
    return model


def _gguf_file(name: str, kwargs: dict[str, Any]) -> "GgufFile":
    from ctx2lora.checkpoints.gguf.file import GgufFile  # `make gpu-check` runs without gguf

    return GgufFile(str(kwargs["gguf_file"]), partial(find_file, name, kwargs))


def _gguf_model(name: str, kwargs: dict[str, Any]) -> "GgufModel | None":
    if not kwargs.get("gguf_file"):
        return None
    from ctx2lora.checkpoints.gguf.model import GgufModel

    return GgufModel(_gguf_file(name, kwargs))


def _config(name: str, kwargs: dict[str, Any]) -> Any:
    given, options = kwargs.get("config"), hub_options(kwargs)
    if isinstance(given, transformers.PreTrainedConfig):
        return given
    if not given and kwargs.get("gguf_file"):
        with suppress(LeftToTransformers):
            if source := _gguf_model(name, kwargs):
                return source.config()
        options["gguf_file"] = kwargs["gguf_file"]
    # Left unset, transformers would ask on the terminal whether to run remote code.
    is_trusted = kwargs.get("trust_remote_code") or False
    return transformers.AutoConfig.from_pretrained(
        given or name, trust_remote_code=is_trusted, **options
    )


def _take_quantization_config(config: Any) -> dict[str, Any]:
    """Removes it from the config, since transformers must see a float model while we pack it."""
    owners = [config, *(getattr(config, key, None) for key in config.sub_configs)]
    found = [vars(each).pop("quantization_config", None) for each in owners if each is not None]
    settings: Any = next(filter(None, found), {})
    return dict(settings if isinstance(settings, dict) else settings.to_dict())


def _with_gptqmodels_file(
    name: str, settings: dict[str, Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Adds the settings in GPTQModel's file. transformers drops unknown keys from config.json."""
    if settings.get("quant_method") not in ("gptq", "awq"):
        return settings
    options = hub_options(kwargs) | {"_raise_exceptions_for_missing_entries": False}
    path = cached_file(name, "quantize_config.json", **options)
    return read_json(Path(path)) | settings if path else settings


def _model_options(config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The options for building the model. Those that are fields of the config are set in it."""
    used = (*HUB_OPTIONS, "config", "gguf_file", "quantization_config", "variant")
    options = {key: value for key, value in kwargs.items() if key not in used}
    if not isinstance(kwargs.get("config"), transformers.PreTrainedConfig):
        for key in [key for key in options if "dtype" not in key and hasattr(config, key)]:
            setattr(config, key, options.pop(key))
    return options


def _wants_floats(kwargs: dict[str, Any]) -> bool:
    asked = kwargs.get("quantization_config")
    fields = asked if isinstance(asked, dict) else vars(asked) if asked else {}
    return bool(fields.get("dequantize") or fields.get("run_compressed") is False)


def _on_meta(kind: Any, config: Any, trust_remote_code: bool) -> Any:
    with torch.device("meta"):
        if hasattr(kind, "from_config"):  # an Auto class
            return kind.from_config(config, trust_remote_code=trust_remote_code).eval()
        return kind._from_config(config).eval()


def _model_class(config: Any) -> Any:
    saved_as = config.architectures or []
    for auto_class, remote in getattr(config, "auto_map", {}).items():
        if _is_remote(config) and str(remote).rpartition(".")[2] in saved_as:
            return getattr(transformers, auto_class)
    for name in saved_as:
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def _is_remote(config: Any) -> bool:
    return not type(config).__module__.startswith("transformers.")


def cache_keyword(model: Any) -> str:
    """The name of the cache among a forward's arguments and outputs. Models differ in it."""
    parameters = inspect.signature(model.forward).parameters
    names = ("cache", "past_key_values", "cache_params")
    return next(filter(parameters.__contains__, names), names[0])
