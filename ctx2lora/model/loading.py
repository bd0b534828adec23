"""Loading a model by name without being told its task."""

import copy
import inspect
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file

from ctx2lora.adapters.sources import CONFIG_FILE
from ctx2lora.errors import Ctx2LoraError, first_line, require_choice
from ctx2lora.io.files import read_json
from ctx2lora.io.locations import Location, hub_cause, is_hub_id
from ctx2lora.model.weights.assembly import Checkpoint, Packing, assemble, check_nothing_is_dropped
from ctx2lora.model.weights.checkpoint import read_checkpoint
from ctx2lora.model.weights.formats import LeftToTransformers
from ctx2lora.model.weights.reading import format_of

if TYPE_CHECKING:
    from ctx2lora.model.weights.gguf_model import GgufModel

_BITS = {"int8": 8, "int4": 4}
_HUB_OPTIONS = ["cache_dir", "force_download", "local_files_only", "proxies", "revision"]
_HUB_OPTIONS += ["subfolder", "token"]
_GGUF_ATTRIBUTE = "_ctx2lora_gguf_file"

logger = logging.getLogger("ctx2lora")


def load_model(
    name: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    activations: str | None = None,
    **kwargs: Any,
) -> Any:
    """The class that the checkpoint was saved from, with its head."""
    if quantize is not None:
        require_choice("quantize", quantize, _BITS)
    if activations is not None:
        require_choice("activations", activations, ["int8"])
    packing = Packing(_BITS.get(quantize or ""), activations is not None, _wants_floats(kwargs))
    with _loading("the model", name, kwargs):
        folder, kwargs = _with_gguf_file(name, kwargs)
        try:
            model = _load_packed(folder, packing, kwargs) or _load_stock(folder, kwargs)
        except LeftToTransformers as scheme:
            model = _leave_to_transformers(str(scheme), folder, packing, kwargs)
    if file := kwargs.get("gguf_file"):
        model.name_or_path = model.config.name_or_path = str(name)
        vars(model)[_GGUF_ATTRIBUTE] = _find(folder, kwargs, file)
    return model


def load_config(name: str) -> Any:
    with _loading("the model", name, {}):
        return _config(*_with_gguf_file(name, {}))


def empty_model(name: str, auto_class: str | None, labels: int | None) -> Any:
    """The model's modules on the meta device, from its config alone."""
    config = load_config(name)
    with _loading("the model", name, {}):
        if labels is not None:
            config.num_labels = labels
        kind = getattr(transformers, auto_class) if auto_class else _model_class(config)
        return _on_meta(kind, config, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    """A tokenizer that can pad a batch."""
    with _loading("the tokenizer of", name, {}):
        folder, options = _with_gguf_file(name, {"trust_remote_code": False})
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        except ValueError:
            if "gguf_file" not in options:
                raise
            # It stops at an architecture that it does not know, though the tokenizer needs none.
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **options)
    if tokenizer.pad_token is None:  # any will do, since it is masked out
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def own_tokenizer(model: Any) -> Any:
    """The one that is stored with the model, or None."""
    for name in filter(None, (model.name_or_path, gguf_path(model))):
        try:
            tokenizer = load_tokenizer(str(name))
        except Ctx2LoraError as error:
            with suppress(Ctx2LoraError):  # having no files is no fault
                Location.of(name).find("tokenizer_config.json", "tokenizer.json")
                warnings.warn(str(error), stacklevel=3)
            continue
        # Where there are no files, transformers may make one that knows only special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
    return None


def gguf_path(model: Any) -> Path | None:
    """Of the GGUF file that the model was loaded from, if any."""
    path: Path | None = vars(model).get(_GGUF_ATTRIBUTE)
    return path


def _load_stock(name: str, kwargs: dict[str, Any]) -> Any:
    options = kwargs | {"output_loading_info": True}
    model, report = _model_class(_config(name, kwargs)).from_pretrained(name, **options)
    check_nothing_is_dropped(report["unexpected_keys"])
    return model


def _load_packed(name: str, packing: Packing, kwargs: dict[str, Any]) -> Any:
    """None for floats that are to stay so."""
    hub, source = _hub_options(kwargs), _gguf_model(name, kwargs)
    config = copy.deepcopy(
        source.config() if source and not kwargs.get("config") else _config(name, kwargs)
    )
    settings = _take_quantization_config(config)
    if not (source or settings or packing.bits):
        if packing.rounds_input:
            raise Ctx2LoraError("int8 activations need quantised weights; add quantize")
        return None
    if not settings and kwargs.get("quantization_config") and not packing.widens:
        raise Ctx2LoraError("quantization_config does not go with quantize or a GGUF file")
    if config.model_type == "rwkv":
        raise LeftToTransformers("the weights of RWKV, which it rescales in place")
    format_ = format_of(settings) if settings else None
    options = _model_options(config, kwargs)
    checkpoint = source or Checkpoint(read_checkpoint(name, kwargs, hub), format_)
    config.name_or_path = name
    empty = _on_meta(_model_class(config), config, kwargs.get("trust_remote_code") or False)
    if not source and "generation_config" not in options:
        with suppress(OSError):  # without one, it follows from the model's config
            options["generation_config"] = transformers.GenerationConfig.from_pretrained(
                name, **hub
            )
    model = assemble(empty, checkpoint, packing, options)
    model.name_or_path = model.config.name_or_path = name
    return model


