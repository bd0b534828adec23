"""Where a model's files are, so that its tokenizer can come from the same place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from ctx2lora.adapters.sources import CONFIG_FILE
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.io.files import read_json
from ctx2lora.io.locations import (
    Location,
    gguf_part_names,
    hub_cause,
    is_gguf,
    is_hub_id,
    lasting_name,
)

HUB_OPTIONS = ["cache_dir", "force_download", "local_files_only", "proxies", "revision"]
HUB_OPTIONS += ["subfolder", "token"]
_KEPT_OPTIONS = {*HUB_OPTIONS, "code_revision", "trust_remote_code"}
_ATTRIBUTE = "_ctx2lora_origin"


@dataclass(frozen=True)
class ModelOrigin:
    """A model's name, and the options of `from_pretrained` that say which files it means."""

    name: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    gguf_path: Path | None = None  # for a split file, the first part: it has the vocabulary

    @classmethod
    def of(cls, name: str | os.PathLike[str], kwargs: dict[str, Any]) -> "ModelOrigin":
        """Paths become absolute, because the working folder may change before they are used."""
        folder, named = with_gguf_file(name, {})
        given, path = kwargs | named, None
        if file := given.get("gguf_file"):
            cached = given | {"force_download": False}  # loading the model has fetched it anew
            path = find_file(folder, cached, gguf_part_names(str(file))[0]).absolute()
        options = {key: value for key, value in kwargs.items() if key in _KEPT_OPTIONS}
        if options.get("cache_dir"):
            options["cache_dir"] = os.path.abspath(os.path.expanduser(options["cache_dir"]))
        return cls(lasting_name(os.fspath(name)), options, path)

    def __deepcopy__(self, _: object) -> "ModelOrigin":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A model that is pickled must not carry the user's credentials into the file."""
        public = {k: v for k, v in self.options.items() if k not in ("proxies", "token")}
        return vars(self) | {"options": public}


def record_origin(model: Any, origin: ModelOrigin) -> None:
    vars(model)[_ATTRIBUTE] = origin


def model_origin(model: Any) -> ModelOrigin:
    """For a model that we did not load, only the name that transformers has kept is known."""
    return vars(model).get(_ATTRIBUTE) or ModelOrigin(model.name_or_path or "")


def with_gguf_file(
    name: str | os.PathLike[str], kwargs: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Splits a GGUF file's path, on disk or on the hub, into a name and the option `gguf_file`."""
    name = os.fspath(name)
    if kwargs.get("gguf_file") or not is_gguf(name) or os.path.isdir(name):
        return name, kwargs
    parts = name.split("/", 2)
    if os.path.isdir(folder := os.path.dirname(name) or ".") or len(parts) < 3:
        return folder, kwargs | {"gguf_file": os.path.basename(name)}
    return "/".join(parts[:2]), kwargs | {"gguf_file": parts[2]}


def find_file(name: str, kwargs: dict[str, Any], file: str) -> Path:
    if os.path.isfile(path := os.path.join(name, kwargs.get("subfolder") or "", file)):
        return Path(path)
    if os.path.isdir(name):
        raise Ctx2LoraError(f"there is no file {path}")
    return Path(str(cached_file(name, file, **hub_options(kwargs))))


@contextmanager
def loading_errors(
    what: str, name: str | os.PathLike[str], kwargs: dict[str, Any]
) -> Iterator[None]:
    """Turns any error in the block into ours, with the most helpful cause that we can find."""
    try:
        yield
    except Exception as error:  # damaged files and missing libraries each fail in their own way
        folder, options = with_gguf_file(name, {})
        if not os.path.exists(folder) and not is_hub_id(folder):
            cause = "no such file" if options else "no such folder"
        else:
            cause = _is_an_adapter(name, kwargs) or hub_cause(error) or first_line(error)
        raise Ctx2LoraError(f"cannot load {what} {name}: {cause}") from error


def _is_an_adapter(name: str | os.PathLike[str], kwargs: dict[str, Any]) -> str | None:
    """A message for a user who has named an adapter where a model belongs, or else None."""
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


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
