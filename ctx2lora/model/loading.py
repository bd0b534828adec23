"""Loading a model by name without being told its task."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from ctx2lora.adapters.sources import CONFIG_FILE, Location, hub_cause, is_hub_id
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.files import read_json
from ctx2lora.model.block_fp8 import check_whole_blocks, fp8_block


def load_model(name: str | os.PathLike[str], **kwargs: Any) -> Any:
    """The class that the checkpoint was saved from, with its head."""
    with _loading("the model", name, kwargs):
        config = kwargs.get("config")
        if not isinstance(config, transformers.PreTrainedConfig):
            config = transformers.AutoConfig.from_pretrained(config or name, **_hub_options(kwargs))
        block = fp8_block(config)
        model = _model_class(config).from_pretrained(name, **kwargs)
        if block and all(p.dtype != torch.float8_e4m3fn for p in model.parameters()):
            check_whole_blocks(_folder(name, kwargs), block)
        return model


def load_config(name: str) -> Any:
    with _loading("the model", name, {}):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def empty_model(name: str, auto_class: str | None, labels: int | None) -> Any:
    """The model's modules on the meta device, from its config alone."""
    with _loading("the model", name, {}):
        options = {} if labels is None else {"num_labels": labels}
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
        with torch.device("meta"):
            kind = getattr(transformers, auto_class) if auto_class else _model_class(config)
            return (getattr(kind, "from_config", None) or kind._from_config)(config).eval()


def load_tokenizer(name: str) -> Any:
    """A tokenizer that can pad a batch."""
    with _loading("the tokenizer of", name, {}):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if tokenizer.pad_token is None:  # any will do, since it is masked out
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def own_tokenizer(model: Any) -> Any:
    """The one that is stored with the model, or None."""
    try:
        tokenizer = load_tokenizer(model.name_or_path) if model.name_or_path else None
    except Ctx2LoraError:
        return None
    # Where there are no files, transformers may make one that knows only its special tokens.
    return (
        None
        if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids) + 1
        else tokenizer
    )


@contextmanager
def _loading(what: str, name: str | os.PathLike[str], kwargs: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # damaged files and missing libraries each fail in their own way
        if not os.path.exists(str(name)) and not is_hub_id(str(name)):
            cause = "no such folder"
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
    names = (
        "cache_dir",
        "force_download",
        "gguf_file",
        "local_files_only",
        "proxies",
        "revision",
        "subfolder",
        "token",
        "trust_remote_code",
    )
    # Left unset, transformers would ask on the terminal whether to run remote code.
    return {"trust_remote_code": False} | {name: kwargs[name] for name in names if name in kwargs}


def _folder(name: str | os.PathLike[str], kwargs: dict[str, Any]) -> Path:
    """Where the files of a model that has been loaded lie."""
    if os.path.isdir(name):
        return Path(name, kwargs.get("subfolder") or "")
    options = {key: kwargs[key] for key in ("cache_dir", "revision", "subfolder") if key in kwargs}
    found = transformers.utils.cached_file(name, "config.json", local_files_only=True, **options)
    return Path(str(found)).parent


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


def cache_keyword(model: Any) -> str | None:
    """The name of the cache among a forward's arguments and outputs, which has changed."""
    parameters = inspect.signature(model.forward).parameters
    return next((n for n in ("cache", "past_key_values", "cache_params") if n in parameters), None)