def _leave_to_transformers(scheme: str, name: str, packing: Packing, kwargs: dict[str, Any]) -> Any:
    if packing.bits or packing.rounds_input:
        raise Ctx2LoraError(f"quantize and activations do not apply to {scheme}")
    try:
        settings = _take_quantization_config(copy.deepcopy(_config(name, kwargs)))
        # It would take the codes of a method that it does not know for floats.
        if settings and not AutoHfQuantizer.supports_quant_method(settings):
            raise Ctx2LoraError("it does not know that method")
        model = _load_stock(name, kwargs)
    except Exception as error:
        raise Ctx2LoraError(
            f"our kernels do not read {scheme}, and transformers failed too: {first_line(error)}"
        ) from error
    logger.warning(
        "Our kernels do not read %s, so transformers has loaded it in its own way", scheme
    )
    return model


def _with_gguf_file(
    name: str | os.PathLike[str], kwargs: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """A name may be a GGUF file's path, or a repository and the file's path in it."""
    name = os.fspath(name)
    if kwargs.get("gguf_file") or not name.lower().endswith(".gguf") or os.path.isdir(name):
        return name, kwargs
    parts = name.split("/", 2)
    if os.path.isdir(folder := os.path.dirname(name) or ".") or len(parts) < 3:
        return folder, kwargs | {"gguf_file": os.path.basename(name)}
    return "/".join(parts[:2]), kwargs | {"gguf_file": parts[2]}


def _gguf_model(name: str, kwargs: dict[str, Any]) -> "GgufModel | None":
    if not (file := kwargs.get("gguf_file")):
        return None
    # `make gpu-check` runs without gguf.
    from ctx2lora.model.weights.gguf_file import GgufFile
    from ctx2lora.model.weights.gguf_model import GgufModel

    return GgufModel(GgufFile(str(file), partial(_find, name, kwargs)))


def _find(name: str, kwargs: dict[str, Any], file: str) -> Path:
    if os.path.isfile(path := os.path.join(name, kwargs.get("subfolder") or "", file)):
        return Path(path)
    if os.path.isdir(name):
        raise Ctx2LoraError(f"there is no file {path}")
    return Path(str(cached_file(name, file, **_hub_options(kwargs))))


def _config(name: str, kwargs: dict[str, Any]) -> Any:
    given, options = kwargs.get("config"), _hub_options(kwargs)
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
    """Once the weights are ours, transformers must see a float model."""
    owners = [config, *(getattr(config, key, None) for key in config.sub_configs)]
    found = [vars(each).pop("quantization_config", None) for each in owners if each is not None]
    settings: Any = next(filter(None, found), {})
    return dict(settings if isinstance(settings, dict) else settings.to_dict())


def _model_options(config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without those that find the files, and those that it sets in the config."""
    used = (*_HUB_OPTIONS, "config", "gguf_file", "quantization_config", "variant")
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


@contextmanager
def _loading(what: str, name: str | os.PathLike[str], kwargs: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # damaged files and missing libraries each fail in their own way
        folder, options = _with_gguf_file(name, {})
        if not os.path.exists(folder) and not is_hub_id(folder):
            cause = "no such file" if options else "no such folder"
        else:
            cause = _is_an_adapter(name, kwargs) or hub_cause(error) or first_line(error)
        raise Ctx2LoraError(f"cannot load {what} {name}: {cause}") from error


def _is_an_adapter(name: str | os.PathLike[str], kwargs: dict[str, Any]) -> str | None:
    try:
        location = Location.of(name, kwargs.get("subfolder"), kwargs.get("revision"))
        if kwargs.get("local_files_only") and location.repository is not None:
            return None
        base = read_json(location.find(CONFIG_FILE)).get("base_model_name_or_path")
        if location.optional("config.json"):
            return None
    except Ctx2LoraError:
        return None
    return (
        f"it is an adapter, not a model; name its base model{f', {base!r},' if base else ''} "
        "here, and give this to load_adapter or --adapter"
    )


def _hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}


def _model_class(config: Any) -> Any:
    saved_as = config.architectures or []
    for auto_class, remote in getattr(config, "auto_map", {}).items():
        is_remote = not type(config).__module__.startswith("transformers.")
        if is_remote and str(remote).rpartition(".")[2] in saved_as:
            return getattr(transformers, auto_class)
    for name in saved_as:
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def cache_keyword(model: Any) -> str:
    """The name of the cache among a forward's arguments and outputs, which has changed."""
    parameters = inspect.signature(model.forward).parameters
    names = ("cache", "past_key_values", "cache_params")
    return next(filter(parameters.__contains__, names), names[0])
